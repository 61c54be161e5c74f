"""Build the graph of a call: the loss's formula, plus the rules that all losses share.

Those rules are the weight, label smoothing, ignored labels, invalid labels and infinite logits. The
last three cost as much as computing exp(−|x|), so a graph is built for an `EdgeCaseLevel`, and a
back end evaluates the lowest level that is correct: a kernel *escalates* a SIMD vector or a tile to
the next level if any of its elements needs it. Log-sigmoid has no labels, and so no label rules.
"""

import math
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ..dtypes import round_mantissa
from ..ir.autodiff import differentiate_graph
from ..ir.expression import FALSE, ONE, Expression, as_expression, make_node
from ..ir.functions import as_number
from ..ir.primitives import assume_range, clamp, detach, equal, make_probability, where
from ..ir.stability import stabilize_graph
from ..ir.tracing import TracedValue, enable_gradients, get_expression
from ..ir.traversal import substitute_nodes
from .loss import FIRST_LOSS_PARAMETER, LABEL_SMOOTHING, LABELS, LOGITS, POS_WEIGHT, WEIGHT
from .signature import IGNORED_ROW_LABEL, GraphSignature

EXTREME_LOGIT = 2.0**64  # from this magnitude on, a logit needs `EdgeCaseLevel.ALL`
LIMIT_PROBE = 2.0**32  # the logit at which a custom formula is evaluated instead of at infinity
MIN_GROWTH_RATE = 2.0**-20  # f diverges if d log|f| / d log|x| exceeds this at the probe


class EdgeCaseLevel(IntEnum):
    """What a graph handles besides ordinary elements. Each level includes those below it."""

    NONE = 0
    IGNORED = 1  # ignored labels
    INVALID = 2  # labels and tensor parameters that are out of range
    ALL = 3  # extreme logits


class LossGraph(NamedTuple):
    values: tuple[Expression, ...]  # one for each output of the loss
    derivatives: tuple[Expression, ...]  # of each value, with respect to the requested input
    is_ignored: Expression = FALSE
    is_invalid: Expression = FALSE  # where it is true, the values and derivatives are NaN


def build_escalation_condition(signature: GraphSignature, level: EdgeCaseLevel) -> Expression:
    """Return a condition that is true for each element that needs more than `level`.

    `level` is NONE or IGNORED. A NaN logit needs no handling: it propagates at every level.
    """
    is_extreme = abs(signature.get_input(LOGITS)) >= EXTREME_LOGIT
    if not signature.loss.has_labels:
        return is_extreme
    # A kernel tests the bits, so this is also true for NaN and for −0.
    is_unusual = make_node("outside_unit_interval", signature.get_input(LABELS))
    if level == EdgeCaseLevel.IGNORED:
        is_unusual &= ~_is_ignored(signature)
    elif 0 <= signature.ignore_index <= 1:
        is_unusual |= _is_ignored(signature)
    return is_extreme | (is_unusual | _has_invalid_parameter(signature))


@cache
def build_graph(
    signature: GraphSignature, level: EdgeCaseLevel, wrt_index: int = LOGITS,
    for_autograd: bool = False,
) -> LossGraph:  # fmt: skip
    """Return the values, and their derivatives with respect to input `wrt_index`.

    With `for_autograd` the framework will differentiate the result, so the inputs of an ignored
    element are masked too: otherwise a NaN there would flow back into the gradient.
    """
    logit = x = signature.get_input(LOGITS)
    formula, slopes = _trace_formula(signature)
    weight, is_ignored, is_invalid = ONE, FALSE, FALSE
    replacements = {}
    if signature.loss.has_labels:
        weight = signature.get_input(WEIGHT)
        if level >= EdgeCaseLevel.IGNORED:
            is_ignored = _is_ignored(signature)
        if level >= EdgeCaseLevel.INVALID:
            replacements[signature.get_input(LABELS)], is_invalid = _validate_label(signature)
    if for_autograd:
        x, weight = (
            where(is_ignored, 0.0, x),
            weight if weight is ONE else where(is_ignored, 0.0, weight),
        )
    # A factor, so that it makes the derivatives NaN too, also under the framework's autograd.
    weight = weight * where(is_invalid, math.nan, 1.0)

    def evaluate_at(outputs: tuple[Expression, ...], point: Expression) -> tuple[Expression, ...]:
        return tuple(
            weight * each for each in substitute_nodes(outputs, replacements | {logit: point})
        )

    if level < EdgeCaseLevel.ALL:
        point = assume_range(x, -EXTREME_LOGIT, EXTREME_LOGIT)
        values = evaluate_at(formula, point)
    else:
        is_linear = signature.loss.is_asymptotically_linear
        threshold, probe = (EXTREME_LOGIT, EXTREME_LOGIT) if is_linear else (math.inf, LIMIT_PROBE)
        is_extreme, end = abs(x) >= threshold, where(x < 0.0, -probe, probe)
        point = assume_range(where(is_extreme, end, x), -threshold, threshold)
        # With a constant logit, most of the formula folds away.
        left, right = (evaluate_at(slopes, as_expression(sign * probe)) for sign in (-1, 1))
        values = tuple(
            _extrapolate_value(value, where(x < 0.0, *end_slopes), x, is_extreme, end)
            for value, *end_slopes in zip(evaluate_at(formula, point), left, right, strict=True)
        )
    if wrt_index == LOGITS:
        derivatives = evaluate_at(slopes, point)
    else:
        derivatives = differentiate_graph(values, signature.get_input(wrt_index))
    return LossGraph(
        tuple(where(is_ignored, 0.0, each) for each in values),
        tuple(where(is_ignored, 0.0, each) for each in derivatives),
        is_ignored,
        is_invalid,
    )


@cache
def _trace_formula(
    signature: GraphSignature,
) -> tuple[tuple[Expression, ...], tuple[Expression, ...]]:
    """Return the stabilized outputs of the formula, and their derivatives by the logit."""
    loss, inputs = signature.loss, [signature.get_input(LOGITS)]
    if loss.has_labels:
        y, smoothing = signature.get_input(LABELS), signature.get_input(LABEL_SMOOTHING)
        # y and 1 − y are smoothed separately, so that both keep their relative accuracy.
        smoothed = (each * (1.0 - smoothing) + 0.5 * smoothing for each in (y, 1.0 - y))
        inputs += [make_probability(*smoothed), signature.get_input(POS_WEIGHT)]
    for index, parameter in enumerate(loss.loss_parameters, FIRST_LOSS_PARAMETER):
        value = signature.get_input(index)
        inputs.append(
            assume_range(value, parameter.low, parameter.high) if parameter.is_bounded else value
        )
    with enable_gradients():
        result = loss.formula(*map(TracedValue, inputs))
    outputs = result if loss.output_count > 1 else [result]
    values = stabilize_graph([as_number(get_expression(each)) for each in outputs])
    return values, differentiate_graph(values, signature.get_input(LOGITS))


def _extrapolate_value(
    value: Expression, slope: Expression, x: Expression, is_extreme: Expression, end: Expression
) -> Expression:
    """Extend a function from `end`, where it has `value` and `slope`, to an extreme logit `x`.

    A finite `x` is extrapolated linearly. At infinity the result is `value` if the function has
    converged, and otherwise infinite. No product of 0 and infinity arises.
    """
    is_infinite = abs(x) >= math.inf
    growth = where(value < 0.0, -end, end) * slope
    diverges = is_infinite & (growth >= MIN_GROWTH_RATE * abs(value)) & ~equal(slope, 0.0)
    # A gradient to a label or a weight comes from the finite part alone, and so stays finite.
    finite_part = where(is_extreme & ~is_infinite, x - end, 0.0) * where(
        is_extreme & ~is_infinite, slope, 0.0
    )
    infinite_part = where(diverges, x, 0.0) * detach(where(diverges, slope, 0.0))
    return value + (finite_part + infinite_part)


def _is_ignored(signature: GraphSignature) -> Expression:
    y, ignore_index = signature.get_input(LABELS), signature.ignore_index
    if signature.encoding == "indices":
        return equal(y, IGNORED_ROW_LABEL)
    if math.isnan(ignore_index):
        return ~equal(y, y)
    return equal(y, round_mantissa(ignore_index, signature.get_dtype(LABELS)))


def _has_invalid_parameter(signature: GraphSignature) -> Expression:
    """Scalars are validated before the launch; the elements of tensors are validated here."""
    is_invalid = FALSE
    for index, parameter in signature.get_bounded_tensors().items():
        value = signature.get_input(index)
        is_invalid |= ~((value >= parameter.low) & (value <= min(parameter.high, EXTREME_LOGIT)))
    return is_invalid


def _validate_label(signature: GraphSignature) -> tuple[Expression, Expression]:
    """Return the label that the formula receives, and whether the element is invalid."""
    y, tolerance = signature.get_input(LABELS), signature.label_tolerance
    is_in_range = (y >= -tolerance) & (y <= 1.0 + tolerance)
    is_inspected = ~(_is_ignored(signature) | equal(signature.get_input(WEIGHT), 0.0))
    is_invalid = (~is_in_range | _has_invalid_parameter(signature)) & is_inspected
    return where(is_in_range, clamp(y, 0.0, 1.0) if tolerance else y, 0.0), is_invalid
