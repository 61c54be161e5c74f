"""Run a user's loss, in the process that holds it. Arrays come in and arrays go out."""

import contextlib
import importlib.util
import inspect
import os
import pickle
import platform
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import Cause, Failure, UsageError, summarize_exception
from ..results.environment import WorkerInfo
from ..results.user import SourceExcerpt, SourceLocation
from ..spec.arrays import Array
from ..spec.calls import Call
from . import binding, loading, source
from .adapters import LossAdapter, TensorFunction, load_loss_adapter
from .import_stubs import StubAccessError
from .instrumentation import is_user_frame

type Value = Array | float  # of an expression: a tensor's contents, or a Python number
type Substitutions = Mapping[int, Sequence[Value]]  # by site index, one value per occurrence


class Description(NamedTuple):
    signature: binding.Signature
    tensor_sizes: tuple[int, ...]  # of the tensors that it holds; one may be the class count
    stubbed_modules: tuple[str, ...]
    import_code: str | None  # None for a callable, which a script cannot import
    is_defined_loss: bool
    source: SourceExcerpt | None
    parameter_locations: dict[str, SourceLocation]
    worker: WorkerInfo
    backend: str | None  # Keras's


@dataclass(frozen=True)
class Invocation:
    call: Call
    inputs: Mapping[str, Value]  # by parameter name
    dtype: str
    device: str
    wrt: tuple[str, ...] = ()  # the parameters to differentiate by
    cotangent: Array = field(default_factory=lambda: np.ones(1))  # tiled to the output's shape
    transposed: bool = False  # matrices are column-major


class Result(NamedTuple):
    value: Array  # float64, in the returned shape
    gradients: dict[str, Array]  # zero for an input that the value does not depend on
    modified_inputs: tuple[str, ...] = ()
    dtype: str = "float64"  # of the returned tensor


@dataclass(frozen=True)
class LossFailure(Failure):
    """An exception from a user's loss."""

    location: SourceLocation | None = None
    missing_module: str | None = None


def describe_user_error(error: BaseException) -> Failure:
    """Describe `error`, with the innermost line of the user's code that it passed through."""
    if isinstance(error, StubAccessError | ModuleNotFoundError):
        module = error.module if isinstance(error, StubAccessError) else error.name
        reason = f"it uses {module}, which is missing here"
        return LossFailure(Cause.UNSUPPORTED, reason, missing_module=module)
    if isinstance(error, UsageError):
        return LossFailure(Cause.EXCEPTION, str(error))
    if (failure := Failure.from_exception(error)).cause.is_unavailable:
        return failure
    frames = [each for each in traceback.walk_tb(error.__traceback__) if is_user_frame(each[0])]
    reason, location = summarize_exception(error), None
    if frames:
        filename, line = frames[-1][0].f_code.co_filename, frames[-1][1]
        location = source.locate_line(filename, line)
        reason += f" ({source.get_display_path(filename)}:{line})"
    return LossFailure(Cause.EXCEPTION, reason, type(error).__name__, location)


def select_keras_backend(framework: str) -> None:
    """Set `KERAS_BACKEND` in a worker unless the user has. Keras's own default is TensorFlow."""
    uses_jax = framework != "torch" and importlib.util.find_spec("jax")
    os.environ.setdefault("KERAS_BACKEND", "jax" if uses_jax else "torch")


class LossExecutor:
    """One loss and its framework. `handle` calls any other public method by name."""

    def __init__(self, framework: str, loss: str | Callable[..., Any]) -> None:
        """`loss` is a callable, or `FILE.py:NAME` or `module:NAME`."""
        self._framework, self._spec = framework, loss
        self._functions: dict[bytes, TensorFunction] = {}  # an instance serves many batches

    @cached_property
    def _loss(self) -> Any:
        return loading.load_user_object(self._spec) if isinstance(self._spec, str) else self._spec

    @cached_property
    def adapter(self) -> LossAdapter:
        _ = self._loss  # first, because the user's file may select Keras's back end
        return load_loss_adapter(self._framework)

    def handle(self, method: str, *arguments: Any) -> Any:
        """Return the method's result, or a `Failure` if it raises."""
        try:
            return getattr(self, method)(*arguments)
        except (Exception, SystemExit, StubAccessError) as error:
            return describe_user_error(error)

    def describe(self) -> Description:
        loss, adapter, spec = self._loss, self.adapter, self._spec
        is_class = inspect.isclass(loss)
        held = [] if is_class else [*getattr(loss, "__dict__", {}).values()]
        held += getattr(loss, "buffers", list)() if held else []
        held += getattr(loss, "__globals__", {}).values()
        worker = WorkerInfo(
            version=adapter.VERSION,
            packages={"python": platform.python_version(), "numpy": np.__version__},
            devices=adapter.list_devices(),
        )
        return Description(
            binding.inspect_signature(loss),
            tuple(t.shape[-1] for t in held if adapter.is_tensor(t) and len(t.shape)),
            loading.list_stubbed_modules(spec) if isinstance(spec, str) else (),
            loading.format_import_code(spec) if isinstance(spec, str) else None,
            binding.is_defined_loss(loss),
            *binding.locate_source(loss),
            worker,
            getattr(adapter, "BACKEND", None),
        )

    def hash_sources(self) -> str:
        return loading.hash_user_sources(str(self._spec))

    def _bind_loss(self, invocation: Invocation) -> TensorFunction:
        arguments = invocation.call, invocation.dtype, invocation.device
        # An argument of an in-process call may be any object, such as a local function.
        try:
            key = pickle.dumps(arguments)
        except (pickle.PicklingError, AttributeError, TypeError):
            key = repr(arguments).encode()
        if key not in self._functions:
            self._functions[key] = binding.bind_loss(
                self._loss, arguments[0], self.adapter, *arguments[1:]
            )
        return self._functions[key]

    def _make_tensors(self, invocation: Invocation) -> dict[str, Any]:
        inputs = dict(invocation.inputs)
        matrices = [n for n, v in inputs.items() if invocation.transposed and np.ndim(v) == 2]
        inputs |= {name: np.transpose(inputs[name]) for name in matrices}
        tensors = binding.make_tensors(self.adapter, inputs, invocation.dtype, invocation.device)
        return tensors | {name: tensors[name].T for name in matrices}

    def _read_tensors(self, tensors: Mapping[str, Any]) -> dict[str, bytes]:
        adapter = self.adapter
        return {
            n: adapter.to_array(t).tobytes() for n, t in tensors.items() if adapter.is_tensor(t)
        }

    def _compute_result(
        self, invocation: Invocation, function: TensorFunction, extra: Mapping[str, Any] = {}
    ) -> Result:
        """Differentiate `function` by `invocation.wrt` and by the `extra` tensors."""
        adapter, tensors = self.adapter, self._make_tensors(invocation)
        before, wrt = self._read_tensors(tensors), (*invocation.wrt, *extra)
        tensors |= extra
        output, gradients, received = adapter.compute_vjp(
            function, tensors, wrt, invocation.cotangent, function in self._functions.values()
        )
        after, value = self._read_tensors(received), adapter.to_array(output)
        return Result(
            value.astype("float64"),
            {
                name: np.zeros(tuple(tensors[name].shape))
                if gradient is None
                else adapter.to_array(gradient).astype("float64")
                for name, gradient in zip(wrt, gradients, strict=True)
            },
            tuple(name for name in before if before[name] != after[name]),
            value.dtype.name,
        )

    def evaluate(self, invocation: Invocation) -> Result:
        with self.adapter.configure_execution(invocation.dtype, eager=False):
            return self._compute_result(invocation, self._bind_loss(invocation))

    def evaluate_without_gradients(self, invocation: Invocation) -> Result:
        """Evaluate with the gradient mode disabled, as a validation loop does."""
        with self.adapter.configure_execution(invocation.dtype, eager=False):
            self.adapter.set_grad_enabled(False)
            return self._compute_result(invocation, self._bind_loss(invocation))

    @contextlib.contextmanager
    def open_step(self, invocation: Invocation) -> Iterator[Callable[[], Any]]:
        """Yield a forward and backward pass to be timed."""
        with self.adapter.configure_execution(invocation.dtype, eager=False):
            tensors = self._make_tensors(invocation)
            yield self.adapter.make_step(self._bind_loss(invocation), tensors, invocation.wrt)
