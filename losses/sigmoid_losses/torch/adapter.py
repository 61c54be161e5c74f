"""The `FrameworkAdapter` for Torch."""

from collections.abc import Hashable, Sequence
from typing import TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends.framework import AxisOrder, TensorDescription
from ..definitions.builtin import SOFT_MARGIN
from . import operations as operations
from .internal_api import get_stream as get_stream
from .memory import can_read as can_read
from .memory import get_address as get_address
from .memory import get_unreadable_reason as get_unreadable_reason
from .memory import read_scalar as read_scalar
from .operations import DTYPES

WEIGHT_PROMOTING_LOSSES = (SOFT_MARGIN.key,)
DETECTS_INPLACE_WRITES = True
_CPU_SCALARS = {name: torch.from_numpy(np.zeros((), name)) for name in ("float32", "float64")}


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor)


def describe_tensor(tensor: Tensor) -> TensorDescription:
    check_strided(tensor)
    device = str(tensor.device)
    if torch.version.hip:  # ROCm builds also call their devices "cuda"
        device = device.replace("cuda", "rocm")
    return TensorDescription(str(tensor.dtype).removeprefix("torch."), device, tensor.ndim > 0)


def check_strided(tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        layout = "nested" if tensor.is_nested else str(tensor.layout)
        hint = "pad it" if tensor.is_nested else "call .to_dense() on it"
        raise TypeError(f"got a {layout} tensor where a dense one is needed; {hint} first")


def get_cache_key(tensor: Tensor) -> Hashable:
    return tensor.dtype, tensor.is_cpu or tensor.device, tensor.ndim > 0


def is_autocasting(tensor: Tensor) -> bool:
    if tensor.is_cpu:
        return torch.is_autocast_enabled("cpu")
    device_type = tensor.device.type
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def get_strides(tensor: Tensor) -> Sequence[int]:
    return tensor.stride()


def copy_contiguous(tensor: Tensor, shape: Sequence[int], order: AxisOrder) -> Tensor:
    view = tensor.detach().expand(shape)
    return (view if order is None else view.permute(order)).contiguous()


def empty(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    if not shape and like.is_cpu and dtype in _CPU_SCALARS:
        return torch.empty_like(_CPU_SCALARS[dtype])  # the fastest way to allocate one
    return like.new_empty(shape, dtype=DTYPES[dtype])


def empty_like(like: Tensor, dtype: str, order: AxisOrder) -> Tensor:
    if order is None and not like.is_contiguous():
        return like.new_empty(like.shape, dtype=DTYPES[dtype])
    if like.dtype is DTYPES[dtype]:
        return torch.empty_like(like)
    return torch.empty_like(like, dtype=DTYPES[dtype])


def to_numpy(tensor: Tensor) -> NDArray[np.float64]:
    return np.array(tensor.detach().cpu().double().numpy())


def get_thread_count() -> int:
    return torch.get_num_threads()


def get_openmp_library() -> str:
    return torch._C.__file__
