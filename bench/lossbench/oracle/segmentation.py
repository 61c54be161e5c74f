"""The reference for Dice, Tversky and their sums with an elementwise loss.

Both are E / (E + M), with the errors E = α·FP + β·FN and the matches M = κ·TP + smooth. Dice has
α = β = 1 and κ = 2, and Tversky has κ = 1. docs/accuracy.md has the error analysis.
"""

import math

import numpy as np

from ..spec.arrays import Array, get_finfo
from ..spec.bounds import (
    MAX_MODERATE_LOGIT,
    WEIGHTED_SUM_BOUND,
    get_compute_dtype,
    get_overlap_bounds,
)
from ..spec.cases import Case, Quantity
from ..spec.catalog import ALL_LOSSES
from ..spec.inputs import Inputs
from ..spec.labels import is_ignored
from .grading import Expected, combine_expected, compute_expected
from .reference import sigmoid


def _compute_ratio_expected(case: Case, inputs: Inputs) -> dict[Quantity, Expected]:
    compute_dtype, axes, parameters = get_compute_dtype(case), case.overlap_axes, case.parameters
    real = np.longdouble if compute_dtype == "float64" else np.float64
    alpha, beta, kappa = 1.0, 1.0, 2.0
    if case.loss == "tversky":
        alpha, beta, kappa = parameters["alpha"], parameters["beta"], 1.0
    ignored = is_ignored(inputs.labels, case.ignore_index)
    y = np.where(ignored, 0, inputs.labels).astype(real)
    p, q = (np.where(ignored, 0, each) for each in sigmoid(inputs.logits.astype(real))[:2])

    copies = math.prod(inputs.tiles[axis] for axis in axes)  # of the block, in one sum
    true_positives, false_positives, false_negatives = (
        copies * np.sum(terms, axes, keepdims=True) for terms in (y * p, (1 - y) * p, y * q)
    )
    errors = alpha * false_positives + beta * false_negatives
    matches = kappa * true_positives + parameters["smooth"]
    total = np.where(errors + matches == 0, np.inf, errors + matches)  # 0/0 is 0
    ratios = errors / total

    ratio_copies = math.prod(inputs.tiles) // copies
    factor = 1 / real(ratios.size * ratio_copies) if case.reduction == "mean" else real(1)

    def reduce_ratios(values: Array) -> Array:
        if case.reduction == "none":
            return np.squeeze(values, axes)
        return np.asarray(values.sum() * ratio_copies * factor)

    # Each term of a sum may underflow, which changes a ratio by at most `floor`.
    tiny, (value_bound, gradient_bound) = (
        real(get_finfo(compute_dtype).tiny),
        get_overlap_bounds(case),
    )
    term_count = math.prod(case.shape[axis] for axis in axes)
    floor = 2 * tiny * (1 + (alpha + beta + kappa) * term_count / total)
    moderate = np.asarray(np.all(abs(inputs.logits) <= MAX_MODERATE_LOGIT))
    value = reduce_ratios(ratios)

    upstream = (
        np.expand_dims(inputs.upstream, axes) if case.reduction == "none" else inputs.upstream
    )
    unit = abs(upstream) * factor / total
    by_errors, by_matches = matches / total, -ratios  # the ratio's derivatives, times `total`
    terms = np.array([by_errors * alpha * (1 - y), -by_errors * beta * y, by_matches * kappa * y])
    gradient = np.where(ignored, 0, terms.sum(0) * p * q * upstream * factor / total)
    scale = np.where(ignored, 0, abs(terms).sum(0) * p * q * unit)
    return {
        "value": Expected(
            exact=value,
            scale=value,
            bounded=value_bound * value,
            floor=reduce_ratios(floor),
            unit=reduce_ratios(np.ones_like(ratios)),
            moderate=moderate,
            reduced=case.reduction != "none",
            slack=np.zeros(()),
        ),
        "gradient": Expected(
            exact=gradient,
            scale=scale,
            bounded=gradient_bound * scale,
            floor=2 * tiny + (alpha + beta + kappa) * unit * (2 * tiny + floor * p * q),
            unit=unit,
            moderate=moderate,
            reduced=False,
            slack=np.zeros(()),
        ),
    }


def compute_segmentation_expected(case: Case, inputs: Inputs) -> dict[Quantity, Expected]:
    """Return the reference value and gradient with their error scales, for one block."""
    with np.errstate(all="ignore"):
        ratio = _compute_ratio_expected(case, inputs)
        if (name := ALL_LOSSES[case.loss].elementwise_term) is None:
            return ratio
        term_case = case.to_case(
            loss=name, dim=None, parameters=ALL_LOSSES[name].fill_defaults(case.parameters)
        )
        term = compute_expected(term_case, inputs)
        lambda_dice, lambda_term = (case.parameters[f"lambda_{each}"] for each in ("dice", name))

        def add_terms(quantity: Quantity) -> Expected:
            total = combine_expected((lambda_dice, ratio[quantity]), (lambda_term, term[quantity]))
            return total._replace(
                bounded=total.bounded + WEIGHTED_SUM_BOUND * total.scale,
                floor=np.maximum(total.floor, ratio[quantity].floor),
            )

        return {quantity: add_terms(quantity) for quantity in ratio}
