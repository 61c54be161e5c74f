"""The outer loop's operations on one block: broadcast an input, expand labels, and sum a row."""

import math
from collections.abc import Callable

import numba

from ...definitions.signature import IGNORED_ROW_LABEL
from .intrinsics import FILL_BYTES, copy_bytes, fill_bytes, read_element, write_element
from .records import CLASS_MAP, INDICES, view_kernel, view_launch


def compile_inline[**P, R](function: Callable[P, R], reassociate: bool = False) -> Callable[P, R]:
    """Compile `function` with Numba, as a part of each compiled function that calls it."""
    flags = {"reassoc", "contract"} if reassociate else False
    compiled: Callable[P, R] = numba.njit(error_model="numpy", fastmath=flags)(function)
    return compiled


@compile_inline
def read_real(address: int, index: int, itemsize: int) -> float:
    value: float = (
        read_element(address, index, "float32")
        if itemsize == 4
        else read_element(address, index, "float64")
    )
    return value


@compile_inline
def write_real(address: int, index: int, itemsize: int, value: float) -> None:
    if itemsize == 4:
        write_element(address, index, "float32", value)
    else:
        write_element(address, index, "float64", value)


@compile_inline
def _read_index(address: int, index: int, itemsize: int) -> int:
    value: int = (
        read_element(address, index, "int32")
        if itemsize == 4
        else read_element(address, index, "int64")
    )
    return value


@compile_inline
def _replicate_element(address: int, index: int, itemsize: int) -> int:
    """Return 64 bits that consist of copies of one element."""
    pattern: int
    if itemsize == 4:
        pattern = numba.int64(read_element(address, index, "uint32")) * 0x0000_0001_0000_0001
    elif itemsize == 2:
        pattern = numba.int64(read_element(address, index, "uint16")) * 0x0001_0001_0001_0001
    elif itemsize == 1:
        pattern = numba.int64(read_element(address, index, "uint8")) * 0x0101_0101_0101_0101
    else:
        pattern = read_element(address, index, "int64")
    return pattern


@compile_inline
def broadcast_block(
    target: int, source: int, itemsize: int, repeat: int, period: int, start: int, count: int
) -> None:
    """Write the elements of a broadcast input that go with `count` logits from `start`."""
    index = start // repeat % period
    if repeat == 1:
        written = 0
        while written < count:
            if written < period:  # up to the input's end, then from its start
                length = min(count - written, period - max(index, written))
                copy_bytes(
                    target + written * itemsize, source + index * itemsize, length * itemsize
                )
                index = 0
            else:  # double the complete periods that are already written
                length = min(count - written, written)
                copy_bytes(target + written * itemsize, target, length * itemsize)
            written += length
        return
    cursor, run_end, limit = target, target - start % repeat * itemsize, target + count * itemsize
    while cursor < limit:
        run_end = min(run_end + repeat * itemsize, limit)
        pattern = _replicate_element(source, index, itemsize)
        while cursor < run_end:
            fill_bytes(cursor, pattern)  # the next run overwrites the excess
            cursor += FILL_BYTES
        cursor = run_end
        index = index + 1 if index + 1 < period else 0


@compile_inline
def expand_labels(launch_address: int, target: int, indices: int, start: int, count: int) -> None:
    """Write the dense labels of `count` logits from `start`. An invalid index gives NaN labels."""
    if view_kernel(view_launch(launch_address).kernel).encoding == CLASS_MAP:
        _expand_class_map(launch_address, target, indices, start, count)
    else:
        _expand_rows(launch_address, target, indices, start, count)


@compile_inline
def _expand_rows(launch_address: int, target: int, indices: int, start: int, count: int) -> None:
    launch = view_launch(launch_address)
    kernel = view_kernel(launch.kernel)
    itemsize, index_itemsize = kernel.itemsize, kernel.index_itemsize
    columns, class_count, values = launch.columns, launch.class_count, launch.values_address
    are_indices = kernel.encoding == INDICES
    for cursor in range(target, target + count * itemsize, FILL_BYTES):
        fill_bytes(cursor, 0)
    for row in range(start // columns, (start + count - 1) // columns + 1):
        first, end = row * launch.entries_per_row, (row + 1) * launch.entries_per_row
        if not are_indices:
            first = _read_index(launch.offsets_address, row, index_itemsize)
            end = _read_index(launch.offsets_address, row + 1, index_itemsize)
        is_invalid = not 0 <= first <= end <= launch.entry_count
        has_class = has_ignore_index = False
        row_start = row * columns - start
        for entry in range(first, first if is_invalid else end):
            index = _read_index(indices, entry, index_itemsize)
            if are_indices and index == kernel.ignore_index:
                has_ignore_index = True
            elif 0 <= index < class_count:
                has_class, column = True, index - launch.first_class
                label = read_real(values, entry, itemsize) if values else 1.0
                if are_indices and not label >= -kernel.label_tolerance:
                    is_invalid = True
                elif 0 <= column < columns and 0 <= row_start + column < count:
                    if values:
                        previous = read_real(target, row_start + column, itemsize)
                        label = max(previous, label) if are_indices else previous + label
                    write_real(target, row_start + column, itemsize, label)
            elif not (are_indices and (index == -1 or index == class_count)):
                is_invalid = True
        if is_invalid or has_ignore_index:
            label = math.nan if is_invalid or has_class else IGNORED_ROW_LABEL
            for position in range(max(row_start, 0), min(row_start + columns, count)):
                write_real(target, position, itemsize, label)


@compile_inline
def _get_class_label(index: int, class_index: int, class_count: int, ignore_index: int) -> float:
    """Written without branches and in float32, so that the calling loops vectorize."""
    is_valid = (index >= -1) & (index <= class_count)
    label = numba.float32(1.0) if index == class_index else numba.float32(0.0)
    label = label if is_valid else numba.float32(math.nan)
    result: float = numba.float32(IGNORED_ROW_LABEL) if index == ignore_index else label
    return result


@compile_inline
def _expand_class_map(
    launch_address: int, target: int, indices: int, start: int, count: int
) -> None:
    launch = view_launch(launch_address)
    kernel = view_kernel(launch.kernel)
    itemsize, index_itemsize = kernel.itemsize, kernel.index_itemsize
    stride, class_count = launch.class_stride, launch.class_count
    is_integer = kernel.ignore_index == math.floor(kernel.ignore_index)
    ignore_index = int(kernel.ignore_index) if is_integer else -(2**63)
    written = 0
    while written < count:
        plane, offset = divmod(start + written, stride)
        sample, class_index = divmod(plane, class_count)
        length = min(stride - offset, count - written)
        source = indices + (sample * stride + offset) * index_itemsize
        labels = target + written * itemsize
        if itemsize == 4 and index_itemsize == 8:
            for i in range(length):
                index = read_element(source, i, "int64")
                write_element(
                    labels,
                    i,
                    "float32",
                    _get_class_label(index, class_index, class_count, ignore_index),
                )
        elif itemsize == 4:
            for i in range(length):
                index = read_element(source, i, "int32")
                write_element(
                    labels,
                    i,
                    "float32",
                    _get_class_label(index, class_index, class_count, ignore_index),
                )
        else:
            for i in range(length):
                index = _read_index(source, i, index_itemsize)
                write_element(
                    labels,
                    i,
                    "float64",
                    _get_class_label(index, class_index, class_count, ignore_index),
                )
        written += length


def _sum_values(values: int, count: int, itemsize: int, scale: float) -> float:
    """Sum in float64. Each term is scaled first, so that a mean overflows only if it must."""
    total = 0.0
    if itemsize == 4:
        for i in range(count):
            total += read_element(values, i, "float32") * scale
    else:
        for i in range(count):
            total += read_element(values, i, "float64") * scale
    return total


sum_values = compile_inline(_sum_values, reassociate=True)
