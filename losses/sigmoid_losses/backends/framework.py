"""The interface to a framework. `torch/adapter.py` and `paddle/adapter.py` implement it."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from ..ir.traversal import Rules

# The axes from outermost to innermost in memory, or None for row-major order.
type AxisOrder = tuple[int, ...] | None


class Tensor(Protocol):
    """The members that the tensors of both frameworks have."""

    @property
    def shape(self) -> Sequence[int]: ...  # in a static graph, an unknown size is −1
    def data_ptr(self) -> int: ...
    def is_contiguous(self) -> bool: ...
    def item(self) -> float: ...


class TensorDescription(NamedTuple):
    dtype: str
    device: str
    has_axes: bool


class TensorOperations[T: Tensor](Protocol):
    """A framework's tensor operations, for the composed path."""

    @property
    def ELEMENTWISE(self) -> Mapping[str, Callable[..., T]]:
        """By the operation names in `ir/expression.py`. At least one operand is a tensor."""

    @property
    def RULES(self) -> Rules:
        """Replacements for the operations whose values are inaccurate in this framework."""

    @property
    def AUTOGRAD_RULES(self) -> Rules:
        """Replacements for the operations whose derivatives are inaccurate or missing."""

    def get_inplace_operations(self, like: T) -> Mapping[str, Callable[..., T]]:
        """Return the operations that overwrite their first operand; none while tracing."""

    def disable_amp(self) -> AbstractContextManager[object]:
        """Keep automatic mixed precision from casting the inputs of elementwise operations."""

    def cast_tensor(self, tensor: T, dtype: str) -> T: ...
    def match_contiguity(self, tensor: T, other: T) -> T:
        """Return `tensor`, made contiguous if `other` is."""

    def make_constant(self, value: float, like: T) -> T:
        """Return a 0-d tensor with the dtype and device of `like`."""

    def zeros_like(self, tensor: T) -> T: ...
    def get_size(self, tensor: T, last_axis: bool) -> T | int:
        """Return the element count, or the size of the last axis."""

    def sum_elements(self, tensor: T, last_axis: bool) -> T: ...
    def count_true(self, mask: T) -> T: ...
    def sum_to_shape(self, tensor: T, like: T) -> T: ...
    def insert_axis(self, tensor: T, axis: int) -> T: ...
    def permute_axes(self, tensor: T, order: Sequence[int]) -> T: ...
    def stack_tensors(self, tensors: Sequence[T]) -> T: ...
    def find_extremes(self, tensor: T) -> tuple[float, float]:
        """Return the minimum and the maximum, which are NaN if any element is."""

    def get_chunk_size(self, inputs: Sequence[T]) -> int | None:
        """Return how many elements to process at a time, or None to process all at once."""

    def scatter_max(self, like: T, indices: T, values: T, axis: int) -> T:
        """Return zeros shaped `like`, with the largest of `values` at each index along `axis`."""

    def find_csr_rows(self, offsets: T, entry_count: int) -> T:
        """Return each entry's row: −1 before `offsets[0]`, the row count from `offsets[-1]` on."""

    def scatter_add(self, like: T, flat_indices: T, values: T) -> T:
        """Return zeros shaped `like`, with `values` added at the row-major `flat_indices`."""


class FrameworkAdapter[T: Tensor](Protocol):
    @property
    def operations(self) -> TensorOperations[T]: ...

    @property
    def WEIGHT_PROMOTING_LOSSES(self) -> Collection[str]:
        """The keys of the losses whose stock function lets a weight widen the result's dtype."""

    @property
    def DETECTS_INPLACE_WRITES(self) -> bool:
        """Whether the framework raises if any saved input is overwritten before backward."""

    def is_tensor(self, value: object) -> TypeGuard[T]: ...
    def describe_tensor(self, tensor: T) -> TensorDescription: ...
    def get_cache_key(self, tensor: T) -> Hashable:
        """Return the information of `describe_tensor` in the form that is fastest to obtain."""

    def needs_gradient(self, tensor: T) -> bool: ...
    def can_read(self, tensor: T) -> bool:
        """Whether Python can read the values now, without waiting for a device or a graph."""

    def read_scalar(self, tensor: T) -> float | None:
        """Return the element of a 0-d CPU tensor, or None if it is batched, as under vmap."""

    def get_address(self, tensor: T) -> int:
        """Return `tensor.data_ptr()` if `tensor` is dense and contiguous, otherwise 0."""

    def get_unreadable_reason(self, tensor: T) -> str | None:
        """Return why a kernel cannot read `tensor` through its address and strides, or None."""

    def get_strides(self, tensor: T) -> Sequence[int]: ...
    def copy_contiguous(self, tensor: T, shape: Sequence[int], order: AxisOrder) -> T:
        """Return `tensor`, broadcast to `shape` and contiguous with its axes in `order`."""

    def empty(self, like: T, shape: Sequence[int], dtype: str) -> T: ...
    def empty_like(self, like: T, dtype: str, order: AxisOrder) -> T:
        """Allocate row-major if `order` is None, otherwise with the strides of `like`."""

    def to_numpy(self, tensor: T) -> NDArray[np.float64]: ...
    def get_thread_count(self) -> int: ...
    def get_openmp_library(self) -> str:
        """Return the path of a shared library that links to the framework's OpenMP runtime."""

    def get_stream(self, device_index: int) -> int:
        """Return the handle of the framework's current CUDA stream."""
