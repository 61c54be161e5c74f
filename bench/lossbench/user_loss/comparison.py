"""Decide whether two results differ by more than rounding. docs/ports.md states the rule."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ..errors import Cause, Failure
from ..results.user import Count, Factor, Family
from ..spec.arrays import Array, get_finfo
from ..spec.bounds import PAIR_TOLERANCES
from ..spec.calls import get_class_axis
from .batches import Batch
from .execution import Result
from .proxy import LossProxy, Outcome, is_finite

MAX_ORDINARY_ROUNDING = 0.05  # a larger gap on moderate logits is not tested for rounding
MAX_ELEMENTWISE_SIZE = 5000  # beyond it, gradients are compared in the 1-norm
_LABEL_COUNTS = (Count.POSITIVES, Count.KEPT)

type SideName = Literal["old", "new"]
type Mismatch = Literal["failure", "shape", "value", "gradient"]


def count_batch(batch: Batch, count: Count | None) -> float:
    class_count = batch.shape[get_class_axis(len(batch.shape))] if batch.shape else 1
    labels = batch.inputs.get("y", np.ones(1)).astype("float64")
    is_kept = (labels >= 0) & (labels != 255)
    return {
        None: 1.0,
        Count.ELEMENTS: batch.size,
        Count.CLASSES: class_count,
        Count.ROWS: batch.size / class_count,
        Count.SAMPLES: batch.shape[0] if batch.shape else 1,
        Count.POSITIVES: max(float(labels[is_kept].clip(max=1).sum()), 1.0),
        Count.KEPT: max(float(is_kept.mean()) * batch.size, 1.0),
    }[count]


def may_saturate(batch: Batch) -> bool:
    """Whether a probability may be so near 1 that rounding changes the result by any amount."""
    if batch.family is Family.EXAMPLE:
        is_probability = batch.x.min() >= 0 and batch.x.max() <= 1
        return bool(batch.x.max() > 0.9997 if is_probability else abs(batch.x).max() > 8)
    return batch.family is Family.LARGE_LOGITS


def evaluate_factor(factor: Factor, batch: Batch) -> float:
    ratio = count_batch(batch, factor.numerator) / count_batch(batch, factor.denominator)
    return factor.constant * ratio


def compute_relative_gap(a: Array, b: Array) -> float:
    """Return the largest difference, relative to the largest magnitude."""
    largest = max(abs(a).max(initial=0), abs(b).max(initial=0))
    return float(abs(a.ravel() - b.ravel()).max() / largest) if largest else 0.0


def list_quantities(result: Result) -> Iterator[tuple[str | None, Array]]:
    """Yield the value under the key None, and each gradient under its input's name."""
    yield None, result.value.ravel()
    yield from ((name, array.ravel()) for name, array in sorted(result.gradients.items()))


class BatchComparison(NamedTuple):
    batch: Batch
    dtype: str
    old: Outcome
    new: Outcome
    mismatches: frozenset[Mismatch] = frozenset()
    gap: float = 0.0  # the largest relative difference among the quantities that mismatch
    wrt: str | None = None  # the input whose gradient mismatches
    rounding_gap: float = 0.0  # the same among those that only rounding separates

    @property
    def is_compared(self) -> bool:
        """Whether both sides gave finite numbers. Two NaNs are not agreement."""
        return is_finite(self.old) and is_finite(self.new) and "shape" not in self.mismatches

    @property
    def agrees(self) -> bool:
        return self.is_compared and not self.mismatches

    @property
    def is_significant(self) -> bool:
        """Whether it makes the losses different. A loss need not accept three axes."""
        family = self.batch.family
        is_optional = family is Family.THREE_AXES and not self.is_compared
        return bool(self.mismatches) and family is not Family.EXTREME_LOGITS and not is_optional

    @property
    def results(self) -> tuple[Result, Result]:
        assert isinstance(self.old, Result) and isinstance(self.new, Result)
        return self.old, self.new


@dataclass(frozen=True, eq=False)
class LossPair:
    old: LossProxy
    new: LossProxy
    dtypes: tuple[str, ...] = ("float32",)  # the most precise first
    factor: Factor | None = None  # by which new is known to exceed old; it is divided out
    rtol: float = 0.0  # raises the relative tolerance

    @property
    def sides(self) -> dict[SideName, LossProxy]:
        return {"old": self.old, "new": self.new}

    def with_sides(self, sides: Mapping[SideName, LossProxy]) -> "LossPair":
        return replace(self, old=sides.get("old", self.old), new=sides.get("new", self.new))

    def get_scale(self, batch: Batch, old: Result, new: Result) -> float:
        """Return the known ratio of new to old on `batch`."""
        if self.factor is None:
            return 1.0
        counts = {self.factor.numerator, self.factor.denominator}
        counts_labels = counts & {*_LABEL_COUNTS} and "y" in batch.inputs
        is_ambiguous = counts_labels and not (np.isin(batch.y, (0, 1)).all() and batch.y.any())
        has_count = self.factor.numerator or self.factor.denominator
        if is_ambiguous or (has_count and batch.family is Family.THREE_AXES):
            # There are many ways to count rows in three axes, or soft and ignored positives.
            totals = old.value.sum(), new.value.sum()
            return float(totals[1] / totals[0]) if all(totals) else 1.0
        return evaluate_factor(self.factor, batch)

    def _get_units(self, batch: Batch, dtype: str) -> dict[str | None, float]:
        """Return the mean magnitude of each of old's quantities on an ordinary batch."""
        outcome = self.old.evaluate(batch.origin or batch, dtype)
        if isinstance(outcome, Failure):
            return {}
        means = {name: abs(a).sum() / max(a.size, 1) for name, a in list_quantities(outcome)}
        return {name: float(mean) for name, mean in means.items() if np.isfinite(mean)}

    def _estimate_rounding(
        self, side: LossProxy, batch: Batch, dtype: str, name: str | None
    ) -> Array:
        """Return how far a few ulp in each of its intermediates move a quantity of `side`."""
        result = side.evaluate(batch, dtype)
        assert isinstance(result, Result)
        reference = dict(list_quantities(result))[name]
        error = np.zeros(reference.shape)
        for perturbed in side.evaluate_perturbed(batch, dtype):
            if (values := dict(list_quantities(perturbed))[name]).shape == reference.shape:
                error = np.maximum(error, np.nan_to_num(abs(values - reference), nan=np.inf))
        # In a few elements the perturbations cancel by chance.
        return np.asarray(error + np.quantile(error, 0.75, method="lower"))

    def compare(self, batch: Batch, dtype: str, max_rounding: float = np.inf) -> BatchComparison:
        """Compare on `batch`. A gap above `max_rounding` is a mismatch without further test."""
        old, new = self.old.evaluate(batch, dtype), self.new.evaluate(batch, dtype)
        comparison = BatchComparison(batch, dtype, old, new)
        if is_finite(old) != is_finite(new):
            return comparison._replace(mismatches=frozenset({"failure"}))
        if isinstance(old, Failure) or isinstance(new, Failure):
            return comparison
        if old.value.size != new.value.size:
            return comparison._replace(mismatches=frozenset({"shape"}))
        if not may_saturate(batch):
            is_extreme = batch.family is Family.EXTREME_LOGITS
            max_rounding = min(max_rounding, 0 if is_extreme else MAX_ORDINARY_ROUNDING)
        scale, units = self.get_scale(batch, old, new), self._get_units(batch, dtype)
        relative, absolute = (max(each, self.rtol) for each in PAIR_TOLERANCES[dtype])
        for (name, a), (_, b) in zip(list_quantities(old), list_quantities(new), strict=True):
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                continue
            b = b / scale
            # A sum that adds its terms one by one has this relative error at worst.
            is_sum = a.size < batch.size and dtype in ("float32", "float64")
            summation = batch.size * float(get_finfo(dtype).eps) / 4 * is_sum
            tolerance = (relative + summation) * np.maximum(abs(a), abs(b))
            tolerance += absolute * units.get(name, 0.0)
            if not _is_above_tolerance(a, b, tolerance):
                continue
            gap = compute_relative_gap(a, b)
            if gap <= max_rounding:
                tolerance += self._estimate_rounding(self.old, batch, dtype, name)
                tolerance += self._estimate_rounding(self.new, batch, dtype, name) / abs(scale)
                if not _is_above_tolerance(a, b, tolerance):
                    comparison = comparison._replace(rounding_gap=max(gap, comparison.rounding_gap))
                    continue
            comparison = comparison._replace(
                mismatches=comparison.mismatches | {"gradient" if name else "value"},
                gap=max(gap, comparison.gap),
                wrt=comparison.wrt or name,
            )
        return comparison

    def compare_all(self, batches: Sequence[Batch]) -> list[BatchComparison]:
        """Compare on each batch, in each dtype until one mismatches. Stop at a crash or a hang."""
        comparisons, confirmed_gap = [], np.inf
        shape_counts = Counter(batch.shape for batch in batches)
        for batch in sorted(batches, key=lambda batch: batch.family is Family.EXTREME_LOGITS):
            is_saturating = may_saturate(batch)
            # JAX compiles once per shape and dtype, so a rare shape gets only one dtype.
            is_rare = shape_counts[batch.shape] < 4 and batch.family is not Family.EXAMPLE
            dtypes = self.dtypes[:1] if is_rare else self.dtypes
            for dtype in ("float32",) if batch.family is Family.LARGE_BATCH else dtypes:
                # Once a gap has proved real, one of its size needs no test for rounding.
                limit = confirmed_gap / 10 if dtype == self.dtypes[0] else np.inf
                comparison = self.compare(batch, dtype, np.inf if is_saturating else limit)
                comparisons.append(comparison)
                if comparison.mismatches:
                    break
            if comparison.gap and batch.family is Family.ORDINARY and confirmed_gap == np.inf:
                confirmed_gap = comparison.gap
            outcomes = (comparison.old, comparison.new)
            if any(isinstance(o, Failure) and o.cause is not Cause.EXCEPTION for o in outcomes):
                break
        return comparisons

    def fit_factor(self, comparisons: Sequence[BatchComparison]) -> Factor | None:
        """Return the factor, other than 1, that makes the values agree in all `comparisons`."""
        usable = [each for each in comparisons if each.is_compared]
        totals = [(c.batch, c.results[0].value.sum(), c.results[1].value.sum()) for c in usable]
        ratios = [(batch, new / old) for batch, old, new in totals if old and new]
        if len(ratios) < 2 or self.factor:
            return None
        counts: list[Count | None] = [None, *Count]
        candidates = []
        for numerator, denominator in [(None, None), *itertools.permutations(counts, 2)]:
            unit = Factor(1.0, numerator, denominator)
            constants = [ratio / evaluate_factor(unit, batch) for batch, ratio in ratios]
            constant = float(np.median(constants))
            # An epsilon also gives a ratio near 1, but not a steady one.
            tolerance = 1e-4 if numerator or denominator else min(1e-4, abs(constant - 1) / 50)
            if np.allclose(constants, constant, tolerance, 0):
                is_one = math.isclose(constant, 1, rel_tol=1e-4) and numerator != denominator
                candidates.append(replace(unit, constant=1.0 if is_one else constant))

        def count_terms(factor: Factor) -> int:
            return bool(factor.numerator) + bool(factor.denominator) + 2 * (factor.constant != 1)

        for factor in sorted(candidates, key=count_terms)[:1]:
            scaled = replace(self, factor=factor)
            if not any("value" in scaled.compare(c.batch, c.dtype).mismatches for c in usable):
                return factor
        return None


def _is_above_tolerance(a: Array, b: Array, tolerance: Array) -> bool:
    if a.size > MAX_ELEMENTWISE_SIZE:  # near-ties in a sort exchange a few elements' gradients
        return bool(abs(a - b).sum() > tolerance.sum() + 1e-4 * abs(a).sum())
    return bool((abs(a - b) > tolerance).any())
