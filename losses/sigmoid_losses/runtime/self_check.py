"""Compare a GPU kernel with the composed path before its first launch.

A compiler, a driver and a GPU can be a combination that nobody has tested. The check runs the very
code that is about to be launched, on the same addresses, so it covers the call's layouts and
alignment. To bound its time and memory, it uses only the leading rows of a large input.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.framework import Tensor
from ..backends.kernel import Kernel, LaunchArguments
from ..definitions.loss import LOGITS
from ..dtypes import get_eps
from ..errors import KernelUnavailableError
from . import composed
from .plan import Call
from .slicing import slice_call

MAX_ELEMENTS = 2**20
RELATIVE_TOLERANCE = 1e-4  # this looks for a wrong kernel, not for its last digits


def verify_kernel[T: Tensor](
    call: Call[T], grad_output: Any, scale: T | float, kernel: Kernel[T], arguments: LaunchArguments
) -> None:
    """Raise `KernelUnavailableError` if `kernel` is wrong on the inputs of `arguments`."""
    plan, adapter, spec = call.plan, call.plan.adapter, kernel.spec
    logits: Any = call.tensors[LOGITS]
    arguments = replace(arguments, predicted_grad_output=None)
    if (rows := _choose_rows(call, arguments)) is not None:
        logits = logits.detach()[rows]
        call, arguments.size = slice_call(call, logits, rows), math.prod(logits.shape)
        arguments.columns = min(arguments.columns, arguments.size)
        arguments.nominal_scale = plan.get_nominal_scale(logits.shape)
        if not isinstance(grad_output, float) and plan.reduction == "none":
            grad_output = grad_output[:, rows] if plan.loss.output_count > 1 else grad_output[rows]
    call = replace(call, tensors=[tensor.detach() for tensor in call.tensors])  # type: ignore[attr-defined]

    comparisons = []
    if spec.value_dtype is not None:
        if spec.has_sums:
            value = adapter.empty(logits, plan.get_result_shape(logits.shape), spec.value_dtype)
        else:
            value = adapter.empty_like(logits, spec.value_dtype, arguments.order)
        arguments.value_address = value.data_ptr()
        comparisons.append((value, composed.compute_value(call, raises=False)[0]))
    if spec.gradient_dtype is not None:
        gradient = adapter.empty_like(logits, spec.gradient_dtype, arguments.order)
        arguments.gradient_address = gradient.data_ptr()
        expected = composed.compute_elementwise_gradient(
            call, scale, grad_output, spec.wrt_index, False
        )
        comparisons.append(
            (gradient, adapter.operations.cast_tensor(expected, spec.gradient_dtype))
        )

    history = arguments.history
    saved_history = None if history is None else history[:]
    kernel.launch(logits, arguments)
    for actual, expected in comparisons:
        dtype = adapter.describe_tensor(expected).dtype
        if not _are_close(adapter.to_numpy(actual), adapter.to_numpy(expected), dtype):
            reason = f"the kernel disagrees with the framework's operations on {plan.device}"
            raise KernelUnavailableError(reason, is_unexpected=True)
    if history is not None and saved_history is not None:
        history[0], history[1] = saved_history


def _choose_rows[T: Tensor](call: Call[T], arguments: LaunchArguments) -> slice | None:
    """Return leading rows that are a prefix of the kernel's elements, or None to use all."""
    plan, shape = call.plan, call.tensors[LOGITS].shape
    if arguments.size <= MAX_ELEMENTS or (arguments.order or [0])[0] != 0:
        return None
    if (plan.encoding != "dense" and plan.get_class_axis(shape) == 0) or (
        plan.loss.averages_rows and len(shape) == 1
    ):
        return None
    return slice(0, max(MAX_ELEMENTS * shape[0] // arguments.size, 1))


def _are_close(actual: Any, expected: Any, dtype: str) -> bool:
    relative = max(4 * get_eps(dtype), RELATIVE_TOLERANCE)
    absolute = relative * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    absolute += 2.0**-23 if dtype == "float16" else 2.0**-120  # a few steps of underflow
    is_different = ~np.isclose(actual, expected, relative, absolute, equal_nan=True)
    # Next to a kink or a jump of the formula, two correct roundings can differ by any amount.
    allowed_count = min(2 + actual.size // 10_000, actual.size // 100)
    are_finite = np.isfinite(actual[is_different]).all()
    return bool(is_different.sum() <= allowed_count and are_finite)
