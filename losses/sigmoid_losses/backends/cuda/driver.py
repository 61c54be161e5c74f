"""Launch a compiled kernel with plain addresses, on a given device and stream.

Triton's own launcher asks Torch for the device, cannot be redirected without changing global
state, and needs a C compiler at run time. This module makes the underlying driver calls.
"""

import ctypes
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from functools import cache

from ...errors import KernelUnavailableError
from .compiler import KernelSource, compile_kernel

# From cuda.h.
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
PORTABLE_AND_MAPPED = 3
CAPTURE_MODE_RELAXED = 2

SCRATCH_POINTERS = 4  # Triton appends two to a kernel's parameters; the driver reads what it needs
STRUCT_CODES = {"i64": "q", "i32": "i4x", "fp32": "f4x", "fp64": "d"}  # each argument gets 8 bytes


@cache
def load_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check_status(name: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        load_library().cuGetErrorString(status, byref(text))
        reason = f"{name} failed with CUDA error {status}: {(text.value or b'').decode()}"
        raise KernelUnavailableError(reason, is_unexpected=True)


def _call_driver(name: str, *arguments: object) -> None:
    _check_status(name, getattr(load_library(), name)(*arguments))


@cache
def _get_handle(device: int) -> c_int:
    handle = c_int()
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGet", byref(handle), device)
    return handle


@cache
def get_capability(device: int) -> int:
    major, minor = c_int(), c_int()
    _call_driver("cuDeviceGetAttribute", byref(major), CAPABILITY_MAJOR, _get_handle(device))
    _call_driver("cuDeviceGetAttribute", byref(minor), CAPABILITY_MINOR, _get_handle(device))
    return 10 * major.value + minor.value


@cache
def _get_context(device: int) -> c_void_p:
    """Return the device's primary context, which both frameworks use."""
    context = c_void_p()
    _call_driver("cuDevicePrimaryCtxRetain", byref(context), _get_handle(device))
    return context


@contextmanager
def _use_context(device: int) -> Iterator[None]:
    _call_driver("cuCtxPushCurrent_v2", _get_context(device))
    try:
        yield
    finally:
        _call_driver("cuCtxPopCurrent_v2", byref(c_void_p()))


@contextmanager
def _relax_capture_mode(device: int) -> Iterator[None]:
    """Allow calls that are not stream work, so that they do not invalidate a graph capture."""
    mode = c_int(CAPTURE_MODE_RELAXED)
    with _use_context(device):
        _call_driver("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            _call_driver("cuThreadExchangeStreamCaptureMode", byref(mode))


def is_capturing(device: int, stream: int) -> bool:
    status = c_int()
    with _use_context(device):
        _call_driver("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return status.value != 0


def allocate_pinned_doubles(device: int, count: int) -> ctypes.Array[ctypes.c_double]:
    """Allocate pinned memory, which has the same address on the CPU and on every device."""
    address = c_void_p()
    with _relax_capture_mode(device):
        _call_driver(
            "cuMemHostAlloc", byref(address), ctypes.c_size_t(8 * count), PORTABLE_AND_MAPPED
        )
    return (ctypes.c_double * count).from_address(address.value or 0)


class _ArgumentBuffer(threading.local):
    """One thread's buffer for a kernel's arguments, and the pointers to them for the driver."""

    def __init__(self, count: int) -> None:
        self.values = (ctypes.c_uint64 * (count + SCRATCH_POINTERS))()  # scratch stays null
        first = ctypes.addressof(self.values)
        self.pointers = (c_void_p * len(self.values))(
            *range(first, first + 8 * len(self.values), 8)
        )
        self.context, self.stream = c_void_p(), c_void_p()
        self.context_pointer = byref(self.context)


class Function:
    """A kernel that is loaded on a device."""

    def __init__(self, source: KernelSource, device: int) -> None:
        compiled = compile_kernel(source, get_capability(device))
        metadata = compiled.metadata
        if metadata.global_scratch_size or metadata.profile_scratch_size:
            reason = (
                "the kernel requires scratch memory "
                f"(global_scratch_size={metadata.global_scratch_size}, "
                f"profile_scratch_size={metadata.profile_scratch_size}); "
                "disable Triton instrumentation"
            )
            raise KernelUnavailableError(reason, is_unexpected=True)
        module, self.handle = c_void_p(), c_void_p()
        with _relax_capture_mode(device):
            _call_driver("cuModuleLoadData", byref(module), compiled.asm["cubin"])
            _call_driver("cuModuleGetFunction", byref(self.handle), module, metadata.name.encode())
            _call_driver(
                "cuFuncSetAttribute", self.handle, MAX_DYNAMIC_SHARED_SIZE_BYTES, metadata.shared
            )
        self.device, self.context = device, _get_context(device).value
        # gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ and sharedMemBytes.
        self.shape = (1, 1, 32 * metadata.num_warps, 1, 1, metadata.shared)
        types = source.flat_types
        self.pack_into = struct.Struct(
            "".join(STRUCT_CODES.get(each, "Q") for each in types)
        ).pack_into
        self.arguments = _ArgumentBuffer(len(types))
        self.get_context, self.launch_kernel = (
            load_library().cuCtxGetCurrent,
            load_library().cuLaunchKernel,
        )

    def launch(self, program_count: int, stream: int, *values: float) -> None:
        buffer = self.arguments
        self.pack_into(buffer.values, 0, *values)
        buffer.stream.value = stream
        configuration = (
            self.handle,
            program_count,
            *self.shape,
            buffer.stream,
            buffer.pointers,
            None,
        )
        self.get_context(buffer.context_pointer)
        if buffer.context.value == self.context:
            status = self.launch_kernel(*configuration)
        else:
            with _use_context(self.device):
                status = self.launch_kernel(*configuration)
        if status:
            _check_status("cuLaunchKernel", status)


load_function = cache(Function)
