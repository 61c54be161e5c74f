"""Restrict a call to a range of its logits' first axis, and optionally of their last axis."""

import math
from typing import Any

from ..backends.framework import Tensor
from ..definitions.loss import LABELS, LOGITS
from .plan import Call, ClassWindow


def slice_rows(value: Any, rows: slice, rank: int) -> Any:
    """Slice an input that broadcasts to logits of this `rank`, unless it lacks their first axis."""
    has_rows = not isinstance(value, float) and len(value.shape) == rank and value.shape[0] > 1
    return value[rows] if has_rows else value


def slice_call[T: Tensor](
    call: Call[T], logits: T, rows: slice, columns: slice | None = None
) -> Call[T]:
    """Return the call on `logits`, which stand for `rows` and `columns` of those of `call`.

    Class indices and CSR entries are not filtered by column: a `ClassWindow` selects among them.
    """
    plan, shape = call.plan, call.tensors[LOGITS].shape
    tensors = [logits]
    tensor: Any
    for index, tensor in zip(plan.tensor_indices[1:], call.tensors[1:], strict=True):
        is_label_array = plan.encoding != "dense" and (
            index == LABELS or index >= len(plan.signature.inputs)
        )
        if not is_label_array:
            tensor = slice_rows(tensor, rows, len(shape))
            if columns is not None and tensor.shape and tensor.shape[-1] > 1:
                tensor = tensor[..., columns]
        elif plan.encoding == "indices":
            tensor = tensor[rows]
        elif index == plan.tensor_indices[-1]:  # the CSR row offsets
            rows_per_slice = math.prod(shape[1:-1])
            tensor = tensor[rows.start * rows_per_slice : rows.stop * rows_per_slice + 1]
        tensors.append(tensor)
    window = call.window if columns is None else ClassWindow(columns.start, shape[-1])
    return Call(plan, tensors, call.scalars, window)
