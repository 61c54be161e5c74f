"""The composed path: both passes of a call, in the framework's own tensor operations.

`compute_differentiable` is for tracing, export and static graphs, where the framework
differentiates the value. `compute_value` and `compute_gradient` are for eager calls without a
kernel. They use the derived gradient, keep no temporaries for the backward pass, and skip the
edge cases if the inputs can be read and have none.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..backends.composed.interpreter import run_graph
from ..backends.framework import Tensor
from ..definitions.graph_builder import EXTREME_LOGIT, EdgeCaseLevel, LossGraph, build_graph
from ..definitions.loss import LABELS, LOGITS
from ..ir.expression import FALSE, ZERO
from .diagnosis import raise_if_invalid
from .labels import get_dense_inputs
from .plan import Call, Inputs, Plan, get_tensor
from .slicing import slice_rows


def compute_differentiable[T: Tensor](call: Call[T]) -> T:
    plan = call.plan
    call.check_shapes()
    with plan.adapter.operations.disable_amp():
        graph = build_graph(plan.signature, EdgeCaseLevel.ALL, for_autograd=True)
        divisor = _get_divisor(plan, call.tensors[LOGITS])
        return _finalize_reduction(
            call, _reduce_graph(plan, graph, get_dense_inputs(call), divisor, True)
        )[0]


def compute_value[T: Tensor](call: Call[T], raises: bool) -> tuple[T, T | float]:
    """Return the result, and the factor that the reduction applies to each element."""
    plan, logits = call.plan, call.tensors[LOGITS]
    call.check_shapes()
    with plan.adapter.operations.disable_amp():
        inputs = get_dense_inputs(call)
        level = _choose_level(plan, inputs)
        if (
            raises
            and level > EdgeCaseLevel.NONE
            and plan.loss.has_labels
            and plan.adapter.can_read(logits)
        ):
            raise_if_invalid(call)
        graph, divisor = build_graph(plan.signature, level), _get_divisor(plan, logits)
        parts = _map_chunks(
            plan,
            lambda chunk: _reduce_graph(plan, graph, chunk, divisor, False),
            inputs,
            plan.result_dtype,
        )
        result, scale = _finalize_reduction(call, parts)
    return result, plan.get_nominal_scale(logits.shape) if scale is None else scale


def compute_elementwise_gradient[T: Tensor](
    call: Call[T], scale: T | float, grad_output: T | float, wrt_index: int, for_autograd: bool
) -> T:
    """Return the gradient for input `wrt_index` in the logits' shape, with no sum."""
    plan, operations = call.plan, call.plan.adapter.operations
    multiply, output_count = operations.ELEMENTWISE["multiply"], plan.loss.output_count
    call.check_shapes()
    with operations.disable_amp():
        inputs = get_dense_inputs(call)
        level = EdgeCaseLevel.ALL if for_autograd else _choose_level(plan, inputs)
        derivatives = build_graph(plan.signature, level, wrt_index, for_autograd).derivatives
        factor: Any = grad_output
        if not isinstance(factor, float):
            factor = operations.insert_axis(factor, -1) if plan.returns_rows else factor
        used = [k for k, each in enumerate(derivatives) if each is not ZERO] or [0]
        factors = [factor[k] if output_count > 1 else factor for k in used]

        def compute_chunk(chunk: Inputs[T]) -> list[T]:
            results = run_graph(
                operations, [derivatives[k] for k in used], chunk, plan.precision, for_autograd
            )
            terms: list[Any] = []
            for derivative, weight in zip(results, chunk[len(inputs) :], strict=True):
                scaled: Any = (
                    weight
                    if isinstance(weight, float)
                    else operations.cast_tensor(weight, plan.precision)
                )
                are_scalars = isinstance(scaled, float) and isinstance(scale, float)
                scaled = scaled * scale if are_scalars else multiply(scaled, scale)
                terms.append(multiply(_broadcast_to_logits(plan, derivative, chunk), scaled))
            return [sum(terms[1:], terms[0])]

        if for_autograd:
            return compute_chunk([*inputs, *factors])[0]
        dtype = plan.dtype if wrt_index == LOGITS else plan.precision
        return _map_chunks(plan, compute_chunk, [*inputs, *factors], dtype)[0]


def reduce_gradient[T: Tensor](call: Call[T], gradient: T, wrt_index: int) -> T:
    """Sum an elementwise `gradient` to the shape of input `wrt_index`, and cast it to its dtype."""
    plan, operations = call.plan, call.plan.adapter.operations
    with operations.disable_amp():
        summed = operations.sum_to_shape(
            gradient, call.tensors[plan.tensor_indices.index(wrt_index)]
        )
        return operations.cast_tensor(summed, plan.descriptions[wrt_index].dtype)


def _broadcast_to_logits[T: Tensor](plan: Plan[T], value: Any, inputs: Inputs[T]) -> T:
    """An output is smaller than the logits if it depends on neither them nor the labels."""
    operations, logits = plan.adapter.operations, get_tensor(inputs, LOGITS)
    is_smaller = isinstance(value, float) or len(value.shape) < len(logits.shape)
    if is_smaller or any(
        type(m) is int and m == 1 and not (type(n) is int and n == 1)
        for m, n in zip(value.shape, logits.shape, strict=True)
    ):
        zeros = operations.cast_tensor(operations.zeros_like(logits), plan.precision)
        value = operations.ELEMENTWISE["add"](zeros, value)
    result: T = value
    return result


def _get_divisor[T: Tensor](plan: Plan[T], logits: T) -> T | int | None:
    if plan.reduction != "mean" and not plan.loss.averages_rows:
        return None
    return plan.adapter.operations.get_size(logits, last_axis=plan.reduction != "mean")


def _reduce_graph[T: Tensor](
    plan: Plan[T], graph: LossGraph, inputs: Inputs[T], divisor: T | int | None, for_autograd: bool
) -> list[T]:
    """Return each output or its sums; then, for a mean that may have any, the ignored count.

    Dividing before summing keeps the sum from overflowing where the mean does not.
    """
    operations = plan.adapter.operations
    is_ignored = graph.is_ignored if plan.reduction == "mean" else FALSE
    *outputs, mask = run_graph(
        operations, (*graph.values, is_ignored), inputs, plan.precision, for_autograd
    )
    results = []
    for output in outputs:
        value = _broadcast_to_logits(plan, output, inputs)
        if divisor is not None:
            value = operations.ELEMENTWISE["divide"](value, divisor)
        is_summed = plan.reduction != "none" or plan.returns_rows
        results.append(
            operations.sum_elements(value, last_axis=plan.returns_rows) if is_summed else value
        )
    return results if is_ignored is FALSE else [*results, operations.count_true(mask)]


def _finalize_reduction[T: Tensor](call: Call[T], parts: Sequence[T]) -> tuple[T, T | None]:
    """Return the result, and for a mean that may ignore elements, its factor."""
    plan, operations, logits = call.plan, call.plan.adapter.operations, call.tensors[LOGITS]
    multiply, value, scale = operations.ELEMENTWISE["multiply"], parts[0], None
    if plan.loss.output_count > 1:
        value = operations.stack_tensors(parts)
    elif plan.is_elementwise_loss:
        value = operations.match_contiguity(value, call.tensors[LABELS])
    elif plan.loss.averages_rows and plan.reduction != "mean":
        if logits.shape[-1] == 0 and 0 not in logits.shape[:-1]:
            value = multiply(value, math.nan)  # the mean of no classes
    elif len(parts) > 1:
        ignored_count: Any = parts[1]
        count = operations.get_size(logits, last_axis=False) - ignored_count
        # The mean of no elements is 0/0, but that of only ignored elements is 0/1.
        is_all_ignored = operations.cast_tensor((count < 1) & (ignored_count > 0), "int64")
        divisor: Any = operations.cast_tensor(count + is_all_ignored, plan.precision)
        correction = operations.cast_tensor(count + ignored_count, plan.precision) / divisor
        value = multiply(operations.cast_tensor(value, plan.precision), correction)
        scale = operations.cast_tensor(count > 0, plan.precision) / divisor
    return operations.cast_tensor(value, plan.result_dtype), scale


def _choose_level[T: Tensor](plan: Plan[T], inputs: Inputs[T]) -> EdgeCaseLevel:
    """Return the lowest level that the inputs need, if they can be read without waiting."""
    find_extremes, logits = plan.adapter.operations.find_extremes, get_tensor(inputs, LOGITS)
    if not plan.adapter.can_read(logits) or 0 in logits.shape:
        return EdgeCaseLevel.ALL
    low, high = find_extremes(logits)
    if not -EXTREME_LOGIT < low <= high < EXTREME_LOGIT:
        return EdgeCaseLevel.ALL
    if not plan.loss.has_labels:
        return EdgeCaseLevel.NONE
    low, high = find_extremes(get_tensor(inputs, LABELS))
    are_labels_ordinary = 0 <= low <= high <= 1 and not 0 <= plan.signature.ignore_index <= 1
    is_ordinary = are_labels_ordinary and not plan.signature.get_bounded_tensors()
    return EdgeCaseLevel.NONE if is_ordinary else EdgeCaseLevel.INVALID


def _map_chunks[T: Tensor](
    plan: Plan[T], function: Callable[[Inputs[T]], list[T]], inputs: Inputs[T], dtype: str
) -> list[T]:
    """Apply `function` to slices of the first axis, so that its temporaries stay small.

    Its 0-d results are added, and the others are concatenated in `dtype`.
    """
    adapter, logits = plan.adapter, get_tensor(inputs, LOGITS)
    chunk_size = adapter.operations.get_chunk_size(
        [each for each in inputs if not isinstance(each, float)]
    )
    shape = logits.shape
    if chunk_size is None or math.prod(shape) <= chunk_size or shape[0] == 1:
        return function(inputs)
    step = math.ceil(shape[0] / math.ceil(math.prod(shape) / chunk_size))
    outputs: dict[int, Any] = {}
    for start in range(0, shape[0], step):
        rows = slice(start, start + step)
        for k, result in enumerate(
            function([slice_rows(each, rows, len(shape)) for each in inputs])
        ):
            if not result.shape:
                outputs.setdefault(k, []).append(result)
                continue
            if k not in outputs:
                is_elementwise = len(result.shape) == len(shape)
                outputs[k] = (
                    adapter.empty_like(logits, dtype, ())
                    if is_elementwise
                    else adapter.empty(logits, shape[:-1], dtype)
                )
            outputs[k][rows] = result
    stack_tensors, sum_elements = adapter.operations.stack_tensors, adapter.operations.sum_elements
    return [
        sum_elements(stack_tensors(each), last_axis=False) if isinstance(each, list) else each
        for each in outputs.values()
    ]
