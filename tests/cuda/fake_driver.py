"""A fake of NVIDIA's driver, which runs the real kernels in Triton's interpreter.

It needs TRITON_INTERPRET=1. Only the driver, the compiler and the GPU's own instructions are
replaced: everything from the public function to the packed arguments is real.
"""

import ctypes
import struct
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from sigmoid_losses.backends import cuda
from sigmoid_losses.backends.cuda import driver, interpreter, tiles
from sigmoid_losses.runtime import kernel_cache

STREAM, CONTEXT = 0x7F12_3456_789A, 0x5A5A
CODES = {"i64": "q", "i32": "i", "fp32": "f", "fp64": "d"}
TINY = 2.0**-126
# Each function, and the relative and absolute errors that NVIDIA's PTX manual allows it.
INSTRUCTIONS = {
    "ex2": (np.exp2, 2.0**-22, 0),
    "lg2": (np.log2, 2.0**-22, 2.0**-22),
    "rcp": (np.reciprocal, 2.0**-23, 0),
    "sqrt": (np.sqrt, 2.0**-23, 0),
}


def _make_tensor(array, like):
    return tl.tensor(TensorHandle(array.astype("float32"), tl.float32), like.type)


def run_instruction(assembly, x):
    """Wrong by as much as is allowed, rounding included, in a direction that the bits decide."""
    function, relative, absolute = INSTRUCTIONS[
        str(getattr(assembly, "value", assembly)).split(".")[0]
    ]
    operand = x.handle.data
    exact = function(np.where(abs(operand) < TINY, 0, operand).astype("float64"))
    error = np.where(absolute and (operand > 0.5) & (operand < 2), absolute, relative * abs(exact))
    error = np.where(np.isfinite(exact), error, 0)
    sign = np.where(np.ascontiguousarray(operand).view("uint32") % 3 == 0, -1, 1)
    result = (exact + sign * error).astype("float32")
    result = np.where(
        abs(result - exact) > error, np.nextafter(result, exact.astype("float32")), result
    )
    return _make_tensor(np.where(abs(result) < TINY, 0, result), x)


def fma(a, b, c):
    """The interpreter's own rounds twice."""
    if a.dtype == tl.float64:
        exact = a.handle.data.astype("longdouble") * b.handle.data + c.handle.data
        return tl.tensor(TensorHandle(exact.astype("float64"), tl.float64), a.type)
    return _make_tensor(a.handle.data.astype("float64") * b.handle.data + c.handle.data, a)


def convert_bfloat16(x):
    wide = (x.handle.data.view("uint16").astype("uint32") << 16).view("float32")
    return tl.tensor(TensorHandle(wide, tl.float32), tl.block_type(tl.float32, list(wide.shape)))


class FakeDriver:
    def __init__(self):
        self.kernels, self.launches, self.memory = [], [], []
        self.contexts, self.pushes = [CONTEXT], 0
        self.capability, self.scratch, self.is_capturing, self.runs = (9, 0), 0, False, True

    def install_patches(self, patch, adapter):
        """Send every call to the CUDA kernels. `patch` is like `monkeypatch.setattr`."""
        patch(driver, "load_library", lambda: self)
        patch(driver, "compile_kernel", self.compile_kernel)
        patch(kernel_cache, "load_backend", lambda name: cuda)
        patch(adapter, "get_stream", lambda device: STREAM)
        for function in (run_instruction, fma, convert_bfloat16) if self.runs else ():
            patch(interpreter, function.__name__, function)
        for cached in (driver.load_function, driver.get_capability):
            cached.cache_clear()

    def compile_kernel(self, kernel, capability):
        self.kernels.append(kernel)
        sizes = {"global_scratch_size": self.scratch, "profile_scratch_size": 0}
        metadata = SimpleNamespace(shared=0, name="kernel", num_warps=tiles.WARP_COUNT, **sizes)
        return SimpleNamespace(metadata=metadata, asm={"cubin": b""})

    def __getattr__(self, name):  # the calls that only have to succeed
        return lambda *arguments: 0

    def cuDeviceGetAttribute(self, result, attribute, device):
        result._obj.value = self.capability[attribute - 75]

    def cuDevicePrimaryCtxRetain(self, result, device):
        result._obj.value = CONTEXT

    def cuCtxGetCurrent(self, result):
        result._obj.value = self.contexts[-1]

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)
        self.pushes += 1

    def cuCtxPopCurrent_v2(self, context):
        self.contexts.pop()

    def cuStreamIsCapturing(self, stream, result):
        result._obj.value = self.is_capturing

    def cuMemHostAlloc(self, result, size, flags):
        self.memory.append(ctypes.create_string_buffer(size.value))
        result._obj.value = ctypes.addressof(self.memory[-1])

    def cuModuleGetFunction(self, result, module, name):
        result._obj.value = len(self.kernels)

    def cuLaunchKernel(self, function, program_count, *rest):
        if not self.runs:
            return
        kernel = self.kernels[function.value - 1]
        *dimensions, stream, pointers, extra = rest
        assert dimensions == [1, 1, 32 * tiles.WARP_COUNT, 1, 1, 0]
        assert (self.contexts[-1], stream.value, extra) == (CONTEXT, STREAM, None)
        addresses = iter(pointers)

        def read_argument(kind):
            if isinstance(kind, tuple):
                return tuple(map(read_argument, kind))
            code, element = CODES.get(kind, "Q"), tl.str_to_ty(kind, None)
            (value,) = struct.unpack_from(code, ctypes.string_at(next(addresses), 8))
            return tl.tensor(TensorHandle(np.array([value], code), element), element)

        arguments = [read_argument(kind) for kind in kernel.types]
        assert all(ctypes.string_at(next(addresses), 8) == bytes(8) for _ in "two")  # scratch
        for first, *rest in kernel.aligned_paths:
            pointer = arguments[first][rest[0]] if rest else arguments[first]
            assert pointer.handle.data.item() % 16 == 0
        self.launches.append(kernel)
        with np.errstate(all="ignore"):
            kernel.function[(program_count,)](*arguments, kernel.constants)
