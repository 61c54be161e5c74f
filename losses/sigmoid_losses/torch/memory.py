"""Whether a tensor's values are accessible: to a kernel through its address, or to Python."""

import torch
from torch import Tensor

from . import internal_api


def overrides_dispatch(value: object) -> bool:
    return type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def read_scalar(tensor: Tensor) -> float | None:
    try:
        return tensor.item()
    except RuntimeError:
        return None


def get_address(tensor: Tensor) -> int:
    try:
        if (type(tensor) is Tensor or not overrides_dispatch(tensor)) and tensor.is_contiguous():
            offset = tensor.storage_offset()
            end = tensor.nbytes + offset * tensor.itemsize if offset else tensor.nbytes
            if end <= tensor.untyped_storage().nbytes() and not tensor.is_neg():
                return tensor.data_ptr()
    except RuntimeError:
        pass
    return 0


def get_unreadable_reason(tensor: Tensor) -> str | None:
    if type(tensor) is not Tensor and overrides_dispatch(tensor):
        return f"{type(tensor).__name__} is not a plain tensor"
    try:
        address, capacity = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError:
        return "a tensor has no accessible storage"
    if not (size := tensor.nbytes):
        return None
    if not tensor.is_contiguous():
        last = sum(
            (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        size = (last + 1) * tensor.itemsize
    size += int(tensor.storage_offset()) * tensor.itemsize
    if size > capacity:
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} needs {size} bytes, but its storage has "
            f"{capacity}; it was freed or resized"
        )
    if not address or tensor.is_neg():
        return f"a tensor on {tensor.device} does not store its values in plain memory"
    return None


def is_concrete(tensor: Tensor) -> bool:
    """Whether operations on `tensor` simply execute: nothing records, batches or fakes them."""
    return (
        not torch.compiler.is_compiling()
        and internal_api.get_transform_error() is None
        and internal_api.get_fallback_reason() is None
        and get_unreadable_reason(tensor) is None
    )


def can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and is_concrete(tensor)
