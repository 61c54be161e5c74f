"""Drop-in sigmoid losses for Paddle."""

from . import requirement as requirement  # first, so that it speaks before anything breaks
from .functional import (
    bce_focal_loss,
    binary_cross_entropy_with_logits,
    log_sigmoid,
    multi_label_soft_margin_loss,
    multilabel_soft_margin_loss,
    sigmoid_focal_loss,
)
from .layers import (
    BCEFocalLoss,
    BCEWithLogitsLoss,
    LogSigmoid,
    MultiLabelSoftMarginLoss,
    SigmoidFocalLoss,
)

__all__ = [
    "BCEFocalLoss",
    "BCEWithLogitsLoss",
    "LogSigmoid",
    "MultiLabelSoftMarginLoss",
    "SigmoidFocalLoss",
    "bce_focal_loss",
    "binary_cross_entropy_with_logits",
    "log_sigmoid",
    "multi_label_soft_margin_loss",
    "multilabel_soft_margin_loss",
    "sigmoid_focal_loss",
]
