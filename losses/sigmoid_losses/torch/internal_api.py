"""Queries of Torch's state that are only possible through private names, which may change."""

import torch
from torch.autograd import forward_ad

from ..errors import KernelUnavailableError


def is_tracing() -> bool:
    """Whether Torch's internal tracer is recording, as the legacy ONNX exporter does."""
    return hasattr(torch._C, "_is_tracing") and torch._C._is_tracing()


def get_transform_error() -> KernelUnavailableError | None:
    """Return why only Torch's own operations and autograd can run here, or None."""
    try:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return KernelUnavailableError(
                "it is inside a torch.func transform or forward-mode differentiation"
            )
        is_traced = torch._C._is_tracing()
        torch._C._len_torch_dispatch_stack  # noqa: B018 (`get_fallback_reason` relies on it)
    except AttributeError as error:
        reason = f"this version of Torch lacks a function that the kernels need ({error})"
        return KernelUnavailableError(reason, is_unexpected=True)
    return KernelUnavailableError("it is being traced") if is_traced else None


def get_fallback_reason() -> str | None:
    """Return a reason if a `TorchDispatchMode` is active, which a kernel would bypass."""
    return "a TorchDispatchMode is active" if torch._C._len_torch_dispatch_stack() else None


def get_stream(device_index: int) -> int:
    if hasattr(torch._C, "_cuda_getCurrentRawStream"):  # several times as fast
        return torch._C._cuda_getCurrentRawStream(device_index)
    return int(torch.cuda.current_stream(device_index).cuda_stream)
