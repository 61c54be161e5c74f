"""The `LossAdapter` for Paddle."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.jit.dy2static.program_translator import ProgramTranslator

from ...spec.arrays import Array, get_numpy_dtype, get_transfer_dtype
from . import TensorFunction, VjpResult

VERSION = paddle.__version__

set_threads = paddle.base.core.set_num_threads
is_tensor = paddle.is_tensor
is_grad_enabled = paddle.is_grad_enabled
set_grad_enabled = paddle.set_grad_enabled


def list_devices() -> dict[str, str]:
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        return {"cuda": paddle.device.cuda.get_device_name(0)}
    return {}


def to_tensor(array: Array, dtype: str, device: str) -> Tensor:
    # Paddle's operations run on its current device, wherever their inputs are.
    place = paddle.set_device("gpu" if device == "cuda" else "cpu")
    values = np.array(array, get_transfer_dtype(dtype), order="C")
    return paddle.to_tensor(values, place=place).astype(dtype)


def to_array(tensor: Tensor) -> Array:
    if tensor.dtype == paddle.bfloat16:
        return np.asarray(to_array(tensor.astype("float32")), get_numpy_dtype("bfloat16"))
    return np.array(tensor.detach().numpy())


@contextmanager
def configure_execution(dtype: str, eager: bool) -> Iterator[None]:
    device, was_enabled = paddle.get_device(), ProgramTranslator().enable_to_static
    paddle.jit.enable_to_static(was_enabled and not eager)
    try:
        with paddle.enable_grad():
            yield
    finally:
        paddle.jit.enable_to_static(was_enabled)
        paddle.set_device(device)


def _make_leaves(inputs: Mapping[str, Any], wrt: tuple[str, ...]) -> list[Tensor]:
    for name in wrt:
        inputs[name].stop_gradient = False
    return [inputs[name] for name in wrt]


def compute_vjp(
    function: TensorFunction, inputs: Mapping[str, Any], wrt: tuple[str, ...], cotangent: Array,
    may_compile: bool,
) -> VjpResult:  # fmt: skip
    leaves = _make_leaves(inputs, wrt)
    # Like a model's output, a clone is not a leaf, so the loss may modify it in place.
    inputs = {**inputs, **{name: inputs[name].clone() for name in wrt}}
    output = function(inputs)
    if not wrt or output.stop_gradient:
        return VjpResult(output, [None] * len(wrt), inputs)
    grad_output = paddle.to_tensor(np.resize(cotangent, output.shape)).astype(output.dtype)
    return VjpResult(
        output, paddle.grad([output], leaves, [grad_output], allow_unused=True), inputs
    )


def make_step(
    function: TensorFunction, inputs: Mapping[str, Any], wrt: tuple[str, ...]
) -> Callable[[], Any]:
    leaves = _make_leaves(inputs, wrt)

    def run_step() -> None:
        total = function(inputs).sum()
        paddle.grad([total], leaves, allow_unused=True)
        if total.place.is_gpu_place():
            paddle.device.synchronize()

    return run_step


def compile_function(function: Callable[..., Tensor]) -> Any:
    """Compile the formula of a `DefinedLoss`, which only Torch and Paddle have."""
    return paddle.jit.to_static(function, full_graph=True)
