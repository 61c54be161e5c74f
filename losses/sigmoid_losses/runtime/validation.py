"""Argument validation. Each error states the value, what was expected and, if possible, a fix."""

from collections.abc import Sequence
from numbers import Real

import numpy as np

from ..backends.framework import TensorDescription
from ..definitions.loss import LossDefinition, Parameter
from ..dtypes import FLOAT_DTYPES, INTEGER_DTYPES

REDUCTIONS = ("none", "mean", "sum")
BACKENDS = ("auto", "fused", "composed")


def parse_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        expected = ", ".join([repr(each) for each in choices])
        raise ValueError(f"{name} is {value!r}; expected one of the strings {expected}")
    return value.lower()


def parse_scalar(parameter: Parameter, value: object) -> float:
    if value is None and parameter.none_value is not None:
        return parameter.none_value
    if not isinstance(value, (Real, np.bool_)):
        or_tensor = ", or a tensor of this framework" if parameter.accepts_tensor else ""
        raise TypeError(
            f"{parameter.name} is a {get_type_name(value)}; "
            f"expected {parameter.expected}{or_tensor}"
        )
    return parameter.check_value(float(value))


def normalize_axis(name: str, axis: object, rank: int) -> int:
    """Return `axis` as a nonnegative index into a shape of length `rank`."""
    if not isinstance(axis, int):
        raise TypeError(f"{name} is {axis!r}; expected an integer")
    if not -rank <= axis < rank:
        raise ValueError(f"{name} is {axis}, but the logits have {rank} axes")
    return axis % rank


def get_type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def make_tensor_type_error(name: str, value: object) -> TypeError:
    return TypeError(
        f"got a {get_type_name(value)} for the {name}; expected a tensor of this framework"
    )


def check_logits(loss: LossDefinition, logits: TensorDescription) -> None:
    if logits.dtype not in FLOAT_DTYPES:
        raise TypeError(f"the logits are {logits.dtype}; expected one of {', '.join(FLOAT_DTYPES)}")
    if loss.averages_rows and not logits.has_axes:
        raise ValueError("the logits are 0-d; this loss needs an axis to average over")


def check_operand(name: str, operand: TensorDescription, logits: TensorDescription) -> None:
    if operand.dtype.startswith("complex"):
        raise TypeError(f"got {operand.dtype} for the {name}; expected real numbers")
    is_cpu_scalar = name != "labels" and not operand.has_axes and operand.device == "cpu"
    if operand.device != logits.device and not is_cpu_scalar:
        raise ValueError(
            f"the logits are on {logits.device} and the {name} on {operand.device}; "
            "move them to one device"
        )


def check_index_dtype(dtype: str) -> None:
    if dtype not in INTEGER_DTYPES or dtype == "bool":
        raise TypeError(f"the class indices are {dtype}; expected integers")


def is_unknown_size(size: int) -> bool:
    """Whether `size` is a static graph's −1. The type test avoids a guard on a symbolic size."""
    return type(size) is int and size == -1


def _are_sizes_equal(m: int, n: int) -> bool:
    return is_unknown_size(m) or is_unknown_size(n) or m == n


def are_shapes_equal(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(_are_sizes_equal(m, n) for m, n in zip(a, b, strict=True))


def remove_axis(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], *shape[axis + 1 :])


def check_label_shape(labels: Sequence[int], logits: Sequence[int]) -> None:
    if are_shapes_equal(labels, logits):
        return
    hint = ""
    if len(logits) > 1 and are_shapes_equal(labels, logits[:-1]):
        hint = ". If they are class indices, pass Indices(labels)"
    elif len(logits) > 2 and are_shapes_equal(labels, remove_axis(logits, 1)):
        hint = ". If they are a class map, pass Indices(labels, dim=1)"
    if len(logits) > 2 and logits[1] == 1 and hint.endswith("dim=1)"):
        hint = ". If they are a binary mask, pass labels[:, None]"
    raise ValueError(
        f"the labels have shape {tuple(labels)} and the logits {tuple(logits)}; "
        f"expected one label for each logit{hint}"
    )


def check_index_shape(
    indices: Sequence[int], values: Sequence[int] | None, logits: Sequence[int], axis: int
) -> None:
    rows = remove_axis(logits, axis)
    if axis != len(logits) - 1 and type(logits[axis]) is int and logits[axis] == 1:
        raise ValueError(
            f"axis {axis} of the logits {tuple(logits)} has one class, so index 0 would be the "
            f"foreground; pass a binary mask as dense labels, such as mask.unsqueeze({axis})"
        )
    if not are_shapes_equal(
        remove_axis(indices, axis) if len(indices) == len(logits) else indices, rows
    ):
        raise ValueError(
            f"the class indices have shape {tuple(indices)} and the logits {tuple(logits)}; "
            f"expected {rows}, or one more axis for several positives. "
            f"The classes are axis {axis} of the logits; Indices(..., dim=...) selects another"
        )
    if values is not None and not are_shapes_equal(values, indices):
        raise ValueError(
            f"the values have shape {tuple(values)} and the class indices {tuple(indices)}; "
            "expected one value for each index"
        )


def check_csr_lengths(
    column_count: int, value_count: int, offset_count: int, row_count: int
) -> None:
    """Neither framework validates the arrays of a sparse tensor when it is created."""
    if column_count != value_count or offset_count != row_count + 1:
        raise ValueError(
            f"the sparse labels have {column_count} column indices, {value_count} values and "
            f"{offset_count} row offsets; expected one value for each index, "
            f"and {row_count + 1} offsets"
        )


def check_broadcast(name: str, shape: Sequence[int], logits: Sequence[int]) -> None:
    missing = len(logits) - len(shape)
    if missing >= 0 and all(
        (type(m) is int and m == 1) or _are_sizes_equal(m, n) or m == 1
        for m, n in zip(shape, logits[missing:], strict=True)
    ):
        return
    if len(shape) == 1 and len(logits) > 2 and shape[0] == logits[1]:
        hint = f"for one value per channel, reshape it to {(shape[0], *[1] * (len(logits) - 2))}"
    elif are_shapes_equal(shape, logits[:-1]):
        hint = f"for one value per row, reshape it to {(*shape, 1)}"
    else:
        hint = "for N×C logits use (C,), (N, 1) or (N, C)"
    raise ValueError(
        f"{name} has shape {tuple(shape)}, which does not broadcast to the logits' "
        f"{tuple(logits)}; {hint}"
    )
