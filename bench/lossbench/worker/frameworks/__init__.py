"""One small adapter a framework. Only a worker imports one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple, Protocol, cast

from ...oracle.grading import Output
from ...spec.arrays import Array, Shape
from ...spec.cases import Mode
from ...user_loss.adapters import USER_FRAMEWORKS
from .bridge import BridgeAdapter

type Tensor = Any
type Function = Callable[..., Tensor]


class StaticGraph(NamedTuple):
    run: Callable[[], Tensor]  # forward and backward; it returns the loss
    gradient: Callable[[], Output]  # to the logits, from the latest run


class Adapter(Protocol):
    """What each module of this package provides. `load` has mypy hold them to it."""

    NAME: str
    VERSION: str
    COMMIT: str
    COMPILER: str  # its name
    STOCK_MODULES: Sequence[str]  # modules that may hold a stock function, best first
    # Lines of a reproducer: fill a tensor, track it, mix precisions, and differentiate `loss`.
    FULL_TEMPLATE: str
    REQUIRES_GRAD_TEMPLATE: str
    AUTOCAST_TEMPLATE: str
    GRADIENT_TEMPLATE: str

    def list_devices(self) -> dict[str, str]: ...
    def set_threads(self, count: int, /) -> None: ...
    def import_library(self) -> ModuleType: ...
    def is_tensor(self, value: Any, /) -> bool: ...
    def make_tensor(self, array: Array, dtype: str, device: str, track: bool = False) -> Tensor: ...
    def to_output(self, tensor: Tensor) -> Output: ...
    def make_leaf(self, tensor: Tensor) -> Tensor:
        """The same values as a new leaf that wants a gradient."""

    def wrap_tensor(self, tensor: Tensor, mode: Mode | None, by_row: bool) -> Tensor:
        """As the type of tensor that the mode asks for; split `by_row` if it is distributed."""

    def cast(self, tensor: Tensor, dtype: str) -> Tensor: ...
    def permute(self, tensor: Tensor, axes: list[int], /) -> Tensor: ...
    def make_coo_tensor(self, coordinates: Tensor, values: Tensor, shape: Shape) -> Tensor: ...
    def one_hot(self, x: Tensor, indices: Tensor) -> Tensor:
        """Dense labels for the logits x, from one index a row."""

    def scatter(self, x: Tensor, indices: Tensor, values: Tensor | None) -> Tensor:
        """The same from several a row."""

    def compute_gradients(
        self, value: Tensor, of: Sequence[Tensor], upstream: Tensor
    ) -> list[Tensor]: ...
    def clear_gradient(self, x: Tensor) -> None: ...
    def compile(self, function: Function, whole: bool, dynamic: bool) -> Function:
        """As one graph if `whole`, else as the framework does by default."""

    def wrap_checkpoint(self, function: Function) -> Function: ...
    def autocast(self, device: str, dtype: str) -> AbstractContextManager[Any]: ...
    def build_static_graph(
        self, function: Function, feed: Mapping[str, Tensor], upstream: Array, device: str
    ) -> StaticGraph: ...
    def is_missing_kernel_error(self, error: Exception) -> bool:
        """Whether an exception says only that this build has no kernel for a dtype."""

    def is_missing_compiler_error(self, error: Exception) -> bool:
        """Whether an exception says only that `compile` needs a C++ compiler."""

    # For the training run.
    def convolve(self, x: Tensor, kernel: Tensor) -> Tensor: ...
    def relu(self, x: Tensor, /) -> Tensor: ...

    # For a GPU.
    def synchronize(self) -> None: ...
    def record_event(self) -> Any:
        """A timing event, recorded now on the current stream."""

    def copy(self, source: Tensor, target: Tensor) -> None: ...
    def measure_peak_device_memory(self, step: Function) -> int: ...


def load_adapter(framework: str) -> Adapter:
    if framework == "torch":
        from . import torch

        return torch
    if framework == "paddle":
        from . import paddle

        return paddle
    if framework in USER_FRAMEWORKS:
        return cast(Adapter, BridgeAdapter(framework))
    raise ValueError(f"there is no adapter for {framework!r}")
