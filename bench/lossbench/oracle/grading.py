"""Measure a result's error against the reference, in eps, and grade it (see docs/accuracy.md)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..results.records import Grade
from ..spec.arrays import Array, Shape, get_finfo
from ..spec.bounds import (
    CLOSE_TOLERANCES,
    HALF_BOUND,
    MAX_MODERATE_LOGIT,
    REDUCTION_BOUND,
    get_compute_dtype,
    get_error_amplification,
    get_error_bound,
    get_fused_bound,
    get_underflow_gain,
)
from ..spec.cases import Case, Quantity
from ..spec.catalog import LOSSES
from ..spec.implementations import COMPOSED, Implementation
from ..spec.inputs import Inputs
from ..spec.labels import is_ignored
from . import forms, reference

DIGITS_LOST = 1024  # eps


class Output(NamedTuple):
    values: Array
    dtype: str  # as the implementation returned it


class Expected(NamedTuple):
    exact: Array
    scale: Array
    bounded: Array  # the scale times the fused bound
    floor: Array  # smaller absolute errors count as 0
    unit: Array  # what `atol` is multiplied by
    moderate: Array
    reduced: bool
    slack: Array  # subtracted from the absolute error
    allowance: Array = np.zeros(())  # an absolute error that is added to the bound


def combine_expected(*terms: tuple[float | Array, Expected]) -> Expected:
    """Return the `Expected` of Σ coefficient·term, for coefficients that are not negative."""
    sums: dict[str, Any] = {
        name: np.asarray(sum(coefficient * getattr(term, name) for coefficient, term in terms))
        for name in ("exact", "scale", "bounded", "floor", "unit", "slack", "allowance")
    }
    return terms[0][1]._replace(**sums)


@dataclass(frozen=True)
class GradeResult:
    """Per-element errors and grades for one block."""

    actual: Array
    exact: Array
    errors: Array
    severities: Array  # 0 within the bound, otherwise 1 + the index in SYMPTOMS
    wrong: Array
    moderate: Array

    @property
    def error(self) -> float:
        return float(self.errors.max(initial=0))

    @property
    def severity(self) -> int:
        return int(self.severities.max(initial=0))

    @property
    def worst_element(self) -> tuple[float, float]:
        """The actual and exact values of the element with the most severe symptom."""
        index = int(np.argmax(self.severities))
        return float(self.actual.flat[index]), float(self.exact.flat[index])

    @property
    def grade(self) -> Grade:
        return "wrong" if self.wrong.any() else "close" if self.severity else "within bound"


def _evaluate_reference(
    case: Case, inputs: Inputs, w: Array, v: Array
) -> reference.ElementwiseReference:
    extended = get_compute_dtype(case) == "float64"
    if case.implementation.form:  # a user's loss is graded against its fitted formula
        return forms.evaluate_case(case, inputs, extended)
    parameters: dict[str, Any] = dict(case.parameters)
    if case.per_class:
        parameters[case.per_class] = inputs.per_class
    return reference.evaluate_loss(
        case.loss, inputs.logits, inputs.labels, w, v, parameters, extended,
        case.ignore_index, case.label_smoothing or 0.0,
    )  # fmt: skip


def _count_kept_labels(case: Case, inputs: Inputs) -> int:
    """Return the divisor of `mean`: 1 if all labels are ignored, and 0 for an empty input."""
    kept = np.count_nonzero(~is_ignored(inputs.labels, case.ignore_index)) * math.prod(inputs.tiles)
    return max(int(kept), min(inputs.labels.size, 1))


def compute_expected(case: Case, inputs: Inputs) -> dict[Quantity, Expected]:
    """Return the reference value and error scales by quantity, for an elementwise loss's block."""
    loss, x = LOSSES[case.loss], inputs.logits
    w, v = (np.ones(()) if a is None else a for a in (inputs.weight, inputs.pos_weight))
    exact = _evaluate_reference(case, inputs, w, v)
    tiny, B = float(get_finfo(get_compute_dtype(case)).tiny), exact.cross_entropy
    bound = get_fused_bound(case, x)
    moderate = np.asarray(abs(x) <= MAX_MODERATE_LOGIT)
    axes = None if case.reduction != "none" else -1 if loss.reduces_rows else ()
    one, count = B.dtype.type(1), _count_kept_labels(case, inputs)

    with np.errstate(all="ignore"):
        floor = (
            2 * get_error_amplification(case) * tiny * np.where(np.isfinite(B), np.maximum(B, 1), 1)
        )
        floor = floor * np.maximum(abs(w), 1) * np.maximum(v, 1)
        unit = np.broadcast_to(abs(w), x.shape)
        if case.implementation.form:
            unit = unit * forms.compute_scale(case, inputs)
        reduction_factor = one / (
            count if case.reduction == "mean" else case.shape[-1] if loss.reduces_rows else 1
        )
        copies = math.prod(inputs.tiles if axes is None else inputs.tiles[-1:] if axes else ())

        def reduce_block(values: Array) -> Array:
            return np.asarray(np.sum(values, axes) * (reduction_factor * copies))

        value, scale, slack = exact.value
        expected: dict[Quantity, Expected] = {
            "value": Expected(
                exact=reduce_block(value),
                scale=reduce_block(scale),
                bounded=reduce_block(scale * bound),
                floor=reduce_block(floor),
                unit=reduce_block(unit),
                moderate=np.asarray(np.all(moderate, axes)),
                reduced=axes != (),
                slack=reduce_block(slack),
            )
        }
        grad_output = inputs.upstream[..., None] if axes == -1 else inputs.upstream
        factor, floor = grad_output * reduction_factor, floor * np.maximum(abs(grad_output), 1)
        floor = np.maximum(floor, tiny * get_underflow_gain(case) * abs(w * factor))
        derivatives: dict[Quantity, reference.ReferenceValue] = {
            "gradient": exact.gradient,
            "label gradient": exact.label_gradient,
        }
        for name, (derivative, scale, slack) in derivatives.items():
            scale = scale * abs(factor)
            expected[name] = Expected(
                derivative * factor,
                scale,
                scale * bound,
                floor,
                unit * abs(factor),
                moderate,
                False,
                reference.multiply_zero_safe(slack, abs(factor)),
            )
        if case.direction == "weights":
            value, scale, slack = _evaluate_reference(case, inputs, np.ones(()), v).value

            def reduce_to_weight(terms: Array, multiplier: Array) -> Array:
                return _sum_to_shape(
                    w.shape, reference.multiply_zero_safe(terms, multiplier), inputs.tiles
                )

            magnitude = abs(factor)
            expected["weight gradient"] = Expected(
                exact=reduce_to_weight(value, factor),
                scale=reduce_to_weight(scale, magnitude),
                bounded=reduce_to_weight(scale * bound, magnitude),
                floor=reduce_to_weight(floor, np.ones(())),
                unit=reduce_to_weight(np.ones_like(x), magnitude),
                moderate=_sum_to_shape(w.shape, ~moderate, inputs.tiles) == 0,
                reduced=w.shape != case.shape,
                slack=reduce_to_weight(slack, magnitude),
            )
    return expected


def _sum_to_shape(shape: Shape, block: Array, tiles: Shape) -> Array:
    """Sum the tiled `block` over the axes along which an input of `shape` broadcasts."""
    padded = (1,) * (block.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
    return np.reshape(block.sum(axes) * math.prod(tiles[axis] for axis in axes), shape)


def get_grading_dtype(case: Case, returned: str) -> str:
    """Return `returned`, limited to between the logits' dtype and the compute dtype."""
    if returned not in CLOSE_TOLERANCES or case.dtype == "float64":
        return case.dtype
    return "float64" if returned == get_compute_dtype(case) == "float64" else "float32"


def get_close_tolerances(dtype: str) -> tuple[float, float]:
    """Return the rtol and atol of the grade "close"."""
    return CLOSE_TOLERANCES.get(dtype) or (
        4 * float(get_finfo(dtype).eps),
        4 * float(get_finfo(dtype).eps),
    )


def _get_close_tolerance(expected: Expected, dtype: str) -> Any:
    rtol, atol = get_close_tolerances(dtype)
    return rtol * expected.scale + atol * expected.unit


def _get_error_floor(expected: Expected, dtype: str) -> Any:
    smallest = float(get_finfo(dtype).smallest_subnormal) if dtype == "float16" else 0.0
    return np.maximum(expected.floor, smallest)


def _get_allowed_error(
    expected: Expected, dtype: str, implementation: Implementation, half_bound: float = HALF_BOUND
) -> Any:
    bounded = get_error_bound(expected.bounded, expected.scale, dtype, implementation, half_bound)
    if expected.reduced:
        bounded = bounded + REDUCTION_BOUND[dtype] * expected.scale
    return bounded * float(get_finfo(dtype).eps) + expected.allowance


def get_max_close_error(expected: Expected, dtype: str) -> Any:
    """Return the largest absolute error that is not graded "wrong"."""
    margins = (
        _get_close_tolerance(expected, dtype),
        _get_error_floor(expected, dtype),
        _get_allowed_error(expected, dtype, COMPOSED),
    )
    return np.max(margins, axis=0) + expected.slack


def grade_output(
    case: Case, output: Output, expected: Expected, half_bound: float = HALF_BOUND
) -> GradeResult:
    dtype = get_grading_dtype(case, output.dtype)
    eps, largest = float(get_finfo(dtype).eps), float(get_finfo(dtype).max)
    exact, scale = expected.exact, expected.scale
    actual = _select_worst_repeat(output.values, exact)
    with np.errstate(all="ignore"):
        allowed = _get_allowed_error(expected, dtype, case.implementation, half_bound)
        distance = np.maximum(abs(actual - exact) - expected.slack, 0)
        overflows = np.isinf(actual) & (np.sign(actual) * exact + allowed >= largest)
        is_equal = (actual == exact) | (np.isnan(actual) & np.isnan(exact))
        is_correct = is_equal | overflows | (distance < _get_error_floor(expected, dtype))
        is_non_finite = ~is_correct & ~(np.isfinite(actual) & np.isfinite(exact))
        errors = np.where(is_correct, 0, np.where(is_non_finite, np.inf, distance / (eps * scale)))
        is_out_of_bounds = is_non_finite | (~is_correct & (distance > allowed))
        wrong = is_non_finite | (
            is_out_of_bounds & (distance > _get_close_tolerance(expected, dtype))
        )
        symptoms = [
            is_non_finite & ~np.isfinite(actual),
            wrong,
            errors * eps >= 0.5,
            errors > DIGITS_LOST,
        ]
        severities = np.select(symptoms, [5, 4, 3, 2], 1) * is_out_of_bounds
        return GradeResult(
            actual, exact, errors.astype("float64"), severities, wrong, expected.moderate
        )


def _select_worst_repeat(values: Array, exact: Array) -> Array:
    """For each element of the block, return the repeat in `values` farthest from `exact`."""
    if values.shape == exact.shape:
        return values.astype("float64")
    split = [
        n
        for full, block in zip(values.shape, exact.shape, strict=True)
        for n in (full // block, block)
    ]
    low = high = values.reshape(split)
    for axis in range(exact.ndim):
        low, high = low.min(axis), high.max(axis)
    with np.errstate(invalid="ignore"):
        return np.where(abs(high - exact) > abs(low - exact), high, low).astype("float64")
