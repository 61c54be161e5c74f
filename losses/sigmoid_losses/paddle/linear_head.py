"""A linear layer fused with its loss, so that the matrix of logits is never stored."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from ..labels import Indices
from ..runtime.linear_head import LinearLogits, check_head_loss, check_siglip_shapes
from ..runtime.module_mixin import LinearLossMixin
from ..runtime.request import Backend
from . import operations
from .dispatch import exclude_from_to_static
from .functional import ELEMENTWISE_LOSSES, Labels, Scalar, binary_cross_entropy_with_logits
from .layer_base import LossLayer


@exclude_from_to_static
def fused_linear_loss(
    input: Tensor,
    linear_weight: Tensor,
    label: Labels,
    *,
    linear_bias: Tensor | None = None,
    loss: Callable[..., Tensor] = binary_cross_entropy_with_logits,
    reduction: str = "mean",
    **loss_arguments: Any,
) -> Tensor:
    """Compute a loss of `linear(input, linear_weight, linear_bias)`, one tile of logits at a time.

    The result is that of `loss(linear(input, linear_weight, linear_bias), label)`. The complete
    logits are computed only if they fit in one tile, with `reduction="none"`, or if a label or an
    argument of the loss needs a gradient.

    Args:
        input: The features, of shape (*, F).
        linear_weight: Of shape (F, C), as in `nn.Linear`.
        label: The labels, of shape (*, C), or `Indices`.
        linear_bias: Of shape (C,).
        loss: An elementwise loss function of this package, or the result of `define_loss`.
        reduction: "mean", "sum" or "none".
        **loss_arguments: Passed to `loss`.

    Returns:
        What `loss` returns.

    Example:
        >>> features, weight = paddle.randn([256, 64]), paddle.randn([64, 100_000])
        >>> labels = Indices(paddle.randint(0, 100_000, [256, 5]))
        >>> fused_linear_loss(features, weight, labels, loss=sigmoid_focal_loss, gamma=1.5)
    """
    check_head_loss(loss, ELEMENTWISE_LOSSES)
    return loss(
        LinearLogits(input, linear_weight, linear_bias),
        label,
        reduction=reduction,
        **loss_arguments,
    )


@exclude_from_to_static
def siglip_loss(
    image_features: Tensor,
    text_features: Tensor,
    logit_scale: Scalar,
    logit_bias: Scalar | None,
    name: str | None = None,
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
        >>> images, texts = paddle.randn([512, 64]) / 8, paddle.randn([512, 64]) / 8
        >>> siglip_loss(images, texts, 10.0, -10.0)
    """
    check_siglip_shapes(image_features, text_features, logit_scale, logit_bias)
    get_size = operations.get_size
    image_count, text_count = (
        get_size(each[:, :1], last_axis=False) for each in (image_features, text_features)
    )
    positives = paddle.arange(image_count, dtype="int64") + diagonal_offset
    is_present = (positives >= 0) & (positives < text_count)
    bias = None
    if logit_bias is not None:
        bias = paddle.zeros([text_count], text_features.dtype) + _as_scalar(
            logit_bias, text_features
        )
    total = fused_linear_loss(
        image_features * _as_scalar(logit_scale, image_features), text_features.T,
        Indices(paddle.where(is_present, positives, paddle.full_like(positives, -1))),
        linear_bias=bias, reduction="sum", backend=backend,
    )  # fmt: skip
    return operations.ELEMENTWISE["divide"](total, image_count)


def _as_scalar(value: Scalar, like: Tensor) -> Tensor:
    if isinstance(value, (int, float)):
        return operations.make_constant(value, like)
    return value.reshape([]).astype(like.dtype)


class FusedLinearLoss(LinearLossMixin, LossLayer, nn.Linear):  # type: ignore[misc]
    """A `Linear` layer that returns a loss of its outputs, through `fused_linear_loss`.

    It owns `weight` and `bias`, so it loads a `Linear`'s state dict.
    Each keyword for `loss` becomes an attribute; its `weight` is called `loss_weight`.

    Example:
        >>> head = FusedLinearLoss(64, 100_000, loss=sigmoid_focal_loss, gamma=1.5)
        >>> head(features, labels)  # the loss
        >>> head(features)  # the logits, for inference
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
        *,
        loss: Callable[..., Tensor] = binary_cross_entropy_with_logits,
        reduction: str = "mean",
        **loss_arguments: Any,
    ) -> None:
        check_head_loss(loss, ELEMENTWISE_LOSSES)
        super().__init__(in_features, out_features, weight_attr, bias_attr, name)
        self._store_loss(loss, {"reduction": reduction, **loss_arguments})

    def forward(self, input: Tensor, label: Labels | None = None, **loss_arguments: Any) -> Tensor:
        """`loss_arguments` are for this batch only, such as a weight for each row."""
        if label is None:
            return nn.functional.linear(input, self.weight, self.bias)
        return fused_linear_loss(
            input,
            self.weight,
            label,
            linear_bias=self.bias,
            loss=self.loss,
            **{**self._get_keywords(), **loss_arguments},
        )

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, loss={getattr(self.loss, '__name__', self.loss)}"


class SigLIPLoss(LossLayer):
    """The module form of `siglip_loss`. As in open_clip, the model owns the scale and the bias."""

    _argument_names = ("diagonal_offset", "backend")

    def __init__(
        self, name: str | None = None, *, diagonal_offset: int = 0, backend: Backend = "auto"
    ) -> None:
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
