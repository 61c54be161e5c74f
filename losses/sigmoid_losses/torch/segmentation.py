"""Dice and Tversky losses for segmentation, alone or fused with BCE or the focal loss.

In the formulas p = σ(x) for a logit x with label y, and TP = Σ p·y, FP = Σ p·(1−y) and
FN = Σ (1−p)·y are sums over the axes `dim`. By default those are all axes after the first two, or
the last axis of a 2-D input; including axis 0 gives batch Dice. An element whose label is
`ignore_index` is in no sum, and 0/0 is 0. The result is at least float32.
"""

from collections.abc import Callable

from torch import Tensor

from ..definitions.builtin import FOCAL_PARAMETERS, OVERLAP, OVERLAP_BCE, OVERLAP_FOCAL
from ..runtime.request import Backend
from ..runtime.segmentation import COEFFICIENTS, Axes, SegmentationLosses
from . import adapter, operations, sparse
from .dispatch import evaluate_request, make_fx_leaf
from .functional import Labels, Scalar
from .module_base import LossModule

_losses = SegmentationLosses(operations, evaluate_request, adapter.is_tensor, sparse.to_dense)


@make_fx_leaf
def dice_loss(
    input: Tensor,
    target: Labels,
    smooth: Scalar = 1.0,
    reduction: str = "mean",
    *,
    dim: Axes = None,
    ignore_index: float = -100,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the soft Dice loss.

    (FP + FN) / (2·TP + FP + FN + smooth), which is 1 − (2·TP + smooth) / (Σp + Σy + smooth).

    Args:
        input: The logits, of shape (N, C, *).
        target: A bool, integer or soft mask of shape (N, C, *), or `Indices(class_map, dim=1)`.
        smooth: A constant ≥ 0 that is added to the denominator.
        reduction: How to reduce the remaining axes: "none", "mean" or "sum".
        dim: The axes to sum over.

    Returns:
        The loss of each sample and class with shape (N, C), or its mean or sum.

    Example:
        >>> logits = torch.randn(2, 3, 64, 64)
        >>> dice_loss(logits, logits > 1)
    """
    overlap = _losses.compute_overlap(OVERLAP, input, target, dim, ignore_index, backend)
    return _losses.reduce_values(_losses.compute_dice(overlap, smooth), reduction)


@make_fx_leaf
def tversky_loss(
    input: Tensor,
    target: Labels,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    smooth: Scalar = 1.0,
    reduction: str = "mean",
    *,
    dim: Axes = None,
    ignore_index: float = -100,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the loss of Salehi et al., "Tversky Loss Function for Image Segmentation" (2017).

    (α·FP + β·FN) / (TP + α·FP + β·FN + smooth).

    Args:
        input: The logits, of shape (N, C, *).
        target: A bool, integer or soft mask of shape (N, C, *), or `Indices(class_map, dim=1)`.
        alpha: The weight α ≥ 0 of false positives.
        beta: The weight β ≥ 0 of false negatives.
        smooth: A constant ≥ 0 that is added to the denominator.
        reduction: How to reduce the remaining axes: "none", "mean" or "sum".
        dim: The axes to sum over.

    Returns:
        The loss of each sample and class with shape (N, C), or its mean or sum.

    Example:
        >>> logits = torch.randn(2, 3, 64, 64)
        >>> tversky_loss(logits, logits > 1, alpha=0.3, beta=0.7)
    """
    overlap = _losses.compute_overlap(OVERLAP, input, target, dim, ignore_index, backend)
    return _losses.reduce_values(_losses.compute_tversky(overlap, alpha, beta, smooth), reduction)


@make_fx_leaf
def dice_bce_loss(
    input: Tensor,
    target: Labels,
    smooth: Scalar = 1.0,
    *,
    dim: Axes = None,
    lambda_dice: Scalar = 1.0,
    lambda_bce: Scalar = 1.0,
    ignore_index: float = -100,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the sum of the Dice loss and the binary cross-entropy, in one pass over the logits.

    lambda_dice·mean(Dice) + lambda_bce·mean(BCE). The mean of BCE omits ignored elements.

    Args:
        input: The logits, of shape (N, C, *).
        target: A bool, integer or soft mask of shape (N, C, *), or `Indices(class_map, dim=1)`.
        smooth: A constant ≥ 0 that is added to the denominator.
        dim: The axes that Dice sums over.

    Returns:
        A 0-d tensor.

    Example:
        >>> logits = torch.randn(2, 3, 64, 64)
        >>> dice_bce_loss(logits, logits > 1)
    """
    overlap = _losses.compute_overlap(OVERLAP_BCE, input, target, dim, ignore_index, backend)
    return _losses.combine_with_dice(overlap, smooth, lambda_dice, "lambda_bce", lambda_bce)


@make_fx_leaf
def dice_focal_loss(
    input: Tensor,
    target: Labels,
    smooth: Scalar = 1.0,
    alpha: Scalar | None = 0.25,
    gamma: Scalar = 2.0,
    *,
    dim: Axes = None,
    lambda_dice: Scalar = 1.0,
    lambda_focal: Scalar = 1.0,
    ignore_index: float = -100,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the sum of the Dice loss and the focal loss, in one pass over the logits.

    lambda_dice·mean(Dice) + lambda_focal·mean(focal). The mean of the focal loss omits ignored
    elements.

    Args:
        input: The logits, of shape (N, C, *).
        target: A bool, integer or soft mask of shape (N, C, *), or `Indices(class_map, dim=1)`.
        smooth: A constant ≥ 0 that is added to the denominator.
        alpha: As in `sigmoid_focal_loss`.
        gamma: As in `sigmoid_focal_loss`.
        dim: The axes that Dice sums over.

    Returns:
        A 0-d tensor.

    Example:
        >>> logits = torch.randn(2, 3, 64, 64)
        >>> dice_focal_loss(logits, logits > 1, lambda_focal=20.0)
    """
    overlap = _losses.compute_overlap(
        OVERLAP_FOCAL, input, target, dim, ignore_index, backend, (alpha, gamma)
    )
    return _losses.combine_with_dice(overlap, smooth, lambda_dice, "lambda_focal", lambda_focal)


class _SegmentationLoss(LossModule):
    _function: Callable[..., Tensor]
    _parameter_specs = tuple(COEFFICIENTS.values())

    def forward(self, input: Tensor, target: Labels) -> Tensor:
        return self._function(
            input, target, **dict(zip(self._argument_names, self._get_arguments(), strict=True))
        )


class DiceLoss(_SegmentationLoss):
    """The module form of `dice_loss`."""

    _function = staticmethod(dice_loss)
    _argument_names = ("smooth", "reduction", "dim", "ignore_index", "backend")

    def __init__(
        self,
        smooth: Scalar = 1.0,
        reduction: str = "mean",
        *,
        dim: Axes = None,
        ignore_index: float = -100,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self._store_arguments(
            smooth=smooth, reduction=reduction, dim=dim, ignore_index=ignore_index, backend=backend,
        )  # fmt: skip


class TverskyLoss(_SegmentationLoss):
    """The module form of `tversky_loss`."""

    _function = staticmethod(tversky_loss)
    _argument_names = ("alpha", "beta", "smooth", "reduction", "dim", "ignore_index", "backend")

    def __init__(
        self,
        alpha: Scalar = 0.5,
        beta: Scalar = 0.5,
        smooth: Scalar = 1.0,
        reduction: str = "mean",
        *,
        dim: Axes = None,
        ignore_index: float = -100,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self._store_arguments(
            alpha=alpha, beta=beta, smooth=smooth, reduction=reduction, dim=dim,
            ignore_index=ignore_index, backend=backend,
        )  # fmt: skip


class DiceBCELoss(_SegmentationLoss):
    """The module form of `dice_bce_loss`."""

    _function = staticmethod(dice_bce_loss)
    _argument_names = ("smooth", "dim", "lambda_dice", "lambda_bce", "ignore_index", "backend")

    def __init__(
        self,
        smooth: Scalar = 1.0,
        *,
        dim: Axes = None,
        lambda_dice: Scalar = 1.0,
        lambda_bce: Scalar = 1.0,
        ignore_index: float = -100,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self._store_arguments(
            smooth=smooth, dim=dim, lambda_dice=lambda_dice, lambda_bce=lambda_bce,
            ignore_index=ignore_index, backend=backend,
        )  # fmt: skip


class DiceFocalLoss(_SegmentationLoss):
    """The module form of `dice_focal_loss`."""

    _function = staticmethod(dice_focal_loss)
    _parameter_specs = (
        *FOCAL_PARAMETERS,
        *(COEFFICIENTS[name] for name in ("smooth", "lambda_dice", "lambda_focal")),
    )
    _argument_names = (
        "smooth",
        "alpha",
        "gamma",
        "dim",
        "lambda_dice",
        "lambda_focal",
        "ignore_index",
        "backend",
    )

    def __init__(
        self,
        smooth: Scalar = 1.0,
        alpha: Scalar | None = 0.25,
        gamma: Scalar = 2.0,
        *,
        dim: Axes = None,
        lambda_dice: Scalar = 1.0,
        lambda_focal: Scalar = 1.0,
        ignore_index: float = -100,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self._store_arguments(
            smooth=smooth, alpha=alpha, gamma=gamma, dim=dim, lambda_dice=lambda_dice,
            lambda_focal=lambda_focal, ignore_index=ignore_index, backend=backend,
        )  # fmt: skip
