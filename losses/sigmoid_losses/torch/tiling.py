"""Run a request on `LinearLogits` tile by tile, as one node of Torch's autograd graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..definitions.loss import LABELS, LOGITS
from ..dtypes import FLOAT_DTYPES
from ..runtime import linear_head
from ..runtime.linear_head import HeadResult, LinearHead, LinearLogits
from ..runtime.plan import Call
from ..runtime.request import Request
from . import adapter, matrices
from .eager import plan_cache
from .unwrapping import unwrap_and_run


def materialize_logits(request: Request) -> Request:
    logits = matrices.compute_linear(*request.arguments[LOGITS])
    return request.replace_arguments((logits, *request.arguments[LABELS:]))


def _get_logits_dtype(logits: LinearLogits) -> str | None:
    """Return the dtype that `linear` would produce, or None if it would raise."""
    dtypes = {each.dtype for each in logits if each is not None}
    if adapter.is_autocasting(logits.input):
        autocast_dtype = torch.get_autocast_dtype(logits.input.device.type)
        dtypes = {
            autocast_dtype if each.is_floating_point and each != torch.float64 else each
            for each in dtypes
        }
    name = str(dtypes.pop()).removeprefix("torch.")
    return name if not dtypes and name in FLOAT_DTYPES else None


def can_tile(request: Request) -> bool:
    """Tiling gives no gradient to the labels or to the loss's parameters."""
    logits, *others = request.arguments
    return (
        linear_head.should_tile(request, matrices.CLASS_AXIS, logits.input.is_cpu)
        and _get_logits_dtype(logits) is not None
        and all(each is None or each.layout is torch.strided for each in logits)
        and not any(isinstance(each, Tensor) and adapter.needs_gradient(each) for each in others)
    )


def run_tiled(run: Callable[[LinearLogits, Call[Tensor]], Tensor], request: Request) -> Tensor:
    """Validate `request` on placeholder logits, and pass the call to `run`."""
    logits = request.arguments[LOGITS]
    shape, dtype = (
        linear_head.get_logits_shape(logits, matrices.CLASS_AXIS),
        _get_logits_dtype(logits),
    )
    assert dtype is not None
    placeholder = matrices.make_placeholder(logits.input, shape, dtype)
    request, factor = linear_head.prepare_request(request, placeholder, shape[-1])
    value = unwrap_and_run(
        lambda unwrapped: run(logits, plan_cache.make_call(unwrapped, False)), request
    )
    return value if factor == 1 else value * factor


def compute_head(
    logits: LinearLogits, call: Call[Tensor], needs_gradients: Sequence[bool], raises: bool
) -> HeadResult[Tensor]:
    with torch.autocast(logits.input.device.type, enabled=False):
        return LinearHead(matrices, logits, call, raises).run_tiles(needs_gradients)


def run_eager_head(logits: LinearLogits, call: Call[Tensor]) -> Tensor:
    if not any(each is not None and adapter.needs_gradient(each) for each in logits):
        with torch.no_grad():
            return compute_head(logits, call, [False] * 3, True).value
    value: Tensor = LinearLoss.apply(call, *logits)
    return value


class LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call[Tensor], *operands: Tensor | None) -> Tensor:
        logits = LinearLogits(*operands)
        result = compute_head(logits, call, ctx.needs_input_grad[1:], True)
        ctx.save_for_backward(*operands, *call.tensors)
        ctx.make_call = partial(Call, call.plan, scalars=call.scalars)
        ctx.dtypes = [each is not None and each.dtype for each in operands]
        ctx.gradients, ctx.factor = result.gradients, result.factor
        return result.value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # autograd takes ownership of them
        needs_gradients, create_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        if gradients is None or create_graph:
            input, weight, bias, *tensors = ctx.saved_tensors
            logits, call = LinearLogits(input, weight, bias), ctx.make_call(tensors)
            if create_graph:
                head = LinearHead(matrices, logits, call, False)
                return None, *head.compute_differentiable_gradients(grad_output, needs_gradients)
            gradients = compute_head(logits, call, needs_gradients, False).gradients
        factor = grad_output * ctx.factor
        is_unit = adapter.can_read(factor) and factor.item() == 1
        return None, *(
            None if gradient is None else (gradient if is_unit else gradient.mul_(factor)).to(dtype)
            for gradient, dtype in zip(gradients, ctx.dtypes, strict=True)
        )  # fmt: skip
