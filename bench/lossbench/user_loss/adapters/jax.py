"""The `LossAdapter` for JAX."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from ...spec.arrays import Array, get_numpy_dtype
from . import Tensor, TensorFunction, VjpResult

VERSION = jax.__version__
# Raised while tracing a loss whose control flow or shapes depend on its inputs' values.
_TRACING_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def list_devices() -> dict[str, str]:
    device = jax.devices()[0]
    return {"cuda": device.device_kind} if device.platform == "gpu" else {}


def set_threads(count: int) -> None:
    """Do nothing: XLA sizes its thread pool when the process starts."""


def is_grad_enabled() -> None:
    """Return None: JAX has no gradient mode."""


def set_grad_enabled(enabled: bool) -> None:
    """Do nothing: JAX has no gradient mode."""


def is_tensor(value: Any) -> bool:
    return isinstance(value, jax.Array)


def to_tensor(array: Array, dtype: str, device: str) -> Tensor:
    return jax.device_put(np.array(array, get_numpy_dtype(dtype)), jax.devices(device)[0])


def to_array(tensor: Tensor) -> Array:
    """Raise `ConcretizationTypeError` for an abstract tracer, such as one inside `vmap`."""
    return np.array(jax.extend.core.concrete_or_error(None, tensor))


@contextmanager
def configure_execution(dtype: str, eager: bool) -> Iterator[None]:
    with jax.enable_x64(dtype == "float64"), jax.disable_jit(eager):
        yield


def _evaluate_vjp(
    function: TensorFunction, wrt: tuple[str, ...], inputs: Mapping[str, Any], cotangent: Any
) -> tuple[Tensor, list[Tensor]]:
    def call(*values: Tensor) -> Tensor:
        return function({**inputs, **dict(zip(wrt, values, strict=True))})

    if not wrt:
        return call(), []
    output, pullback = jax.vjp(call, *(inputs[name] for name in wrt))
    return output, list(pullback(jnp.resize(cotangent, output.shape).astype(output.dtype)))


@lru_cache(maxsize=64)
def _jit_vjp(function: TensorFunction, wrt: tuple[str, ...]) -> Any:
    # Hundreds of small batches are evaluated once each, so compile time dominates.
    options = {"xla_backend_optimization_level": 0}
    return jax.jit(partial(_evaluate_vjp, function, wrt), compiler_options=options)


def compute_vjp(
    function: TensorFunction, inputs: Mapping[str, Any], wrt: tuple[str, ...], cotangent: Array,
    may_compile: bool,
) -> VjpResult:  # fmt: skip
    if may_compile:
        with suppress(*_TRACING_ERRORS):
            output, gradients = _jit_vjp(function, wrt)(dict(inputs), cotangent)
            return VjpResult(output, gradients, inputs)
    return VjpResult(*_evaluate_vjp(function, wrt, inputs, cotangent), inputs)


def make_step(
    function: TensorFunction, inputs: Mapping[str, Any], wrt: tuple[str, ...]
) -> Callable[[], Any]:
    step = partial(_evaluate_vjp, function, wrt, cotangent=np.ones(1))
    try:
        compiled: Any = jax.jit(step).lower(inputs).compile()
    except _TRACING_ERRORS:
        compiled = step
    return lambda: jax.block_until_ready(compiled(inputs))  # type: ignore[no-untyped-call]
