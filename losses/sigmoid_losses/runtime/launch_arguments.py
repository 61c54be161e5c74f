"""Turn the tensors of a call into addresses and layouts for a kernel, copying only if necessary."""

import math
from collections.abc import Hashable, Sequence

from ..backends.framework import AxisOrder, Tensor
from ..backends.kernel import NO_LABEL_ARGUMENTS, LabelArguments, LabelStorage, LaunchArguments
from ..definitions.loss import LABELS, LOGITS
from ..definitions.signature import InputSpec, TensorSpec
from ..dtypes import FLOAT_DTYPES, get_itemsize
from ..errors import KernelUnavailableError
from .labels import could_be_multi_hot, get_dense_inputs
from .layout import SAME_LAYOUT, find_layout, find_memory_order
from .plan import Call, Plan, get_tensor
from .request import LABEL_VALUES, ROW_OFFSETS
from .validation import remove_axis

# In the average row. Each block of a row scans all its entries, so beyond this it is faster to
# expand the labels first.
MAX_POSITIVES_PER_ROW = 1024


def _is_class_map[T: Tensor](call: Call[T]) -> bool:
    """Whether the labels are one class index for each position, without values."""
    plan, shape = call.plan, call.tensors[LOGITS].shape
    if plan.encoding != "indices" or plan.tensor_indices[-1] >= len(plan.signature.inputs):
        return False
    indices = call.tensors[LABELS].shape
    return len(indices) != len(shape) or indices[plan.get_class_axis(shape)] == 1


def get_output_order[T: Tensor](call: Call[T]) -> AxisOrder:
    """Return the axis order of the outputs: that of the logits, where a kernel can keep it."""
    plan, logits = call.plan, call.tensors[LOGITS]
    if logits.is_contiguous() or plan.returns_rows:
        return None
    order = find_memory_order(logits.shape, plan.adapter.get_strides(logits))
    if plan.encoding == "dense":
        # As in stock, an elementwise loss is contiguous if its labels are, so that `view` works.
        return None if plan.is_elementwise_loss and call.tensors[LABELS].is_contiguous() else order
    axis = plan.get_class_axis(logits.shape)
    is_channels_last = order == (*remove_axis(range(len(logits.shape)), axis), axis)
    return order if is_channels_last and _is_class_map(call) else None


def choose_label_storage[T: Tensor](call: Call[T]) -> LabelStorage:
    """Choose how a kernel reads class indices or sparse labels; "dense" expands them first."""
    plan, shape, labels = call.plan, call.tensors[LOGITS].shape, call.tensors[LABELS].shape
    if plan.class_dim != -1 and plan.get_class_axis(shape) != len(shape) - 1:
        if not _is_class_map(call):
            return "dense"
        return "class_map" if get_output_order(call) is None else "rows"
    if plan.encoding == "sparse":
        return "rows" if labels[0] <= MAX_POSITIVES_PER_ROW * math.prod(shape[:-1]) else "dense"
    if len(labels) != len(shape):
        return "rows"
    return "dense" if could_be_multi_hot(call) or labels[-1] > MAX_POSITIVES_PER_ROW else "rows"


class LaunchArgumentBuilder[T: Tensor]:
    """Builds the arguments for one plan. `input_specs` describes the inputs as they are stored."""

    def __init__(self, plan: Plan[T], label_storage: LabelStorage) -> None:
        self.plan, self.adapter, self.label_storage = plan, plan.adapter, label_storage
        self.get_address = plan.adapter.get_address
        self.input_specs = list(plan.signature.inputs)
        self.has_label_values = (
            label_storage != "dense" and len(self.input_specs) in plan.descriptions
        )
        self.has_fast_path = plan.encoding == "dense"
        if label_storage != "dense":
            dtype = plan.descriptions[LABELS].dtype
            self.index_dtype = "int32" if dtype == "int32" or get_itemsize(dtype) < 4 else "int64"
            if (
                plan.encoding == "sparse"
                and plan.descriptions[plan.tensor_indices[-1]].dtype != dtype
            ):
                self.index_dtype = "int64"
            self.input_specs[LABELS] = TensorSpec(self.index_dtype)
            self.has_fast_path = (
                plan.class_dim == -1 and dtype == self.index_dtype and not self.has_label_values
            )
        elif plan.encoding != "dense":
            self.input_specs[LABELS] = TensorSpec(plan.precision)
        self.tensor_count = sum(isinstance(spec, TensorSpec) for spec in self.input_specs)
        self.factor_specs: dict[Hashable, TensorSpec] = {}  # by the tensor's cache key

    def build_arguments(self, call: Call[T], shape: Sequence[int], size: int) -> LaunchArguments:
        """Return the arguments for the inputs. `shape` and `size` are those of the logits."""
        if not self.has_fast_path or call.window is not None:
            return self._build_strided_arguments(call, shape, size)
        # The usual call: every tensor is contiguous, with shape `shape` or `shape[-1:]`.
        count, columns, labels = self.tensor_count, shape[-1] if shape else 1, NO_LABEL_ARGUMENTS
        addresses, repeats, periods = (
            [*map(self.get_address, call.tensors)],
            [0] * count,
            [0] * count,
        )
        for position in range(LABELS, count):
            tensor_shape = call.tensors[position].shape
            if position == LABELS and self.label_storage != "dense":
                if tensor_shape != shape[:-1] and (
                    len(tensor_shape) != len(shape) or tensor_shape[:-1] != shape[:-1]
                ):
                    return self._build_strided_arguments(call, shape, size)
                entry_count = math.prod(tensor_shape)
                labels = LabelArguments(0, 0, entry_count, entry_count * columns // size, columns)
            elif tensor_shape != shape:
                if position == LABELS or not shape or tensor_shape != shape[-1:]:
                    return self._build_strided_arguments(call, shape, size)
                repeats[position], periods[position] = 1, columns
        if 0 in addresses or not shape:
            return self._build_strided_arguments(call, shape, size)
        return LaunchArguments(size, columns, addresses, repeats, periods, [*call.scalars], labels)

    def _build_strided_arguments(
        self, call: Call[T], shape: Sequence[int], size: int
    ) -> LaunchArguments:
        for tensor in call.tensors:
            self._check_readable(tensor)
        call.check_shapes()
        arguments = LaunchArguments(size, shape[-1] if shape else 1, [], [], [], [*call.scalars])
        arguments.order = get_output_order(call)
        for position, tensor in enumerate(call.tensors[: self.tensor_count]):
            if position == LABELS and self.label_storage != "dense":
                self._append_label_indices(arguments, call, shape)
                continue
            if position == LABELS and self.plan.encoding != "dense":
                with self.adapter.operations.disable_amp():
                    tensor = get_tensor(get_dense_inputs(call), LABELS)
                arguments.temporaries = (*arguments.temporaries, tensor)
            self._append_broadcast(
                arguments, tensor, shape, requires_same_layout=position <= LABELS
            )
        return arguments

    def _check_readable(self, tensor: T) -> None:
        if not self.get_address(tensor) and (reason := self.adapter.get_unreadable_reason(tensor)):
            raise KernelUnavailableError(reason)

    def _append_broadcast(
        self,
        arguments: LaunchArguments,
        tensor: T,
        shape: Sequence[int],
        requires_same_layout: bool,
    ) -> None:
        order = arguments.order
        if order is None and tensor.shape == shape and tensor.is_contiguous():
            arguments.append_tensor(tensor.data_ptr(), *SAME_LAYOUT)
            return
        layout = find_layout(tensor.shape, self.adapter.get_strides(tensor), shape, order)
        if layout is None or (requires_same_layout and layout != SAME_LAYOUT):
            tensor, layout = self.adapter.copy_contiguous(tensor, shape, order), SAME_LAYOUT
            arguments.temporaries = (*arguments.temporaries, tensor)
        arguments.append_tensor(tensor.data_ptr(), *layout)

    def _get_contiguous_address(
        self, arguments: LaunchArguments, tensor: T | float, dtype: str
    ) -> int:
        """Return the address of `tensor` or of a contiguous copy in `dtype`; 0 if it is absent."""
        if isinstance(tensor, float) or 0 in tensor.shape:
            return 0
        with self.adapter.operations.disable_amp():
            tensor = self.adapter.operations.cast_tensor(tensor, dtype)
        if not tensor.is_contiguous():
            tensor = self.adapter.copy_contiguous(tensor, tensor.shape, None)
        arguments.temporaries = (*arguments.temporaries, tensor)
        return tensor.data_ptr()

    def _append_label_indices(
        self, arguments: LaunchArguments, call: Call[T], shape: Sequence[int]
    ) -> None:
        inputs, axis, window = call.get_inputs(), self.plan.get_class_axis(shape), call.get_window()
        indices, entry_count = call.tensors[LABELS], math.prod(call.tensors[LABELS].shape)
        arguments.append_tensor(
            self._get_contiguous_address(arguments, indices, self.index_dtype), *SAME_LAYOUT
        )
        if self.label_storage == "rows":
            arguments.columns = shape[axis]
        arguments.labels = LabelArguments(
            values_address=self._get_contiguous_address(
                arguments, inputs[LABEL_VALUES], self.plan.precision
            ),
            offsets_address=self._get_contiguous_address(
                arguments, inputs[ROW_OFFSETS], self.index_dtype
            ),
            entry_count=entry_count,
            entries_per_row=entry_count * shape[axis] // arguments.size
            if self.plan.encoding == "indices"
            else 0,
            class_count=window.class_count,
            first_class=window.first_class,
            class_stride=math.prod(shape[axis + 1 :]),
        )

    def append_grad_output(
        self, arguments: LaunchArguments, shape: Sequence[int], grad_output: T
    ) -> TensorSpec:
        """Append one tensor argument for each output of the loss, and return their spec."""
        if not (address := self.get_address(grad_output)):
            self._check_readable(grad_output)
        spec = self._get_factor_spec(grad_output)
        if not spec.has_axes:
            arguments.append_tensor(address, 1, 1)
        elif self.plan.returns_rows:
            address = address or self._get_contiguous_address(arguments, grad_output, spec.dtype)
            row_count = arguments.size // shape[-1]
            for k in range(self.plan.loss.output_count):
                arguments.append_tensor(
                    address + k * row_count * get_itemsize(spec.dtype), shape[-1], row_count
                )
        else:
            self._append_broadcast(arguments, grad_output, shape, requires_same_layout=False)
        return spec

    def append_scale(self, arguments: LaunchArguments, scale: T | float) -> InputSpec:
        if isinstance(scale, float):
            arguments.scalars.append(scale)
            return None
        arguments.append_tensor(scale.data_ptr(), 1, 1)
        return self._get_factor_spec(scale)

    def _get_factor_spec(self, factor: T) -> TensorSpec:
        key = self.adapter.get_cache_key(factor)
        if (spec := self.factor_specs.get(key)) is None:
            dtype, device, has_axes = self.adapter.describe_tensor(factor)
            if device != self.plan.device or dtype not in FLOAT_DTYPES:
                raise KernelUnavailableError(
                    f"grad_output is {dtype} on {device}; expected floats on {self.plan.device}"
                )
            spec = self.factor_specs[key] = TensorSpec(dtype, has_axes)
        return spec
