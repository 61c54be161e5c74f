"""Worker side: build the timed call for a case, grade it, and count the bytes it must move."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import InternalError
from ..oracle import grading
from ..oracle.expected import compute_expected_outputs
from ..oracle.grading import Output
from ..spec import labels
from ..spec.arrays import Array, Shape, get_numpy_dtype
from ..spec.cases import Case, Quantity, count_elements
from ..spec.catalog import ALL_LOSSES
from ..spec.inputs import Inputs, get_output_shape
from ..worker.frameworks import Tensor
from ..worker.heads import make_head_arrays
from ..worker.runner import Runner, get_weight_names, make_training_step
from ..worker.targets import Target, get_varied_parameter

SHAPE_RADIUS = 16  # largest change of each of the last two sizes
GRAD_OUTPUT_FACTORS = (1.0, 0.375, 3.0, 0.75)


class TimedCall(NamedTuple):
    step: Callable[[], Any]  # the timed function; returns the loss
    leaves: list[Tensor]  # the inputs that get a gradient
    gradients: Callable[[], dict[Quantity, Output]]  # as left by the first step


def bind_call(runner: Runner, case: Case, target: Target, case_inputs: Inputs) -> TimedCall:
    """Bind `target` to newly allocated tensors. Each trial binds the same target again.

    Even if `case.varies` is set, the first step runs the case unmodified.
    """
    adapter, tensors = runner.adapter, runner.make_tensors(case, case_inputs)
    if case.mode == "static":
        graph = runner.build_static_graph(case, target, case_inputs)
        return TimedCall(graph.run, [tensors["x"]], lambda: {"gradient": graph.gradient()})
    forward: Callable[[], Tensor] = partial(target.function, **tensors)
    if case.varies == "parameter":
        forward = _schedule_parameter(forward, case.parameters[str(get_varied_parameter(case))])
    leaves = [tensors[tensor_name] for _, tensor_name in case.gradients]
    grad_outputs = [None]
    if leaves and (case.reduction == "none" or case.upstream):
        factors = GRAD_OUTPUT_FACTORS if case.upstream == "changing" else (1.0,)
        # A half-precision reduction may return a wider dtype, which `grad_output` must match.
        is_reduced = case.reduction != "none" or case.is_segmentation
        may_widen = is_reduced and get_numpy_dtype(case.dtype).itemsize == 2
        dtype = adapter.to_output(forward()).dtype if may_widen else case.dtype
        grad_outputs = [
            runner.make_grad_output(case, case_inputs, dtype, factor) for factor in factors
        ]
    steps = [
        make_training_step(adapter, forward, leaves, grad_output) for grad_output in grad_outputs
    ]
    if case.varies == "shape":
        steps += _make_varying_shape_steps(runner, case, target, case_inputs)
    return TimedCall(
        steps[0] if len(steps) == 1 else _cycle_steps(steps),
        leaves,
        lambda: runner.convert_gradients(case, [leaf.grad for leaf in leaves]),
    )


def _cycle_steps(steps: list[Callable[[], Tensor]]) -> Callable[[], Tensor]:
    cycle = itertools.cycle(steps)
    return lambda: next(cycle)()


def _schedule_parameter(forward: Callable[..., Tensor], start: float) -> Callable[[], Tensor]:
    values = (start * (1 - 1e-9 * count) for count in itertools.count())
    return lambda: forward(parameter=next(values))


def _make_varying_shape_steps(
    runner: Runner, case: Case, target: Target, case_inputs: Inputs
) -> list[Callable[[], Tensor]]:
    """Return steps for about a thousand shapes, whose mean size is the case's.

    Their tensors are views of one buffer, and each step frees the previous step's gradient, so that
    the cache is as warm as for a repeated call.
    """
    adapter, (*batch, rows, classes) = runner.adapter, case.shape

    def get_nearby_sizes(length: int) -> range:
        radius = min(SHAPE_RADIUS, length - 1)
        return range(length - radius, length + radius + 1)

    shapes = [
        (*batch, *last)
        for last in itertools.product(get_nearby_sizes(rows), get_nearby_sizes(classes))
    ]
    arrays = runner.make_arrays(case, case_inputs) | {
        "upstream": (np.ones(1, "float32"), case.dtype)
    }
    buffers = {
        name: adapter.make_tensor(np.resize(array, math.prod(shapes[-1])), dtype, case.device)
        for name, (array, dtype) in arrays.items()
    }

    def make_view(name: str, shape: Shape) -> Tensor:
        return buffers[name][: math.prod(shape)].reshape(shape)

    shapes.remove(case.shape)
    logits = [
        adapter.make_leaf(make_view("x", s)) if case.gradients else make_view("x", s)
        for s in shapes
    ]
    return [
        make_training_step(
            adapter,
            partial(target.function, x=logits[index], y=make_view("y", shape)),
            [logits[index - 1]] if case.gradients else [],
            make_view("upstream", get_output_shape(case, shape))
            if case.reduction == "none"
            else None,
        )
        for index, shape in enumerate(shapes)
    ]


def grade_call(
    runner: Runner, case: Case, case_inputs: Inputs, call: TimedCall, value: Tensor
) -> list[grading.GradeResult]:
    """Grade the first step's `value` and gradients."""
    outputs: dict[Quantity, Output] = {
        "value": runner.check_output(case, value),
        **call.gradients(),
    }
    try:
        expected = compute_expected_outputs(case, case_inputs)
        return [grading.grade_output(case, outputs[name], expected[name]) for name in outputs]
    except MemoryError:
        raise
    except Exception as error:  # must not be attributed to the implementation
        raise InternalError(f"cannot grade {case}") from error


def count_min_bytes(case: Case, case_inputs: Inputs) -> int:
    """Return the bytes moved if each input is read once and each output is written once."""
    item_bytes = get_numpy_dtype(case.dtype).itemsize
    label_bytes = get_numpy_dtype(case.label_dtype or case.dtype).itemsize

    def count_tiled_elements(block: Array) -> int:
        return int(case_inputs.tile_block(block, "bool").size)

    sizes = {
        "x": count_elements(case) * item_bytes,
        "y": count_elements(case) * label_bytes * ALL_LOSSES[case.loss].has_labels,
    }
    if case_inputs.head:
        arrays = make_head_arrays(case, case_inputs.head, case_inputs.tiles)
        sizes |= {
            name: array.size * get_numpy_dtype(dtype).itemsize
            for name, (array, dtype) in arrays.items()
        }
    if case.label_form:
        indices, values = labels.encode_labels(case, case_inputs.labels, case_inputs.tiles)
        sizes["y"] = indices.nbytes + (0 if values is None else values.size * label_bytes)
    sizes |= {
        name: count_tiled_elements(getattr(case_inputs, name)) * item_bytes
        for name in get_weight_names(case_inputs)
    }
    result = math.prod(get_output_shape(case, case.shape)) * item_bytes
    backward = (
        result + sum(sizes[tensor_name] for _, tensor_name in case.gradients)
        if case.gradients
        else 0
    )
    return int(sum(sizes.values()) + result + backward)
