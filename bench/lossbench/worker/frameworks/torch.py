"""The adapter for Torch."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from ...errors import UnavailableError
from ...oracle.grading import Output
from ...spec.arrays import Array, Shape
from ...spec.cases import Mode
from . import Function, StaticGraph

NAME = "torch"
VERSION = str(torch.__version__)
COMMIT = torch.version.git_version
COMPILER = "torch.compile"
STOCK_MODULES: Sequence[str] = ("torch.nn.functional", "torchvision.ops")
FULL_TEMPLATE = "{name} = torch.full({shape}, {value}, dtype=torch.{dtype}, device={device!r})"
GRADIENT_TEMPLATE = "torch.autograd.grad(loss, {of}, torch.full_like(loss, {upstream}))[0]"
AUTOCAST_TEMPLATE = "torch.autocast({device!r}, torch.{dtype})"
REQUIRES_GRAD_TEMPLATE = "{name}.requires_grad_()"

set_threads = torch.set_num_threads
is_tensor = torch.is_tensor
permute = torch.permute
relu = torch.relu
synchronize = torch.cuda.synchronize


def list_devices() -> dict[str, str]:
    return {"cuda": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}


def import_library() -> ModuleType:
    import sigmoid_losses.torch

    return sigmoid_losses.torch


def make_tensor(array: Array, dtype: str, device: str, track: bool = False) -> Tensor:
    return torch.tensor(array, dtype=getattr(torch, dtype), device=device, requires_grad=track)


def to_output(tensor: Tensor) -> Output:
    values = tensor.detach()
    values = (values.full_tensor() if hasattr(values, "full_tensor") else values).cpu()
    wide = values if values.dtype == torch.float64 else values.float()
    return Output(wide.numpy(), str(tensor.dtype).removeprefix("torch."))


def make_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


class Subclass(Tensor):
    """It sees every operation, as MONAI's MetaTensor does."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


@cache
def _mesh(device: str) -> Any:
    """Of this process alone."""
    distributed: Any = torch.distributed
    if not distributed.is_available():
        raise UnavailableError("this build of Torch has no torch.distributed")
    if not distributed.is_initialized():
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    return distributed.device_mesh.init_device_mesh(device, (1,))


def wrap_tensor(tensor: Tensor, mode: Mode | None, by_row: bool) -> Tensor:
    if mode == "dtensor":
        mesh = _mesh(tensor.device.type)
        from torch.distributed.tensor import DTensor, Replicate, Shard

        return DTensor.from_local(tensor, mesh, [Shard(0) if by_row else Replicate()])
    return tensor.as_subclass(Subclass) if mode == "subclass" else tensor


def cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor.to(getattr(torch, dtype))


def make_coo_tensor(coordinates: Tensor, values: Tensor, shape: Shape) -> Tensor:
    return torch.sparse_coo_tensor(coordinates, values, shape, check_invariants=True).coalesce()


def one_hot(x: Tensor, indices: Tensor) -> Tensor:
    return (indices.unsqueeze(-1) == torch.arange(x.shape[-1], device=x.device)).to(x.dtype)


def scatter(x: Tensor, indices: Tensor, values: Tensor | None) -> Tensor:
    named = (indices >= 0) & (indices < x.shape[-1])
    labels = named if values is None else named * values
    return torch.zeros_like(x).scatter_reduce_(-1, indices * named, labels.to(x.dtype), "amax")


def compute_gradients(value: Tensor, of: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    return list(torch.autograd.grad(value, of, upstream))


def clear_gradient(x: Tensor) -> None:
    x.grad = None


def compile(function: Function, whole: bool, dynamic: bool) -> Function:
    # Always whole: a break in the graph would time eager code under the compiler's name.
    return torch.compile(function, fullgraph=True, dynamic=dynamic)


def wrap_checkpoint(function: Function) -> Function:
    return partial(torch.utils.checkpoint.checkpoint, function, use_reentrant=False)


def autocast(device: str, dtype: str) -> AbstractContextManager[Any]:
    return torch.autocast(device, getattr(torch, dtype))


def build_static_graph(
    function: Function, feed: Mapping[str, Tensor], upstream: Array, device: str
) -> StaticGraph:
    raise UnavailableError("Torch has no static graph mode")


def is_missing_kernel_error(error: Exception) -> bool:
    return "not implemented for '" in str(error)


def is_missing_compiler_error(error: Exception) -> bool:
    return "InvalidCxxCompiler" in str(error)


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    return torch.nn.functional.conv1d(x, kernel, padding=1)


def record_event() -> Any:
    marker = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    marker.record()
    return marker


def copy(source: Tensor, target: Tensor) -> None:
    target.copy_(source)


def measure_peak_device_memory(step: Function) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
