"""The `FrameworkAdapter` for Paddle."""

import ctypes
import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import TypeGuard

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, _C_ops
from paddle.base import core, libpaddle

from ..backends.framework import AxisOrder, TensorDescription
from ..definitions.builtin import BCE, SOFT_MARGIN
from ..dtypes import FLOAT_DTYPES
from . import operations as operations

WEIGHT_PROMOTING_LOSSES = (BCE.key, SOFT_MARGIN.key)
DETECTS_INPLACE_WRITES = False  # `copy_` and `set_value` do not increment `inplace_version`
DTYPES = {name: getattr(paddle, name) for name in FLOAT_DTYPES}
HAS_DEVICES = paddle.device.get_all_device_type() not in ([], ["cpu"])
_TENSOR_TYPES = (Tensor, paddle.pir.Value)


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, _TENSOR_TYPES)


def describe_tensor(tensor: Tensor) -> TensorDescription:
    device = "graph"
    if isinstance(tensor, Tensor):
        name = str(tensor.place).removeprefix("Place(").removesuffix(")")
        device = name.replace("gpu:", "rocm:" if paddle.is_compiled_with_rocm() else "cuda:")
    return TensorDescription(tensor.dtype.name.lower(), device, tensor.ndim > 0)


def get_cache_key(tensor: Tensor) -> Hashable:
    if not isinstance(tensor, Tensor):
        return tensor.dtype.name, tensor.ndim > 0
    if not (is_dense := tensor.is_dense()):
        if tensor.is_sparse():
            raise TypeError("got a sparse tensor where a dense one is needed; call .to_dense()")
        if not tensor.is_dist():
            raise ValueError("a tensor has no storage; it was freed or resized")
    return tensor.dtype.value, HAS_DEVICES and str(tensor.place), tensor.ndim > 0, is_dense


def needs_gradient(tensor: Tensor) -> bool:
    return not tensor.stop_gradient and bool(paddle.is_grad_enabled())


def can_read(tensor: Tensor) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_dense() and bool(tensor.place.is_cpu_place())


def read_scalar(tensor: Tensor) -> float | None:
    return float(tensor.item()) if tensor.is_dense() else None


def get_address(tensor: Tensor) -> int:
    if not (tensor.is_dense() and tensor._is_initialized() and tensor.is_contiguous()):
        return 0
    if tensor.ndim == 4 and tensor.layout != "NCHW":
        return 0
    end = tensor._offset() + math.prod(tensor.shape) * tensor.element_size()
    return 0 if end > tensor._holder_size() else int(tensor.data_ptr())


def get_unreadable_reason(tensor: Tensor) -> str | None:
    if not tensor.is_dense():
        return "a tensor is distributed or not dense"
    shape = tensor.shape
    if 0 in shape:
        return None
    if not tensor._is_initialized():
        raise ValueError("a tensor has no storage; it was freed or resized")
    if len(shape) == 4 and tensor.layout != "NCHW":
        return "layout autotuning has stored a tensor as NHWC"
    last = sum(
        (size - 1) * stride
        for size, stride in zip(shape, tensor.strides, strict=True)
        if stride > 0
    )
    if (size := tensor._offset() + (last + 1) * tensor.element_size()) > tensor._holder_size():
        raise ValueError(
            f"a tensor of shape {tuple(shape)} needs {size} bytes, but its storage has "
            f"{tensor._holder_size()}; it was freed or resized"
        )
    return None


def move_tensor(tensor: Tensor, place: object) -> Tensor:
    """`.to` returns a new leaf, but an operation moves its operands and keeps the gradient."""
    if tensor.stop_gradient:
        return tensor.to(place)
    return tensor + _C_ops.full([], 0.0, tensor.dtype, place)


def get_strides(tensor: Tensor) -> Sequence[int]:
    strides: Sequence[int] = tensor.strides
    return strides


def copy_contiguous(tensor: Tensor, shape: Sequence[int], order: AxisOrder) -> Tensor:
    """Paddle cannot broadcast every dtype, but a view with strides of 0 can be made of any."""
    with operations.disable_amp():
        copy = tensor.detach().clone()  # `.contiguous()` would rearrange the caller's own view
        if order is not None or list(copy.shape) != list(shape):
            strides = [
                stride * (size > 1) for size, stride in zip(copy.shape, copy.strides, strict=True)
            ]
            strides = [0] * (len(shape) - copy.ndim) + strides
            axes = order or range(len(shape))
            copy = copy.as_strided([shape[i] for i in axes], [strides[i] for i in axes]).clone()
    # A kernel reads this by address, so no operation above may have cast or moved it.
    assert get_cache_key(copy)[:2] == get_cache_key(tensor)[:2] and copy.is_contiguous()  # type: ignore[index]
    return copy


def empty(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return _C_ops.empty(shape, DTYPES[dtype], like.place)


def empty_like(like: Tensor, dtype: str, order: AxisOrder) -> Tensor:
    shape = like.shape
    if order is None:
        return _C_ops.empty(shape, DTYPES[dtype], like.place)
    with operations.disable_amp():
        return _C_ops.as_strided(empty(like, shape, dtype), shape, like.strides, 0)


def to_numpy(tensor: Tensor) -> NDArray[np.float64]:
    with operations.disable_amp():
        return np.array(operations.cast_tensor(tensor.detach(), "float64").numpy())


def get_openmp_library() -> str:
    return str(libpaddle.__file__)


@cache
def _load_openmp() -> ctypes.CDLL:
    return ctypes.CDLL(get_openmp_library())


def get_thread_count() -> int:
    """Paddle has `core.set_num_threads` and no getter; the setting lives in its OpenMP runtime."""
    return int(_load_openmp().omp_get_max_threads())


def get_stream(device_index: int) -> int:
    return int(core._get_current_stream(device_index).cuda_stream)
