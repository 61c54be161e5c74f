"""Triton code that loads a tile of each input.

A tile consists of groups of GROUP_SIZE consecutive elements, which start at `base + starts`.
Whatever needs a division, such as finding a row or a class, is computed once per group.
"""

# Triton has no annotations and no starred expressions, and its tuples grow as the loops unroll.
# mypy: disable-error-code="untyped-decorator, assignment"
# ruff: noqa: RUF005, SIM109

import triton
import triton.language as tl

from . import interpreter, tiles

GROUP_SIZE = tl.constexpr(tiles.GROUP_SIZE)
(
    SAME,
    SCALAR,
    VECTOR,
    CONSTANT,
    WRAPPING,
    STEPPING,
    GENERAL,
    LABEL_ROWS,
    CLASS_MAP,
    GENERAL_CLASS_MAP,
) = (tl.constexpr(layout.value) for layout in tiles.Layout)
# The bits above those of the lanes in the flags of `expand_label_rows`.
HAS_CLASS, HAS_IGNORE_INDEX, IS_INVALID = (
    tl.constexpr(1 << tiles.GROUP_SIZE + i) for i in range(3)
)


@triton.jit
def load_tile(
    pointer: tl.tensor, repeat: tl.tensor, period: tl.tensor, base: tl.tensor, starts: tl.tensor,
    mask: tl.tensor, LAYOUT: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    lane = tl.arange(0, GROUP_SIZE)[None, :]
    first = base.to(K.position_dtype) + starts.to(K.position_dtype)
    repeat, period = repeat.to(K.position_dtype), period.to(K.position_dtype)
    if LAYOUT == SAME:
        stored = tl.load(pointer + base + (starts + lane), mask, None if mask is None else 0)
    elif LAYOUT == SCALAR:
        stored = tl.load(pointer)
    elif LAYOUT == VECTOR:
        group = (first // GROUP_SIZE % (period // GROUP_SIZE)).to(tl.int64)
        stored = tl.load(pointer + group * GROUP_SIZE + lane)
    elif LAYOUT == CONSTANT:
        stored = tl.load(pointer + first // repeat % period)
    elif LAYOUT == GENERAL:
        stored = tl.load(pointer + (first + lane.to(K.position_dtype)) // repeat % period)
    else:
        if LAYOUT == WRAPPING:
            index = first % period + lane.to(K.position_dtype)
        else:
            index = first // repeat % period + (
                first % repeat + lane.to(K.position_dtype) >= repeat
            )
        stored = tl.load(pointer + tl.where(index < period, index, index - period))
    if stored.dtype == tl.bfloat16 and (LAYOUT == SAME or LAYOUT == VECTOR):
        stored = interpreter.convert_bfloat16(stored)
    return tl.full((starts.shape[0], GROUP_SIZE), 1.0, K.real_dtype) * stored.to(K.real_dtype)


@triton.jit
def expand_label_rows(
    indices: tl.tensor, labels: tl.tuple, base: tl.tensor, starts: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Return the dense labels of a tile, from class indices or a CSR matrix."""
    (
        values,
        offsets,
        entry_count,
        entries_per_row,
        class_count,
        first_class,
        _,
        row_count,
        columns,
    ) = labels
    lane = tl.arange(0, GROUP_SIZE)[None, :]
    first = base.to(K.position_dtype) + starts.to(K.position_dtype)
    first_row = first // columns.to(K.position_dtype)
    first_column = (first - first_row * columns.to(K.position_dtype)).to(tl.int32)
    result = tl.full((starts.shape[0], GROUP_SIZE), 0.0, K.real_dtype)
    rows_per_group: tl.constexpr = K.rows_per_group
    for row_offset in tl.static_range(rows_per_group):
        row = first_row.to(tl.int64) + row_offset
        row_lane = (
            row_offset * columns.to(tl.int32) - first_column
        )  # the lane of this row's column 0
        flags = tl.full(starts.shape, 0, tl.int32)  # one bit for each lane that is a positive
        if K.are_indices:
            entry, max_count = row * entries_per_row, entries_per_row.to(tl.int32)
            count = tl.where(row < row_count, max_count, 0)
        else:
            entry = tl.load(offsets + row, row < row_count, 0).to(tl.int64)
            end = tl.load(offsets + row + 1, row < row_count, 0).to(tl.int64)
            is_in_bounds = (entry >= 0) & (entry <= end) & (end <= entry_count)
            flags = tl.where(is_in_bounds, flags, IS_INVALID)
            count = tl.where(is_in_bounds, end - entry, 0).to(tl.int32)
            max_count = tl.max(count)
        row_labels = tl.full(result.shape, 0.0, K.real_dtype)
        k = max_count * 0
        while k < max_count:
            index = tl.load(indices + entry + k, k < count, -1)
            is_class = index.to(K.unsigned_index_dtype) < class_count.to(K.unsigned_index_dtype)
            class_lane = row_lane - first_class.to(tl.int32) + index.to(tl.int32)
            new_flags = tl.full(starts.shape, HAS_CLASS, tl.int32)
            is_empty = k >= count
            if K.has_label_values:
                value = tl.load(values + entry + k, k < count, 0.0)
                combined = tl.maximum(row_labels, value) if K.are_indices else row_labels + value
                row_labels = tl.where(
                    tl.where(is_class, class_lane, -1) == lane, combined, row_labels
                )
                if K.are_indices:
                    new_flags = tl.where(value >= -K.label_tolerance, new_flags, IS_INVALID)
            else:
                is_in_group = class_lane.to(tl.uint32) < GROUP_SIZE
                new_flags |= tl.where(is_in_group, 1 << (class_lane & (GROUP_SIZE - 1)), 0)
            if K.are_indices:
                is_empty = (index == -1) | (index == class_count.to(index.dtype))
            new_flags = tl.where(is_class, new_flags, tl.where(is_empty, 0, IS_INVALID))
            if K.has_ignore_index:
                new_flags = tl.where(index == K.ignore_index, HAS_IGNORE_INDEX, new_flags)
            flags |= new_flags
            k += 1
        # A nonzero marker replaces all labels of the row.
        is_ordinary = flags < HAS_IGNORE_INDEX
        marker = tl.where(flags == HAS_IGNORE_INDEX, K.ignored_row_label, float("nan")).to(
            K.real_dtype
        )
        if K.has_label_values:
            row_labels = tl.where(is_ordinary, row_labels, marker)
        else:
            is_positive = tl.where(is_ordinary, flags, 0) & (1 << lane) != 0
            row_labels = tl.where(is_positive, 1.0, tl.where(is_ordinary, 0.0, marker))
        result = row_labels if row_offset == 0 else tl.where(lane >= row_lane, row_labels, result)
    return result


@triton.jit
def expand_class_map(
    indices: tl.tensor, labels: tl.tuple, base: tl.tensor, starts: tl.tensor, mask: tl.tensor,
    LAYOUT: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the dense labels of a tile, from one class index for each position in a plane."""
    _, _, _, _, class_count, _, class_stride, _, _ = labels
    lane = tl.arange(0, GROUP_SIZE)[None, :]
    position = base.to(K.position_dtype) + starts.to(K.position_dtype)
    if LAYOUT == GENERAL_CLASS_MAP:
        position = position + lane.to(K.position_dtype)
    stride = class_stride.to(K.position_dtype)
    plane = position // stride
    sample = plane // class_count.to(K.position_dtype)
    class_index = (plane - sample * class_count.to(K.position_dtype)).to(tl.int32)
    entry = position - (plane - sample) * stride
    if LAYOUT == CLASS_MAP:  # this tells the compiler that the group is aligned
        entry = (entry // GROUP_SIZE).to(tl.int64) * GROUP_SIZE + lane
    index = tl.load(indices + entry, mask, None if mask is None else -1)
    is_valid = (index + 1).to(K.unsigned_index_dtype) <= (class_count + 1).to(
        K.unsigned_index_dtype
    )
    result = tl.where(is_valid, tl.where(index.to(tl.int32) == class_index, 1.0, 0.0), float("nan"))
    if K.has_ignore_index:
        result = tl.where(index == K.ignore_index, K.ignored_row_label, result)
    return result.to(K.real_dtype)


@triton.jit
def load_leaves(
    inputs: tl.tuple, base: tl.tensor, starts: tl.tensor, mask: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """Return a tile of each tensor, and then of each scalar."""
    pointers, repeats, periods, labels, scalars = inputs
    leaves = ()
    for i in tl.static_range(len(pointers)):
        if K.layouts[i] == LABEL_ROWS:
            tile = expand_label_rows(pointers[i], labels, base, starts, K)
        elif K.layouts[i] == CLASS_MAP or K.layouts[i] == GENERAL_CLASS_MAP:
            tile = expand_class_map(pointers[i], labels, base, starts, mask, K.layouts[i], K)
        else:
            repeat, period = repeats[K.layout_positions[i]], periods[K.layout_positions[i]]
            tile = load_tile(pointers[i], repeat, period, base, starts, mask, K.layouts[i], K)
        leaves = leaves + (tile,)
    for i in tl.static_range(len(scalars)):
        leaves = leaves + (tl.full((starts.shape[0], GROUP_SIZE), scalars[i], K.real_dtype),)
    return leaves
