"""The kernels as `torch.library` operators, for torch.compile.

A compiled model calls `loss`, a composite operator. While AOTAutograd traces it, it chooses between
the opaque operators `forward`, `backward` and `linear_forward`, and Torch's own operations.
"""

# `torch.library.Library` has no annotations.
# mypy: disable-error-code="no-untyped-call"

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..definitions.loss import DEFINITIONS, LOGITS
from ..definitions.signature import LabelEncoding
from ..errors import KernelUnavailableError, check_fallback
from ..runtime import composed, linear_head, passes
from ..runtime.launch_arguments import get_output_order
from ..runtime.linear_head import LinearLogits
from ..runtime.plan import Call
from ..runtime.request import Request
from . import adapter, eager, matrices, tiling
from .autograd import attach_gradient, pop_gradient
from .memory import overrides_dispatch
from .operations import DTYPES
from .operator_schema import CALL_SCHEMA, OPTIONS_SCHEMA, OperatorArguments, get_operator_arguments
from .unwrapping import unwrap_and_run

INLINE_MAX_ELEMENTS = 2**14
_LINEAR_SCHEMA = "Tensor input, Tensor weight, Tensor? bias, str dtype, bool[] needs_gradients"

_library = torch.library.Library("sigmoid_losses", "DEF")
_library.define(
    f"loss(Tensor?[] tensors, float[] scalars, {OPTIONS_SCHEMA}, Tensor? linear_weight, "
    "Tensor? linear_bias, str library_digest) -> Tensor"
)
_library.define(f"forward({CALL_SCHEMA}, bool with_gradient) -> (Tensor, Tensor)")
_library.define(
    f"backward({CALL_SCHEMA}, Tensor scale, Tensor grad_output, int wrt_index) -> Tensor"
)
_library.define(f"linear_forward({_LINEAR_SCHEMA}, {CALL_SCHEMA}) -> Tensor[]")


def _decompose_loss(
    tensors: Sequence[Tensor | None], scalars: Sequence[float], key: str, reduction: str,
    backend: str, encoding: LabelEncoding, class_dim: int, linear_weight: Tensor | None,
    linear_bias: Tensor | None, library_digest: str,
) -> Tensor:  # fmt: skip
    """`library_digest` only makes the compiler's disk cache depend on this library's source."""
    arguments: list[Any] = [
        scalar if tensor is None else tensor
        for tensor, scalar in zip(tensors, scalars, strict=True)
    ]
    request = Request(DEFINITIONS[key], arguments, reduction, backend, encoding, class_dim)
    if linear_weight is not None:
        arguments[LOGITS] = LinearLogits(arguments[LOGITS], linear_weight, linear_bias)
        if tiling.can_tile(request):
            return tiling.run_tiled(_run_head_operator, request)
        request = tiling.materialize_logits(request)
    return unwrap_and_run(_run_operators, request)


def _run_operators(request: Request) -> Tensor:
    if not overrides_dispatch(request.arguments[LOGITS]):  # real tensors: nothing is tracing
        return eager.run_eager(request)
    call = eager.make_call(request)
    plan = call.plan
    eager.assert_equal_sizes(call)
    call.check_shapes()
    wrt_indices = [
        i
        for i, each in zip(plan.tensor_indices, call.tensors, strict=True)
        if adapter.needs_gradient(each)
    ]
    if wrt_indices and plan.needs_framework_autograd(wrt_indices):
        return passes.run_with_framework_autograd(call)
    if not plan.device.startswith(("cpu", "cuda")):
        check_fallback(
            KernelUnavailableError(f"there is no kernel for {plan.device}"), plan.backend
        )
        return composed.compute_differentiable(call)
    if plan.backend == "auto" and _should_inline(call.tensors):
        return composed.compute_differentiable(call)
    # CUDA graphs must know every buffer that outlives an operator, so a GPU takes two passes.
    with_gradient = LOGITS in wrt_indices and plan.device == "cpu"
    _, *options = get_operator_arguments(call)
    value: Tensor = _LossOperators.apply(options, with_gradient, *call.tensors)
    return value


def _should_inline(tensors: Sequence[Tensor]) -> bool:
    """Whether the compiler's own code for the call costs less than calling two operators.

    A scalar that changes arrives as a 0-d tensor, which only the operators read as a scalar.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    is_small = statically_known_true(tensors[LOGITS].numel() <= INLINE_MAX_ELEMENTS)
    return is_small and all(tensor.ndim for tensor in tensors)


class _LossOperators(torch.autograd.Function):
    """The compiler traces through this, so autograd costs the operators nothing at run time."""

    @staticmethod
    def forward(ctx: Any, options: Sequence[Any], with_gradient: bool, *tensors: Tensor) -> Tensor:
        value, scale = torch.ops.sigmoid_losses.forward(tensors, *options, with_gradient)
        ctx.options = options
        ctx.save_for_backward(*tensors, scale)
        return value  # type: ignore[no-any-return]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, scale = ctx.saved_tensors
        arguments = OperatorArguments(tensors, *ctx.options)
        operator = torch.ops.sigmoid_losses.backward
        return None, None, *(
            operator(*arguments, scale, grad_output, index) if is_needed else None
            for index, is_needed in zip(arguments.indices, ctx.needs_input_grad[2:], strict=True)
        )  # fmt: skip


def _make_call(flat_arguments: Sequence[Any], wrt_index: int = LOGITS) -> Call[Tensor]:
    arguments = OperatorArguments(*flat_arguments)
    return eager.plan_cache.make_call(
        arguments.make_request(), arguments.promote_to_float32, (wrt_index,)
    )


def _make_scale_tensor(scale: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return scale.double()
    return torch.scalar_tensor(scale, dtype=torch.float64, device=like.device)


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    *flat_arguments, with_gradient = arguments
    call = _make_call(flat_arguments)
    logits, result = call.tensors[LOGITS], passes.run_forward(call, with_gradient, None, False)
    attach_gradient(result.gradient, scale := _make_scale_tensor(result.scale, logits))
    if result.value.is_contiguous() and logits.is_contiguous():
        return result.value, scale
    return _match_strides(result.value, _allocate_value(call)), scale


def _run_backward(*arguments: Any) -> Tensor:
    *flat_arguments, scale_tensor, grad_output, wrt_index = arguments
    scale = scale_tensor.item() if scale_tensor.is_cpu else scale_tensor
    precomputed = pop_gradient(scale_tensor) if wrt_index == LOGITS else None
    if precomputed is not None:
        gradient = precomputed.executor.finalize_gradient(precomputed, scale, grad_output)
        if gradient is not None:
            return gradient
    call = _make_call(flat_arguments, wrt_index)
    logits = call.tensors[LOGITS]
    if call.plan.reduction != "mean":
        scale = call.plan.get_nominal_scale(logits.shape)
    gradient = passes.run_backward(call, scale, grad_output, wrt_index, precomputed, False, None)
    if gradient.is_contiguous() and logits.is_contiguous():
        return gradient
    return _match_strides(gradient, _allocate_gradient(call, wrt_index))


def _match_strides(result: Tensor, expected: Tensor) -> Tensor:
    """The composed path's result may have other strides than the fake implementation declared."""
    return result if result.stride() == expected.stride() else expected.copy_(result)


def _allocate_value(call: Call[Tensor]) -> Tensor:
    plan, logits = call.plan, call.tensors[LOGITS]
    if plan.reduction == "none" and not plan.returns_rows:
        return adapter.empty_like(logits, plan.result_dtype, get_output_order(call))
    return logits.new_empty(plan.get_result_shape(logits.shape), dtype=DTYPES[plan.result_dtype])


def _allocate_gradient(call: Call[Tensor], wrt_index: int) -> Tensor:
    logits, target = call.tensors[LOGITS], call.tensors[call.plan.tensor_indices.index(wrt_index)]
    if wrt_index > LOGITS and (target.ndim != logits.ndim or target.shape != logits.shape):
        return target.new_empty(target.shape)
    return adapter.empty_like(
        logits, call.plan.descriptions[wrt_index].dtype, get_output_order(call)
    )


def _make_fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The second result is the reduction's scale, which for a mean depends on the labels."""
    call = _make_call(arguments[:-1])
    return _allocate_value(call), call.tensors[LOGITS].new_empty((), dtype=torch.float64)


def _make_fake_backward(*arguments: Any) -> Tensor:
    *flat_arguments, _, _, wrt_index = arguments
    return _allocate_gradient(_make_call(flat_arguments, wrt_index), wrt_index)


def _run_head_operator(logits: LinearLogits, call: Call[Tensor]) -> Tensor:
    if not overrides_dispatch(logits.input):
        return tiling.run_eager_head(logits, call)
    call.check_shapes()
    needs_gradients = [each is not None and adapter.needs_gradient(each) for each in logits]
    value: Tensor = _HeadOperator.apply(call, needs_gradients, *logits)
    return value


class _HeadOperator(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call[Tensor], needs_gradients: list[bool], *operands: Tensor | None
    ) -> Tensor:
        (_, *tensors), *options = get_operator_arguments(call)  # without the placeholder logits
        operator = torch.ops.sigmoid_losses.linear_forward
        value, *saved = operator(*operands, call.plan.dtype, needs_gradients, tensors, *options)
        ctx.save_for_backward(*saved)
        ctx.dtypes = [
            each.dtype if each is not None and is_needed else None
            for each, is_needed in zip(operands, needs_gradients, strict=True)
        ]
        return value  # type: ignore[no-any-return]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        factor, *gradients = ctx.saved_tensors
        factor = factor.to(gradients[0].dtype) * grad_output
        return (
            None,
            None,
            *[dtype and (gradients.pop(0) * factor).to(dtype) for dtype in ctx.dtypes],
        )


def _make_head_call(
    logits: LinearLogits, dtype: str, tensors: Sequence[Tensor], options: Sequence[Any]
) -> Call[Tensor]:
    shape = linear_head.get_logits_shape(logits, matrices.CLASS_AXIS)
    return _make_call([[matrices.make_placeholder(logits.input, shape, dtype), *tensors], *options])


def _run_linear_forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: str, needs_gradients: Sequence[bool],
    tensors: Sequence[Tensor], *options: Any,
) -> list[Tensor]:  # fmt: skip
    """Return the loss, the factor of the gradients, and each gradient that is needed."""
    logits = LinearLogits(input, weight, bias)
    with torch.no_grad():
        result = tiling.compute_head(
            logits, _make_head_call(logits, dtype, tensors, options), needs_gradients, False
        )
    gradients = [each for each in result.gradients if each is not None]
    return [result.value, _make_scale_tensor(result.factor, input), *gradients]


def _make_fake_linear_forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: str, needs_gradients: Sequence[bool],
    tensors: Sequence[Tensor], *options: Any,
) -> list[Tensor]:  # fmt: skip
    logits = LinearLogits(input, weight, bias)
    call = _make_head_call(logits, dtype, tensors, options)
    accumulator_dtype = DTYPES[linear_head.get_accumulator_dtype(dtype)]
    gradients = [
        each.new_empty(each.shape, dtype=accumulator_dtype)
        for each, is_needed in zip(logits, needs_gradients, strict=True)
        if is_needed
    ]
    return [_allocate_value(call), input.new_empty((), dtype=torch.float64), *gradients]


_library.impl("loss", _decompose_loss, "CompositeImplicitAutograd")
for _name, _implementation, _fake in (
    ("forward", _run_forward, _make_fake_forward),
    ("backward", _run_backward, _make_fake_backward),
    ("linear_forward", _run_linear_forward, _make_fake_linear_forward),
):
    _library.impl(_name, _implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sigmoid_losses::{_name}", _fake, lib=_library)
