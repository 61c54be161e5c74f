"""Find the invalid label, index or parameter of a call, and raise an error that names it."""

from typing import Any

import numpy as np

from ..backends.composed.interpreter import run_graph
from ..backends.framework import Tensor
from ..definitions.graph_builder import EdgeCaseLevel, build_graph
from ..definitions.loss import LABELS, LOGITS
from .labels import could_be_multi_hot, detect_multi_hot, get_dense_inputs
from .plan import Call, get_tensor
from .request import LABEL_VALUES, ROW_OFFSETS


def raise_if_invalid[T: Tensor](call: Call[T]) -> None:
    plan, adapter, inputs = call.plan, call.plan.adapter, call.get_inputs()
    operations = adapter.operations
    call.check_shapes()
    dense = get_dense_inputs(call)
    is_invalid = build_graph(plan.signature, EdgeCaseLevel.INVALID).is_invalid
    (mask,) = run_graph(operations, [is_invalid], dense, plan.precision, False)
    if isinstance(mask, (bool, float)) or not operations.count_true(mask).item():
        return
    for index, parameter in plan.signature.get_bounded_tensors().items():
        for extreme in operations.find_extremes(get_tensor(inputs, index)):
            if not parameter.low <= extreme <= parameter.high:
                raise ValueError(
                    f"{parameter.name} contains {extreme:g}; expected {parameter.expected}"
                )
    labels = adapter.to_numpy(get_tensor(dense, LABELS))
    is_invalid_element = np.broadcast_to(adapter.to_numpy(mask) != 0, labels.shape)
    if plan.encoding == "indices":
        raise _diagnose_indices(call, is_invalid_element)
    if plan.encoding == "sparse":
        _check_csr_structure(call)
    low, high = operations.find_extremes(call.tensors[LOGITS])
    raise _make_label_error(float(labels[is_invalid_element][0]), 0 <= low <= high <= 1)


def _make_label_error(label: float, are_logits_in_unit_interval: bool) -> ValueError:
    hint = f"if it marks elements to ignore, pass ignore_index={label:g}".replace(
        "=nan", "=math.nan"
    )
    if label == -1:
        hint = f"if the labels are ±1, pass (y + 1) / 2; {hint}"
    elif label > 1 and label.is_integer():
        if label == 255:
            hint += "; if the mask is 0 and 255, divide it by 255"
        hint += "; if the labels are class numbers, pass Indices(labels)"
    elif are_logits_in_unit_interval and np.isfinite(label):
        hint = "all logits are in [0, 1], so the arguments may be swapped; the logits come first"
    return ValueError(f"a label is {label:.9g}; expected labels in [0, 1]: {hint}")


def _diagnose_indices[T: Tensor](call: Call[T], is_invalid_element: Any) -> ValueError:
    plan, to_numpy = call.plan, call.plan.adapter.to_numpy
    axis, class_count = plan.get_class_axis(is_invalid_element.shape), call.get_window().class_count
    is_invalid_row, ignore_index = is_invalid_element.any(axis), plan.signature.ignore_index

    def select_invalid_rows(tensor: T) -> Any:
        array = to_numpy(tensor)
        by_row = (
            np.moveaxis(array, axis, -1) if array.ndim > is_invalid_row.ndim else array[..., None]
        )
        return by_row[is_invalid_row]

    if could_be_multi_hot(call) and detect_multi_hot(to_numpy(call.tensors[LABELS]), axis):
        return ValueError(
            "the class indices have the logits' shape and are all 0 or 1, so they look like "
            "multi-hot labels; pass those directly, without Indices"
        )
    indices = select_invalid_rows(call.tensors[LABELS])
    is_ignored = indices == ignore_index
    if (out_of_range := indices[((indices < -1) | (indices > class_count)) & ~is_ignored]).size:
        index = int(out_of_range[0])
        return ValueError(
            f"a class index is {index}; expected 0 to {class_count - 1}, "
            f"or -1 or {class_count} for no class: if it marks rows to ignore, "
            f"pass ignore_index={index}"
        )
    is_class = (indices >= 0) & (indices < class_count) & ~is_ignored
    if (is_ignored.any(-1) & is_class.any(-1)).any():
        padding = class_count if ignore_index == -1 else -1
        return ValueError(
            f"a row of class indices has both classes and ignore_index={ignore_index:g}, which "
            f"ignores the entire row; pad rows with {padding} instead"
        )
    values = select_invalid_rows(get_tensor(call.get_inputs(), LABEL_VALUES))[is_class]
    value = values[~(abs(values - 0.5) <= 0.5 + plan.signature.label_tolerance)][0]
    return ValueError(f"a value of the class indices is {value:.9g}; expected values in [0, 1]")


def _check_csr_structure[T: Tensor](call: Call[T]) -> None:
    to_numpy, class_count = call.plan.adapter.to_numpy, call.get_window().class_count
    columns, offsets = to_numpy(call.tensors[LABELS]), to_numpy(call.tensors[ROW_OFFSETS])
    if (np.diff(offsets, prepend=0, append=columns.size) < 0).any():
        raise ValueError(
            f"the row offsets of the sparse labels range from {offsets.min():g} to "
            f"{offsets.max():g}; expected them to be nondecreasing, from 0 to {columns.size}"
        )
    if (out_of_range := columns[(columns < 0) | (columns >= class_count)]).size:
        raise ValueError(
            f"a column index of the sparse labels is {out_of_range[0]:g}; "
            f"expected 0 to {class_count - 1}"
        )
