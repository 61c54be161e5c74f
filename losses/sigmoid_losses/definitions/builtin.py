"""The built-in losses. Each formula is traced, stabilized and differentiated like a user's.

In the formulas `x` is a logit, `y` its label, p = σ(x), q = σ(−x), and
B = −pos_weight·y·log p − (1−y)·log q is the binary cross-entropy. `graph_builder.py` adds the
weight, label smoothing, ignored labels and infinite logits.
"""

from collections.abc import Callable
from typing import Any

from .. import ops
from ..ir.expression import TINY, make_node
from ..ir.tracing import TracedValue, call_function
from ..ops import Element
from .loss import (
    LossDefinition,
    Parameter,
    make_exponent,
    make_flag,
    make_fraction,
    make_nonnegative,
    register_loss,
)

FOCAL_PARAMETERS = (
    Parameter(
        "alpha", 0.25, 0.0, 1.0, "a number in [0, 1], or -1 or None to disable it",
        compiled_values=(-1.0,), none_value=-1.0,
    ),
    make_exponent("gamma", 2.0),
)  # fmt: skip


def _is_constant(parameter: TracedValue, value: float) -> bool:
    """Whether the kernel is compiled for `parameter == value`; see `Parameter.compiled_values`."""
    return parameter.expression.constant == value


def compute_bce(x: Element, y: Element, pos_weight: Element) -> Element:
    """B."""
    name = "binary_cross_entropy_with_logits"
    return call_function(name, x, y, pos_weight=pos_weight, reduction="none")


def compute_focal(
    x: Element, y: Element, pos_weight: Element, alpha: Element, gamma: Element
) -> Element:
    """α_t·(1 − p_t)^γ·B (Lin et al., 2017). An α of −1 omits α_t."""
    p = ops.sigmoid(x)
    p_t = y * p + (1 - y) * (1 - p)
    alpha_t = 1 if _is_constant(alpha, -1) else alpha * y + (1 - alpha) * (1 - y)
    return alpha_t * ((1 - p_t) ** gamma * compute_bce(x, y, pos_weight))


def compute_bce_focal(
    x: Element, y: Element, pos_weight: Element, alpha: Element, gamma: Element
) -> Element:
    """(α·y·q^γ + (1−y)·p^γ)·B (BirdCLEF 2022 solutions)."""
    p = ops.sigmoid(x)
    return (alpha * y * (1 - p) ** gamma + (1 - y) * p**gamma) * compute_bce(x, y, pos_weight)


def compute_asymmetric(
    x: Element, y: Element, pos_weight: Element, gamma_pos: Element, gamma_neg: Element,
    clip: Element, detach_focus: Element,
) -> Element:  # fmt: skip
    """−pos_weight·y·q^γ₊·log p − (1−y)·s^γ₋·log(1−s) (Ridnik et al., 2021).

    Here s = max(p − clip, 0).
    """
    p = ops.sigmoid(x)
    if _is_constant(clip, 0):
        shifted, log_not_shifted = p, ops.log(1 - p)
    else:
        shifted = (p - clip).relu()
        # Where s > 0, 1 − s = q + clip, which does not cancel. TINY keeps its reciprocal finite.
        complement = ((1 - p) + (clip + TracedValue(TINY))).expression
        log_not_shifted = TracedValue(make_node("log_complement", shifted.expression, complement))
    positive_factor, negative_factor = (1 - p) ** gamma_pos, shifted**gamma_neg
    if detach_focus:
        positive_factor, negative_factor = ops.detach(positive_factor), ops.detach(negative_factor)
    positive = pos_weight * y * (positive_factor * ops.log(p))
    return -positive - (1 - y) * (negative_factor * log_not_shifted)


def compute_varifocal(
    x: Element, y: Element, pos_weight: Element, alpha: Element, gamma: Element,
    detach_focus: Element,
) -> Element:  # fmt: skip
    """(y if y > 0, else α·p^γ)·B (Zhang et al., 2021)."""
    factor = ops.where(y > 0, y, alpha * ops.sigmoid(x) ** gamma)
    return (ops.detach(factor) if detach_focus else factor) * compute_bce(x, y, pos_weight)


def compute_quality_focal(x: Element, y: Element, pos_weight: Element, gamma: Element) -> Element:
    """|y − p|^γ·B (Li et al., 2020)."""
    return abs(y - ops.sigmoid(x)) ** gamma * compute_bce(x, y, pos_weight)


def compute_overlap(x: Element, y: Element, pos_weight: Element) -> tuple[Element, ...]:
    """One element's terms of the true positive, false positive and false negative sums."""
    p = ops.sigmoid(x)
    return y * p, (1 - y) * p, y * (1 - p)


def _define_builtin(
    key: str, formula: Callable[..., Any], *parameters: Parameter, **options: Any
) -> LossDefinition:
    return register_loss(LossDefinition(key, formula, parameters, **options))


def _define_overlap_with(loss: LossDefinition) -> LossDefinition:
    """Define five outputs: TP, FP, FN, `loss`, and 1, whose sum counts the non-ignored elements."""

    def compute_outputs(*inputs: Element) -> tuple[Element, ...]:
        return *compute_overlap(*inputs[:3]), loss.formula(*inputs), 1.0

    key, parameters = f"overlap_{loss.key}", loss.loss_parameters
    return _define_builtin(key, compute_outputs, *parameters, averages_rows=True, output_count=5)


LOG_SIGMOID = _define_builtin("log_sigmoid", ops.logsigmoid, has_labels=False)
BCE = _define_builtin("bce", compute_bce)
SOFT_MARGIN = _define_builtin("soft_margin", compute_bce, averages_rows=True)
FOCAL = _define_builtin("focal", compute_focal, *FOCAL_PARAMETERS)
BCE_FOCAL = _define_builtin(
    "bce_focal", compute_bce_focal, make_fraction("alpha", 0.25), make_exponent("gamma", 2.0)
)
ASYMMETRIC = _define_builtin(
    "asymmetric",
    compute_asymmetric,
    make_exponent("gamma_pos", 1.0),
    make_exponent("gamma_neg", 4.0),
    make_fraction("clip", 0.05, compiled_values=(0.0,), none_value=0.0),
    make_flag("detach_focus"),
)
VARIFOCAL = _define_builtin(
    "varifocal",
    compute_varifocal,
    make_nonnegative("alpha", 0.75),
    make_exponent("gamma", 2.0),
    make_flag("detach_focus"),
)
QUALITY_FOCAL = _define_builtin("quality_focal", compute_quality_focal, make_exponent("gamma", 2.0))

OVERLAP = _define_builtin("overlap", compute_overlap, averages_rows=True, output_count=3)
OVERLAP_BCE, OVERLAP_FOCAL = _define_overlap_with(BCE), _define_overlap_with(FOCAL)

# Its sum is the number of elements that are not ignored.
COUNT = _define_builtin("count", lambda x, y, pos_weight: 1.0)
