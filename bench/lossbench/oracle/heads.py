"""The reference for a linear head and for SigLIP: an elementwise loss between matrix products.

docs/accuracy.md has the error analysis.
"""

import math
from dataclasses import replace

import numpy as np

from ..spec import bounds
from ..spec.arrays import Array, get_finfo
from ..spec.cases import Case, Quantity
from ..spec.catalog import LOSSES, SIGLIP
from ..spec.heads import HeadInputs
from ..spec.inputs import Inputs
from .grading import Expected, combine_expected, compute_expected


def _evaluate_loss(case: Case, inputs: Inputs, logits: Array) -> tuple[Expected, Expected]:
    """Return the value, and its gradient to `logits` averaged over the copies of the block."""
    inputs = replace(inputs, logits=logits, upstream=np.ones_like(inputs.upstream), head=None)
    if case.loss != SIGLIP.name:
        expected = compute_expected(case.to_case(feature_count=None), inputs)
        return expected["value"], expected["gradient"]
    # Of the n×n copies of the block, the n on the diagonal have positives.
    bce_case, n = Case(loss="bce", shape=case.shape, dtype=case.dtype), inputs.tiles[0]
    diagonal, other = (
        compute_expected(bce_case, replace(inputs, labels=labels))
        for labels in (inputs.labels, np.zeros_like(inputs.labels))
    )
    block_size = case.shape[0] // n  # the loss is N times the mean

    def combine_copies(quantity: Quantity) -> Expected:
        return combine_expected(
            (block_size, diagonal[quantity]), (block_size * (n - 1), other[quantity])
        )

    return combine_copies("value"), combine_copies("gradient")


def _get_logit_error(case: Case, head: HeadInputs) -> Array:
    """Return the largest absolute error of each computed logit."""
    magnitudes = HeadInputs(abs(head.features), abs(head.weight), abs(head.bias), head.scale)
    # The scaled features, the product and its sum with the bias may each be rounded to the dtype.
    rounding_count = 3 if case.loss == SIGLIP.name else 2
    relative_error = bounds.get_dot_product_error(case, head.features.shape[-1])
    relative_error += rounding_count * bounds.ROUNDING_BOUND * float(get_finfo(case.dtype).eps)
    return relative_error * magnitudes.compute_logits("float64")


def _compute_logits_expected(
    case: Case, inputs: Inputs, head: HeadInputs
) -> tuple[Expected, Expected]:
    """Return the value and the gradient to the logits, allowing for the logits' own errors."""
    is_extended = bounds.get_compute_dtype(case) == "float64"
    logits, radius = (
        head.compute_logits("longdouble" if is_extended else "float64"),
        _get_logit_error(case, head),
    )
    value, gradient = _evaluate_loss(case, inputs, logits)
    ends = [_evaluate_loss(case, inputs, logits + sign * radius)[1] for sign in (-1, 1)]
    value_change = radius * np.maximum(*(end.scale + end.slack for end in ends))
    gradient_change = np.maximum(*(abs(end.exact - gradient.exact) + end.slack for end in ends))
    upstream = inputs.upstream
    if case.reduction != "none":
        value_change = value_change.sum() * math.prod(inputs.tiles)
    elif LOSSES[case.loss].reduces_rows:
        value_change, upstream = value_change.sum(-1) * inputs.tiles[-1], upstream[..., None]

    if case.dtype == "float16":  # the derivative is stored before the reduction's factor applies
        factor = gradient.unit / abs(inputs.weight if inputs.weight is not None else 1)
        gradient_change = gradient_change + factor * float(get_finfo("float16").smallest_subnormal)
    scaled = combine_expected((abs(upstream), gradient._replace(allowance=gradient_change)))
    return value._replace(allowance=np.asarray(value_change)), scaled._replace(
        exact=upstream * gradient.exact, floor=np.maximum(scaled.floor, gradient.floor)
    )


def compute_head_expected(case: Case, inputs: Inputs) -> dict[Quantity, Expected]:
    """Return the reference value and gradients with their error scales, for one block."""
    head, is_siglip = inputs.head, case.loss == SIGLIP.name
    assert head is not None
    value, gradient = _compute_logits_expected(case, inputs, head)
    row_count, class_count = math.prod(case.shape[:-1]), case.shape[-1]
    row_copies, class_copies = math.prod(inputs.tiles[:-1]), inputs.tiles[-1]
    info = get_finfo(case.dtype)
    storage_bound = bounds.SIGLIP_STORAGE_BOUND if is_siglip else bounds.LINEAR_STORAGE_BOUND

    def contract_gradient(
        subscripts: str, operand: Array, term_count: int, underflow_gain: float = 1
    ) -> Expected:
        """Return the `Expected` of einsum(subscripts, gradient to the logits, operand)."""

        def contract_array(array: Array, other: Array) -> Array:
            matrix = np.broadcast_to(array, gradient.exact.shape).reshape(-1, len(head.weight))
            return np.asarray(np.einsum(subscripts, matrix, other, optimize=True))

        scale, bounded, floor, unit, slack, allowance = (
            contract_array(getattr(gradient, name), abs(operand))
            for name in ("scale", "bounded", "floor", "unit", "slack", "allowance")
        )
        relative_error = bounds.get_dot_product_error(case, term_count + bounds.HEAD_SCALING_COUNT)
        relative_error += storage_bound * float(info.eps)
        allowance = (
            allowance + relative_error * scale + underflow_gain * float(info.smallest_subnormal)
        )
        return Expected(
            contract_array(gradient.exact, operand), scale, bounded, floor, unit,
            np.asarray(gradient.moderate.all()), False, slack, allowance,
        )  # fmt: skip

    features = head.features.reshape(-1, head.features.shape[-1]).astype(gradient.exact.dtype)
    weight = head.weight.astype(gradient.exact.dtype)
    by_features = contract_gradient(
        "rc,cf->rf", class_copies * head.scale * weight, class_count, head.scale
    )
    by_weight = contract_gradient("rc,rf->cf", row_copies * head.scale * features, row_count)
    expected: dict[Quantity, Expected] = {
        "value": value,
        "gradient": _reshape_expected(by_features, head.features.shape),
    }
    if not is_siglip:
        by_bias = contract_gradient("rc,r->c", np.full(len(features), row_copies), row_count)
        return expected | {"linear weight gradient": by_weight, "bias gradient": by_bias}
    # A scalar's gradient reduces the gradient to the scaled images, or to a bias per text.
    copies, image_sum = row_copies * class_copies, float(abs(features).sum()) * row_copies
    products, magnitudes = (
        copies * a @ b.T for a, b in ((features, weight), (abs(features), abs(weight)))
    )
    by_scale = contract_gradient("rc,rc->", magnitudes, class_count, image_sum)
    by_scale = by_scale._replace(exact=np.asarray(np.sum(gradient.exact * products)))
    by_bias = contract_gradient("rc,->", np.asarray(copies), row_count, class_count)
    return expected | {
        "text gradient": by_weight,
        "scale gradient": by_scale._replace(reduced=True),
        "bias gradient": by_bias._replace(reduced=True),
    }


def _reshape_expected(expected: Expected, shape: tuple[int, ...]) -> Expected:
    fields = {name: value for name, value in expected._asdict().items() if np.ndim(value)}
    return expected._replace(**{name: value.reshape(shape) for name, value in fields.items()})
