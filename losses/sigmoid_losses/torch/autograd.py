"""An eager call, fused or composed, as one node of Torch's autograd graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..definitions.loss import LOGITS
from ..runtime import passes
from ..runtime.executor import PrecomputedGradient
from ..runtime.plan import Call
from .internal_api import get_fallback_reason
from .operator_schema import get_operator_arguments

# From this many elements on, checkpointing and offloading can free a precomputed gradient. For
# fewer, that costs more time than it saves memory.
FREEABLE_MIN_ELEMENTS = 2**14
_TOKEN = torch.from_numpy(np.zeros(1))  # not empty: a hook may identify saved tensors by address


def attach_gradient(gradient: PrecomputedGradient[Tensor] | None, token: Tensor) -> None:
    """Keep `gradient` alive exactly as long as the storage of `token`, which is saved for backward.

    Checkpointing and offloading then free it with the other saved tensors, and the backward pass
    recomputes it. Saving the gradient itself would not work, because a recomputed forward pass
    must save the same tensors.
    """
    if gradient is not None:
        vars(token.untyped_storage())["precomputed_gradient"] = gradient


def pop_gradient(token: Tensor) -> PrecomputedGradient[Tensor] | None:
    """Take ownership of the gradient: autograd may keep it, so a second backward makes its own."""
    if type(token) is not Tensor:
        return None
    attributes: dict[str, PrecomputedGradient[Tensor]] = vars(token.untyped_storage())
    return attributes.pop("precomputed_gradient", None)


class SigmoidLoss(torch.autograd.Function):
    """`differentiable_inputs` need a gradient, and have the input indices `wrt_indices`."""

    @staticmethod
    def forward(
        ctx: Any, call: Call[Tensor], wrt_indices: Sequence[int], *differentiable_inputs: Tensor
    ) -> Tensor:
        result = passes.run_forward(call, wrt_indices[0] == LOGITS, get_fallback_reason(), True)
        tensors, gradient = call.tensors, result.gradient
        if has_token := tensors[LOGITS].numel() >= FREEABLE_MIN_ELEMENTS:
            attach_gradient(gradient, token := torch.empty_like(_TOKEN))
            tensors, gradient = (*tensors, token), None
        ctx.save_for_backward(*tensors)
        ctx.state = (call.plan, call.scalars, wrt_indices, result.scale, has_token)
        ctx.gradient = gradient
        return result.value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():
            return _trace_backward(ctx, grad_output)
        plan, scalars, wrt_indices, scale, has_token = ctx.state
        tensors = logits_gradient = None
        precomputed, ctx.gradient = ctx.gradient, None
        if has_token:
            *tensors, token = ctx.saved_tensors  # under checkpointing they can be read only once
            precomputed = pop_gradient(token)
        create_graph, fallback_reason = torch.is_grad_enabled(), get_fallback_reason()
        if precomputed is not None and not create_graph and fallback_reason is None:
            logits_gradient = precomputed.executor.finalize_gradient(
                precomputed, scale, grad_output
            )
            if logits_gradient is not None and len(wrt_indices) == 1:
                return None, None, logits_gradient
        return None, None, *passes.compute_gradients(
            Call(plan, tensors or ctx.saved_tensors, scalars), scale, grad_output, wrt_indices,
            precomputed, logits_gradient, create_graph, fallback_reason,
        )  # fmt: skip


def _trace_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    """Dynamo gets here when a compiled step calls `backward()`, or under compiled autograd."""
    from . import dynamo

    if dynamo.can_break_graph():
        gradients: tuple[Tensor | None, ...] = dynamo.call_untraced(
            SigmoidLoss.backward, ctx, grad_output
        )
        return gradients
    plan, scalars, wrt_indices, scale, has_token = ctx.state
    tensors = ctx.saved_tensors[: -1 if has_token else None]
    if not isinstance(scale, Tensor):
        scale = grad_output.new_ones((), dtype=torch.float64) * scale
    arguments = (*get_operator_arguments(Call(plan, tensors, scalars)), scale, grad_output)
    return (
        None,
        None,
        *[torch.ops.sigmoid_losses.backward(*arguments, index) for index in wrt_indices],
    )


# `Function.apply` adds only the handling of torch.func, whose calls never get here. In Torch 2.11
# it is a Python wrapper, which costs more than the rest of a small call.
apply_directly = super(torch.autograd.Function, SigmoidLoss).apply
