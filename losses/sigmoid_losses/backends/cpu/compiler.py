"""Compile the outer loop with Numba, through a disk cache, and each inner loop with its LLVM."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType

import llvmlite.binding as llvm
import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target

TRIPLE, CPU_NAME, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES: list[str] = _features.split(",")

_engines: list[llvm.ExecutionEngine] = []  # each owns its machine code


def _hash_files(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def compile_cached_function(function: Callable[..., object], signature: str) -> CFunc:
    """Compile `function` as a C function, through a disk cache that is never stale or corrupt.

    Numba invalidates its cache only for the function's source file, and passes what it reads to
    LLVM unchecked.
    """
    assert isinstance(function, FunctionType)
    sources = _hash_files(list(Path(__file__).parent.glob("*.py")))
    version = f"{sources} {numba.__version__} {TRIPLE} {CPU_NAME} {_features}"
    copy = FunctionType(function.__code__, function.__globals__)
    # The name selects the cache's files, so two processes can only race to write the same thing.
    copy.__qualname__ = f"{function.__name__}_{hashlib.sha256(version.encode()).hexdigest()[:16]}"
    try:
        directory, pattern = Path(FunctionCache(copy).cache_path), f"*.{copy.__qualname__}-*.nb[ci]"
        checksum, files = directory / f"{copy.__qualname__}.sha256", list(directory.glob(pattern))
        is_intact = checksum.exists() and checksum.read_bytes() == _hash_files(files).encode()
        if not is_intact:
            for file in files:
                file.unlink()
        compiled = numba.cfunc(signature, cache=True, error_model="numpy")(copy)
        if not is_intact:
            checksum.write_text(_hash_files(list(directory.glob(pattern))))
    except (OSError, RuntimeError):  # no writable directory, or a full disk: the cache is optional
        compiled = numba.cfunc(signature, error_model="numpy")(copy)
    return compiled


@cache
def compile_llvm_function(module: str, name: str) -> int:
    """Return the address of function `name` in LLVM IR `module`. It needs no disk cache."""
    target = llvm.Target.from_triple(TRIPLE)
    machine = target.create_target_machine(CPU_NAME, _features, opt=2, jit=True)
    parsed = llvm.parse_assembly(module)
    parsed.triple, parsed.data_layout = TRIPLE, str(machine.target_data)
    passes = llvm.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(
        parsed.get_function(name),
        llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()),
    )
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(name))
