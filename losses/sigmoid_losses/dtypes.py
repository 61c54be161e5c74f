"""Dtypes, identified by the names that NumPy, Torch and Paddle share."""

import math
from functools import cache

HALF_DTYPES = ("float16", "bfloat16")
FLOAT_DTYPES = (*HALF_DTYPES, "float32", "float64")
INTEGER_DTYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
SMALLEST_NORMAL = {"float32": 2.0**-126, "float64": 2.0**-1022}
FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the smallest magnitude that rounds to infinity


@cache
def get_itemsize(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("bfloatuin")) // 8


def get_eps(dtype: str) -> float:
    """Return the machine epsilon of `dtype`, or 0 for an integer dtype."""
    return 2.0 ** -MANTISSA_BITS[dtype] if dtype in FLOAT_DTYPES else 0.0


def round_mantissa(value: float, dtype: str) -> float:
    """Round `value` to the mantissa width of a float `dtype`. Other dtypes leave it unchanged."""
    if dtype not in FLOAT_DTYPES or not math.isfinite(value):
        return value
    fraction, exponent = math.frexp(value)
    bits = MANTISSA_BITS[dtype] + 1
    return math.ldexp(round(math.ldexp(fraction, bits)), exponent - bits)


def overflow_to_infinity(value: float, dtype: str) -> float:
    """Return ±inf if `value` overflows float32 `dtype`, where `struct.pack` would raise."""
    return value * math.inf if dtype == "float32" and abs(value) >= FLOAT32_OVERFLOW else value
