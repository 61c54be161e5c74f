"""The adapter for Paddle."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor

from ...errors import UnavailableError
from ...oracle.grading import Output
from ...spec.arrays import Array, Shape
from ...spec.cases import Mode
from . import Function, StaticGraph

NAME = "paddle"
VERSION = paddle.__version__
COMMIT = paddle.version.commit
COMPILER = "paddle.jit.to_static"
STOCK_MODULES: Sequence[str] = ("paddle.nn.functional",)
FULL_TEMPLATE = "{name} = paddle.full({shape}, {value}, 'float64').astype({dtype!r})"
GRADIENT_TEMPLATE = "paddle.grad(loss, {of}, paddle.full(loss.shape, {upstream}, loss.dtype))[0]"
AUTOCAST_TEMPLATE = "paddle.amp.auto_cast(dtype={dtype!r})"
REQUIRES_GRAD_TEMPLATE = "{name}.stop_gradient = False"

set_threads = paddle.base.core.set_num_threads
is_tensor = paddle.is_tensor
relu = paddle.nn.functional.relu
synchronize = paddle.device.synchronize


def list_devices() -> dict[str, str]:
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        return {"cuda": paddle.device.cuda.get_device_name(0)}
    return {}


def import_library() -> ModuleType:
    try:
        import sigmoid_losses.paddle
    except ImportError as error:
        raise UnavailableError(str(error)) from error

    return sigmoid_losses.paddle


def _place(device: str) -> Any:
    """Paddle's operations run on its current device, wherever their inputs are."""
    return paddle.set_device("gpu" if device == "cuda" else "cpu")


def make_tensor(array: Array, dtype: str, device: str, track: bool = False) -> Tensor:
    result = paddle.to_tensor(array, place=_place(device)).astype(dtype)
    result.stop_gradient = not track
    return result


def to_output(tensor: Tensor) -> Output:
    names = ("float64", "float32", "float16", "bfloat16")
    dtype = next((name for name in names if tensor.dtype == getattr(paddle, name)), "int64")
    wide = tensor.detach().astype("float64" if dtype == "float64" else "float32")
    return Output(wide.numpy(), dtype)


def make_leaf(tensor: Tensor) -> Tensor:
    leaf = tensor.detach()
    leaf.stop_gradient = False
    return leaf


def wrap_tensor(tensor: Tensor, mode: Mode | None, by_row: bool) -> Tensor:
    return tensor


def cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor.astype(dtype)


def permute(tensor: Tensor, axes: list[int]) -> Tensor:
    return paddle.transpose(tensor, axes)


def make_coo_tensor(coordinates: Tensor, values: Tensor, shape: Shape) -> Tensor:
    return paddle.sparse.sparse_coo_tensor(coordinates, values, list(shape))


def one_hot(x: Tensor, indices: Tensor) -> Tensor:
    return (indices.unsqueeze(-1) == paddle.arange(x.shape[-1])).astype(x.dtype)


def scatter(x: Tensor, indices: Tensor, values: Tensor | None) -> Tensor:
    named = (indices >= 0) & (indices < x.shape[-1])
    labels = named.astype(x.dtype) if values is None else named.astype(x.dtype) * values
    places = indices * named.astype("int64")
    return paddle.put_along_axis(paddle.zeros_like(x), places, labels, -1, "amax", broadcast=False)


def compute_gradients(value: Tensor, of: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    return list(paddle.grad([value], list(of), [upstream], allow_unused=True))


def clear_gradient(x: Tensor) -> None:
    x.clear_gradient(False)


def compile(function: Function, whole: bool, dynamic: bool) -> Function:
    if VERSION.startswith("2."):
        raise UnavailableError(
            "Paddle 2's to_static cannot compile the suite's calls, being closures"
        )
    compiled: Function = paddle.jit.to_static(function, **({"full_graph": True} if whole else {}))
    return compiled


def wrap_checkpoint(function: Function) -> Function:
    from paddle.distributed.fleet.utils import recompute

    def call(x: Tensor, **others: Tensor) -> Any:
        return recompute(function, x, use_reentrant=False, preserve_rng_state=False, **others)

    return call


def autocast(device: str, dtype: str) -> AbstractContextManager[Any]:
    if device == "cpu":
        raise UnavailableError("Paddle's auto_cast does nothing on a CPU")
    context: AbstractContextManager[Any] = paddle.amp.auto_cast(dtype=dtype)
    return context


@contextmanager
def _static_mode() -> Iterator[None]:
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()


def build_static_graph(
    function: Function, feed: Mapping[str, Tensor], upstream: Array, device: str
) -> StaticGraph:
    """Its batch size is left open. It is fed and read without copies through NumPy."""
    executor, program = paddle.static.Executor(_place(device)), paddle.static.Program()
    feed = {**feed, "upstream": make_tensor(upstream, upstream.dtype.name, device)}
    with _static_mode(), paddle.static.program_guard(program, paddle.static.Program()):
        data = {
            name: paddle.static.data(
                name, [-1, *given.shape[1:]] if name in "xy" else given.shape, given.dtype
            )
            for name, given in feed.items()
        }
        x, factor = data["x"], data.pop("upstream")
        x.stop_gradient = False
        value = function(**data)
        total = (value.astype("float64") * factor.astype("float64")).sum()
        fetches = [value, *paddle.static.gradients([total], [x])]
    fed = {name: given.value().get_tensor() for name, given in feed.items()}
    latest: list[Any] = []

    def run(alive: object = feed) -> Tensor:  # `fed` does not own its tensors
        latest.clear()
        with _static_mode():
            latest.extend(executor.run(program, fed, fetches, return_numpy=False))
        return paddle.Tensor(latest[0])

    return StaticGraph(run, lambda: to_output(paddle.Tensor(latest[1])))


def is_missing_kernel_error(error: Exception) -> bool:
    text = str(error)
    # A static graph refuses half precision by name; it calls bfloat16 uint16.
    refused = re.search(r"(but received|dtype:) (b?float16|uint16)", text)
    return ("NotFound" in text and "kernel" in text) or refused is not None


def is_missing_compiler_error(error: Exception) -> bool:
    return False  # to_static builds a graph, and compiles no C++


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    return paddle.nn.functional.conv1d(x, kernel, padding=1)


def record_event() -> Any:
    marker = paddle.device.Event(enable_timing=True)
    marker.record()
    return marker


def copy(source: Tensor, target: Tensor) -> None:
    paddle.assign(source, target)


def measure_peak_device_memory(step: Function) -> int:
    cuda = paddle.device.cuda
    if not hasattr(cuda, "reset_max_memory_allocated"):
        raise UnavailableError(f"Paddle {VERSION} cannot reset its memory statistics")
    cuda.reset_max_memory_allocated()
    before = cuda.memory_allocated()
    step()
    return int(cuda.max_memory_allocated() - before)
