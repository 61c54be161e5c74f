"""The elementwise losses as layers. Each is built with its function's arguments."""

from paddle import Tensor, nn

from ..definitions import builtin
from ..runtime.module_mixin import record_keywords
from ..runtime.request import Backend
from .dispatch import evaluate_loss
from .functional import Labels, Scalar, Weight, log_sigmoid
from .layer_base import LossLayer


class LogSigmoid(LossLayer, nn.LogSigmoid):  # type: ignore[misc]
    """The module form of `log_sigmoid`."""

    _argument_names = ("backend",)
    _stock_arguments = ()

    @record_keywords
    def __init__(self, name: str | None = None, *, backend: Backend = "auto") -> None:
        super().__init__(name)
        self._store_arguments(backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        return log_sigmoid(x, backend=self._get_arguments()[0])


class _ElementwiseLoss(LossLayer):
    def forward(self, input: Tensor, label: Labels) -> Tensor:
        return self._compute_loss(input, label)

    def _compute_loss(self, logit: Tensor, label: Labels, normalizer: Weight = None) -> Tensor:
        arguments = self._get_arguments()
        reduction, backend = arguments[-2], arguments[-1]
        return evaluate_loss(
            self._definition.key, [logit, label, *arguments[:-2]], reduction, backend, normalizer
        )


class BCEWithLogitsLoss(_ElementwiseLoss, nn.BCEWithLogitsLoss, definition=builtin.BCE):  # type: ignore[misc]
    """The module form of `binary_cross_entropy_with_logits`."""

    _stock_arguments = ("weight", "pos_weight", "reduction")

    @record_keywords
    def __init__(
        self,
        weight: Weight = None,
        reduction: str = "mean",
        pos_weight: Weight = None,
        name: str | None = None,
        *,
        ignore_index: float = -100,
        label_smoothing: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(name=name)
        self._store_arguments(
            reduction=reduction, weight=weight, pos_weight=pos_weight, ignore_index=ignore_index,
            label_smoothing=label_smoothing, backend=backend,
        )  # fmt: skip

    def forward(self, logit: Tensor, label: Labels) -> Tensor:
        return self._compute_loss(logit, label)


class MultiLabelSoftMarginLoss(
    _ElementwiseLoss,
    nn.MultiLabelSoftMarginLoss,  # type: ignore[misc]
    definition=builtin.SOFT_MARGIN,
):
    """The module form of `multi_label_soft_margin_loss`."""

    _stock_arguments = ("weight", "reduction")

    @record_keywords
    def __init__(
        self,
        weight: Weight = None,
        reduction: str = "mean",
        name: str | None = None,
        *,
        pos_weight: Weight = None,
        ignore_index: float = -100,
        label_smoothing: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(name=name)
        self._store_arguments(
            reduction=reduction, weight=weight, pos_weight=pos_weight, ignore_index=ignore_index,
            label_smoothing=label_smoothing, backend=backend,
        )  # fmt: skip


class SigmoidFocalLoss(_ElementwiseLoss, definition=builtin.FOCAL):
    """The module form of `sigmoid_focal_loss`."""

    def _is_argument(self, name: str) -> bool:
        return name == "normalizer" or super()._is_argument(name)

    def __init__(
        self,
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
    ) -> None:
        super().__init__()
        self._store_arguments(
            normalizer=normalizer, alpha=alpha, gamma=gamma, reduction=reduction, weight=weight,
            pos_weight=pos_weight, ignore_index=ignore_index, label_smoothing=label_smoothing,
            backend=backend,
        )  # fmt: skip

    def forward(self, logit: Tensor, label: Labels) -> Tensor:
        return self._compute_loss(logit, label, self.normalizer)


class BCEFocalLoss(_ElementwiseLoss, definition=builtin.BCE_FOCAL):
    """The module form of `bce_focal_loss`."""

    def __init__(
        self,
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
        name: str | None = None,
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
        name: str | None = None,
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
        name: str | None = None,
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
