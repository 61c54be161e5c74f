"""The elementwise losses, with the signatures of torch.nn.functional and torchvision.ops.

In the formulas x is a logit, y its label, p = σ(x), q = 1 − p, and
BCE = −pos_weight·y·log p − (1−y)·log q. Every loss with labels takes these arguments:

- The labels are in [0, 1], of the logits' shape and any real dtype, dense or sparse; or `Indices`.
- `reduction` is "none", "mean" or "sum". A mean or a sum is at least float32.
- `weight` multiplies an element's loss, and `pos_weight` its positive term. These and the loss's
  own parameters are scalars, or tensors that broadcast to the logits.
- A label equal to `ignore_index` has no loss and no gradient, and a mean does not count it.
- `label_smoothing=ε` replaces y by y·(1−ε) + ε/2.
- `backend="auto"` runs one fused kernel where it can, and Torch's operations elsewhere.
  "fused" raises instead of falling back, and "composed" never uses a kernel.
"""

import warnings
from functools import partial

import torch
from torch import Tensor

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
from ..definitions.loss import LOGITS
from ..labels import Indices
from ..runtime import passes
from ..runtime.request import Backend, Request
from .dispatch import evaluate_request
from .eager import make_call
from .internal_api import get_transform_error

type Labels = Tensor | Indices[Tensor]
type Scalar = Tensor | float
type Weight = Tensor | float | None

# Torch's own log-sigmoid is accurate in these dtypes, and up to this size it is the fastest.
ACCURATE_DTYPES, STOCK_MAX_ELEMENTS = (torch.float32, torch.float64), 2**13


def resolve_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """Return the reduction that Torch's deprecated arguments stand for."""
    if size_average is None and reduce is None and reduction != "elementwise_mean":
        return reduction
    resolved = "mean"
    if size_average is not None and not size_average:
        resolved = "sum"
    if reduce is not None and not reduce:
        resolved = "none"
    if not torch.compiler.is_compiling():
        deprecated = "size_average, reduce and 'elementwise_mean' are deprecated"
        warnings.warn(deprecated + "; use reduction='" + resolved + "'", stacklevel=3)
    return resolved


def _replace_differentiable_gradient(
    input: Tensor, grad_inputs: object, grad_outputs: tuple[Tensor | None]
) -> tuple[Tensor] | None:
    """Under `create_graph`, use our gradient: Torch's has a derivative of 0 for large logits."""
    if not torch.is_grad_enabled() or grad_outputs[0] is None:
        return None
    call = make_call(Request(LOG_SIGMOID, (input,), "none", "composed"))
    return (passes.run_backward(call, 1.0, grad_outputs[0], LOGITS, None, True, None),)


def logsigmoid(input: Tensor, *, out: Tensor | None = None, backend: Backend = "auto") -> Tensor:
    """Compute the logarithm of the sigmoid.

    log σ(x) = −log(1 + e⁻ˣ).

    Args:
        input: The logits, of shape (*).
        out: A tensor to write the result to.

    Returns:
        A tensor of shape (*).

    Example:
        >>> logits = torch.randn(32, 152)
        >>> logsigmoid(logits)
    """
    if out is not None:
        return torch.nn.functional.logsigmoid(input, out=out)  # type: ignore[call-arg]
    if (
        backend == "auto"
        and type(input) is Tensor
        and input.dtype in ACCURATE_DTYPES
        and not torch.compiler.is_compiling()
        and input.layout is torch.strided
        and input.is_contiguous()
        and input.nbytes <= STOCK_MAX_ELEMENTS * input.itemsize
        and get_transform_error() is None
    ):
        result = torch.nn.functional.logsigmoid(input)
        if (node := result.grad_fn) is not None:
            node.register_hook(partial(_replace_differentiable_gradient, input))
        return result
    return evaluate_request(Request(LOG_SIGMOID, (input,), "none", backend))


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Labels,
    weight: Weight = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Weight = None,
    *,
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the binary cross-entropy of logits.

    BCE = −pos_weight·y·log p − (1−y)·log q. The module docstring describes the other arguments.

    Args:
        input: The logits, of shape (*).
        target: The labels, of shape (*), or `Indices`.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = torch.randn(32, 152)
        >>> binary_cross_entropy_with_logits(logits, logits > 1, pos_weight=2.0)
    """
    arguments = (input, target, weight, pos_weight, ignore_index, label_smoothing)
    return evaluate_request(
        Request(BCE, arguments, resolve_reduction(size_average, reduce, reduction), backend)
    )


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Labels,
    weight: Weight = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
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
        target: The labels, of shape (*, C), or `Indices`.

    Returns:
        The loss of each row with shape (*), or its mean or sum.

    Example:
        >>> logits = torch.randn(32, 152)
        >>> multilabel_soft_margin_loss(logits, logits > 1)
    """
    arguments = (input, target, weight, pos_weight, ignore_index, label_smoothing)
    return evaluate_request(
        Request(SOFT_MARGIN, arguments, resolve_reduction(size_average, reduce, reduction), backend)
    )


def sigmoid_focal_loss(
    inputs: Tensor,
    targets: Labels,
    alpha: Scalar | None = 0.25,
    gamma: Scalar = 2.0,
    reduction: str = "none",
    *,
    weight: Weight = None,
    pos_weight: Weight = None,
    ignore_index: float = -100,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the focal loss of Lin et al., "Focal Loss for Dense Object Detection" (2017).

    (α·y + (1−α)(1−y))·(y·q + (1−y)·p)^γ·BCE. The module docstring describes the other arguments.

    Args:
        inputs: The logits, of shape (*).
        targets: The labels, of shape (*), or `Indices`.
        alpha: The weight α of the positives, in [0, 1]; −1 or None omits that factor.
        gamma: The exponent γ ≥ 0 of the modulating factor.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = torch.randn(32, 152)
        >>> sigmoid_focal_loss(logits, Indices(logits.argmax(-1)), reduction="sum")
    """
    arguments = (inputs, targets, weight, pos_weight, ignore_index, label_smoothing, alpha, gamma)
    return evaluate_request(Request(FOCAL, arguments, reduction, backend))


def bce_focal_loss(
    input: Tensor,
    target: Labels,
    alpha: Scalar = 0.25,
    gamma: Scalar = 2.0,
    reduction: str = "mean",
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
        target: The labels, of shape (*), or `Indices`.
        alpha: The weight α of the positives, in [0, 1].
        gamma: The exponent γ ≥ 0 of the modulating factor.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = torch.randn(32, 152)
        >>> bce_focal_loss(logits, logits > 1, gamma=1.5)
    """
    arguments = (input, target, weight, pos_weight, ignore_index, label_smoothing, alpha, gamma)
    return evaluate_request(Request(BCE_FOCAL, arguments, reduction, backend))


def asymmetric_loss(
    input: Tensor,
    target: Labels,
    gamma_pos: Scalar = 1.0,
    gamma_neg: Scalar = 4.0,
    clip: Scalar | None = 0.05,
    reduction: str = "mean",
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
        target: The labels, of shape (*), or `Indices`.
        gamma_pos: The exponent γ₊ ≥ 0 for positives.
        gamma_neg: The exponent γ₋ ≥ 0 for negatives.
        clip: The probability margin of negatives, in [0, 1]; None means 0.
        detach_focus: Whether q^γ₊ and s^γ₋ are constants in the gradient.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = torch.randn(32, 152)
        >>> asymmetric_loss(logits, logits > 1, gamma_pos=0, reduction="sum")
    """
    common = (input, target, weight, pos_weight, ignore_index, label_smoothing)
    arguments = (*common, gamma_pos, gamma_neg, clip, detach_focus)
    return evaluate_request(Request(ASYMMETRIC, arguments, reduction, backend))


def varifocal_loss(
    input: Tensor,
    target: Labels,
    alpha: Scalar = 0.75,
    gamma: Scalar = 2.0,
    reduction: str = "mean",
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
        target: The labels, of shape (*), or `Indices`.
        alpha: The weight α ≥ 0 of the negatives.
        gamma: The exponent γ ≥ 0 of the modulating factor.
        detach_focus: Whether the modulating factor is a constant in the gradient.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = torch.randn(32, 152)
        >>> varifocal_loss(logits, logits.clip(0, 1))
    """
    common = (input, target, weight, pos_weight, ignore_index, label_smoothing)
    return evaluate_request(
        Request(VARIFOCAL, (*common, alpha, gamma, detach_focus), reduction, backend)
    )


def quality_focal_loss(
    input: Tensor,
    target: Labels,
    gamma: Scalar = 2.0,
    reduction: str = "mean",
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
        target: The labels, of shape (*), or `Indices`.
        gamma: The exponent γ ≥ 0, which the paper calls β.

    Returns:
        The loss of each element with shape (*), or its mean or sum.

    Example:
        >>> logits = torch.randn(32, 152)
        >>> quality_focal_loss(logits, logits.clip(0, 1))
    """
    arguments = (input, target, weight, pos_weight, ignore_index, label_smoothing, gamma)
    return evaluate_request(Request(QUALITY_FOCAL, arguments, reduction, backend))


ELEMENTWISE_LOSSES = (
    binary_cross_entropy_with_logits,
    multilabel_soft_margin_loss,
    sigmoid_focal_loss,
    bce_focal_loss,
    asymmetric_loss,
    varifocal_loss,
    quality_focal_loss,
)
