"""Describe a kernel to Triton, so that it can be compiled without a GPU."""

import hashlib
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from ...definitions.loss import LABELS
from ...definitions.signature import IGNORED_ROW_LABEL
from ...dtypes import get_itemsize, overflow_to_infinity
from ...ir.expression import FALSE, ZERO, Expression, make_leaf, make_node
from ...ir.lowering import SigmoidLowering, remove_detach
from ...ir.traversal import list_nodes
from ..formats import FORMATS
from ..kernel import KernelSpec
from . import program, tiles
from .approximate import get_elementary_functions

TRITON_TYPES = {
    "bool": "u8",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
# Every supported Triton compiles for these. For an unknown architecture, LLVM aborts the process.
KNOWN_CAPABILITIES = (60, 61, 70, 75, 80, 86, 87, 89, 90, 100, 120)

type ArgumentType = str | tuple[str, ...]


class _HashedRepr:
    """Triton names a function and its cache entry after the repr of its constants."""

    def __repr__(self) -> str:
        text = repr([getattr(self, field.name) for field in fields(self)])  # type: ignore[arg-type]
        return hashlib.sha256(text.encode()).hexdigest()[:20]


@dataclass(frozen=True, repr=False)
class EncodedGraph(_HashedRepr):
    """A graph for `interpreter.run_graph`. Nodes are numbered after the kernel's leaves."""

    node_count: int
    operations: tuple[str, ...]
    arities: tuple[int, ...]
    constants: tuple[float, ...]
    a: tuple[int, ...]  # the number of each node's first operand; likewise b and c
    b: tuple[int, ...]
    c: tuple[int, ...]
    output_count: int
    outputs: tuple[int, ...]
    can_ignore: bool = False  # whether the output `is_ignored` can be true


@dataclass(frozen=True, repr=False)
class KernelConstants(_HashedRepr):
    """The compile-time argument of the kernels in `program.py`; see also `tiles.Tiling`."""

    tile_size: int
    is_mean: bool
    subtile_size: int = 0
    rows_per_tile: int = 1
    has_short_rows: bool = False
    row_alignment: int = 1
    layouts: tuple[int, ...] = ()
    layout_positions: tuple[int, ...] = ()  # whose repeat and period each tensor uses
    rows_per_group: int = 1
    position_dtype: tl.dtype = tl.uint32  # holds the position of any element
    real_dtype: tl.dtype = tl.float32
    bits_dtype: tl.dtype = tl.uint32
    mantissa_bits: int = 0
    one_bits: int = 0
    rounder_bits: int = 0
    # For each level, the outputs (gradient, is_ignored, *values). Then, for each level but the
    # last, a graph whose output is true where the next level is needed.
    graphs: tuple[EncodedGraph, ...] = ()
    level_count: int = 0
    has_value: bool = False
    has_gradient: bool = False
    sum_count: int = 0
    has_row_sums: bool = False
    grad_output_position: int = -1  # among the pointers, if it is a 0-d tensor; likewise the scale
    scale_position: int = -1
    are_indices: bool = False
    has_label_values: bool = False
    unsigned_index_dtype: tl.dtype = tl.uint64
    has_ignore_index: bool = False
    ignore_index: int = 0
    ignored_row_label: float = IGNORED_ROW_LABEL
    label_tolerance: float = 0.0


class KernelSource(NamedTuple):
    function: triton.JITFunction
    types: tuple[ArgumentType, ...]  # of the run-time arguments
    constants: KernelConstants
    aligned_paths: tuple[tuple[int, ...], ...]  # index the 16-byte aligned pointers in `types`

    @property
    def flat_types(self) -> list[str]:
        return [t for each in self.types for t in ([each] if isinstance(each, str) else each)]


def _encode_graph(
    outputs: Sequence[Expression],
    leaves: list[Expression],
    precision: str,
    can_ignore: bool = False,
) -> EncodedGraph:
    nodes = [node for node in list_nodes(outputs) if node not in leaves]
    numbers = {node: number for number, node in enumerate([*leaves, *nodes])}
    operands = [[*(numbers[each] for each in node.operands), 0, 0, 0] for node in nodes]
    return EncodedGraph(
        node_count=len(nodes),
        operations=tuple(node.operation for node in nodes),
        arities=tuple(len(node.operands) for node in nodes),
        constants=tuple(overflow_to_infinity(node.value, precision) for node in nodes),
        a=tuple(each[0] for each in operands),
        b=tuple(each[1] for each in operands),
        c=tuple(each[2] for each in operands),
        output_count=len(outputs),
        outputs=tuple(numbers[each] for each in outputs),
        can_ignore=can_ignore,
    )


def _reduce_over_group(condition: Expression) -> Expression:
    """Return a condition that is true for a group if `condition` is for any of its elements.

    A maximum over the group and one comparison are cheaper than a comparison per element.
    """
    match condition.operation, condition.operands:
        case "or", (a, b):
            return _reduce_over_group(a) | _reduce_over_group(b)
        case "outside_unit_interval", (y,):
            return make_node("group_outside_unit_interval", y)
        case "less_equal", (limit, x) if limit.constant is not None:
            return limit <= make_node("group_max", x)
    return condition


def _encode_levels(spec: KernelSpec) -> tuple[EncodedGraph, ...]:
    leaves = [make_leaf("tensor", index) for index in spec.tensors]
    leaves += [make_leaf(name, i) for name in ("scalar", "complement") for i in spec.scalar_indices]
    leaves.append(make_leaf("unused"))  # Triton cannot pass an empty tuple of scalars
    functions, levels, graphs = get_elementary_functions(spec.precision), spec.build_levels(), []
    for level in levels:
        # All outputs are lowered together, so that their rounding is the same in every kernel.
        lowered = functions.lower_graph(SigmoidLowering().lower_graph(remove_detach(level.outputs)))
        gradient, is_ignored, _, *values = lowered
        outputs = [
            gradient if spec.gradient_dtype else ZERO,
            is_ignored,
            *(values if spec.value_dtype else ()),
        ]
        graphs.append(_encode_graph(outputs, leaves, spec.precision, is_ignored is not FALSE))
    conditions = ([_reduce_over_group(level.needs_next_level)] for level in levels[:-1])
    return (*graphs, *(_encode_graph(each, leaves, spec.precision) for each in conditions))


def _get_pointer_type(dtype: str | None) -> str:
    return f"*{TRITON_TYPES[dtype or 'float32']}"


def make_loss_kernel(spec: KernelSpec, tiling: tiles.Tiling) -> KernelSource:
    assert spec.signature is not None
    float_format, precision, signature = FORMATS[spec.precision], spec.precision, spec.signature
    graphs = _encode_levels(spec)
    scalar_positions = {
        index: position
        for position, (index, tensor) in enumerate(spec.tensors.items())
        if not tensor.has_axes
    }
    is_reduced_backward = spec.value_dtype is None and signature.reduction != "none"
    expands_labels = spec.label_storage != "dense"
    are_indices = expands_labels and signature.encoding == "indices"
    index_dtype = spec.tensors[LABELS].dtype if expands_labels else "int64"
    has_ignore_index = (
        are_indices
        and signature.ignore_index.is_integer()
        and abs(signature.ignore_index) < 2.0 ** (8 * get_itemsize(index_dtype) - 1)
    )
    constants = KernelConstants(
        tile_size=tiling.tile_size,
        is_mean=spec.is_mean,
        subtile_size=tiles.get_subtile_size(),
        rows_per_tile=tiling.rows_per_tile,
        has_short_rows=tiling.has_short_rows,
        row_alignment=tiling.row_alignment,
        layouts=tuple(map(int, tiling.layouts)),
        # All grad_outputs have one layout, so the divisions that index them are computed once.
        layout_positions=tuple(
            list(spec.tensors).index(
                spec.grad_output_indices[0] if index in spec.grad_output_indices else index
            )
            for index in spec.tensors
        ),
        rows_per_group=tiling.rows_per_group,
        position_dtype=tl.int64 if tiling.needs_int64 else tl.uint32,
        real_dtype=getattr(tl, precision),
        bits_dtype=getattr(tl, f"uint{float_format.bits}"),
        mantissa_bits=float_format.mantissa_bits,
        one_bits=float_format.one_bits,
        rounder_bits=float_format.rounder_bits,
        graphs=graphs,
        level_count=(len(graphs) + 1) // 2,
        has_value=spec.value_dtype is not None,
        has_gradient=spec.gradient_dtype is not None,
        sum_count=spec.output_count if spec.has_sums else 0,
        has_row_sums=spec.has_row_sums,
        grad_output_position=scalar_positions.get(spec.grad_output_indices[0], -1)
        if is_reduced_backward
        else -1,
        scale_position=scalar_positions.get(spec.scale_index, -1),
        are_indices=are_indices,
        has_label_values=spec.has_label_values,
        unsigned_index_dtype=getattr(tl, f"u{index_dtype}"),
        has_ignore_index=has_ignore_index,
        ignore_index=int(signature.ignore_index) if has_ignore_index else 0,
        label_tolerance=signature.label_tolerance if expands_labels else 0.0,
    )
    real = TRITON_TYPES[precision]
    types: dict[str, ArgumentType] = {
        "pointers": tuple(_get_pointer_type(tensor.dtype) for tensor in spec.tensors.values()),
        "value": _get_pointer_type(spec.value_dtype),
        "gradient": _get_pointer_type(spec.gradient_dtype),
        **dict.fromkeys(("partials", "mean_scale", "history"), "*fp64"),
        **dict.fromkeys(("repeats", "periods"), ("i64",) * len(spec.tensors)),
        "labels": (_get_pointer_type(precision), _get_pointer_type(index_dtype), *["i64"] * 7),
        **dict.fromkeys(("row_count", "row_width"), "i64"),
        **dict.fromkeys(("programs_per_row", "tiles_per_program", "tiles_per_row"), "i32"),
        "scale": "fp64",
        "predicted_grad_output": real,
        "scalars": (real,) * (2 * len(spec.scalar_indices) + 1),
    }
    vectorized = [
        (0, i) for i, layout in enumerate(tiling.layouts) if layout in tiles.VECTORIZED_LAYOUTS
    ]
    aligned_paths = (*vectorized, (1,), (2,)) if tiling.is_aligned else ()
    return KernelSource(program.compute_loss, tuple(types.values()), constants, aligned_paths)


def make_reduction_kernel(precision: str, is_mean: bool) -> KernelSource:
    types = ("*fp64", _get_pointer_type(precision), "*fp64", "i32", "i64", "fp64")
    return KernelSource(
        program.reduce_partials, types, KernelConstants(tiles.MAX_PARTIALS, is_mean), ()
    )


def compile_kernel(source: KernelSource, capability: int) -> CompiledKernel:
    """Compile for a compute capability such as 90."""
    *names, constants_name = source.function.arg_names
    signature = dict(zip(names, source.types, strict=True)) | {constants_name: "constexpr"}
    hints = {path: [["tt.divisibility", 16]] for path in source.aligned_paths}
    constants = source.constants
    is_large = any(graph.node_count > tiles.LARGE_GRAPH_NODES for graph in constants.graphs)
    max_registers = (
        tiles.LARGE_GRAPH_REGISTERS if is_large and constants.real_dtype == tl.float32 else None
    )
    # In the graph every product that feeds a sum is already an explicit fma, so contraction only
    # affects the reduction, where the product is by a power of two and exact.
    return triton.compile(
        ASTSource(source.function, signature, {constants_name: constants}, hints),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": tiles.WARP_COUNT, "enable_fp_fusion": True, "maxnreg": max_registers},
    )


@cache
def supports_capability(capability: int) -> bool:
    """Test-compile in a subprocess, because LLVM aborts on an unsupported architecture."""
    if capability in KNOWN_CAPABILITIES:
        return True
    code = (
        f"import sys; sys.path[:0] = {[str(Path(__file__).parents[3]), *sys.path]!r}\n"
        f"from {__name__} import compile_kernel, make_reduction_kernel\n"
        f"compile_kernel(make_reduction_kernel('float32', True), {capability})"
    )
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
