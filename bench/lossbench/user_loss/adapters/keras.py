"""The `LossAdapter` for Keras 3, whose tensors are those of its back end."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras  # type: ignore[import-untyped]

from ...errors import UsageError
from . import load_loss_adapter

BACKEND = keras.backend.backend()
if BACKEND not in ("jax", "torch"):
    raise UsageError(
        f"Keras's {BACKEND} back end is not supported; set KERAS_BACKEND to jax or torch"
    )
_backend = load_loss_adapter(BACKEND)

VERSION = f"{keras.__version__} on {BACKEND} {_backend.VERSION}"

list_devices = _backend.list_devices
set_threads = _backend.set_threads
is_tensor = _backend.is_tensor
to_tensor = _backend.to_tensor
to_array = _backend.to_array
is_grad_enabled = _backend.is_grad_enabled
set_grad_enabled = _backend.set_grad_enabled
compute_vjp = _backend.compute_vjp
make_step = _backend.make_step


@contextmanager
def configure_execution(dtype: str, eager: bool) -> Iterator[None]:
    """A `Loss` casts its inputs to the `floatx` that was set when it was constructed."""
    previous = keras.config.floatx()
    keras.config.set_floatx("float64" if dtype == "float64" else previous)
    try:
        with _backend.configure_execution(dtype, eager):
            yield
    finally:
        keras.config.set_floatx(previous)
