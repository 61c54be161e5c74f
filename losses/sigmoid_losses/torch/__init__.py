"""Drop-in sigmoid losses for Torch."""

from ..labels import Indices
from .functional import (
    asymmetric_loss,
    bce_focal_loss,
    binary_cross_entropy_with_logits,
    logsigmoid,
    multilabel_soft_margin_loss,
    quality_focal_loss,
    sigmoid_focal_loss,
    varifocal_loss,
)
from .linear_head import FusedLinearLoss, SigLIPLoss, fused_linear_loss, siglip_loss
from .modules import (
    AsymmetricLoss,
    BCEFocalLoss,
    BCEWithLogitsLoss,
    LogSigmoid,
    MultiLabelSoftMarginLoss,
    QualityFocalLoss,
    SigmoidFocalLoss,
    VarifocalLoss,
)
from .segmentation import (
    DiceBCELoss,
    DiceFocalLoss,
    DiceLoss,
    TverskyLoss,
    dice_bce_loss,
    dice_focal_loss,
    dice_loss,
    tversky_loss,
)

__all__ = [
    "AsymmetricLoss",
    "BCEFocalLoss",
    "BCEWithLogitsLoss",
    "DiceBCELoss",
    "DiceFocalLoss",
    "DiceLoss",
    "FusedLinearLoss",
    "Indices",
    "LogSigmoid",
    "MultiLabelSoftMarginLoss",
    "QualityFocalLoss",
    "SigLIPLoss",
    "SigmoidFocalLoss",
    "TverskyLoss",
    "VarifocalLoss",
    "asymmetric_loss",
    "bce_focal_loss",
    "binary_cross_entropy_with_logits",
    "dice_bce_loss",
    "dice_focal_loss",
    "dice_loss",
    "fused_linear_loss",
    "logsigmoid",
    "multilabel_soft_margin_loss",
    "quality_focal_loss",
    "siglip_loss",
    "sigmoid_focal_loss",
    "tversky_loss",
    "varifocal_loss",
]
