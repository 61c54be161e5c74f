"""The entry point of every public function: choose what runs a request.

An eager call gets our own backward pass (`autograd.py`). The default `to_static` breaks its graph
here, so that it does too. A static graph gets Paddle's own operations.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.jit.sot.utils import paddle_api_config

from ..definitions.custom import CustomFormula, get_dynamic_arguments
from ..definitions.loss import DEFINITIONS, LOGITS, Parameter
from ..errors import KernelUnavailableError, check_fallback
from ..labels import Indices
from ..runtime import composed, linear_head, passes, validation
from ..runtime.linear_head import LinearLogits
from ..runtime.plan import Call
from ..runtime.plan_cache import PlanCache
from ..runtime.request import Request
from . import adapter, autograd, hooks, matrices, operations, sparse, tiling

NORMALIZER = Parameter("normalizer", 1.0)
plan_cache: PlanCache[Tensor] = PlanCache(adapter)
_missing_api = hooks.find_missing_api()


def exclude_from_to_static[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Make `to_static` call `function` as it is: at a graph break, or to build a static graph."""

    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> Tensor:
        translator = core.set_eval_frame(None)  # it would continue into the frames below
        try:
            return function(*arguments, **keywords)
        finally:
            core.set_eval_frame(translator)

    call_function.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    excluded: Callable[P, Tensor] = paddle.jit.not_to_static(call_function)
    paddle_api_config.add_break_graph_function(excluded)
    return excluded


@exclude_from_to_static
def evaluate_loss(
    key: str, arguments: Sequence[object], reduction: str, backend: str, normalizer: object = None
) -> Tensor:
    """`arguments` are those of a `Request`. `to_static` only passes plain values across a break."""
    # Paddle's CPU build cannot divide in half precision, so a normalizer promotes the result.
    value = evaluate_request(
        Request(DEFINITIONS[key], arguments, reduction, backend), normalizer is not None
    )
    return value if normalizer is None else _apply_normalizer(value, normalizer)


@exclude_from_to_static
def evaluate_formula(
    formula: CustomFormula, kinds: tuple[object, ...], common_arguments: Sequence[Any],
    parameters: Sequence[Any], reduction: str, backend: str,
) -> Tensor:  # fmt: skip
    """Evaluate a defined loss. `common_arguments` are the inputs before its own `parameters`."""
    loss = formula.get_definition(kinds, parameters, formula.get_captured_scalars())
    return evaluate_request(
        Request(
            loss, (*common_arguments, *get_dynamic_arguments(loss, parameters)), reduction, backend
        )
    )


def _apply_normalizer(value: Tensor, normalizer: object) -> Tensor:
    if not adapter.is_tensor(normalizer):
        return value / operations.make_constant(
            validation.parse_scalar(NORMALIZER, normalizer), value
        )
    if any(size not in (1, -1) for size in normalizer.shape):
        raise ValueError(f"normalizer has shape {tuple(normalizer.shape)}; expected one number")
    return value / paddle.reshape(normalizer, []).astype(value.dtype)


def evaluate_request(request: Request, promote_to_float32: bool = False) -> Tensor:
    if isinstance(labels := request.labels, Indices):
        request = request.unpack_indices(labels)
    if type(request.arguments[LOGITS]) is LinearLogits:
        if _missing_api is None and (dtype := tiling.find_tile_dtype(request)) is not None:
            return _evaluate_linear_head(request, dtype)
        request = tiling.materialize_logits(request)
    if not operations.is_amp_on():
        return _run_call(_make_call(request, promote_to_float32))
    with operations.disable_amp():
        return _run_call(_make_call(request, True))


def _evaluate_linear_head(request: Request, dtype: str) -> Tensor:
    logits = request.arguments[LOGITS]
    shape = linear_head.get_logits_shape(logits, matrices.CLASS_AXIS)
    with operations.disable_amp():
        placeholder = matrices.make_placeholder(logits.input, shape, dtype)
        request, factor = linear_head.prepare_request(request, placeholder, shape[-1])
        value = tiling.run_head(logits, _make_call(request, False))
        return value if factor == 1 else operations.ELEMENTWISE["multiply"](value, factor)


def _make_call(request: Request, promote_to_float32: bool) -> Call[Tensor]:
    logits, labels = request.arguments[LOGITS], request.labels
    if (
        isinstance(labels, Tensor)
        and not labels.is_dense()
        and labels.is_sparse()
        and isinstance(logits, Tensor)
    ):
        request = request.unpack_csr(*sparse.get_csr_arrays(labels, logits))
    if adapter.HAS_DEVICES and isinstance(logits, Tensor):
        request = request.replace_arguments(move_to_one_device(request.arguments))
    return plan_cache.make_call(request, promote_to_float32)


def _run_call(call: Call[Tensor]) -> Tensor:
    plan, logits = call.plan, call.tensors[LOGITS]
    if plan.device == "graph" or _missing_api is not None or not logits.is_dense():
        reason = "it is in a static graph, or distributed"
        if _missing_api is not None:
            reason = f"this version of Paddle lacks {_missing_api}, which the kernels need"
        check_fallback(
            KernelUnavailableError(reason, is_unexpected=_missing_api is not None), plan.backend
        )
        return composed.compute_differentiable(call)
    if 0 in logits.shape:  # Paddle's views cannot carry an empty gradient
        return composed.compute_differentiable(call)
    wrt_indices, differentiable_inputs = [], []
    if paddle.is_grad_enabled():
        for position, tensor in enumerate(call.tensors):
            if not tensor.stop_gradient:
                wrt_indices.append(plan.tensor_indices[position])
                differentiable_inputs.append(tensor)
    if not wrt_indices:
        return passes.run_forward(call, False, None, True).value
    if plan.encoding != "dense" and plan.needs_framework_autograd(wrt_indices):
        return passes.run_with_framework_autograd(call)
    return autograd.run_differentiable(call, wrt_indices, differentiable_inputs)


def move_to_one_device(arguments: Sequence[object]) -> list[object]:
    """Move tensors from CPU and pinned memory, where a `DataLoader` leaves them, as stock does."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    target = next((each.place for each in tensors if not _is_in_cpu_memory(each)), None)
    if target is None:
        is_pinned = any(each.place.is_cuda_pinned_place() for each in tensors)
        target = paddle.base.framework._current_expected_place() if is_pinned else tensors[0].place
    return [
        adapter.move_tensor(each, target)
        if isinstance(each, Tensor) and _is_in_cpu_memory(each) and not each.place._equals(target)
        else each
        for each in arguments
    ]


def _is_in_cpu_memory(tensor: Tensor) -> bool:
    return bool(tensor.place.is_cpu_place() or tensor.place.is_cuda_pinned_place())
