"""The elementwise losses, with the signatures of paddle.nn.functional.

In the formulas x is a logit, y its label, p = σ(x), q = 1 − p, and
BCE = −pos_weight·y·log p − (1−y)·log q. Every loss with labels takes these arguments:

- The labels are in [0, 1], of the logits' shape and any real dtype, dense or sparse; or `Indices`.
- `reduction` is "none", "mean" or "sum". A mean or a sum is at least float32.
- `weight` multiplies an element's loss, and `pos_weight` its positive term. These and the loss's
  own parameters are scalars, or tensors that broadcast to the logits.
- A label equal to `ignore_index` has no loss and no gradient, and a mean does not count it.
- `label_smoothing=ε` replaces y by y·(1−ε) + ε/2.
- `backend="auto"` runs one fused kernel where it can, and Paddle's operations elsewhere.
  "fused" raises instead of falling back, and "composed" never uses a kernel.
- `name` is accepted and has no effect.
"""

import inspect
from collections.abc import Callable
from functools import wraps

from paddle import Tensor
from paddle.jit import not_to_static

from ..definitions.builtin import (
    ASYMMETRIC,
    BCE,
    BCE_FOCAL,
    FOCAL,
    LOG_SIGMOID,
    QUALITY_FOCAL,
    SOFT_MARGIN,
    VARIFOCAL,
)
from ..labels import Indices
from ..runtime.request import Backend
from .dispatch import evaluate_loss

type Labels = Tensor | Indices[Tensor]
type Scalar = Tensor | float
type Weight = Tensor | float | None


def _accept_aliases[**P](**names: str) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Accept the keywords in `names`, which Paddle has added as aliases for Torch's spellings."""

    def decorate_function(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        @wraps(function)
        def rename_keywords(*arguments: P.args, **keywords: P.kwargs) -> Tensor:
            for alias in [alias for alias in keywords if alias in names]:
                if names[alias] in keywords:
                    raise TypeError(
                        f"got both {names[alias]} and {alias}, which are two names for one argument"
                    )
                keywords[names[alias]] = keywords.pop(alias)
            return function(*arguments, **keywords)

        rename_keywords.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        return rename_keywords

    return decorate_function


@not_to_static
@_accept_aliases(input="x")
def log_sigmoid(
    x: Tensor,
    name: str | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the logarithm of the sigmoid.

    log σ(x) = −log(1 + e⁻ˣ).

    Args:
        x: The logits, of shape (*).
        input: An alias of `x`.

    Returns:
        A tensor of shape (*).

    Example:
        >>> logits = paddle.randn([32, 152])
        >>> log_sigmoid(logits)
    """
    return evaluate_loss(LOG_SIGMOID.key, (x,), "none", backend)


logsigmoid = log_sigmoid


@not_to_static
@_accept_aliases(input="logit", target="label")
def binary_cross_entropy_with_logits(
    logit: Tensor,
    label: Labels,
    weight: Weight = None,
    reduction: str = "mean",
    pos_weight: Weight = None,
    name: str | None = None,
    *,
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the binary cross-entropy of logits.

    BCE = −pos_weight·y·log p − (1−y)·log q. The module docstring describes the other arguments.

    Args:
        logit: The logits, of shape (*).
        label: The labels, of shape (*), or `Indices`.
        input: An alias of `logit`.
        target: An alias of `label`.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = paddle.randn([32, 152])
        >>> binary_cross_entropy_with_logits(logits, logits > 1, pos_weight=2.0)
    """
    arguments = (logit, label, weight, pos_weight, ignore_index, label_smoothing)
    return evaluate_loss(BCE.key, arguments, reduction, backend)


@not_to_static
@_accept_aliases(target="label")
def multi_label_soft_margin_loss(
    input: Tensor,
    label: Labels,
    weight: Weight = None,
    reduction: str = "mean",
    name: str | None = None,
    *,
    pos_weight: Weight = None,
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the multilabel soft-margin loss.

    The mean of BCE over the C classes on the last axis. The module docstring describes the other
    arguments.

    Args:
        input: The logits, of shape (*, C).
        label: The labels, of shape (*, C), or `Indices`.

    Returns:
        The loss of each row with shape (*), or its mean or sum.

    Example:
        >>> logits = paddle.randn([32, 152])
        >>> multi_label_soft_margin_loss(logits, logits > 1)
    """
    arguments = (input, label, weight, pos_weight, ignore_index, label_smoothing)
    return evaluate_loss(SOFT_MARGIN.key, arguments, reduction, backend)


multilabel_soft_margin_loss = multi_label_soft_margin_loss  # as Paddle's RFC spells it


@not_to_static
def sigmoid_focal_loss(
    logit: Tensor,
    label: Labels,
    normalizer: Weight = None,
    alpha: Scalar | None = 0.25,
    gamma: Scalar = 2.0,
    reduction: str = "sum",
    name: str | None = None,
    *,
    weight: Weight = None,
    pos_weight: Weight = None,
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the focal loss of Lin et al., "Focal Loss for Dense Object Detection" (2017).

    (α·y + (1−α)(1−y))·(y·q + (1−y)·p)^γ·BCE / normalizer. The module docstring describes the other
    arguments.

    Args:
        logit: The logits, of shape (*).
        label: The labels, of shape (*), or `Indices`.
        normalizer: One number, usually the count of positives.
        alpha: The weight α of the positives, in [0, 1]; −1 or None omits that factor.
        gamma: The exponent γ ≥ 0 of the modulating factor.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = paddle.randn([32, 152])
        >>> sigmoid_focal_loss(logits, Indices(logits.argmax(-1)), reduction="sum")
    """
    arguments = (logit, label, weight, pos_weight, ignore_index, label_smoothing, alpha, gamma)
    return evaluate_loss(FOCAL.key, arguments, reduction, backend, normalizer)


@not_to_static
def bce_focal_loss(
    input: Tensor,
    label: Labels,
    alpha: Scalar = 0.25,
    gamma: Scalar = 2.0,
    reduction: str = "mean",
    name: str | None = None,
    *,
    weight: Weight = None,
    pos_weight: Weight = None,
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the focal loss that BirdCLEF 2022 solutions use.

    (α·y·q^γ + (1−y)·p^γ)·BCE. The module docstring describes the other arguments.

    Args:
        input: The logits, of shape (*).
        label: The labels, of shape (*), or `Indices`.
        alpha: The weight α of the positives, in [0, 1].
        gamma: The exponent γ ≥ 0 of the modulating factor.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = paddle.randn([32, 152])
        >>> bce_focal_loss(logits, logits > 1, gamma=1.5)
    """
    arguments = (input, label, weight, pos_weight, ignore_index, label_smoothing, alpha, gamma)
    return evaluate_loss(BCE_FOCAL.key, arguments, reduction, backend)


@not_to_static
def asymmetric_loss(
    input: Tensor,
    label: Labels,
    gamma_pos: Scalar = 1.0,
    gamma_neg: Scalar = 4.0,
    clip: Scalar | None = 0.05,
    reduction: str = "mean",
    name: str | None = None,
    *,
    detach_focus: bool = False,
    weight: Weight = None,
    pos_weight: Weight = None,
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the loss of Ridnik et al., "Asymmetric Loss for Multi-Label Classification" (2021).

    −pos_weight·y·q^γ₊·log p − (1−y)·s^γ₋·log(1−s), with s = max(p − clip, 0). The module docstring
    describes the other arguments.

    Args:
        input: The logits, of shape (*).
        label: The labels, of shape (*), or `Indices`.
        gamma_pos: The exponent γ₊ ≥ 0 for positives.
        gamma_neg: The exponent γ₋ ≥ 0 for negatives.
        clip: The probability margin of negatives, in [0, 1]; None means 0.
        detach_focus: Whether q^γ₊ and s^γ₋ are constants in the gradient.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = paddle.randn([32, 152])
        >>> asymmetric_loss(logits, logits > 1, gamma_pos=0, reduction="sum")
    """
    common = (input, label, weight, pos_weight, ignore_index, label_smoothing)
    arguments = (*common, gamma_pos, gamma_neg, clip, detach_focus)
    return evaluate_loss(ASYMMETRIC.key, arguments, reduction, backend)


@not_to_static
def varifocal_loss(
    input: Tensor,
    label: Labels,
    alpha: Scalar = 0.75,
    gamma: Scalar = 2.0,
    reduction: str = "mean",
    name: str | None = None,
    *,
    detach_focus: bool = False,
    weight: Weight = None,
    pos_weight: Weight = None,
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the varifocal loss of Zhang et al., "VarifocalNet" (2021).

    (y if y > 0, else α·p^γ)·BCE, where y is a quality such as an IoU. The module docstring
    describes the other arguments.

    Args:
        input: The logits, of shape (*).
        label: The labels, of shape (*), or `Indices`.
        alpha: The weight α ≥ 0 of the negatives.
        gamma: The exponent γ ≥ 0 of the modulating factor.
        detach_focus: Whether the modulating factor is a constant in the gradient.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = paddle.randn([32, 152])
        >>> varifocal_loss(logits, logits.clip(0, 1))
    """
    common = (input, label, weight, pos_weight, ignore_index, label_smoothing)
    return evaluate_loss(VARIFOCAL.key, (*common, alpha, gamma, detach_focus), reduction, backend)


@not_to_static
def quality_focal_loss(
    input: Tensor,
    label: Labels,
    gamma: Scalar = 2.0,
    reduction: str = "mean",
    name: str | None = None,
    *,
    weight: Weight = None,
    pos_weight: Weight = None,
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the quality focal loss of Li et al., "Generalized Focal Loss" (2020).

    |y − p|^γ·BCE, where y is a quality such as an IoU. The module docstring describes the other
    arguments.

    Args:
        input: The logits, of shape (*).
        label: The labels, of shape (*), or `Indices`.
        gamma: The exponent γ ≥ 0, which the paper calls β.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = paddle.randn([32, 152])
        >>> quality_focal_loss(logits, logits.clip(0, 1))
    """
    arguments = (input, label, weight, pos_weight, ignore_index, label_smoothing, gamma)
    return evaluate_loss(QUALITY_FOCAL.key, arguments, reduction, backend)


ELEMENTWISE_LOSSES = (
    binary_cross_entropy_with_logits,
    multi_label_soft_margin_loss,
    sigmoid_focal_loss,
    bce_focal_loss,
    asymmetric_loss,
    varifocal_loss,
    quality_focal_loss,
)
