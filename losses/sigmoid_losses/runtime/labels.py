"""Expand class indices and sparse labels to one label per logit, with framework operations.

An invalid index or offset makes the labels of its row NaN, and is never used to address memory.
These functions use the operators and methods that the tensors of both frameworks have.
"""

import math
from typing import Any

from ..backends.framework import Tensor
from ..definitions.loss import LABELS, LOGITS
from ..definitions.signature import IGNORED_ROW_LABEL
from .plan import Call, Inputs, get_tensor
from .request import LABEL_VALUES, ROW_OFFSETS


def get_dense_inputs[T: Tensor](call: Call[T]) -> Inputs[T]:
    """Return the call's inputs, with dense labels."""
    inputs, encoding = call.get_inputs(), call.plan.encoding
    if encoding == "dense":
        return inputs
    dense = _expand_indices(call, inputs) if encoding == "indices" else _expand_csr(call, inputs)
    return [inputs[LOGITS], dense, *inputs[LABELS + 1 : LABEL_VALUES]]


def could_be_multi_hot[T: Tensor](call: Call[T]) -> bool:
    """Whether class indices have the shape of dense labels, so that their values must decide."""
    indices, logits = call.tensors[LABELS].shape, call.tensors[LOGITS].shape
    if len(indices) != len(logits) or call.plan.tensor_indices[-1] >= len(
        call.plan.signature.inputs
    ):
        return False
    count, class_count = indices[call.plan.get_class_axis(logits)], call.get_window().class_count
    return type(count) is int and type(class_count) is int and count == class_count > 1


def detect_multi_hot(indices: Any, axis: int) -> Any:
    """Return a 0-d bool tensor: whether all `indices` are 0 or 1, and some row repeats one."""
    is_binary = ((indices >= 0) & (indices <= 1)).all()
    return is_binary & (indices.sum(axis) != 1).any() if indices.shape[axis] == 2 else is_binary


def _expand_indices[T: Tensor](call: Call[T], inputs: Inputs[T]) -> T:
    plan, logits = call.plan, call.tensors[LOGITS]
    operations, axis = plan.adapter.operations, plan.get_class_axis(logits.shape)
    where = operations.ELEMENTWISE["where"]
    indices: Any = operations.cast_tensor(call.tensors[LABELS], "int64")
    label_values = inputs[LABEL_VALUES]
    values: Any = indices * 0 + 1 if isinstance(label_values, float) else label_values
    values = operations.cast_tensor(values, plan.precision)
    if len(indices.shape) < len(logits.shape):
        indices, values = (
            operations.insert_axis(indices, axis),
            operations.insert_axis(values, axis),
        )
    first_class, class_count = call.get_window()
    ignore_index = plan.signature.ignore_index
    is_ignored = indices == int(ignore_index) if ignore_index.is_integer() else indices != indices
    is_class = (indices >= 0) & (indices < class_count) & ~is_ignored
    is_invalid = ((indices < -1) | (indices > class_count)) & ~is_ignored
    if not isinstance(label_values, float):  # the maximum below would hide a negative value
        is_invalid = is_invalid | (is_class & ~(values >= -plan.signature.label_tolerance))
    is_row_ignored = is_ignored.any(axis, keepdim=True)
    is_row_invalid = (is_invalid | (is_class & is_row_ignored)).any(axis, keepdim=True)
    if could_be_multi_hot(call):
        is_row_invalid = is_row_invalid | detect_multi_hot(indices, axis)
    columns = indices - first_class
    is_present = is_class & (columns >= 0) & (columns < logits.shape[axis])
    dense = operations.scatter_max(
        logits, where(is_present, columns, columns * 0), where(is_present, values, 0.0), axis
    )
    return where(is_row_invalid, math.nan, where(is_row_ignored, IGNORED_ROW_LABEL, dense))


def _expand_csr[T: Tensor](call: Call[T], inputs: Inputs[T]) -> T:
    plan, logits = call.plan, call.tensors[LOGITS]
    operations, (first_class, class_count) = plan.adapter.operations, call.get_window()
    where, width = operations.ELEMENTWISE["where"], logits.shape[-1]
    values = operations.cast_tensor(get_tensor(inputs, LABEL_VALUES), plan.precision)
    offsets: Any = operations.cast_tensor(get_tensor(inputs, ROW_OFFSETS), "int64")
    classes: Any = operations.cast_tensor(call.tensors[LABELS], "int64")
    entry_count, row_count = classes.shape[0], offsets.shape[0] - 1
    if not entry_count or not width or not row_count:
        dense = operations.cast_tensor(operations.zeros_like(logits), plan.precision)
    else:
        rows: Any = operations.find_csr_rows(offsets, entry_count)
        columns, is_class = classes - first_class, (classes >= 0) & (classes < class_count)
        is_in_window = (columns >= 0) & (columns < width)
        is_used = (rows >= 0) & (rows < row_count) & (is_in_window | ~is_class)
        flat_indices = where(
            is_used, rows * width + where(is_in_window, columns, columns * 0), rows * 0
        )
        dense = operations.scatter_add(
            logits, flat_indices, where(is_used, where(is_class, values, math.nan), 0.0)
        )
    starts, ends = offsets[:-1], offsets[1:]
    is_row_invalid = (starts < 0) | (starts > ends) | (ends > entry_count)
    return where(is_row_invalid.reshape([*logits.shape[:-1], 1]), math.nan, dense)
