"""Perturb the last bits of an intermediate, to measure how much rounding can move a result."""

import re

import numpy as np

from ..spec.arrays import Array

# (mask, bits): a float's low mantissa bits, and what they are set to. See `perturb_rounding`.
ROUNDING_PATTERNS = ((7, 0), (7, 7), (15, 5))
SATURATING_FUNCTIONS = re.compile(r"(?<!log)(?<!log_)(sigmoid|softmax|tanh|expit|exp)$")


def perturb_rounding(array: Array, mask: int, bits: int, is_saturating: bool) -> Array:
    """Set the low mantissa bits of each inexact element, which moves it by a few ulp.

    This is idempotent, so a view or a copy of a perturbed tensor stays equal to it. Short numbers
    such as 0, 1 and 0.5 are taken to be exact, except for the 1 of a saturated function.
    """
    raw = array.view(f"uint{8 * array.itemsize}")
    is_saturated = (array == 1) & is_saturating
    is_inexact = np.isfinite(array) & (((raw & 0xFFF) != 0) | is_saturated)
    moved = ((raw - is_saturated) | mask) ^ (mask ^ bits)
    return np.asarray(np.where(is_inexact, moved, raw), raw.dtype).view(array.dtype)
