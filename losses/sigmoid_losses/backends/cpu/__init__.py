"""The CPU back end: it packs a launch into the records that the compiled loops read."""

import ctypes
import struct
from collections.abc import Collection
from functools import cache

import numpy as np
from numba.core.ccallback import CFunc

from ...definitions.loss import LABELS
from ...dtypes import get_itemsize
from ...errors import KernelUnavailableError
from ..framework import FrameworkAdapter, Tensor
from ..kernel import KernelSpec, LaunchArguments
from . import outer_loop, records, system
from .compiler import FEATURES, TRIPLE, compile_cached_function, compile_llvm_function
from .inner_loop import FUNCTION_NAME, InnerLoopBuilder

IS_CPU = True
MIN_ELEMENTS_PER_THREAD = 8192  # with fewer, waking a thread costs more than it saves


def check_support(device: str, dtypes: Collection[str]) -> None:
    if "float16" in dtypes and TRIPLE.startswith("x86") and "+f16c" not in FEATURES:
        raise KernelUnavailableError("this CPU has no instructions for float16")


def allocate_history(device: str) -> ctypes.Array[ctypes.c_double]:
    return (ctypes.c_double * 2)()


@cache
def _compile_outer_loop() -> tuple[CFunc, CFunc]:
    return (
        compile_cached_function(outer_loop.run_launch, "int64(int64)"),
        compile_cached_function(outer_loop.run_worker, "void(int64)"),
    )


class CpuKernel[T: Tensor]:
    def __init__(self, adapter: FrameworkAdapter[T], spec: KernelSpec) -> None:
        run_launch, run_worker = _compile_outer_loop()
        openmp = system.find_openmp_functions(adapter.get_openmp_library())
        self.record = _make_kernel_record(spec, run_worker.address, openmp)
        self.record_address = self.record.ctypes.data
        self.get_thread_count = adapter.get_thread_count if openmp.parallel else None
        self.run_launch = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(run_launch.address)
        self.pack_launch = struct.Struct(
            records.get_launch_format(len(spec.tensors), len(spec.scalar_indices))
        ).pack
        self.spec, self.is_mean = spec, spec.is_mean
        # The bytes per element of each newly allocated output that has the logits' size.
        dtypes = (
            None if spec.has_sums else spec.value_dtype,
            spec.signature and spec.gradient_dtype,
        )
        self.output_itemsizes = [
            get_itemsize(dtype) if dtype and system.HAS_HUGE_PAGES else 0 for dtype in dtypes
        ]

    def launch(self, like: T, arguments: LaunchArguments) -> float:
        size, thread_count = arguments.size, 1
        if size >= 2 * MIN_ELEMENTS_PER_THREAD:
            if self.get_thread_count is not None and not system.is_forked:
                thread_count = min(self.get_thread_count(), size // MIN_ELEMENTS_PER_THREAD)
            outputs = (arguments.value_address, arguments.gradient_address)
            for address, itemsize in zip(outputs, self.output_itemsizes, strict=True):
                if size * itemsize >= 2 * system.HUGE_PAGE_BYTES:
                    system.request_huge_pages(address, size * itemsize)
        status: int = self.run_launch(
            self.pack_launch(
                self.record_address, thread_count, size, arguments.columns, *arguments.labels,
                arguments.nominal_scale, *arguments.addresses, arguments.value_address,
                arguments.gradient_address, *arguments.repeats, *arguments.periods,
                *arguments.scalars,
            )
        )  # fmt: skip
        if not status:
            return arguments.nominal_scale
        ignored_count, is_invalid = divmod(status, records.STATUS_PER_IGNORED_ELEMENT)
        arguments.has_invalid_input = bool(is_invalid)
        if not self.is_mean:
            return arguments.nominal_scale
        return 1 / (size - ignored_count) if ignored_count < size else 0.0


make_kernel = CpuKernel


def _make_kernel_record(
    spec: KernelSpec, worker_address: int, openmp: system.OpenMPFunctions
) -> np.ndarray[tuple[()], np.dtype[np.void]]:
    inner_loop = InnerLoopBuilder(spec)
    record = np.zeros((), records.KERNEL)
    record["worker"] = worker_address
    record["inner_loop"] = compile_llvm_function(str(inner_loop.module), FUNCTION_NAME)
    record["parallel"], record["get_thread_index"], record["get_thread_count"] = openmp
    if spec.has_row_sums:
        record["output"] = records.ROW_SUMS
    elif spec.has_sums:
        record["output"] = records.MEAN if spec.is_mean else records.SUM
    record["sum_count"] = spec.output_count if spec.has_sums else 0
    record["itemsize"] = get_itemsize(spec.precision)
    if spec.signature is not None and spec.label_storage != "dense":
        row_encoding = records.INDICES if spec.signature.encoding == "indices" else records.SPARSE
        record["encoding"] = row_encoding if spec.label_storage == "rows" else records.CLASS_MAP
        record["index_itemsize"] = get_itemsize(spec.tensors[LABELS].dtype)
        record["ignore_index"] = spec.signature.ignore_index
        record["label_tolerance"] = spec.signature.label_tolerance
    record["input_count"] = len(spec.tensors)
    dtypes = [
        spec.get_loaded_dtype(index) if index in inner_loop.streamed_inputs else None
        for index in spec.tensors
    ]
    dtypes += [None if spec.has_sums else spec.value_dtype, spec.gradient_dtype]
    record["buffer_itemsizes"][: len(dtypes)] = [
        get_itemsize(each) if each else 0 for each in dtypes
    ]
    return record
