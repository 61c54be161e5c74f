"""Generate the batches on which a loss is evaluated: ordinary samples, and families of variants."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np

from ..results.user import Family
from ..spec.arrays import Array, Shape, round_to_dtype
from ..spec.bounds import MAX_MODERATE_LOGIT
from ..spec.calls import Call, get_class_axis, to_representable_labels
from ..spec.inputs import FAMILIES, POSITIVE_FRACTION, sample_hard_labels

DEFAULT_SHAPE = (37, 61)
SPATIAL_SHAPE = (3, 4, 2)  # the trailing axes of an image or a volume
# No two are equal and none is 1, so that sorting has no ties and a hinge is not at its kink.
SMALL_MAGNITUDES = (2.0, 1.25, 0.75, 2.5, 1.75, 0.375)
# Near 17 a float32 sigmoid rounds to 1, at a slightly different logit in each framework.
LARGE_MAGNITUDES = (5.5, 11.5, 14.5, 22.0, float(MAX_MODERATE_LOGIT))
EXTREME_MAGNITUDES = (50, 120, 1e4, np.inf, np.nan)
MAX_PROBABILITY_LOGIT = 15  # σ(x) stays below 1 in float32
SOFT_LABELS = (0.3, 0.7, 0.5, 0.01, 0.99)
WEIGHTS = (0.5, 2.0, 1.0, 0.25, 3.0, 0.0, 1.5)  # tiled over a batch
SCALAR_ROLES = {"normalizer": 3.0, "scale": 5.0, "bias": -2.0}
LARGE_ELEMENT_COUNT, LARGE_CLASS_COUNT = 2**17, 10_007

type Inputs = dict[str, Array]
type Domain = Literal["logits", "probabilities", "other"]  # of the prediction "x"
type LabelDomain = Literal["soft", "binary", "categorical"]


@dataclass(frozen=True, eq=False)
class Batch:
    """Named inputs of any rank. "x" is the prediction, and "y", if present, the labels."""

    family: Family
    inputs: Mapping[str, Array]
    origin: "Batch | None" = None  # the ordinary batch that it is a variant of

    @property
    def x(self) -> Array:
        return self.inputs["x"]

    @property
    def y(self) -> Array:
        return self.inputs["y"]

    @property
    def shape(self) -> Shape:
        return self.x.shape

    @property
    def size(self) -> int:
        return self.x.size

    @property
    def uniform_family(self) -> Family | None:
        """`NO_POSITIVE` or `NO_NEGATIVE`, if its dense labels lack that kind."""
        if "y" not in self.inputs or self.y.shape != self.shape:
            return None
        if not self.y.any():
            return Family.NO_POSITIVE
        return Family.NO_NEGATIVE if (self.y == 1).all() else None

    def with_inputs(self, family: Family | None = None, **inputs: Array) -> "Batch":
        return Batch(family or self.family, {**self.inputs, **inputs}, self.origin or self)


class Sampler(Protocol):
    """A source of ordinary batches, for one call."""

    @property
    def domain(self) -> Domain: ...
    @property
    def label_domain(self) -> LabelDomain | None: ...
    @property
    def shapes(self) -> Sequence[Shape]:
        """The shapes of "x", from the smallest up. The last two are the medium and the default."""

    def sample_batch(self, shape: Shape, seed: int) -> Batch: ...
    def list_special_batches(self, seed: int) -> Iterator[Batch]:
        """Yield the batches that depend on more than the domains of "x" and "y"."""

    def finalize_batch(self, batch: Batch) -> Batch:
        """Return `batch` with values that both losses can be given exactly."""


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def sample_logits(rng: np.random.Generator, shape: Shape) -> Array:
    """Return logits in ±(0, 3] with distinct magnitudes."""
    size = math.prod(shape)
    if size <= len(SMALL_MAGNITUDES):
        magnitudes = np.array(SMALL_MAGNITUDES[:size])
    else:
        magnitudes = (rng.permutation(size) + rng.uniform(0.25, 0.75, size)) * 3 / size
    return np.asarray(magnitudes * rng.choice([-1, 1], size)).reshape(shape)


def round_floats(batch: Batch) -> Batch:
    """Round the float inputs to float32, so that every dtype receives the same numbers."""
    inputs = {
        name: round_to_dtype(array, "float32") if array.dtype.kind == "f" else array
        for name, array in batch.inputs.items()
    }
    family = batch.family
    if family in (Family.ORDINARY, Family.NO_POSITIVE, Family.NO_NEGATIVE):
        family = batch.uniform_family or Family.ORDINARY
    return Batch(family, inputs, batch.origin)


@dataclass(frozen=True)
class SyntheticSampler:
    """Logits, dense labels and the inputs that have a role, for a call that was inferred."""

    call: Call  # the more restrictive, if there are two
    min_class_count: int = 1
    default_shape: Shape = DEFAULT_SHAPE
    roles: frozenset[str] = frozenset()  # those that get other than neutral values
    domain: Domain = "logits"
    rounds_probabilities: bool = False  # one side receives σ(x) and the other x
    data: Mapping[str, Array] = field(default_factory=dict)  # "x" and "y" from --data

    @property
    def label_domain(self) -> LabelDomain | None:
        if "y" not in self.call.inputs.values():
            return None
        return "soft" if self.call.labels == "soft" else "binary"

    def make_shape(self, rows: int, classes: int, spatial: Sequence[int] = SPATIAL_SHAPE) -> Shape:
        rank = len(self.default_shape)
        classes = self.call.class_count or max(classes, self.min_class_count)
        if rank < 4:
            return (rows, *spatial[:1], classes) if rank == 3 else (rows, classes)
        return (rows, classes, *np.resize(spatial, rank - 2).tolist())

    @property
    def shapes(self) -> Sequence[Shape]:
        small = [self.make_shape(rows, classes, (1,)) for rows, classes in ((1, 1), (1, 2), (2, 1))]
        medium = self.make_shape(3, 5) if len(self.default_shape) == 2 else self.make_shape(2, 5)
        shapes = dict.fromkeys([*small, self.make_shape(2, 3, (1, 2))])
        return [*shapes, medium, self.default_shape]

    def sample_batch(
        self, shape: Shape, seed: int, positive_share: float = POSITIVE_FRACTION
    ) -> Batch:
        """The first element is a positive and the last a negative, so the loss is never tiny."""
        rng = np.random.default_rng([seed, *shape])
        x, y = sample_logits(rng, shape), sample_hard_labels(rng, shape, positive_share)
        y.flat[-1], y.flat[0] = 0, 1
        x.flat[0] = abs(x.flat[0]) * (1 if seed % 2 else -1)
        inputs = {"x": sigmoid(x) if self.domain == "probabilities" else x, "y": y}
        if self.call.labels == "indices":  # a uniform class for each row, or none
            axis = get_class_axis(len(shape))
            scores = rng.random(shape)
            scores.flat[0] = 2
            is_kept = (scores.max(axis, keepdims=True) == 2) | y.take([0], axis).astype(bool)
            is_kept |= rng.random(is_kept.shape) < 0.6
            is_kept |= not self.call.background
            inputs["y"] = ((scores == scores.max(axis, keepdims=True)) & is_kept).astype("float64")
        if "x2" in self.call.inputs.values():  # two sets of embeddings
            pair = [sample_logits(rng, shape) for _ in range(2)]
            first, second = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in pair)
            inputs = {"x": first, "x2": second}
        row_shape = y.take(0, get_class_axis(len(shape))).shape
        for role in sorted(self.roles - {"positives", "x2"}):
            role_shape = {"weight": shape, "row-weight": row_shape}.get(role, ())
            inputs[role] = np.resize(SCALAR_ROLES.get(role, WEIGHTS), role_shape)
        return self.finalize_batch(Batch(Family.ORDINARY, inputs))

    def list_special_batches(self, seed: int) -> Iterator[Batch]:
        shape, rng = self.default_shape, np.random.default_rng(seed)
        if self.label_domain:
            yield from (self.sample_batch(shape, seed, share) for share in (0.005, 0.95))
        if self.domain == "logits":  # the families on which `parity` grades the built-in losses
            families = {"detector": Family.LARGE_LOGITS, "mixup": Family.SOFT_LABELS}
            for name, family in families.items():
                x, y = FAMILIES[name](rng, shape, "float32")
                if family is Family.LARGE_LOGITS:
                    yield self.sample_batch(shape, seed).with_inputs(family, x=x, y=y)
                elif self.label_domain == "soft":
                    yield self.sample_batch(shape, seed).with_inputs(family, y=y)
        if "positives" in self.roles:
            for each in (self.shapes[0], self.shapes[-2]):
                for offset in (1, 3):
                    batch = self.sample_batch(each, seed + offset)
                    for y in (0 * batch.y, batch.y):
                        positives = np.resize([1.0, 0.0, 1.0, 1.0], each)
                        yield batch.with_inputs(Family.INDEPENDENT_INPUTS, y=y, positives=positives)
        if len(shape) == 2 and self.call.is_plain:
            batch = self.sample_batch((2, 3, self.make_shape(1, 5)[-1]), seed)
            yield replace(batch, family=Family.THREE_AXES)
        if "x2" not in self.call.inputs.values():  # their loss is quadratic in the row count
            tall = self.make_shape(1, 19)
            tall = (LARGE_ELEMENT_COUNT // math.prod(tall) + 1, *tall[1:])
            # A loss on images may loop over its classes.
            wide = [self.make_shape(2, LARGE_CLASS_COUNT)] if len(shape) == 2 else []
            if len(shape) > 3:
                tall = (2, *tall[1:-1], tall[-1] * tall[0] // 2)
            for each in (*wide, tall):
                yield replace(self.sample_batch(each, seed), family=Family.LARGE_BATCH)
        if self.data:
            yield self.sample_batch(self.data["x"].shape, seed).with_inputs(
                Family.EXAMPLE, **self.data
            )

    def finalize_batch(self, batch: Batch) -> Batch:
        if "y" in batch.inputs:
            labels = to_representable_labels(self.call, batch.y.clip(0, 1))
            is_ignored = (batch.y < 0) | (batch.y > 1)
            if self.call.labels == "indices" and is_ignored.any():  # it marks a whole row
                axis = get_class_axis(batch.y.ndim)
                labels = np.where(
                    is_ignored.any(axis, keepdims=True), batch.y[is_ignored][0], labels
                )
            else:
                labels = np.where(is_ignored, batch.y, labels)
            batch = replace(batch, inputs={**batch.inputs, "y": labels})
        batch = round_floats(batch)
        if self.rounds_probabilities and batch.family is not Family.EXTREME_LOGITS:
            p = round_to_dtype(sigmoid(batch.x.clip(max=MAX_PROBABILITY_LOGIT)), "float32")
            batch = replace(batch, inputs={**batch.inputs, "x": np.log(p) - np.log1p(-p)})
        return batch


def with_logits(sampler: Sampler, batch: Batch, family: Family, logits: Array) -> Batch:
    """Return `batch` with `logits` as its prediction, in the sampler's domain."""
    if sampler.domain == "probabilities":
        is_extreme = family is Family.EXTREME_LOGITS
        logits = sigmoid(logits if is_extreme else logits.clip(max=MAX_PROBABILITY_LOGIT))
    return batch.with_inputs(family, x=logits)


def _list_label_variants(
    sampler: Sampler, batch: Batch, ignore_values: Sequence[float], seed: int
) -> Iterator[Batch]:
    rng, y = np.random.default_rng([seed, batch.size]), batch.y
    if sampler.label_domain != "categorical":
        yield batch.with_inputs(Family.NO_POSITIVE, y=np.zeros_like(y))
        yield batch.with_inputs(Family.NO_NEGATIVE, y=np.ones_like(y))
    if sampler.label_domain == "soft":
        if y.size == 1:
            variants = [np.full(y.shape, label) for label in SOFT_LABELS]
        else:
            shares = rng.integers(1, 64, y.shape) / 64
            variants = [shares, shares * y, 0.875 * y + 0.0625]
        yield from (batch.with_inputs(Family.SOFT_LABELS, y=labels) for labels in variants)
    for value in ignore_values:
        if y.dtype.kind != "b" and (value >= 0 or y.dtype.kind != "u"):
            is_ignored = rng.random(y.shape) < min(0.3, 2 / y.shape[get_class_axis(y.ndim)])
            is_ignored.flat[0], is_ignored.flat[-1] = False, True
            for mask in (is_ignored, np.ones_like(is_ignored)):
                labels = np.where(mask, value, y).astype(y.dtype)
                yield batch.with_inputs(Family.IGNORED_LABELS, y=labels)


def _list_logit_variants(sampler: Sampler, batch: Batch, seed: int) -> Iterator[Batch]:
    rng, size = np.random.default_rng([seed, batch.size]), batch.size
    spread = (1 - rng.permutation(size) / (10 * size)).reshape(batch.shape)
    mixed_signs = rng.choice([-1, 1], batch.shape)
    for magnitude in LARGE_MAGNITUDES if size == 1 else LARGE_MAGNITUDES[1::3]:
        for signs in (-1, 1) if size == 1 else (-1, 1, mixed_signs):
            yield with_logits(sampler, batch, Family.LARGE_LOGITS, magnitude * signs * spread)
    for index in (0, -1)[: min(size, 2)] if sampler.domain == "logits" else ():
        x = batch.x.copy()
        x.flat[index] = 0
        yield batch.with_inputs(Family.ZERO_LOGIT, x=x)


def generate_batches(
    sampler: Sampler, seed: int, ignore_values: Sequence[float] = ()
) -> list[Batch]:
    """Return every family that the sampler's domains allow, from the smallest batch up."""
    smallest, *_, medium, default = sampler.shapes
    # Two batches of one shape let a substitution be found on the first and confirmed on the second.
    pairs = [sampler.sample_batch(shape, seed + n) for shape in (smallest, medium) for n in (1, 0)]
    others = [sampler.sample_batch(shape, seed) for shape in (*sampler.shapes[1:-2], default)]
    batches = [*pairs, *others, sampler.sample_batch(default, seed + 1)]
    if sampler.label_domain:
        for index, batch in enumerate([*pairs, *others[:1], others[-1]]):
            batches += _list_label_variants(sampler, batch, ignore_values, seed + index)
    if sampler.domain != "other":
        bases = [pairs[0], *pairs[2:]]
        if sampler.label_domain and pairs[0].size == 1:
            bases.insert(1, pairs[0].with_inputs(y=np.zeros_like(pairs[0].y)))
        for index, batch in enumerate(bases):
            batches += _list_logit_variants(sampler, batch, seed + index)
        batches += [
            with_logits(sampler, batch, Family.EXTREME_LOGITS, np.full(batch.shape, sign * x))
            for x in EXTREME_MAGNITUDES
            for sign in (-1, 1)
            for batch in bases[:-2]
        ]
    batches += [replace(batch, family=Family.GRAD_OUTPUT) for batch in (pairs[0], *pairs[2:])]
    if len(medium) == 2:
        batches.append(replace(pairs[2], family=Family.TRANSPOSED))
    batches += sampler.list_special_batches(seed)
    return sorted(map(sampler.finalize_batch, batches), key=lambda batch: batch.size)


def select_per_family(batches: Sequence[Batch]) -> dict[Family, list[Batch]]:
    """Group failing `batches` by family, without those that a plainer family accounts for."""
    families = {batch.family for batch in batches}
    groups: dict[Family, list[Batch]] = {}
    for batch in batches:
        plainer = Family.ORDINARY if Family.ORDINARY in families else batch.uniform_family
        if plainer is batch.family or plainer not in families:
            groups.setdefault(batch.family, []).append(batch)
    return groups
