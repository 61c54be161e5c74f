"""The frameworks in which a user's loss may be written: the adapter protocol and the registry."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ...spec.arrays import Array

type Tensor = Any
type TensorFunction = Callable[[Mapping[str, Any]], Tensor]  # of the inputs, by parameter name


class VjpResult(NamedTuple):
    output: Tensor
    gradients: Sequence[Tensor | None]  # None for an input that the output does not depend on
    inputs: Mapping[str, Any]  # the tensors that the function received and may have modified


class LossAdapter(Protocol):
    """The names that each module of this package defines."""

    VERSION: str

    def list_devices(self) -> dict[str, str]:
        """Return the name of each device other than the CPU, by kind."""

    def set_threads(self, count: int, /) -> None: ...
    def is_tensor(self, value: Any, /) -> bool: ...
    def to_tensor(self, array: Array, dtype: str, device: str) -> Tensor: ...
    def to_array(self, tensor: Tensor) -> Array:
        """Return a copy of `tensor` in its own dtype."""

    def configure_execution(self, dtype: str, eager: bool) -> AbstractContextManager[None]:
        """Enable `dtype` and gradients inside the context, and with `eager` disable compilation."""

    def set_grad_enabled(self, enabled: bool, /) -> Any: ...
    def is_grad_enabled(self) -> bool | None:
        """Return the global gradient mode, or None if the framework has none."""

    def compute_vjp(
        self, function: TensorFunction, inputs: Mapping[str, Any], wrt: tuple[str, ...],
        cotangent: Array, may_compile: bool,
    ) -> VjpResult:  # fmt: skip
        """Call `function`, and differentiate it by `wrt`, with `cotangent` tiled to its output.

        With `may_compile`, `function` has no hooks and will be passed again.
        """

    def make_step(
        self, function: TensorFunction, inputs: Mapping[str, Any], wrt: tuple[str, ...]
    ) -> Callable[[], Any]:
        """Return a forward and backward pass that blocks until its results are ready."""


@dataclass(frozen=True)
class Framework:
    """A registry entry. Its adapter is the module of the same name in this package."""

    packages: tuple[str, ...]  # importing one of these suggests that a loss uses the framework
    distribution: str  # its name for pip
    # Reproducer code: the setup, one tensor, and the `loss` and `gradients` of `call(*inputs)`.
    setup_template: str
    tensor_template: str
    gradient_template: str
    internal_modules: str  # regular expression of the modules that are never instrumented


_JAX_SETUP = "import jax\njax.config.update('jax_enable_x64', {dtype!r} == 'float64')"
_JAX_GRADIENT = """\
loss, pullback = jax.vjp(call, *inputs)
gradients = pullback(numpy.resize({cotangent}, loss.shape).astype(loss.dtype))"""
_TORCH_GRADIENT = """\
inputs = [tensor.requires_grad_() for tensor in inputs]
loss = call(*(tensor.clone() for tensor in inputs))
total = (loss * loss.new_tensor(numpy.resize({cotangent}, loss.shape))).sum()
gradients = torch.autograd.grad(total + 0 * sum(map(torch.sum, inputs)), inputs)"""
_PADDLE_GRADIENT = """\
for tensor in inputs:
    tensor.stop_gradient = False
loss = call(*(tensor.clone() for tensor in inputs))
total = (loss * paddle.to_tensor(numpy.resize({cotangent}, loss.shape)).astype(loss.dtype)).sum()
gradients = paddle.grad(total + 0 * sum(tensor.sum().astype(loss.dtype) for tensor in inputs), inputs)"""  # noqa: E501


def _indent(code: str) -> str:
    return "    " + code.replace("\n", "\n    ")


USER_FRAMEWORKS = {
    "torch": Framework(
        packages=("torch", "torchvision"),
        distribution="torch",
        setup_template="import torch",
        tensor_template="torch.tensor({values}, dtype=torch.{dtype})",
        gradient_template=_TORCH_GRADIENT,
        internal_modules=r"torch|functorch",
    ),
    "paddle": Framework(
        packages=("paddle",),
        distribution="paddlepaddle",
        setup_template="import paddle",
        tensor_template="paddle.to_tensor({values}, dtype={dtype!r})",
        gradient_template=_PADDLE_GRADIENT,
        internal_modules=r"paddle",
    ),
    "jax": Framework(
        packages=("jax", "jaxlib", "optax", "flax", "equinox"),
        distribution="jax",
        setup_template=_JAX_SETUP,
        tensor_template="jax.numpy.asarray({values}, {dtype!r})",
        gradient_template=_JAX_GRADIENT,
        internal_modules=r"jax|jaxlib|chex|opt_einsum",
    ),
    "keras": Framework(
        packages=("keras",),
        distribution="keras jax",
        setup_template=(
            "import os\nos.environ.setdefault('KERAS_BACKEND', {backend!r})\n"
            "import keras, {backend}\n"
            "keras.config.set_floatx('float64' if {dtype!r} == 'float64' else 'float32')\n"
            "if keras.backend.backend() == 'jax':\n" + _indent(_JAX_SETUP)
        ),
        tensor_template="keras.ops.convert_to_tensor({values}, {dtype!r})",
        gradient_template=(
            f"if keras.backend.backend() == 'jax':\n{_indent(_JAX_GRADIENT)}\n"
            f"else:\n{_indent(_TORCH_GRADIENT)}"
        ),
        # Keras's losses are Python, and the clip at its epsilon is in the back end's nn module.
        internal_modules=r"keras(?!\.src\.(losses|backend\.[\w.]+\.nn\b))|optree|absl",
    ),
}
UNSUPPORTED_FRAMEWORKS = {
    "tensorflow": "TensorFlow",
    "tf_keras": "TensorFlow's Keras 2",
    "mindspore": "MindSpore",
    "mxnet": "MXNet",
    "mlx": "MLX",
    "tinygrad": "tinygrad",
}


def load_loss_adapter(framework: str) -> LossAdapter:
    adapter: LossAdapter = importlib.import_module(f"{__name__}.{framework}")
    return adapter
