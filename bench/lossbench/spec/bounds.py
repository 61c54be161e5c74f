"""The error bounds of docs/accuracy.md, in eps of the result's dtype, and the tolerances."""

import math

import numpy as np

from .arrays import Array, get_finfo
from .cases import Case
from .catalog import ALL_LOSSES
from .implementations import FUSED, Implementation

FUSED_BOUND = 8
COMPOSED_FACTOR = 2  # every implementation but the fused kernel is allowed this many times as much
HALF_BOUND = 0.6  # float16 and bfloat16 are computed in float32 and rounded once
REDUCTION_BOUND = {"float32": 8, "float64": 64, "bfloat16": 8, "float16": 8}  # added for a sum
CANCELLATION_BOUND = 8  # of a difference such as y − p, times the magnitudes that cancel in it
OVERLAP_TERM_BOUND = 4  # of y·p, (1−y)·p and y·q, the terms of Dice's three sums
WEIGHTED_SUM_BOUND = 4  # added where Dice is combined with an elementwise loss
ROUNDING_BOUND = 0.5  # of one operation
HEAD_SCALING_COUNT = 4  # roundings that apply grad_output and the reduction's factor
# Of a head's gradients, from the intermediates that are stored in the logits' dtype.
LINEAR_STORAGE_BOUND, SIGLIP_STORAGE_BOUND = 1.6, 3.6
MAX_MODERATE_LOGIT = 30  # the largest logit that ordinary training produces
# (rtol, atol) of one result against the exact reference. They are torch.testing's defaults.
CLOSE_TOLERANCES = {"float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}
# (rtol, atol) between two users' losses, which both round. atol is relative to the result on an
# ordinary batch. float64's allow for constants in float32.
PAIR_TOLERANCES = {
    "float64": (2e-6, 2e-7),
    "float32": (3e-5, 1e-5),
    "float16": (4e-3, 4e-3),
    "bfloat16": (3e-2, 3e-2),
}


def get_compute_dtype(case: Case) -> str:
    """Return the dtype in which the arithmetic is done."""
    return "float64" if "float64" in (case.dtype, case.label_dtype) else "float32"


def get_error_amplification(case: Case) -> float:
    """Return the factor by which the loss's exponents amplify a rounding error."""
    return 1 + max(ALL_LOSSES[case.loss].get_exponents(case.parameters), default=0.0)


def get_underflow_gain(case: Case) -> float:
    """Return the factor by which the gradient amplifies a probability that underflowed to 0."""
    divisors = [
        case.parameters.get(p.name, 0) for p in ALL_LOSSES[case.loss].parameters if p.is_divisor
    ]
    return 1 / min(filter(None, divisors), default=1.0)


def get_fused_bound(case: Case, logits: Array) -> Array:
    """Return the fused kernel's per-element bound, in eps of float32 or float64.

    A fractional power is exp(exponent · log p), whose error grows with |x| until p underflows.
    """
    bound = np.full(logits.shape, FUSED_BOUND * get_error_amplification(case))
    if fractional := [e for e in ALL_LOSSES[case.loss].get_exponents(case.parameters) if e % 1]:
        underflow = -math.log(float(get_finfo(get_compute_dtype(case)).tiny))
        bound += 2 * max(fractional) * np.fmin(abs(logits), underflow)
    return bound


def get_overlap_bounds(case: Case) -> tuple[float, float]:
    """Return the fused bounds of one Dice or Tversky ratio, and of its gradient."""
    sum_bound = OVERLAP_TERM_BOUND + REDUCTION_BOUND[get_compute_dtype(case)]
    return 2 * sum_bound + 4, 3 * sum_bound + 24


def get_dot_product_error(case: Case, term_count: int) -> float:
    """Return the largest error of a dot product in any order, relative to its terms' magnitudes."""
    return ROUNDING_BOUND * term_count * float(get_finfo(get_compute_dtype(case)).eps)


def get_error_bound(
    fused: Array, scale: Array, dtype: str, implementation: Implementation,
    half_bound: float = HALF_BOUND,
) -> Array:  # fmt: skip
    """Return the implementation's bound times `scale`; `fused` is the fused bound times `scale`."""
    if dtype not in ("float32", "float64"):
        return half_bound * scale
    return fused if implementation.without_control == FUSED else COMPOSED_FACTOR * fused
