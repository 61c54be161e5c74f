"""The `TensorOperations` for Torch."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..dtypes import FLOAT_DTYPES, overflow_to_infinity
from ..ir.traversal import Rules
from .memory import is_concrete

DTYPES: dict[str, torch.dtype] = {n: getattr(torch, n) for n in (*FLOAT_DTYPES, "int32", "int64")}
COMPARABLE_DTYPES = (*DTYPES.values(), torch.bool, torch.uint8, torch.int8, torch.int16)
CPU_CHUNK_SIZE = 2**19  # elements; a chunk's temporaries stay in the caches
DEVICE_CHUNK_SIZE, MAX_DEVICE_CHUNKS = 2**22, 8  # elsewhere, few enough to keep launches cheap

ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": torch.where,
    "abs": torch.abs,
    "relu": torch.relu,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "sqrt": torch.sqrt,
    "sigmoid": torch.sigmoid,
    "detach": lambda tensor: tensor.detach(),
}
INPLACE_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": Tensor.add_,
    "subtract": Tensor.sub_,
    "multiply": Tensor.mul_,
    "divide": Tensor.div_,
    "negative": Tensor.neg_,
    "relu": Tensor.relu_,
    **{name: getattr(Tensor, f"{name}_") for name in ("abs", "exp", "log1p", "sqrt", "sigmoid")},
}
RULES: Rules = {}
AUTOGRAD_RULES: Rules = {}


def get_inplace_operations(like: Tensor) -> dict[str, Callable[..., Tensor]]:
    return INPLACE_OPERATIONS if is_concrete(like) else {}


def match_contiguity(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.ndim > 1 and other.is_contiguous() else tensor


def disable_amp() -> AbstractContextManager[object]:
    return nullcontext()  # autocast downcasts none of these operations


def cast_tensor(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype is DTYPES[dtype] else tensor.to(DTYPES[dtype])


def make_constant(value: float, like: Tensor) -> Tensor:
    value = overflow_to_infinity(value, str(like.dtype).removeprefix("torch."))
    return torch.full((), value, dtype=like.dtype, device=like.device)


def zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor)


def get_size(tensor: Tensor, last_axis: bool) -> int:
    return tensor.shape[-1] if last_axis else tensor.numel()


def sum_elements(tensor: Tensor, last_axis: bool) -> Tensor:
    return tensor.sum(-1) if last_axis else tensor.sum()


def count_true(mask: Tensor) -> Tensor:
    return mask.sum()


def sum_to_shape(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.sum_to_size(like.shape).to(like.device)


def insert_axis(tensor: Tensor, axis: int) -> Tensor:
    return tensor.unsqueeze(axis)


def permute_axes(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute(tuple(order))


def stack_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors))


def find_extremes(tensor: Tensor) -> tuple[float, float]:
    tensor = tensor.detach() if tensor.dtype in COMPARABLE_DTYPES else tensor.detach().double()
    low, high = torch.aminmax(tensor)
    return low.item(), high.item()


def get_chunk_size(inputs: Sequence[Tensor]) -> int | None:
    if not all(is_concrete(each) for each in inputs):
        return None
    logits = inputs[0]
    return (
        CPU_CHUNK_SIZE
        if logits.is_cpu
        else max(DEVICE_CHUNK_SIZE, logits.numel() // MAX_DEVICE_CHUNKS)
    )


def scatter_max(like: Tensor, indices: Tensor, values: Tensor, axis: int) -> Tensor:
    zeros = values.new_zeros(like.shape)
    return zeros if like.shape[axis] == 0 else zeros.scatter_reduce(axis, indices, values, "amax")


def find_csr_rows(offsets: Tensor, entry_count: int) -> Tensor:
    entries = torch.arange(entry_count, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), entries, right=True) - 1


def scatter_add(like: Tensor, flat_indices: Tensor, values: Tensor) -> Tensor:
    zeros = values.new_zeros(math.prod(like.shape))
    return zeros.index_put((flat_indices,), values, accumulate=True).view(like.shape)
