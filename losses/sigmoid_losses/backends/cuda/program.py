"""The Triton kernels. `K` is a `compiler.KernelConstants`.

The elements are viewed as rows of `row_width`. Without row sums there is one row, so tall and wide
shapes tile alike. A program processes `tiles_per_program` tiles, and writes their values or one sum
per row and output. `reduce_partials` adds the sums of a row that several programs share. There are
no atomics, so the result does not depend on scheduling.

The helpers return *totals*: the number of ignored elements, then for each sum a vector with one
element per row of the tile. A tile's sums are divided by its size, so that they cannot overflow.
"""

# Triton has no annotations and no starred expressions, and its tuples grow as the loops unroll.
# mypy: disable-error-code="untyped-decorator, assignment, misc"
# ruff: noqa: RUF005

import triton
import triton.language as tl

from . import interpreter, loads
from .loads import GROUP_SIZE


@triton.jit
def _needs_next_level(LEVEL: tl.constexpr, leaves: tl.tuple, K: tl.constexpr) -> tl.tensor:
    return tl.max(interpreter.run_graph(K.level_count + LEVEL, leaves, K)[0].to(tl.int32)) > 0


@triton.jit
def _make_totals(DTYPE: tl.constexpr, K: tl.constexpr) -> tl.tuple:
    totals = (tl.full((), 0, tl.int32),)
    sum_count: tl.constexpr = K.sum_count
    for _ in tl.static_range(sum_count):
        totals = totals + (tl.full((K.rows_per_tile,), 0.0, DTYPE),)
    return totals


@triton.jit
def _add_totals(totals: tl.tuple, terms: tl.tuple, scale: tl.tensor) -> tl.tuple:
    result = (totals[0] + terms[0],)
    for i in tl.static_range(1, len(totals)):
        result = result + (totals[i] + terms[i].to(totals[i].dtype) * scale,)
    return result


@triton.jit
def _run_level(
    LEVEL: tl.constexpr, leaves: tl.tuple, outputs: tl.tuple, base: tl.tensor, offsets: tl.tensor,
    mask: tl.tensor, K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Store the outputs of a tile, and return its totals."""
    value, gradient = outputs
    results = interpreter.run_graph(LEVEL, leaves, K)
    if K.has_gradient:
        tl.store(gradient + base + offsets, results[0], mask)
    ignored_count = tl.full((), 0, tl.int32)
    if K.is_mean and K.graphs[LEVEL].can_ignore:
        ignored_count = tl.sum((results[1] if mask is None else results[1] & mask).to(tl.int32))
    totals = (ignored_count,)
    for i in tl.static_range(2, len(results)):
        if K.sum_count > 0:
            terms = (results[i] if mask is None else tl.where(mask, results[i], 0.0)) * (
                1.0 / K.tile_size
            )
            by_row = tl.reshape(
                tl.sum(terms, 1), (K.rows_per_tile, terms.shape[0] // K.rows_per_tile)
            )
            totals = totals + (tl.sum(by_row, 1),)
        else:
            tl.store(value + base + offsets, results[i], mask)
    return totals


@triton.jit
def _run_edge_case_level(
    leaves: tl.tuple, outputs: tl.tuple, base: tl.tensor, offsets: tl.tensor, mask: tl.tensor,
    K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Run the lowest level above 0 that is correct for the tile."""
    if K.level_count == 2:
        totals = _run_level(1, leaves, outputs, base, offsets, mask, K)
    elif _needs_next_level(1, leaves, K):
        totals = _run_level(2, leaves, outputs, base, offsets, mask, K)
    else:
        totals = _run_level(1, leaves, outputs, base, offsets, mask, K)
    return totals


@triton.jit
def _process_flat_tile(
    inputs: tl.tuple, outputs: tl.tuple, base: tl.tensor, remaining: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """Process one tile of the `remaining` consecutive elements from `base`."""
    lane = tl.arange(0, GROUP_SIZE)[None, :]
    totals = _make_totals(K.real_dtype, K)
    done = tl.full((), 0, tl.int32)
    if remaining >= K.tile_size:  # a mask would split the wide accesses into single elements
        starts = tl.arange(0, K.tile_size // GROUP_SIZE)[:, None] * GROUP_SIZE
        leaves = loads.load_leaves(inputs, base, starts, None, K)
        if not _needs_next_level(0, leaves, K):
            totals = _run_level(0, leaves, outputs, base, starts + lane, None, K)
            done += K.tile_size
    # Any other tile is loaded again in subtiles. Edge cases on a full tile would need so many
    # registers that the occupancy of every tile would drop.
    while (done < K.tile_size) & (done < remaining):
        substarts = tl.arange(0, K.subtile_size // GROUP_SIZE)[:, None] * GROUP_SIZE
        offsets = substarts + lane
        if remaining - done >= K.subtile_size:
            full = loads.load_leaves(inputs, base + done, substarts, None, K)
            terms = _run_edge_case_level(full, outputs, base + done, offsets, None, K)
        else:
            mask = lane < (remaining - done).to(tl.int32) - substarts
            partial = loads.load_leaves(inputs, base + done, substarts, mask, K)
            terms = _run_level(K.level_count - 1, partial, outputs, base + done, offsets, mask, K)
        totals = _add_totals(totals, terms, 1.0)
        done += K.subtile_size
    return totals


@triton.jit
def _process_row_tile(
    inputs: tl.tuple, outputs: tl.tuple, base: tl.tensor, remaining: tl.tensor,
    remaining_rows: tl.tensor, row_width: tl.tensor, K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Process a masked tile of `K.rows_per_tile` rows, each with `remaining` elements left."""
    groups_per_row: tl.constexpr = K.tile_size // GROUP_SIZE // K.rows_per_tile
    group, lane = (
        tl.arange(0, K.tile_size // GROUP_SIZE)[:, None],
        tl.arange(0, GROUP_SIZE)[None, :],
    )
    row, column = group // groups_per_row, group % groups_per_row * GROUP_SIZE
    starts = row * row_width.to(tl.int32) + column
    width = tl.minimum(remaining, K.tile_size).to(tl.int32) // K.row_alignment * K.row_alignment
    mask = (row < remaining_rows) & (column + lane < width)
    leaves = loads.load_leaves(inputs, base, starts, mask, K)
    if _needs_next_level(0, leaves, K):
        totals = _run_edge_case_level(leaves, outputs, base, starts + lane, mask, K)
    else:
        totals = _run_level(0, leaves, outputs, base, starts + lane, mask, K)
    return totals


@triton.jit
def _write_mean(
    value: tl.tensor, mean_scale: tl.tensor, total: tl.tensor, ignored_count: tl.tensor,
    size: tl.tensor, scale: tl.tensor,
) -> None:  # fmt: skip
    """Correct `total` and `scale`, which assume that no element is ignored, and store them."""
    if ignored_count > 0:
        count = tl.maximum(size - ignored_count, 1).to(tl.float64)
        total = total * (size.to(tl.float64) / count)
        scale = (size > ignored_count).to(tl.float64) / count
    tl.store(value, total)
    tl.store(mean_scale, scale)


@triton.jit
def compute_loss(
    pointers: tl.tuple, value: tl.tensor, gradient: tl.tensor, partials: tl.tensor,
    mean_scale: tl.tensor, history: tl.tensor, repeats: tl.tuple, periods: tl.tuple,
    labels: tl.tuple, row_count: tl.tensor, row_width: tl.tensor, programs_per_row: tl.tensor,
    tiles_per_program: tl.tensor, tiles_per_row: tl.tensor, scale: tl.tensor,
    predicted_grad_output: tl.tensor, scalars: tl.tuple, K: tl.constexpr,
) -> None:  # fmt: skip
    """`labels` holds a `LabelArguments`, then the logits' row and column counts.

    `scalars` holds each scalar, then one minus each, then a dummy.
    """
    program = tl.program_id(0)
    if K.grad_output_position >= 0:  # the backward pass of a reduced loss
        grad_output = tl.load(pointers[K.grad_output_position]).to(K.real_dtype)
        is_nominal = grad_output == grad_output
        if K.scale_position >= 0:
            is_nominal = tl.load(pointers[K.scale_position]).to(K.real_dtype) == scale.to(
                K.real_dtype
            )
        if program == 0:
            tl.store(history + 1, tl.load(history))
            tl.store(history, tl.where(is_nominal, grad_output, float("nan")))
        if is_nominal & (grad_output == predicted_grad_output):
            return

    inputs, outputs = (pointers, repeats, periods, labels, scalars), (value, gradient)
    if K.has_row_sums:
        first_row = (program // programs_per_row).to(tl.int64) * K.rows_per_tile
        part = program % programs_per_row
        row_width = row_width // K.row_alignment * K.row_alignment  # a hint for the compiler
    else:
        first_row, part = tl.full((), 0, tl.int64), program
    totals = _make_totals(tl.float64, K)
    tile = part * tiles_per_program
    end = tl.minimum(tile + tiles_per_program, tiles_per_row)
    while tile < end:
        column = tile.to(tl.int64) * (K.tile_size // K.rows_per_tile)
        base, remaining = first_row * row_width + column, row_width - column
        if K.has_short_rows:
            terms = _process_row_tile(
                inputs, outputs, base, remaining, row_count - first_row, row_width, K
            )
        else:
            terms = _process_flat_tile(inputs, outputs, base, remaining, K)
        totals = _add_totals(totals, terms, scale * K.tile_size)
        tile += 1

    rows = first_row + tl.arange(0, K.rows_per_tile)
    for i in tl.static_range(1, len(totals)):
        sum_index = (i - 1) * row_count + rows
        if programs_per_row > 1:
            tl.store(partials + sum_index * programs_per_row + part, totals[i], rows < row_count)
            if K.is_mean:
                tl.store(partials + programs_per_row + part, totals[0].to(tl.float64))
        elif K.is_mean:
            _write_mean(value + sum_index, mean_scale, totals[i], totals[0], row_width, scale)
        else:
            tl.store(value + sum_index, totals[i], rows < row_count)


@triton.jit
def reduce_partials(
    partials: tl.tensor, value: tl.tensor, mean_scale: tl.tensor, part_count: tl.tensor,
    size: tl.tensor, scale: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    """Add the `part_count` partial sums of one output element."""
    index, part = tl.program_id(0).to(tl.int64), tl.arange(0, K.tile_size)
    total = tl.sum(tl.load(partials + index * part_count + part, part < part_count, 0.0))
    if K.is_mean:
        ignored_count = tl.sum(tl.load(partials + part_count + part, part < part_count, 0.0))
        _write_mean(value + index, mean_scale, total, ignored_count.to(tl.int64), size, scale)
    else:
        tl.store(value + index, total)
