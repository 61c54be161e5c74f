"""Count the instructions that the CUDA kernels spend per element. It needs Triton, and no GPU.

The count follows the shortest path through the sm_90 code that processes a full tile, which is that
of a tile with no edge case. It includes the program's prologue and epilogue, as if a program
processed only one tile, and one iteration of any loop.
"""

import heapq
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

from sigmoid_losses.backends.cuda import compiler, tiles
from sigmoid_losses.backends.kernel import KernelSpec, LabelArguments, LaunchArguments
from sigmoid_losses.definitions import builtin
from sigmoid_losses.definitions.loss import LossDefinition
from sigmoid_losses.definitions.signature import GraphSignature, InputSpec, TensorSpec


class Configuration(NamedTuple):
    """A kernel. Unless it is a backward kernel or has several sums, it writes both outputs."""

    loss: LossDefinition
    parameters: dict[str, InputSpec] | None = None  # those that differ from the defaults
    dtype: str = "bfloat16"
    label_dtype: str | None = None
    reduction: str = "mean"
    encoding: str = "dense"  # or "indices", "sparse" or "class_map"
    shape: tuple[int, int] = (40_000, 1000)
    is_backward: bool = False


DICE = Configuration(builtin.OVERLAP_FOCAL, reduction="none", shape=(64, 512 * 512))
CONFIGURATIONS = {
    "BCE": Configuration(builtin.BCE),
    "BCE with class weights": Configuration(builtin.BCE, {"weight": TensorSpec("bfloat16")}),
    "focal, γ = 2": Configuration(builtin.FOCAL),
    "focal, γ = 1.5": Configuration(builtin.FOCAL, {"gamma": 1.5}),
    "focal, γ = 1.7": Configuration(builtin.FOCAL, {"gamma": None}),
    "focal with Indices": Configuration(builtin.FOCAL, encoding="indices"),
    "asymmetric": Configuration(builtin.ASYMMETRIC),
    "varifocal": Configuration(builtin.VARIFOCAL),
    "quality focal": Configuration(builtin.QUALITY_FOCAL),
    "Dice with focal, forward": DICE,
    "Dice with focal, backward": DICE._replace(is_backward=True),
    "Dice with focal and a class map, forward": DICE._replace(encoding="class_map"),
    "Dice with focal and a class map, backward": DICE._replace(
        encoding="class_map", is_backward=True
    ),
}


def make_source(configuration: Configuration) -> compiler.KernelSource:
    loss, overrides, dtype, label_dtype, reduction, encoding, (rows, columns), is_backward = (
        configuration
    )
    precision = "float64" if dtype == "float64" else "float32"
    parameters = [
        (overrides or {}).get(
            each.name, each.default if each.default in each.compiled_values else None
        )
        for each in loss.parameters
    ]
    labels = stored_labels = [TensorSpec(label_dtype or dtype)] * loss.has_labels
    if encoding != "dense":
        labels, stored_labels = (
            [TensorSpec(dtype if encoding == "sparse" else "bool")],
            [TensorSpec("int64")],
        )
    signature = GraphSignature(
        loss,
        (TensorSpec(dtype), *labels, *parameters),
        encoding.replace("class_map", "indices"),
        reduction,
    )
    factors = [None] * (loss.output_count + 1)
    if is_backward:
        factors = [TensorSpec("float32", reduction == "none")] * loss.output_count
        factors.append(TensorSpec("float64", False) if reduction == "mean" else None)
    spec = KernelSpec(
        "cuda", signature, precision, (TensorSpec(dtype), *stored_labels, *parameters, *factors),
        None if is_backward else precision,
        dtype if is_backward or loss.output_count == 1 else None,
        "rows" if encoding in ("indices", "sparse") else encoding, encoding == "sparse",
    )  # fmt: skip
    arguments = LaunchArguments(
        rows * columns, columns, [], [], [], [], LabelArguments(class_stride=columns)
    )
    for index in spec.tensors:
        layout = (columns, rows) if index in spec.grad_output_indices else (1, columns)
        arguments.append_tensor(0, *(layout if index > len(labels) else (0, 0)))
    return compiler.make_loss_kernel(spec, tiles.choose_tiling(spec, arguments))


def disassemble_kernel(compiled: CompiledKernel) -> str:
    """Triton's own `asm["sass"]` stops after 4,096 instructions in version 3.6."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True
        )


def find_shortest_path(sass: str, required_patterns: list[str]) -> list[str]:
    """Return the fewest instructions from the entry to an exit that match each pattern in turn."""
    instructions, labels = [], {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L\w+):$", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(.*?)\s*;", line):
            instructions.append(instruction[1])
    queue: list[tuple[int, int, int, list[str]]] = [(0, 0, 0, [])]
    visited = set()
    while queue:
        _, index, matched, path = heapq.heappop(queue)
        if (index, matched) in visited or index == len(instructions):
            continue
        visited.add((index, matched))
        text = instructions[index]
        path = [*path, text]
        matched += matched < len(required_patterns) and bool(
            re.search(required_patterns[matched], text)
        )
        is_exit, jump = "EXIT" in text, re.search(r"\bBRA\b.*?(\.L\w+)", text)
        if is_exit and matched == len(required_patterns):
            return path
        is_conditional = text.startswith("@") or bool(jump and re.search(r"P\d,|BRA\.DIV", text))
        successors = [index + 1] if is_conditional or not (is_exit or jump) else []
        for successor in successors + ([labels[jump[1]]] if jump else []):
            heapq.heappush(queue, (len(path), successor, matched, path))
    raise ValueError("no path processes a full tile")


def find_tile_path(configuration: Configuration) -> tuple[list[str], int]:
    """Return the instructions of one thread, and the number of elements that it processes."""
    source = make_source(configuration)
    sass = disassemble_kernel(compiler.compile_kernel(source, 90))
    element_count = source.constants.tile_size // (32 * tiles.WARP_COUNT)
    patterns = [r"LDG\.E\.64"] * (configuration.encoding == "indices")
    if source.constants.has_gradient:
        patterns += [r"STG\.E\.128"] * (element_count // tiles.GROUP_SIZE)
    else:
        patterns += [r"MUFU\.EX2"] * element_count
    path = find_shortest_path(sass, patterns + [r"STG\.E\.64"] * source.constants.sum_count)
    assert sum("MUFU.EX2" in each for each in path) >= element_count, "the path skips elements"
    return path, element_count


if __name__ == "__main__":
    print("| bfloat16 | instructions per element |\n|---|---|")
    for name, configuration in CONFIGURATIONS.items():
        if all(word in name for word in sys.argv[1:]):
            path, element_count = find_tile_path(configuration)
            print(f"| {name} | {len(path) / element_count:.1f} |", flush=True)
