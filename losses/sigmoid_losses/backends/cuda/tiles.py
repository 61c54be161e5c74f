"""Choose the tiling that a launch's kernel is compiled for, and its grid of programs.

Nothing in a `Tiling` depends on the batch size, so a new batch size compiles nothing.
"""

import math
from enum import IntEnum
from typing import NamedTuple

from ...definitions.loss import LABELS
from ...dtypes import get_itemsize
from ..kernel import KernelSpec, LaunchArguments

WARP_COUNT = 4
BYTES_PER_THREAD = 64  # of logits, in the compute dtype
MAX_PARTIALS = 8192  # the maximum number of programs that share one sum
SINGLE_PROGRAM_MAX_TILES = 8  # up to here one program computes a sum, which saves the second launch
# For a larger graph ptxas would spill to fit four programs on a multiprocessor; this fits three.
LARGE_GRAPH_NODES, LARGE_GRAPH_REGISTERS = 120, 168
INT32_INDEX_LIMIT = 2**31
GROUP_SIZE = 8  # consecutive elements that one thread holds


class Layout(IntEnum):
    """How a kernel reads an input whose element `i // repeat % period` goes with logit `i`."""

    SAME = 0  # like the logits
    SCALAR = 1
    VECTOR = 2  # a group reads GROUP_SIZE aligned, consecutive elements, as for class weights
    CONSTANT = 3  # a group reads one element, as for row weights
    WRAPPING = 4  # VECTOR, but the input may end within a group
    STEPPING = 5  # CONSTANT, but a group may reach the next element
    GENERAL = 6
    LABEL_ROWS = 7  # class indices or CSR entries for each row
    CLASS_MAP = 8  # a group reads GROUP_SIZE aligned, consecutive class indices
    GENERAL_CLASS_MAP = 9


VECTORIZED_LAYOUTS = (Layout.SAME, Layout.VECTOR, Layout.CLASS_MAP)  # 16-byte loads, if aligned


class Tiling(NamedTuple):
    tile_size: int
    rows_per_tile: int
    has_short_rows: bool  # whether row sums are computed in masked tiles of complete rows
    row_alignment: int  # divides the width of a row
    layouts: tuple[int, ...]  # of each tensor
    rows_per_group: int  # of LABEL_ROWS
    needs_int64: bool
    is_aligned: bool


class Grid(NamedTuple):
    row_count: int  # 1 unless each row has its own sum
    row_width: int
    programs_per_row: int
    tiles_per_program: int
    tiles_per_row: int
    program_count: int


def get_subtile_size() -> int:
    """Return the size of the smallest tile, in which each thread holds one group."""
    return WARP_COUNT * 32 * GROUP_SIZE


def _choose_layout(spec: KernelSpec, arguments: LaunchArguments, position: int) -> Layout:
    index, tensor = list(spec.tensors.items())[position]
    repeat, period = arguments.repeats[position], arguments.periods[position]
    # Groups start at multiples of GROUP_SIZE, counted from the start of the tensor or of a row.
    are_groups_aligned = arguments.columns % GROUP_SIZE == 0 or not spec.has_row_sums
    if index == LABELS and spec.label_storage == "rows":
        return Layout.LABEL_ROWS
    if index == LABELS and spec.label_storage == "class_map":
        is_aligned = are_groups_aligned and arguments.labels.class_stride % GROUP_SIZE == 0
        return Layout.CLASS_MAP if is_aligned else Layout.GENERAL_CLASS_MAP
    if not tensor.has_axes:
        return Layout.SCALAR
    if repeat == 0:
        return Layout.SAME
    # The last axis decides, and not the period alone, which may depend on the batch size.
    are_rows_aligned = arguments.columns % GROUP_SIZE == 0
    if repeat == 1 and period >= GROUP_SIZE:
        return Layout.VECTOR if are_rows_aligned and period % GROUP_SIZE == 0 else Layout.WRAPPING
    if repeat >= GROUP_SIZE:
        return Layout.CONSTANT if are_rows_aligned and repeat % GROUP_SIZE == 0 else Layout.STEPPING
    return Layout.GENERAL


def choose_tiling(spec: KernelSpec, arguments: LaunchArguments) -> Tiling:
    columns = arguments.columns
    layouts = tuple(_choose_layout(spec, arguments, i) for i in range(len(spec.tensors)))
    tile_size = 32 * WARP_COUNT * max(BYTES_PER_THREAD // get_itemsize(spec.precision), GROUP_SIZE)
    needs_int64 = arguments.size >= INT32_INDEX_LIMIT
    has_short_rows = spec.has_row_sums and columns < tile_size
    splits_rows = spec.label_storage == "rows" and columns % GROUP_SIZE != 0
    divides_int64 = needs_int64 and (any(arguments.repeats) or spec.label_storage == "class_map")
    if has_short_rows or splits_rows or divides_int64 or spec.has_label_values:
        tile_size = get_subtile_size()  # these need more registers per element
    rows_per_tile = rows_per_group = row_alignment = 1
    if spec.has_row_sums:
        rows_per_tile = tile_size // min(
            tile_size, max(GROUP_SIZE, 1 << (columns - 1).bit_length())
        )
        row_alignment = math.gcd(columns, GROUP_SIZE)
    elif splits_rows:  # with row sums, a group never crosses the end of a row
        rows_per_group = (GROUP_SIZE - 2) // columns + 2
    # A slice of a tensor can start at any address.
    vectorized = [
        a
        for a, layout in zip(arguments.addresses, layouts, strict=True)
        if layout in VECTORIZED_LAYOUTS
    ]
    is_aligned = (
        math.gcd(16, *vectorized, arguments.value_address, arguments.gradient_address) == 16
    )
    return Tiling(
        tile_size, rows_per_tile, has_short_rows, row_alignment, layouts, rows_per_group,
        needs_int64, is_aligned,
    )  # fmt: skip


def choose_grid(spec: KernelSpec, tiling: Tiling, size: int, columns: int) -> Grid:
    row_width = columns if spec.has_row_sums else size
    row_count = size // row_width
    row_blocks = -(-row_count // tiling.rows_per_tile)
    tiles_per_row = -(-row_width // (tiling.tile_size // tiling.rows_per_tile))
    if spec.has_sums and tiles_per_row <= SINGLE_PROGRAM_MAX_TILES:
        tiles_per_program = tiles_per_row
    else:  # several tiles share a program's fixed cost, as long as there are enough programs
        tiles_per_program = -(-tiles_per_row // max(MAX_PARTIALS // row_blocks, 1))
    programs_per_row = -(-tiles_per_row // tiles_per_program)
    return Grid(
        row_count, row_width, programs_per_row, tiles_per_program, tiles_per_row,
        row_blocks * programs_per_row,
    )  # fmt: skip
