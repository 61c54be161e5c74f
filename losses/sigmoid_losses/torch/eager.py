"""Run a request on plain tensors: as one autograd node, or decomposed into Torch's operations."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..definitions.loss import LOGITS
from ..errors import check_fallback
from ..runtime import composed, passes
from ..runtime.plan import Call
from ..runtime.plan_cache import PlanCache
from ..runtime.request import Request
from . import adapter, internal_api
from .autograd import SigmoidLoss, apply_directly

plan_cache: PlanCache[Tensor] = PlanCache(adapter)


def make_call(request: Request) -> Call[Tensor]:
    logits = request.arguments[LOGITS]
    promotes = (
        request.reduction != "mean"
        and isinstance(logits, Tensor)
        and adapter.is_autocasting(logits)
    )
    return plan_cache.make_call(request, promotes)


def assert_equal_sizes(call: Call[Tensor]) -> None:
    """Assert at run time that sizes which depend on data, as after masking, are equal."""
    shape = call.tensors[LOGITS].shape
    for tensor in call.tensors[1:]:
        for m, n in zip(tensor.shape, shape, strict=False):
            if isinstance(m, torch.SymInt) and isinstance(n, torch.SymInt):
                from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

                if free_unbacked_symbols(m) and free_unbacked_symbols(n):
                    torch._check(m == n)


def run_decomposed(request: Request) -> Tensor:
    """Compute the loss with Torch's own operations, which Torch then differentiates."""
    if not internal_api.is_tracing():
        assert_equal_sizes(call := make_call(request))
        return composed.compute_differentiable(call)
    with warnings.catch_warnings():  # the tracer warns of shape comparisons, which only validate
        warnings.filterwarnings("ignore", "Converting a tensor to a Python")
        return composed.compute_differentiable(make_call(request))


def run_eager(request: Request) -> Tensor:
    if (error := internal_api.get_transform_error()) is not None:
        check_fallback(error, request.backend)
        return run_decomposed(request)
    call = make_call(request)
    plan, wrt_indices, differentiable_inputs = call.plan, [], []
    if torch.is_grad_enabled():
        for position, tensor in enumerate(call.tensors):
            if tensor.requires_grad:
                wrt_indices.append(plan.tensor_indices[position])
                differentiable_inputs.append(tensor)
    if not wrt_indices:
        return passes.run_forward(call, False, internal_api.get_fallback_reason(), True).value
    if plan.encoding != "dense" and plan.needs_framework_autograd(wrt_indices):
        return passes.run_with_framework_autograd(call)
    apply: Any = SigmoidLoss.apply if plan.backend == "composed" else apply_directly
    value: Tensor = apply(call, wrt_indices, *differentiable_inputs)
    return value
