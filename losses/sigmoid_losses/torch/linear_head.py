"""A linear layer fused with its loss, so that the matrix of logits is never stored."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..labels import Indices
from ..runtime.linear_head import LinearLogits, check_head_loss, check_siglip_shapes
from ..runtime.module_mixin import LinearLossMixin
from ..runtime.request import Backend
from .dispatch import make_fx_leaf
from .functional import ELEMENTWISE_LOSSES, Labels, Scalar, binary_cross_entropy_with_logits
from .module_base import LossModule


@make_fx_leaf
def fused_linear_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Labels,
    *,
    linear_bias: Tensor | None = None,
    loss: Callable[..., Tensor] = binary_cross_entropy_with_logits,
    reduction: str = "mean",
    **loss_arguments: Any,
) -> Tensor:
    """Compute a loss of `linear(input, linear_weight, linear_bias)`, one tile of logits at a time.

    The result is that of `loss(linear(input, linear_weight, linear_bias), target)`. The complete
    logits are computed only if they fit in one tile, with `reduction="none"`, or if a label or an
    argument of the loss needs a gradient.

    Args:
        input: The features, of shape (*, F).
        linear_weight: Of shape (C, F), as in `nn.Linear`.
        target: The labels, of shape (*, C), or `Indices`.
        linear_bias: Of shape (C,).
        loss: An elementwise loss function of this package, or the result of `define_loss`.
        reduction: "mean", "sum" or "none".
        **loss_arguments: Passed to `loss`.

    Returns:
        What `loss` returns.

    Example:
        >>> features, weight = torch.randn(256, 64), torch.randn(100_000, 64)
        >>> labels = Indices(torch.randint(100_000, (256, 5)))
        >>> fused_linear_loss(features, weight, labels, loss=sigmoid_focal_loss, gamma=1.5)
    """
    check_head_loss(loss, ELEMENTWISE_LOSSES)
    return loss(
        LinearLogits(input, linear_weight, linear_bias),
        target,
        reduction=reduction,
        **loss_arguments,
    )


@make_fx_leaf
def siglip_loss(
    image_features: Tensor,
    text_features: Tensor,
    logit_scale: Scalar,
    logit_bias: Scalar | None,
    *,
    diagonal_offset: int = 0,
    backend: Backend = "auto",
) -> Tensor:
    """Compute the loss of Zhai et al., "Sigmoid Loss for Language Image Pre-Training" (2023).

    −Σᵢⱼ log σ(sᵢⱼ·(logit_scale·⟨imageᵢ, textⱼ⟩ + logit_bias)) / N, where sᵢⱼ is 1 if j = i +
    diagonal_offset and −1 otherwise. All four inputs get gradients.

    Args:
        image_features: Of shape (N, F), usually normalized.
        text_features: Of shape (M, F). M exceeds N if the texts are gathered from all ranks.
        logit_scale: One number, already exponentiated.
        logit_bias: One number, or None.
        diagonal_offset: The index of the first image's text, such as `rank * N`. An image whose
            text is outside `text_features` has only negatives.

    Returns:
        A 0-d tensor.

    Example:
        >>> images, texts = torch.randn(512, 64) / 8, torch.randn(512, 64) / 8
        >>> siglip_loss(images, texts, 10.0, -10.0)
    """
    check_siglip_shapes(image_features, text_features, logit_scale, logit_bias)
    image_count, text_count = image_features.shape[0], text_features.shape[0]
    positives = torch.arange(image_count, device=image_features.device) + diagonal_offset
    bias = None
    if logit_bias is not None:
        bias = text_features.new_zeros(text_count) + _as_scalar(logit_bias)
    total = fused_linear_loss(
        image_features * _as_scalar(logit_scale), text_features,
        Indices(positives.clamp(-1, text_count)),
        linear_bias=bias, reduction="sum", backend=backend,
    )  # fmt: skip
    return total / image_count


def _as_scalar(value: Scalar) -> Scalar:
    """A 0-d tensor does not promote the features' dtype."""
    return value.reshape(()) if isinstance(value, Tensor) else value


class FusedLinearLoss(LinearLossMixin, LossModule, nn.Linear):
    """A `Linear` layer that returns a loss of its outputs, through `fused_linear_loss`.

    It owns `weight` and `bias`, so it loads a `Linear`'s state dict and works with FSDP.
    Each keyword for `loss` becomes an attribute; its `weight` is called `loss_weight`.

    Example:
        >>> head = FusedLinearLoss(64, 100_000, loss=sigmoid_focal_loss, gamma=1.5)
        >>> head(features, labels)  # the loss
        >>> head(features)  # the logits, for inference
    """

    _are_buffers_persistent = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        loss: Callable[..., Tensor] = binary_cross_entropy_with_logits,
        reduction: str = "mean",
        **loss_arguments: Any,
    ) -> None:
        check_head_loss(loss, ELEMENTWISE_LOSSES)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._store_loss(loss, {"reduction": reduction, **loss_arguments})

    def forward(self, input: Tensor, target: Labels | None = None, **loss_arguments: Any) -> Tensor:
        """`loss_arguments` are for this batch only, such as a weight for each row."""
        if target is None:
            return nn.functional.linear(input, self.weight, self.bias)
        return fused_linear_loss(
            input,
            self.weight,
            target,
            linear_bias=self.bias,
            loss=self.loss,
            **{**self._get_keywords(), **loss_arguments},
        )

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, loss={getattr(self.loss, '__name__', self.loss)}"


class SigLIPLoss(LossModule):
    """The module form of `siglip_loss`. As in open_clip, the model owns the scale and the bias."""

    _argument_names = ("diagonal_offset", "backend")

    def __init__(self, *, diagonal_offset: int = 0, backend: Backend = "auto") -> None:
        super().__init__()
        self._store_arguments(diagonal_offset=diagonal_offset, backend=backend)

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Scalar,
        logit_bias: Scalar | None,
    ) -> Tensor:
        offset, backend = self._get_arguments()
        return siglip_loss(
            image_features,
            text_features,
            logit_scale,
            logit_bias,
            diagonal_offset=offset,
            backend=backend,
        )
