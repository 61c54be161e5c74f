"""The GPU's own exp2, log2, reciprocal and square root, within the float32 error bounds.

Each is one instruction with an error of 1 or 2 ulp. The rounding of its argument would cost more
than that, so these forms compensate for it or keep the argument small.
"""

from ...dtypes import round_mantissa
from ...ir.expression import Expression, make_node
from ...ir.primitives import clamp, where
from ..elementary import EXP_UNDERFLOW, LN2, ElementaryFunctions

LN2_HIGH = round_mantissa(LN2, "float32")


class ApproximateFunctions(ElementaryFunctions):
    def compute_exp_narrow(self, z: Expression, is_bounded_below: bool) -> Expression:
        """With t = z·log₂e as rounded and r = z − t·ln 2, eᶻ = 2ᵗ·(1 + r)."""
        z = z if is_bounded_below else clamp(z, EXP_UNDERFLOW, None)
        t = z * (1 / LN2)
        r = make_node("fma", t, LN2_HIGH - LN2, make_node("fma", t, -LN2_HIGH, z))
        power = make_node("exp2", t)
        return make_node("fma", power, r, power)

    def compute_log1p_nonnegative(self, t: Expression) -> Expression:
        """From t = 1 on, the logarithm is large compared with the instruction's absolute error."""
        return where(t < 1.0, self.compute_log1p_unit(t), make_node("log2", 1.0 + t) * LN2)

    def compute_power_normal(self, base: Expression, exponent: Expression) -> Expression:
        """The error of log2 is 2⁻²² only near 1, so it is applied to the significand."""
        k, m = self.split_float(base)
        return make_node("exp2", exponent * (k + make_node("log2", m)))

    def divide_by_normal(self, a: Expression, b: Expression) -> Expression:
        return a * make_node("reciprocal", b)

    def sqrt(self, x: Expression) -> Expression:
        return make_node("approximate_sqrt", x)


def get_elementary_functions(precision: str) -> ElementaryFunctions:
    return (ApproximateFunctions if precision == "float32" else ElementaryFunctions)(precision)
