"""A linear layer and its loss, computed one tile of logits at a time.

For each tile the framework's matrix product computes the logits, the loss kernel overwrites them
with their gradient, and two more products add the tile's share to the gradients of the input and
of the weight. So the forward pass computes those gradients, and the backward pass only scales them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from ..backends.framework import Tensor
from ..definitions.builtin import BCE, SOFT_MARGIN
from ..definitions.loss import LABELS, LOGITS, POS_WEIGHT, WEIGHT
from . import passes
from .executor import ForwardResult
from .plan import Call
from .request import Request
from .slicing import slice_call
from .validation import get_type_name

CPU_TILE_ELEMENTS = 2**20  # a float32 tile stays in the cache between the kernel and the products
DEVICE_TILE_ELEMENTS = (
    2**26
)  # large enough that launches cost little and the products are efficient
TILE_ALIGNMENT = 64
# In float16 an unweighted built-in loss writes its derivative times this, instead of times 1/(N·C),
# which would underflow. The derivative of any other loss has no known bound, and is not scaled.
FLOAT16_DERIVATIVE_SCALE = 256.0


class LinearLogits(NamedTuple):
    """Stands for `linear(input, weight, bias)` in a call of a loss function."""

    input: Any
    weight: Any
    bias: Any


class MatrixProduct[T](NamedTuple):
    a: T
    b: T
    transpose_a: bool = False
    transpose_b: bool = False


class MatrixOperations[T: Tensor](Protocol):
    """A framework's matrix products."""

    @property
    def CLASS_AXIS(self) -> int:
        """The axis of a `Linear` weight that indexes the outputs."""

    def compute_linear(self, input: T, weight: T, bias: T | None, buffer: T | None = None) -> T:
        """Return the logits, in the memory of the 1-D `buffer` if the framework can do that."""

    def compute_product(self, product: MatrixProduct[T]) -> T: ...
    def accumulate_product(self, target: T, product: MatrixProduct[T], is_first: bool) -> None:
        """Add `product` to the view `target`, in its dtype; or assign it, if `is_first`."""

    def accumulate_column_sums(self, target: T, matrix: T, is_first: bool) -> None: ...
    def make_placeholder(self, like: T, shape: Sequence[int], dtype: str) -> T:
        """Return a tensor of this shape that occupies one element of memory."""


@dataclass(slots=True)
class HeadResult[T: Tensor]:
    """`gradients` are those of `LinearLogits`, in the compute dtype, before `factor` is applied."""

    value: T
    gradients: list[T | None]
    factor: T | float


def check_head_loss(loss: Any, builtin_losses: Sequence[object]) -> None:
    while isinstance(loss, partial):
        loss = loss.func
    if not (
        getattr(loss, "is_elementwise_loss", False) or any(loss is each for each in builtin_losses)
    ):
        name = getattr(loss, "__qualname__", None) or get_type_name(loss)
        raise TypeError(
            f"loss is {name}; expected an elementwise loss function of sigmoid_losses, "
            "or a formula that is decorated with define_loss"
        )


def get_logits_shape(logits: LinearLogits, class_axis: int) -> tuple[int, ...]:
    return (*logits.input.shape[:-1], logits.weight.shape[class_axis])


def get_accumulator_dtype(logits_dtype: str) -> str:
    return "float64" if logits_dtype == "float64" else "float32"


def should_tile(request: Request, class_axis: int, is_cpu: bool) -> bool:
    """Whether the call has a reduction, more than one tile, and shapes that tiling supports."""
    logits = request.arguments[LOGITS]
    input, weight, bias = logits
    if (
        len(input.shape) < 2
        or len(weight.shape) != 2
        or input.shape[-1] != weight.shape[1 - class_axis]
    ):
        return False  # `linear` handles these, or raises its own error
    shape = get_logits_shape(logits, class_axis)
    return (
        math.prod(shape) > (CPU_TILE_ELEMENTS if is_cpu else DEVICE_TILE_ELEMENTS)
        and input.shape[-1] > 0
        and (bias is None or tuple(bias.shape) == shape[-1:])
        and str(request.reduction).lower() != "none"
        and request.class_dim in (-1, len(shape) - 1)
    )


def _split_evenly(size: int, max_length: int) -> list[slice]:
    """Split `range(size)` into aligned slices of nearly equal length."""
    count = -(-size // max_length)
    length = -(-size // (count * TILE_ALIGNMENT)) * TILE_ALIGNMENT
    return [slice(*ends) for ends in pairwise([*range(0, size, length), size])]


def choose_tiles(row_count: int, class_count: int, is_cpu: bool) -> tuple[list[slice], list[slice]]:
    """Tile both axes: a tile of complete rows would be very flat where there are many classes."""
    tile_size = CPU_TILE_ELEMENTS if is_cpu else DEVICE_TILE_ELEMENTS
    columns = _split_evenly(class_count, max(math.isqrt(2 * tile_size), tile_size // row_count))
    return _split_evenly(row_count, max(tile_size // columns[0].stop, 1)), columns


class LinearHead[T: Tensor]:
    """One call of a loss on `LinearLogits`, with all leading axes flattened into rows.

    Args:
        call: The loss's call on a placeholder with the shape and dtype of the logits.
        raises: Whether an invalid label that Python can read is an error instead of a NaN.
    """

    def __init__(
        self, matrices: MatrixOperations[T], logits: LinearLogits, call: Call[T], raises: bool
    ) -> None:
        call.check_shapes()
        self.matrices, self.operations, self.raises = matrices, call.plan.adapter.operations, raises
        self.logits, self.call = logits, self._flatten_call(call)
        self.input = logits.input.reshape([-1, logits.input.shape[-1]])
        self.row_count, self.class_count = self.call.tensors[LOGITS].shape

    def _flatten_call(self, call: Call[T]) -> Call[T]:
        plan, shape = call.plan, tuple(call.tensors[LOGITS].shape)
        if len(shape) == 2:
            return call
        row_count = math.prod(shape[:-1])
        tensors = [
            self.matrices.make_placeholder(call.tensors[LOGITS], (row_count, shape[-1]), plan.dtype)
        ]
        tensor: Any
        for index, tensor in zip(plan.tensor_indices[1:], call.tensors[1:], strict=True):
            if plan.encoding != "dense" and (
                index == LABELS or index >= len(plan.signature.inputs)
            ):
                if plan.encoding == "indices":
                    tensor = tensor.reshape([row_count, *tensor.shape[len(shape) - 1 :]])
            elif math.prod(tensor.shape[:-1]) > 1:
                tensor = tensor.expand([*shape[:-1], tensor.shape[-1]]).reshape(
                    [row_count, tensor.shape[-1]]
                )
            elif len(tensor.shape) > 1:
                tensor = tensor.reshape(tensor.shape[-1:])
            tensors.append(tensor)
        return replace(call, tensors=tensors)

    def _choose_derivative_scale(self) -> float:
        plan = self.call.plan
        if plan.dtype != "float16":
            return plan.get_nominal_scale((self.row_count, self.class_count))
        is_unweighted = plan.signature.inputs[WEIGHT] == plan.signature.inputs[POS_WEIGHT] == 1.0
        return (
            FLOAT16_DERIVATIVE_SCALE
            if is_unweighted and plan.loss.is_asymptotically_linear
            else 1.0
        )

    def _select_classes(self, weight: Any, columns: slice) -> Any:
        return weight[columns] if self.matrices.CLASS_AXIS == 0 else weight[:, columns]

    def _get_products(self, gradient: T, input: T, weight: T) -> list[MatrixProduct[T]]:
        """Return the input's gradient and the weight's, given the `gradient` of the logits."""
        if self.matrices.CLASS_AXIS == 0:
            return [
                MatrixProduct(gradient, weight),
                MatrixProduct(gradient, input, transpose_a=True),
            ]
        return [
            MatrixProduct(gradient, weight, transpose_b=True),
            MatrixProduct(input, gradient, transpose_a=True),
        ]

    def run_tiles(self, needs_gradients: Sequence[bool]) -> HeadResult[T]:
        """Compute the loss, and the gradients of those `LinearLogits` for which they are needed."""
        matrices, cast_tensor, plan = self.matrices, self.operations.cast_tensor, self.call.plan
        _, weight, bias = self.logits
        gradients: list[Any] = [
            plan.adapter.empty(self.input, tensor.shape, get_accumulator_dtype(plan.dtype))
            if is_needed
            else None
            for tensor, is_needed in zip((self.input, weight, bias), needs_gradients, strict=True)
        ]
        grad_input, grad_weight, grad_bias = gradients
        derivative_scale, results = self._choose_derivative_scale(), []
        row_slices, column_slices = choose_tiles(
            self.row_count, self.class_count, plan.device == "cpu"
        )
        # One buffer for all tiles: malloc would fragment its heap up to the size of the logits.
        buffer = plan.adapter.empty(
            self.input, [row_slices[0].stop * column_slices[0].stop], plan.dtype
        )
        for columns in column_slices:
            weight_tile = cast_tensor(self._select_classes(weight, columns), plan.dtype)
            bias_tile = None if bias is None else cast_tensor(bias[columns], plan.dtype)
            for rows in row_slices:
                input_tile = cast_tensor(self.input[rows], plan.dtype)
                tile = slice_call(
                    self.call,
                    matrices.compute_linear(input_tile, weight_tile, bias_tile, buffer),
                    rows,
                    columns,
                )
                if not any(needs_gradients):
                    results.append(
                        self._summarize_tile(passes.run_forward(tile, False, None, self.raises))
                    )
                    continue
                result, gradient = passes.run_forward_in_place(tile, derivative_scale, self.raises)
                results.append(self._summarize_tile(result))
                for_input, for_weight = self._get_products(gradient, input_tile, weight_tile)
                if grad_input is not None:
                    matrices.accumulate_product(grad_input[rows], for_input, columns.start == 0)
                if grad_weight is not None:
                    matrices.accumulate_product(
                        self._select_classes(grad_weight, columns), for_weight, rows.start == 0
                    )
                if grad_bias is not None:
                    matrices.accumulate_column_sums(grad_bias[columns], gradient, rows.start == 0)
        value, scale = self._combine_tiles(results)
        if grad_input is not None:
            gradients[0] = grad_input.reshape(self.logits.input.shape)
        return HeadResult(value, gradients, scale / derivative_scale)

    def _summarize_tile(self, result: ForwardResult[T]) -> tuple[Any, Any]:
        """Return the tile's value and scale: on a CPU as floats, which pin no freed heap block."""
        if not self.call.plan.adapter.can_read(result.value):
            return result.value, result.scale
        return result.value.item(), result.scale if isinstance(
            result.scale, float
        ) else result.scale.item()

    def _combine_tiles(self, tiles: Sequence[tuple[Any, Any]]) -> tuple[T, Any]:
        """Return the loss, and the factor that its reduction applies to each element.

        A tile's mean is weighted by its number of non-ignored elements, which is 1 / scale.
        """
        operations, plan = self.operations, self.call.plan
        like, dtype = plan.adapter.empty(self.input, (), plan.result_dtype), plan.result_dtype
        if isinstance(tiles[0][0], float):
            if plan.reduction == "sum":
                return operations.make_constant(sum(value for value, _ in tiles), like), 1.0
            counts = [round(1 / scale) if scale else 0 for _, scale in tiles]
            total = max(sum(counts), 1)
            mean = sum(
                value * (count / total) for (value, _), count in zip(tiles, counts, strict=True)
            )
            return operations.make_constant(mean, like), 1 / total
        values: Any = operations.stack_tensors([value for value, _ in tiles])
        factor: Any = 1.0
        if plan.reduction == "mean":
            scales: Any = operations.stack_tensors(
                [
                    operations.make_constant(s, like)
                    if isinstance(s, float)
                    else operations.cast_tensor(s, dtype)
                    for _, s in tiles
                ]
            )
            weights: Any = operations.ELEMENTWISE["where"](scales > 0, 1.0 / scales, 0.0)
            factor = 1.0 / weights.sum().clip(min=1.0)
            values = values * (weights * factor)
        return operations.cast_tensor(
            operations.sum_elements(values, last_axis=False), dtype
        ), factor

    def compute_differentiable_gradients(
        self, grad_output: T, needs_gradients: Sequence[bool]
    ) -> list[T | None]:
        """Compute the gradients from the complete logits, in a differentiable way."""
        matrices, cast_tensor, plan = self.matrices, self.operations.cast_tensor, self.call.plan
        input, weight = (
            cast_tensor(self.input, plan.dtype),
            cast_tensor(self.logits.weight, plan.dtype),
        )
        bias = None if self.logits.bias is None else cast_tensor(self.logits.bias, plan.dtype)
        logits: Any = matrices.compute_linear(input, weight, bias)
        scale = passes.run_forward(
            replace(self.call, tensors=[logits.detach(), *self.call.tensors[1:]]),
            False,
            None,
            False,
        ).scale
        call = replace(self.call, tensors=[logits, *self.call.tensors[1:]])
        gradient: Any = passes.run_backward(call, scale, grad_output, LOGITS, None, True, None)
        results: list[Any] = [
            *(
                matrices.compute_product(each)
                for each in self._get_products(gradient, input, weight)
            ),
            gradient.sum(0),
        ]
        return [
            cast_tensor(result.reshape(tensor.shape), plan.adapter.describe_tensor(tensor).dtype)
            if is_needed
            else None
            for result, tensor, is_needed in zip(results, self.logits, needs_gradients, strict=True)
        ]


def prepare_request(
    request: Request, placeholder: object, class_count: int
) -> tuple[Request, float]:
    """Return the request for the tiles, and the factor to apply to their result.

    A tile has only part of each row, so soft margin becomes BCE, whose sum it divides by C.
    """
    tiled = request.replace_arguments((placeholder, *request.arguments[LABELS:]))
    tiled.class_dim = -1
    if request.loss is not SOFT_MARGIN:
        return tiled, 1.0
    tiled.loss = BCE
    return tiled, 1 / class_count if str(request.reduction).lower() == "sum" else 1.0


def check_siglip_shapes(image_features: Any, text_features: Any, scale: Any, bias: Any) -> None:
    shapes = tuple(image_features.shape), tuple(text_features.shape)
    if len(shapes[0]) != 2 or len(shapes[1]) != 2 or shapes[0][1] != shapes[1][1]:
        raise ValueError(
            f"image_features has shape {shapes[0]} and text_features {shapes[1]}; "
            "expected (N, F) and (M, F)"
        )
    for name, value in (("logit_scale", scale), ("logit_bias", bias)):
        if (
            not isinstance(value, (int, float))
            and value is not None
            and math.prod(value.shape) != 1
        ):
            raise ValueError(f"{name} has shape {tuple(value.shape)}; expected one number")
