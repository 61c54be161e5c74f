"""The forward and the backward pass of a call: in a kernel if one can run, otherwise composed.

`fallback_reason` is the framework's reason, if it has one, why no kernel may run at this moment.
"""

from collections.abc import Sequence

from ..backends.framework import Tensor
from ..definitions.loss import LOGITS
from ..errors import KernelUnavailableError, check_fallback
from . import composed
from .diagnosis import raise_if_invalid
from .executor import ForwardResult, FusedExecutor, PrecomputedGradient
from .launch_arguments import choose_label_storage
from .plan import Call, Plan


def _find_executor[T: Tensor](
    call: Call[T], fallback_reason: str | None
) -> FusedExecutor[T] | None:
    plan = call.plan
    if plan.backend == "composed":
        return None
    if plan.kernel_error is not None:
        raise plan.kernel_error.with_traceback(None)
    if fallback_reason is not None:
        raise KernelUnavailableError(fallback_reason)
    storage = "dense" if plan.encoding == "dense" else choose_label_storage(call)
    executor: FusedExecutor[T] | None = plan.executors.get(storage)
    return executor or plan.executors.setdefault(storage, FusedExecutor(plan, storage))


def _handle_kernel_error[T: Tensor](plan: Plan[T], error: KernelUnavailableError) -> None:
    if error.is_unexpected:
        plan.kernel_error = error
    check_fallback(error, plan.backend)


def run_forward[T: Tensor](
    call: Call[T], with_gradient: bool, fallback_reason: str | None, raises: bool
) -> ForwardResult[T]:
    """With `raises`, an invalid input that Python can read is an error instead of a NaN."""
    try:
        executor = _find_executor(call, fallback_reason)
        if executor is not None and (result := executor.run_forward(call, with_gradient, raises)):
            return result
    except KernelUnavailableError as error:
        _handle_kernel_error(call.plan, error)
    return ForwardResult(*composed.compute_value(call, raises))


def run_forward_in_place[T: Tensor](
    call: Call[T], factor: float, raises: bool
) -> tuple[ForwardResult[T], T]:
    """Return the forward result, and `factor` times the derivative of each element's loss.

    A kernel overwrites the logits with the latter.
    """
    logits = call.tensors[LOGITS]
    try:
        if (executor := _find_executor(call, None)) is not None:
            return executor.run_into_buffer(call, logits, factor, raises), logits
    except KernelUnavailableError as error:
        _handle_kernel_error(call.plan, error)
    result = ForwardResult(*composed.compute_value(call, raises))
    gradient = composed.compute_elementwise_gradient(call, factor, 1.0, LOGITS, False)
    return result, composed.reduce_gradient(call, gradient, LOGITS)


def run_with_framework_autograd[T: Tensor](call: Call[T]) -> T:
    """For a call whose label values need a gradient; see `Plan.needs_framework_autograd`."""
    error = KernelUnavailableError("the values of index or sparse labels need a gradient")
    check_fallback(error, call.plan.backend)
    if call.plan.adapter.can_read(call.tensors[LOGITS]):
        raise_if_invalid(call)
    return composed.compute_differentiable(call)


def run_backward[T: Tensor](
    call: Call[T], scale: T | float, grad_output: T, wrt_index: int,
    precomputed: PrecomputedGradient[T] | None, create_graph: bool, fallback_reason: str | None,
) -> T:  # fmt: skip
    """Return the gradient for input `wrt_index`, computed from the saved inputs in `call`."""
    try:
        if not create_graph and (executor := _find_executor(call, fallback_reason)):
            gradient = executor.run_backward(call, scale, grad_output, wrt_index, precomputed)
            if gradient is not None:
                return gradient
    except KernelUnavailableError as error:
        if error.is_unexpected:
            _handle_kernel_error(call.plan, error)
    gradient = composed.compute_elementwise_gradient(
        call, scale, grad_output, wrt_index, create_graph
    )
    return composed.reduce_gradient(call, gradient, wrt_index)


def compute_gradients[T: Tensor](
    call: Call[T], scale: T | float, grad_output: T, wrt_indices: Sequence[int],
    precomputed: PrecomputedGradient[T] | None, logits_gradient: T | None, create_graph: bool,
    fallback_reason: str | None,
) -> list[T]:  # fmt: skip
    """Return a gradient for each of `wrt_indices`. `logits_gradient` is given if already final."""
    call.check_saved_tensors(grad_output)
    return [
        logits_gradient
        if index == LOGITS and logits_gradient is not None
        else run_backward(
            call, scale, grad_output, index, precomputed if index == LOGITS else None, create_graph,
            fallback_reason,
        )
        for index in wrt_indices
    ]  # fmt: skip
