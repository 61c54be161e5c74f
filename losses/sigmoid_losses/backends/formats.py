"""The constants that `elementary.py` needs for each floating-point format."""

from typing import NamedTuple

from ..dtypes import MANTISSA_BITS, SMALLEST_NORMAL

# Chebyshev fits (mpmath.chebyfit), highest power first, each accurate to under half an eps:
# expm1(r)/r on |r| ≤ 1.001·ln(2)/2, and log1p(e)/e on [0, 1].
# fmt: off
_EXP_SERIES = {
    "float32": (
        0.0013933730715792083, 0.008369220291803607, 0.04166646419740569, 0.1666650461303261,
        0.500000001353873, 1.0000000108364155,
    ),
    "float64": (
        2.5105312729622103e-08, 2.7626495546432196e-07, 2.755725517000089e-06,
        2.4801504014426906e-05, 0.0001984126987500228, 0.0013888888932751, 0.008333333333326084,
        0.04166666666657239, 0.1666666666666667, 0.5000000000000006, 1.0,
    ),
}
_LOG_SERIES = {
    "float32": (
        0.005126102140966913, -0.0290740646774942, 0.07751608674036942, -0.13602247622479405,
        0.19076880735747795, -0.24835398988515545, 0.3331812170753319, -0.49999444976340096,
        0.9999999659255097,
    ),
    "float64": (
        2.4437973948580947e-05, -0.0002827421139374107, 0.0015535244034334333,
        -0.0054217339910016095, 0.013598778090617254, -0.026398779480743217, 0.041925709853904154,
        -0.05718978534193906, 0.07015296236526472, -0.08070954578430206, 0.09009095815198633,
        -0.09979768096586568, 0.11107211585299538, -0.12499427063514382, 0.14285651975275926,
        -0.16666661848248537, 0.19999999749856523, -0.24999999992009522, 0.33333333333197523,
        -0.4999999999999908, 1.0,
    ),
}
# fmt: on

# ln 2 in two parts (Cody and Waite). The first is short enough that k times it is exact.
_LN2_PARTS = {
    "float32": (0.693359375, -2.1219444005469057e-04),
    "float64": (0.6931471803691238, 1.9082149292705877e-10),
}


class FloatFormat(NamedTuple):
    dtype: str
    bits: int
    mantissa_bits: int
    bias: int
    tiny: float
    ln2_parts: tuple[float, float]
    exp_series: tuple[float, ...]
    log_series: tuple[float, ...]

    @property
    def rounder(self) -> float:
        """Floats of this magnitude are integers.

        So adding it rounds to an integer k, and leaves k + bias, the exponent field of 2^k, in the
        low bits. "shift_to_exponent" makes 2^k of that, and "exponent_field" is the inverse.
        """
        return 1.5 * 2.0**self.mantissa_bits + self.bias

    @property
    def rounder_bits(self) -> int:
        """The bit pattern of `rounder` − bias."""
        return (2 * (self.bias + self.mantissa_bits) + 1) << (self.mantissa_bits - 1)

    @property
    def one_bits(self) -> int:
        return self.bias << self.mantissa_bits


FORMATS = {
    name: FloatFormat(
        name, bits, MANTISSA_BITS[name], bias, SMALLEST_NORMAL[name],
        _LN2_PARTS[name], _EXP_SERIES[name], _LOG_SERIES[name],
    )
    for name, bits, bias in (("float32", 32, 127), ("float64", 64, 1023))
}  # fmt: skip
