"""Compile each kind of kernel for real GPUs, and inspect the machine code."""

import re
import sys
from pathlib import Path

import pytest

from sigmoid_losses.backends.cuda import compiler, tiles
from sigmoid_losses.definitions import builtin
from sigmoid_losses.definitions.signature import TensorSpec
from support import run_python

sys.path.append(str(Path(__file__).parents[2] / "tools"))
from count_instructions import (
    CONFIGURATIONS,
    Configuration,
    disassemble_kernel,
    find_tile_path,
    make_source,
)

WEIGHT = {"weight": TensorSpec("float32")}
KERNELS = {
    "log-sigmoid": (Configuration(builtin.LOG_SIGMOID, dtype="float32", reduction="none"), 90),
    "class weights": (Configuration(builtin.BCE, WEIGHT, label_dtype="bool"), 80),
    "a scheduled exponent": (Configuration(builtin.FOCAL, {"gamma": None}, "float16"), 75),
    "focal": (Configuration(builtin.FOCAL), 90),
    "float64": (Configuration(builtin.BCE, dtype="float64"), 90),
    "row means": (Configuration(builtin.SOFT_MARGIN, WEIGHT, "float32", reduction="none"), 90),
    "past 2^31": (Configuration(builtin.BCE, WEIGHT, "float32", shape=(10**7, 256)), 90),
    "backward": (Configuration(builtin.BCE, is_backward=True), 75),
    "indices": (Configuration(builtin.BCE, encoding="indices", shape=(64, 670091)), 90),
    "sparse": (Configuration(builtin.BCE, dtype="float32", encoding="sparse"), 90),
    "several sums": (CONFIGURATIONS["Dice with focal, forward"], 90),
    "class map": (CONFIGURATIONS["Dice with focal and a class map, backward"], 120),
}


@pytest.mark.parametrize("name", [*KERNELS, "reduction"])
def test_wide_loads_no_spills_and_no_float64_for_each_element(name):
    if name == "reduction":
        source, capability = compiler.make_reduction_kernel("float32", True), 60
    else:
        source, capability = make_source(KERNELS[name][0]), KERNELS[name][1]
    compiled = compiler.compile_kernel(source, capability)
    ptx = compiled.asm["ptx"]
    assert "atom." not in ptx
    if name != "reduction":
        assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx)
        float64_count = len(re.findall(r"(fma|mul|add)\S*\.f64", ptx))
        assert (float64_count > 100) if name == "float64" else (float64_count < 16)
        sass = disassemble_kernel(compiled)
        assert "EXIT" in sass and not re.search(r"\b(STL|LDL)\b", sass)

    # The launcher relies on this: our arguments in order, then scratch pointers that may be null.
    widths = re.findall(r"\.param \.[a-z](\d+)", ptx[ptx.index(".entry") :].partition(")")[0])
    expected = ["32" if each in ("i32", "fp32") else "64" for each in source.flat_types]
    assert widths == [*expected, "64", "64"]
    assert compiled.metadata.global_scratch_size == compiled.metadata.profile_scratch_size == 0


def test_triton_s_cache_distinguishes_the_graphs():
    configurations = [Configuration(builtin.FOCAL, {"gamma": gamma}) for gamma in (2.0, 3.0, 1.5)]
    configurations += [Configuration(builtin.BCE_FOCAL), Configuration(builtin.FOCAL)]
    names = [str(make_source(each).constants) for each in configurations]
    assert len(set(names)) == 4 and names[0] == names[-1]


def test_an_unknown_architecture_does_not_crash():
    assert not compiler.supports_capability(990)
    assert compiler.supports_capability(103)


def test_an_old_triton_is_rejected():
    code = """
        import triton
        triton.__version__ = "3.3.1"
        from sigmoid_losses import KernelUnavailableError
        from sigmoid_losses.runtime.kernel_cache import load_backend
        try:
            load_backend("cuda:0")
        except KernelUnavailableError as error:
            print(error.is_unexpected, error.reason)
    """
    assert run_python(code) == "True the CUDA kernels need Triton 3.6 or newer, and this is 3.3.1"


def test_the_instruction_count_follows_a_full_tile():
    path, element_count = find_tile_path(CONFIGURATIONS["BCE"])
    assert sum("MUFU.EX2" in instruction for instruction in path) == element_count
    assert sum("LDG.E.128" in each for each in path) == 2 * element_count // tiles.GROUP_SIZE
