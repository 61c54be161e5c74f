"""The elementwise losses as modules. Each is built with its function's arguments."""

from torch import Tensor, nn

from ..definitions import builtin
from ..runtime.module_mixin import record_keywords
from ..runtime.request import Backend, Request
from .dispatch import evaluate_request
from .functional import Labels, Scalar, Weight, logsigmoid, resolve_reduction
from .module_base import LossModule


class LogSigmoid(LossModule, nn.LogSigmoid):
    """The module form of `logsigmoid`."""

    _argument_names = ("backend",)
    _stock_arguments = ()

    @record_keywords
    def __init__(self, *, backend: Backend = "auto") -> None:
        super().__init__()
        self._store_arguments(backend=backend)

    def forward(self, input: Tensor) -> Tensor:
        (backend,) = self._get_arguments()
        return logsigmoid(input, backend=backend)


class _ElementwiseLoss(LossModule):
    def forward(self, input: Tensor, target: Labels) -> Tensor:
        *parameters, reduction, backend = self._get_arguments()
        return evaluate_request(
            Request(self._definition, (input, target, *parameters), reduction, backend)
        )


class BCEWithLogitsLoss(_ElementwiseLoss, nn.BCEWithLogitsLoss, definition=builtin.BCE):
    """The module form of `binary_cross_entropy_with_logits`."""

    _stock_arguments = ("weight", "pos_weight", "reduction")

    @record_keywords
    def __init__(
        self,
        weight: Weight = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Weight = None,
        *,
        ignore_index: float = -100,
        label_smoothing: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self._store_arguments(
            reduction=resolve_reduction(size_average, reduce, reduction), weight=weight,
            pos_weight=pos_weight, ignore_index=ignore_index, label_smoothing=label_smoothing,
            backend=backend,
        )  # fmt: skip


class MultiLabelSoftMarginLoss(
    _ElementwiseLoss, nn.MultiLabelSoftMarginLoss, definition=builtin.SOFT_MARGIN
):
    """The module form of `multilabel_soft_margin_loss`."""

    _stock_arguments = ("weight", "reduction")

    @record_keywords
    def __init__(
        self,
        weight: Weight = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        pos_weight: Weight = None,
        ignore_index: float = -100,
        label_smoothing: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self._store_arguments(
            reduction=resolve_reduction(size_average, reduce, reduction), weight=weight,
            pos_weight=pos_weight, ignore_index=ignore_index, label_smoothing=label_smoothing,
            backend=backend,
        )  # fmt: skip


class SigmoidFocalLoss(_ElementwiseLoss, definition=builtin.FOCAL):
    """The module form of `sigmoid_focal_loss`."""

    def __init__(
        self,
        alpha: Scalar | None = 0.25,
        gamma: Scalar = 2.0,
        reduction: str = "none",
        *,
        weight: Weight = None,
        pos_weight: Weight = None,
        ignore_index: float = -100,
        label_smoothing: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self._store_arguments(
            alpha=alpha, gamma=gamma, reduction=reduction, weight=weight, pos_weight=pos_weight,
            ignore_index=ignore_index, label_smoothing=label_smoothing, backend=backend,
        )  # fmt: skip


class BCEFocalLoss(_ElementwiseLoss, definition=builtin.BCE_FOCAL):
    """The module form of `bce_focal_loss`."""

    def __init__(
        self,
        alpha: Scalar = 0.25,
        gamma: Scalar = 2.0,
        reduction: str = "mean",
        *,
        weight: Weight = None,
        pos_weight: Weight = None,
        ignore_index: float = -100,
        label_smoothing: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self._store_arguments(
            alpha=alpha, gamma=gamma, reduction=reduction, weight=weight, pos_weight=pos_weight,
            ignore_index=ignore_index, label_smoothing=label_smoothing, backend=backend,
        )  # fmt: skip


class AsymmetricLoss(_ElementwiseLoss, definition=builtin.ASYMMETRIC):
    """The module form of `asymmetric_loss`."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__()
        self._store_arguments(
            gamma_pos=gamma_pos, gamma_neg=gamma_neg, clip=clip, detach_focus=detach_focus,
            reduction=reduction, weight=weight, pos_weight=pos_weight, ignore_index=ignore_index,
            label_smoothing=label_smoothing, backend=backend,
        )  # fmt: skip


class VarifocalLoss(_ElementwiseLoss, definition=builtin.VARIFOCAL):
    """The module form of `varifocal_loss`."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__()
        self._store_arguments(
            alpha=alpha, gamma=gamma, detach_focus=detach_focus, reduction=reduction, weight=weight,
            pos_weight=pos_weight, ignore_index=ignore_index, label_smoothing=label_smoothing,
            backend=backend,
        )  # fmt: skip


class QualityFocalLoss(_ElementwiseLoss, definition=builtin.QUALITY_FOCAL):
    """The module form of `quality_focal_loss`."""

    def __init__(
        self,
        gamma: Scalar = 2.0,
        reduction: str = "mean",
        *,
        weight: Weight = None,
        pos_weight: Weight = None,
        ignore_index: float = -100,
        label_smoothing: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self._store_arguments(
            gamma=gamma, reduction=reduction, weight=weight, pos_weight=pos_weight,
            ignore_index=ignore_index, label_smoothing=label_smoothing, backend=backend,
        )  # fmt: skip
