"""The outer loop: partition a launch among threads, and feed the inner loop one block at a time.

Numba compiles it once for all kernels. The partition and the order of summation do not depend on
the number of threads, so neither do the bits of the result.
"""

import math

import numba

from ...definitions.loss import LABELS
from .blocks import broadcast_block, compile_inline, expand_labels, sum_values, write_real
from .intrinsics import allocate_stack, call_address, copy_bytes, read_element, write_element
from .records import (
    BLOCK_SIZE,
    BUFFER_BYTES,
    DENSE,
    FIRST_SUM,
    IGNORED_COUNT,
    INVALID_COUNT,
    LAUNCH_BYTES,
    MAX_BUFFERS,
    MAX_PARTIALS,
    MAX_SUMS,
    MEAN,
    PARTITION_BYTES,
    ROW_SUMS,
    STATUS_PER_IGNORED_ELEMENT,
    view_kernel,
    view_launch,
    view_partition,
)
from .vectors import STEP_BYTES

PREFETCH_MIN_ELEMENTS = 2**19  # fewer are likely to be in a core's own cache already
# For a shorter row, one call of the inner loop costs more than storing the values and adding them.
LONG_ROW_MIN_COLUMNS = 384


@compile_inline
def _get_address(launch_address: int, buffer_index: int) -> int:
    address: int = read_element(launch_address + LAUNCH_BYTES, buffer_index, "int64")
    return address


@compile_inline
def _get_layout(launch_address: int, input_count: int, buffer_index: int) -> tuple[int, int]:
    """Return the repeat and the period of a buffer. Those of an output are 0."""
    if buffer_index >= input_count:
        return 0, 0
    repeats = launch_address + LAUNCH_BYTES + 8 * (input_count + 2)
    return (
        read_element(repeats, buffer_index, "int64"),
        read_element(repeats, input_count + buffer_index, "int64"),
    )


@compile_inline
def _is_periodic(repeat: int, period: int) -> bool:
    """Whether an input repeats within a block, as class weights do, so that it is expanded once."""
    return repeat > 0 and (period == 1 or repeat * period <= BLOCK_SIZE)


@compile_inline
def _process_block(
    launch_address: int, scratch: int, pointers: int, row_values: int, results: int, start: int,
    count: int,
) -> None:  # fmt: skip
    """Run the inner loop on `count` elements from `start`.

    Unless `row_values` is 0, the values of a kernel with sums are stored there instead of summed.
    """
    launch = view_launch(launch_address)
    kernel = view_kernel(launch.kernel)
    input_count = kernel.input_count
    is_short = count * kernel.itemsize < STEP_BYTES  # a step would run past the tensor's end
    for index in range(input_count + 2):
        base = _get_address(launch_address, index)
        repeat, period = _get_layout(launch_address, input_count, index)
        itemsize, pointer = kernel.buffer_itemsizes[index], scratch + index * BUFFER_BYTES
        if itemsize == 0:
            pointer = row_values if index == input_count else base
        elif index == LABELS and kernel.encoding != DENSE:
            expand_labels(launch_address, pointer, base, start, count)
        elif _is_periodic(repeat, period):
            pointer += 0 if period == 1 else start % (repeat * period) * itemsize
        elif repeat == 1 and start % period + count <= period and not is_short:
            pointer = base + start % period * itemsize
        elif repeat > 0:
            broadcast_block(pointer, base, itemsize, repeat, period, start, count)
        elif not is_short:
            pointer = base + start * itemsize
        elif index < input_count:
            copy_bytes(pointer, base + start * itemsize, count * itemsize)
        write_element(pointers, index, "int64", pointer)
    scalars = launch_address + LAUNCH_BYTES + 8 * (3 * input_count + 2)
    scale = launch_address + LAUNCH_BYTES - 8
    prefetches = numba.int64(launch.size >= PREFETCH_MIN_ELEMENTS)
    call_address(kernel.inner_loop, (pointers, scalars, scale, count, results, prefetches))
    if is_short:
        for index in range(input_count, input_count + 2):
            itemsize = kernel.buffer_itemsizes[index]
            target = _get_address(launch_address, index) + start * itemsize
            copy_bytes(target, scratch + index * BUFFER_BYTES, count * itemsize)


@compile_inline
def _write_short_rows(launch_address: int, row_values: int, start: int, count: int) -> None:
    launch = view_launch(launch_address)
    kernel = view_kernel(launch.kernel)
    columns, itemsize = launch.columns, kernel.itemsize
    output, row_count = _get_address(launch_address, kernel.input_count), launch.size // columns
    for k in range(kernel.sum_count):
        first_index = k * row_count + start // columns
        for row in range(count // columns):
            values = row_values + k * BUFFER_BYTES + row * columns * itemsize
            write_real(
                output,
                first_index + row,
                itemsize,
                sum_values(values, columns, itemsize, launch.scale),
            )


def run_worker(partition_address: int) -> None:
    """Process this thread's share of the parts, which are consecutive."""
    partition = view_partition(partition_address)
    launch_address = partition.launch
    launch = view_launch(launch_address)
    kernel = view_kernel(launch.kernel)
    input_count, sum_count = kernel.input_count, kernel.sum_count
    scratch = allocate_stack(
        (input_count + 2 + sum_count * partition.has_short_rows) * BUFFER_BYTES
    )
    row_values = (scratch + (input_count + 2) * BUFFER_BYTES) * partition.has_short_rows
    pointers, results = allocate_stack(8 * MAX_BUFFERS), allocate_stack(8 * (FIRST_SUM + MAX_SUMS))
    totals, compensations = allocate_stack(8 * MAX_SUMS), allocate_stack(8 * MAX_SUMS)
    for index in range(input_count):
        repeat, period = _get_layout(launch_address, input_count, index)
        if kernel.buffer_itemsizes[index] and _is_periodic(repeat, period):
            broadcast_block(
                scratch + index * BUFFER_BYTES, _get_address(launch_address, index),
                kernel.buffer_itemsizes[index], repeat, period, 0, min(2 * BLOCK_SIZE, launch.size),
            )  # fmt: skip

    first_part, end_part = 0, partition.part_count
    if launch.thread_count > 1:
        thread = call_address(kernel.get_thread_index, ())
        thread_count = call_address(kernel.get_thread_count, ())
        first_part, end_part = (
            end_part * thread // thread_count,
            end_part * (thread + 1) // thread_count,
        )
    for part in range(first_part, end_part):
        group = part // partition.parts_per_group
        group_start = group * partition.group_size
        begin = group_start + (part - group * partition.parts_per_group) * partition.part_size
        end = min(begin + partition.part_size, group_start + partition.group_size, launch.size)
        ignored_count = 0.0
        for k in range(sum_count):
            write_element(totals, k, "float64", 0.0)
            write_element(compensations, k, "float64", 0.0)
        for start in range(begin, end, BLOCK_SIZE):
            count = min(BLOCK_SIZE, end - start)
            _process_block(launch_address, scratch, pointers, row_values, results, start, count)
            ignored_count += read_element(results, IGNORED_COUNT, "float64")
            if read_element(results, INVALID_COUNT, "float64"):
                partition.is_invalid = 1
            if row_values:
                _write_short_rows(launch_address, row_values, start, count)
            # Kahan summation, because a part of a large input has thousands of blocks.
            for k in range(sum_count):
                previous = read_element(totals, k, "float64")
                term = read_element(results, FIRST_SUM + k, "float64")
                term -= read_element(compensations, k, "float64")
                total = previous + term
                write_element(totals, k, "float64", total)
                error = total - previous - term if math.isfinite(total) else 0.0
                write_element(compensations, k, "float64", error)
        if kernel.output == MEAN:
            partition.ignored_counts[part] = ignored_count
        for k in range(0 if row_values else sum_count):
            total = read_element(totals, k, "float64")
            if kernel.output != ROW_SUMS or partition.parts_per_group > 1:
                partition.sums[k * MAX_PARTIALS + part] = total
            else:
                output = _get_address(launch_address, input_count)
                write_real(output, k * partition.part_count + part, kernel.itemsize, total)


@compile_inline
def _sum_partials(partition_address: int, first: int, count: int) -> float:
    """Add `count` partial sums pairwise, in a fixed order."""
    sums = view_partition(partition_address).sums
    while count > 1:
        half = (count + 1) // 2
        for index in range(first, first + count - half):
            sums[index] += sums[index + half]
        count = half
    total: float = sums[first]
    return total


def run_launch(launch_address: int) -> int:
    """Run a packed launch, and return the status that `records.py` describes."""
    launch = view_launch(launch_address)
    kernel = view_kernel(launch.kernel)
    partition_address = allocate_stack(PARTITION_BYTES)
    partition = view_partition(partition_address)
    size = group_size = launch.size
    has_short_rows = kernel.output == ROW_SUMS and launch.columns < LONG_ROW_MIN_COLUMNS
    if kernel.output == ROW_SUMS:
        group_size = launch.columns * (BLOCK_SIZE // launch.columns if has_short_rows else 1)
    group_count, blocks_per_group = -(-size // group_size), -(-group_size // BLOCK_SIZE)
    partition.launch, partition.group_size, partition.is_invalid = launch_address, group_size, 0
    partition.has_short_rows = has_short_rows
    partition.part_size = BLOCK_SIZE * -(-blocks_per_group // max(MAX_PARTIALS // group_count, 1))
    partition.parts_per_group = parts_per_group = -(-group_size // partition.part_size)
    partition.part_count = group_count * parts_per_group
    if launch.thread_count > 1:
        call_address(kernel.parallel, (kernel.worker, partition_address, launch.thread_count, 0))
    else:
        call_address(kernel.worker, (partition_address,))

    ignored_count, correction = 0, 1.0
    if kernel.output == MEAN:
        for part in range(partition.part_count):
            ignored_count += int(partition.ignored_counts[part])
        correction *= size / max(size - ignored_count, 1)
    if kernel.output != ROW_SUMS or parts_per_group > 1:
        output = _get_address(launch_address, kernel.input_count)
        for k in range(kernel.sum_count):
            for group in range(group_count):
                first = k * MAX_PARTIALS + group * parts_per_group
                total = _sum_partials(partition_address, first, parts_per_group) * correction
                write_real(output, k * group_count + group, kernel.itemsize, total)
    status: int = STATUS_PER_IGNORED_ELEMENT * ignored_count + partition.is_invalid
    return status
