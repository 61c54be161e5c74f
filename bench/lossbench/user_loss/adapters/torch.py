"""The `LossAdapter` for Torch."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...spec.arrays import Array, get_numpy_dtype, get_transfer_dtype
from . import TensorFunction, VjpResult

VERSION = str(torch.__version__)

set_threads = torch.set_num_threads
is_tensor = torch.is_tensor
is_grad_enabled = torch.is_grad_enabled
set_grad_enabled = torch.set_grad_enabled


def list_devices() -> dict[str, str]:
    return {"cuda": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}


def to_tensor(array: Array, dtype: str, device: str) -> Tensor:
    values = np.array(array, get_transfer_dtype(dtype), order="C")
    return torch.from_numpy(values).to(device, getattr(torch, dtype))


def to_array(tensor: Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(to_array(tensor.float()), get_numpy_dtype("bfloat16"))
    return np.array(tensor.detach().to_dense().numpy(force=True))


@contextmanager
def configure_execution(dtype: str, eager: bool) -> Iterator[None]:
    # Nothing can be compiled before Dynamo is imported, and importing it takes seconds.
    may_be_compiled = eager and "torch._dynamo" in sys.modules
    stance = torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext()
    with stance, torch.enable_grad():
        yield


def compute_vjp(
    function: TensorFunction, inputs: Mapping[str, Any], wrt: tuple[str, ...], cotangent: Array,
    may_compile: bool,
) -> VjpResult:  # fmt: skip
    leaves = [inputs[name].requires_grad_() for name in wrt]
    # Like a model's output, a clone is not a leaf, so the loss may modify it in place.
    inputs = {**inputs, **{name: inputs[name].clone() for name in wrt}}
    output = function(inputs)
    if not (wrt and output.requires_grad):
        return VjpResult(output, [None] * len(wrt), inputs)
    grad_output = output.new_tensor(np.resize(cotangent, output.shape))
    return VjpResult(
        output, torch.autograd.grad(output, leaves, grad_output, allow_unused=True), inputs
    )


def make_step(
    function: TensorFunction, inputs: Mapping[str, Any], wrt: tuple[str, ...]
) -> Callable[[], Any]:
    leaves = [inputs[name].requires_grad_() for name in wrt]

    def run_step() -> None:
        total = function(inputs).sum()
        torch.autograd.grad(total, leaves, allow_unused=True)
        if total.is_cuda:
            torch.cuda.synchronize()

    return run_step


def compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile the formula of a `DefinedLoss`, which only Torch and Paddle have."""
    return torch.compile(function, fullgraph=True, dynamic=False)
