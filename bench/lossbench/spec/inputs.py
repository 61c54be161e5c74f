"""Named, seeded families of inputs."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from . import data
from . import labels as compact
from .arrays import Array, Shape, get_finfo, get_transfer_dtype, round_to_dtype
from .bounds import MAX_MODERATE_LOGIT
from .cases import Case, count_elements
from .catalog import ALL_LOSSES, SIGLIP
from .heads import HeadInputs, sample_linear_head, sample_siglip_head
from .options import Options

MAX_BLOCK_ELEMENTS = 2**16  # a larger input repeats a block, so that its reference stays cheap
MAX_REFERENCE_ELEMENTS = 2**20  # a block with more elements gets fewer rows
POSITIVE_FRACTION = 0.3  # of ordinary labels
LOSS_SCALE = 16384.0
GRAD_OUTPUT_VALUES = {None: 1.0, "scaled": LOSS_SCALE, "changing": 0.25}


@dataclass(frozen=True)
class Inputs:
    """One block of float64 inputs, each rounded to its dtype, and the repeat count per axis."""

    logits: Array
    labels: Array
    weight: Array | None
    pos_weight: Array | None
    upstream: Array
    tiles: Shape
    per_class: Array | None = None  # values of the parameter `Case.per_class`
    head: HeadInputs | None = None  # the inputs that `logits` are computed from

    def tile_block(self, block: Array, dtype: str) -> Array:
        """Return `block` tiled to full size, except along axes where it broadcasts."""
        offset = len(self.tiles) - block.ndim
        repeats = [t if n > 1 else 1 for t, n in zip(self.tiles[offset:], block.shape, strict=True)]
        return np.asarray(np.tile(block.astype(get_transfer_dtype(dtype)), repeats))


def sample_hard_labels(rng: Generator, shape: Shape, fraction: float = POSITIVE_FRACTION) -> Array:
    """Return labels that are 1 with probability `fraction`, and otherwise 0."""
    return (rng.random(shape) < fraction).astype("float64")


def _sample_signs(rng: Generator, shape: Shape) -> Array:
    return np.where(rng.random(shape) < 0.5, 1.0, -1.0)


def sample_ordinary(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """logits of about ±2 with labels of 0 and 1"""
    return rng.normal(0, 2, shape), sample_hard_labels(rng, shape)


def sample_mixup(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """soft labels, as MixUp makes them"""
    fraction = rng.beta(0.5, 0.5, shape)
    return rng.normal(0, 2, shape), fraction * sample_hard_labels(rng, shape) + (
        1 - fraction
    ) * sample_hard_labels(rng, shape)


def sample_detector(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """a detector's first step: logits near −4.6 and rare positives"""
    return rng.normal(-4.6, 0.1, shape), sample_hard_labels(rng, shape, 0.01)


def sample_trained(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """a trained model's: mostly confident and right"""
    labels = sample_hard_labels(rng, shape, 0.05)
    logits = rng.normal(np.where(labels == 1, 4.0, -9.0), 4)
    return logits.clip(-MAX_MODERATE_LOGIT, MAX_MODERATE_LOGIT), labels


def sample_saturated(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """logits of 10 to 120 in size, right and wrong"""
    return _sample_signs(rng, shape) * rng.uniform(10, 120, shape), sample_hard_labels(
        rng, shape, 0.5
    )


def sample_zeros(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """logits of exactly 0, as a head initialised to zero gives"""
    return 0.0 * _sample_signs(rng, shape), sample_hard_labels(rng, shape, 0.5)


def sample_ramp(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """logits evenly spread from −40 to 40"""
    return np.linspace(-39.9, 39.9, math.prod(shape)).reshape(shape), sample_hard_labels(
        rng, shape, 0.5
    )


def sample_sweep(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """logits over the dtype's whole range, its largest number included"""
    info = get_finfo(dtype)
    magnitudes = 2.0 ** rng.uniform(info.minexp - 2, info.maxexp - 1, shape)
    magnitudes = np.where(rng.random(shape) < 0.05, float(info.max), magnitudes)
    return _sample_signs(rng, shape) * magnitudes, sample_hard_labels(rng, shape, 0.5)


def sample_non_finite(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """infinite and NaN logits among ordinary ones"""
    logits = rng.choice([-np.inf, np.inf, np.nan, 1.5, -0.5], shape)
    return logits, sample_hard_labels(rng, shape, 0.5)


def sample_nan(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """NaN logits among ordinary ones"""
    logits, labels = sample_ordinary(rng, shape, dtype)
    return np.where(rng.random(shape) < 0.02, np.nan, logits), labels


def sample_masked(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """some negatives masked out with a logit of −inf"""
    logits, labels = sample_ordinary(rng, shape, dtype)
    return np.where((labels == 0) & (rng.random(shape) < 0.2), -np.inf, logits), labels


def sample_strided(rng: Generator, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """ordinary logits and labels in transposed memory"""
    return sample_ordinary(rng, shape, dtype)


FAMILIES: dict[str, Callable[[Generator, Shape, str], tuple[Array, Array]]] = {
    family.__name__.removeprefix("sample_").replace("_", "-"): family
    for family in (
        sample_ordinary, sample_mixup, sample_detector, sample_trained,
        sample_saturated, sample_zeros, sample_ramp, sample_sweep,
        sample_non_finite, sample_nan, sample_masked, sample_strided,
    )
}  # fmt: skip

# For each kind of weight: the argument that receives it, and its shape given the logits' shape.
WEIGHTS: dict[str, tuple[str, Callable[[Shape], Shape]]] = {
    "class": ("weight", lambda shape: shape[-1:]),
    "row": ("weight", lambda shape: (*shape[:-1], 1)),
    "element": ("weight", lambda shape: shape),
    "positive": ("pos_weight", lambda shape: shape[-1:]),
}


def _get_block_shape(case: Case) -> Shape:
    def find_divisor(length: int, minimum: int) -> int:
        return next(d for d in range(min(length, minimum), length + 1) if length % d == 0)

    if count_elements(case) <= MAX_BLOCK_ELEMENTS:
        return case.shape
    *rows, classes = (find_divisor(length, 128) for length in case.shape)
    if case.loss == SIGLIP.name:  # square, so that the diagonal runs through whole blocks
        return (classes, classes)

    def keep_class_axis(block: list[int]) -> Shape:
        if case.label_form:  # a row's few positives are spread over all of its classes
            block[case.class_axis] = case.shape[case.class_axis]
        return tuple(block)

    if math.prod(keep_class_axis([*rows, classes])) > MAX_REFERENCE_ELEMENTS:
        rows = [find_divisor(length, 2) for length in case.shape[:-1]]
    return keep_class_axis([*rows, classes])


def get_output_shape(case: Case, shape: Shape) -> Shape:
    if case.reduction != "none":
        return ()
    if case.is_segmentation:
        return tuple(size for axis, size in enumerate(shape) if axis not in case.overlap_axes)
    return shape[:-1] if ALL_LOSSES[case.loss].reduces_rows else shape


def generate_inputs(case: Case, options: Options) -> Inputs:
    """Return seeded inputs that are identical for every implementation, framework and device."""
    rng = np.random.default_rng(
        [options.seed, zlib.crc32(case.family.encode()), count_elements(case)]
    )
    weights: dict[str, Array | None] = {"weight": None, "pos_weight": None}
    if case.family == "data":
        assert options.data is not None
        batch = data.load_batch(options.data)
        shape, logits, labels = case.shape, batch.logits, batch.labels
        if case.weights:
            weights = {"weight": batch.weight, "pos_weight": batch.pos_weight}
    else:
        shape = _get_block_shape(case)
        logits, labels = FAMILIES[case.family](rng, shape, case.dtype)
        if case.label_form:
            labels = compact.sample_sparse_labels(rng, case, shape)
        if case.ignored:
            labels = compact.insert_ignored_labels(rng, case, labels)
        if case.weights:
            argument, weight_shape = WEIGHTS[case.weights]
            weights[argument] = rng.uniform(0.25, 3, weight_shape(shape))
    if case.upstream == "uneven":
        grad_output = rng.uniform(-2, 2, get_output_shape(case, shape))
    else:
        grad_output = np.full(get_output_shape(case, shape), GRAD_OUTPUT_VALUES[case.upstream])
    head = None
    if case.loss == SIGLIP.name:
        head, labels = sample_siglip_head(rng, case, shape[0]), np.eye(shape[0])
    elif case.is_head:
        head = sample_linear_head(rng, case, logits)
    weight, pos_weight = (
        None if w is None else round_to_dtype(w, case.dtype) for w in weights.values()
    )
    return Inputs(
        head.compute_logits("float64") if head else round_to_dtype(logits, case.dtype),
        round_to_dtype(labels, case.label_dtype or case.dtype),
        weight,
        pos_weight,
        round_to_dtype(grad_output, case.dtype),
        tuple(n // block if block else 1 for n, block in zip(case.shape, shape, strict=True)),
        round_to_dtype(rng.uniform(0.05, 0.95, shape[-1:]), case.dtype) if case.per_class else None,
        head,
    )
