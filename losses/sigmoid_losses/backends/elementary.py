"""Lower exponentials, logarithms and powers to plain arithmetic, for the kernels.

The C library's functions do not vectorize, and a GPU has no log1p instruction. Each function has a
cheap form that is valid on a narrow range, and a general form built from it. The narrow form is
used only where `infer_range` proves that it is valid.
"""

import math
from collections.abc import Sequence

from ..dtypes import overflow_to_infinity
from ..ir.expression import Expression, as_expression, make_node
from ..ir.lowering import fuse_multiply_adds, remove_annotations
from ..ir.primitives import clamp, equal, where
from ..ir.ranges import TINY_BOUND, Range, infer_range
from ..ir.traversal import evaluate_graph, rebuild_node
from .formats import FORMATS

LN2 = math.log(2)
NORMAL_LIMIT = 1 / TINY_BOUND  # up to here, a number and its reciprocal are both normal
EXP_NARROW_LOW, EXP_NARROW_HIGH = -(2.0**125), 87.0
EXP_UNDERFLOW = -1000.0  # its exponential is 0 in every dtype
SUBNORMAL_SHIFT = 64  # multiplying by this power of two makes any subnormal number normal


def evaluate_polynomial(coefficients: Sequence[float], x: Expression) -> Expression:
    """Horner's scheme, with the highest power first."""
    result = as_expression(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result


class ElementaryFunctions:
    """Portable implementations. The CUDA back end overrides the narrow forms for float32."""

    def __init__(self, precision: str) -> None:
        self.format = FORMATS[precision]

    def lower_graph(self, outputs: Sequence[Expression]) -> tuple[Expression, ...]:
        """Return `outputs` in instructions that the code generators emit directly."""
        return fuse_multiply_adds(remove_annotations(evaluate_graph(outputs, self._lower_node)))

    def _lower_node(self, node: Expression, operands: list[Expression]) -> Expression:
        ranges = [infer_range(each) for each in node.operands]
        match node.operation, operands:
            case "tiny", _:
                return as_expression(self.format.tiny)
            case "constant", _:
                return as_expression(overflow_to_infinity(node.value, self.format.dtype))
            case "exp", [z]:
                return self._lower_exp(z, ranges[0])
            case "expm1", [z]:
                series = evaluate_polynomial(self.format.exp_series, z) * z
                return where(abs(z) < LN2 / 2, series, self._lower_exp(z, ranges[0]) - 1.0)
            case "log1p", [t] if ranges[0].is_within(0.0, 1.0):
                return self.compute_log1p_unit(t)
            case "log1p", [t] if ranges[0].is_within(0.0, NORMAL_LIMIT):
                return self.compute_log1p_nonnegative(t)
            case "log1p", [t]:
                return self._lower_log(1.0 + t, t)
            case "log", [x]:
                is_subnormal = x < self.format.tiny
                scaled = where(is_subnormal, x * 2.0**SUBNORMAL_SHIFT, x)
                shift = where(is_subnormal, SUBNORMAL_SHIFT * LN2, 0.0)
                return self._lower_log(scaled, scaled - 1.0) - shift
            case "power", [base, exponent]:
                return self._lower_power(base, exponent, *ranges)
            case "divide", [a, b] if ranges[1].is_within(TINY_BOUND, NORMAL_LIMIT):
                return self.divide_by_normal(a, b)
            case "sqrt", [x]:
                return self.sqrt(x)
        return rebuild_node(node, operands)

    # The general forms.

    def _lower_exp(self, z: Expression, z_range: Range) -> Expression:
        if z_range.high <= EXP_NARROW_HIGH:
            return self.compute_exp_narrow(z, z_range.low >= EXP_NARROW_LOW)
        # Squaring overflows and underflows exactly where the result does.
        root = self.compute_exp_narrow(clamp(0.5 * z, None, -math.log(self.format.tiny) - 1), False)
        return root * root

    def _lower_log(self, x: Expression, x_minus_one: Expression) -> Expression:
        """log x = ±log1p(|x − 1| / min(x, 1)), which keeps its relative accuracy near x = 1."""
        ratio = self.divide_by_normal(abs(x_minus_one), where(x < 1.0, x, 1.0))
        magnitude = where(ratio < math.inf, self.compute_log1p_nonnegative(ratio), ratio)
        return where(x < 0.0, math.nan, where(x_minus_one < 0.0, -magnitude, magnitude))

    def _lower_power(
        self, base: Expression, exponent: Expression, base_range: Range, exponent_range: Range
    ) -> Expression:
        """A subnormal base counts as 0."""
        magnitude = base if base_range.low >= 0 else abs(base)
        is_zero = equal(exponent, 0.0)
        at_zero = where(is_zero, 1.0, 0.0)
        if exponent_range.low < 0:
            at_zero = where(exponent < 0.0, math.inf, at_zero)
        result = where(
            magnitude >= self.format.tiny,
            self.compute_power_normal(magnitude, exponent),
            where(magnitude >= 0.0, at_zero, math.nan),
        )
        if not base_range.is_within(-NORMAL_LIMIT, NORMAL_LIMIT):
            at_infinity = where(is_zero, 1.0, where(exponent < 0.0, 0.0, math.inf))
            result = where(magnitude >= math.inf, at_infinity, result)
        if base_range.low >= 0:
            return result
        sign = where(
            self._is_integer(0.5 * exponent), 1.0, where(self._is_integer(exponent), -1.0, math.nan)
        )
        return result * where(base < 0.0, sign, 1.0)

    def _is_integer(self, x: Expression) -> Expression:
        shift, magnitude = 2.0**self.format.mantissa_bits, abs(x)
        if x.constant is not None:
            return as_expression(x.value.is_integer())
        return (magnitude >= shift) | equal(magnitude + shift - shift, magnitude)

    # The narrow forms.

    def compute_exp_narrow(self, z: Expression, is_bounded_below: bool) -> Expression:
        """eᶻ where it does not overflow: with z = k·ln 2 + r, it is 2ᵏ·eʳ."""
        ln2_high, ln2_low = self.format.ln2_parts
        shifted = z * (1 / LN2) + self.format.rounder
        k = shifted - self.format.rounder
        r = z - k * ln2_high - k * ln2_low
        series = evaluate_polynomial((*self.format.exp_series, 1), r)
        result = series * make_node("shift_to_exponent", shifted)
        return where(z < math.log(self.format.tiny), 0.0, result)

    def compute_log1p_unit(self, t: Expression) -> Expression:
        """log(1 + t) for t in [0, 1]."""
        return evaluate_polynomial(self.format.log_series, t) * t

    def compute_log1p_nonnegative(self, t: Expression) -> Expression:
        """log(1 + t) for a finite t ≥ 0."""
        k, m = self.split_float(1.0 + t)
        return where(t < 1.0, 0.0, k) * LN2 + self.compute_log1p_unit(where(t < 1.0, t, m - 1.0))

    def compute_power_normal(self, base: Expression, exponent: Expression) -> Expression:
        """base^exponent for a positive, normal, finite base."""
        k, m = self.split_float(base)
        z = exponent * (k * LN2 + self.compute_log1p_unit(m - 1.0))
        overflows = z > (self.format.bias + 0.5) * LN2
        return where(overflows, math.inf, self.compute_exp_narrow(z, False))

    def divide_by_normal(self, a: Expression, b: Expression) -> Expression:
        """a / b, where b and 1 / b are normal numbers."""
        return a / b

    def sqrt(self, x: Expression) -> Expression:
        return make_node("sqrt", x)

    def split_float(self, x: Expression) -> tuple[Expression, Expression]:
        """Return k, and m in [1, 2), such that a positive, normal `x` is 2ᵏ·m."""
        return make_node("exponent_field", x) - self.format.rounder, make_node("significand", x)
