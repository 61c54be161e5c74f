"""The memory layout of an input, relative to that of the logits."""

from collections.abc import Sequence
from typing import NamedTuple

from ..backends.framework import AxisOrder


class Layout(NamedTuple):
    """Element i of the logits, in memory order, goes with element `i // repeat % period`."""

    repeat: int
    period: int


SAME_LAYOUT = Layout(0, 0)  # element i goes with element i


def find_memory_order(shape: Sequence[int], strides: Sequence[int]) -> AxisOrder:
    """Return the axes from outermost to innermost, or None if the tensor has gaps or overlaps."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    expected_stride = 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != expected_stride:
            return None
        expected_stride *= shape[axis]
    return tuple(order)


def find_layout(
    shape: Sequence[int], strides: Sequence[int], logits_shape: Sequence[int], order: AxisOrder
) -> Layout | None:
    """Return the layout of an input that broadcasts to logits stored in `order`, if it has one.

    It has one if its non-broadcast axes are adjacent in the logits' memory: (C), (N, 1) and
    (C, 1, 1) have one, but (N, 1, W) does not.
    """
    missing = len(logits_shape) - len(shape)
    repeat = period = 1
    has_outer_broadcast = False
    for axis in reversed(order or range(len(logits_shape))):
        if logits_shape[axis] == 1:
            continue
        if axis >= missing and shape[axis - missing] != 1 and strides[axis - missing] != 0:
            if has_outer_broadcast or strides[axis - missing] != period:
                return None
            period *= logits_shape[axis]
        elif period == 1:
            repeat *= logits_shape[axis]
        else:
            has_outer_broadcast = True
    if repeat == 1 and not has_outer_broadcast and tuple(shape) == tuple(logits_shape):
        return SAME_LAYOUT
    return Layout(repeat, period)
