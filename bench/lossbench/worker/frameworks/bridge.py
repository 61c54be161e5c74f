"""Lets `parity` grade a user's loss in a framework that has only a `LossAdapter`, such as JAX.

The runner's tensors are NumPy arrays here, and each call and gradient is one request to the loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ...oracle.grading import Output
from ...spec.arrays import Array, Shape
from ...spec.calls import Call, encode_inputs
from ...spec.cases import Case, Mode
from ...user_loss.execution import Invocation, LossExecutor


@dataclass(frozen=True, eq=False)
class HostTensor:
    values: Array
    dtype: str
    # Of a loss's result: takes its inputs and a cotangent, and returns their gradients.
    pullback: Callable[[Sequence["HostTensor"], Array], list["HostTensor"]] | None = None

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def reshape(self, shape: Shape) -> "HostTensor":
        return replace(self, values=self.values.reshape(shape))


@dataclass(frozen=True)
class BridgeAdapter:
    """The part of `Adapter` that eager cases with dense labels use."""

    NAME: str
    # Reproducers of such a loss come from `user_loss.reproducers`.
    FULL_TEMPLATE = REQUIRES_GRAD_TEMPLATE = AUTOCAST_TEMPLATE = GRADIENT_TEMPLATE = ""

    def set_threads(self, count: int) -> None:
        """Do nothing: these cases are not timed."""

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, HostTensor)

    def make_tensor(self, array: Array, dtype: str, device: str) -> HostTensor:
        return HostTensor(array, dtype)

    def to_output(self, tensor: HostTensor) -> Output:
        return Output(tensor.values, tensor.dtype)

    def make_leaf(self, tensor: HostTensor) -> HostTensor:
        return tensor

    def wrap_tensor(self, tensor: HostTensor, mode: Mode | None, by_row: bool) -> HostTensor:
        return tensor

    def permute(self, tensor: HostTensor, axes: list[int]) -> HostTensor:
        return replace(tensor, values=tensor.values.transpose(axes))

    def compute_gradients(
        self, value: HostTensor, inputs: Sequence[HostTensor], grad_output: HostTensor
    ) -> list[HostTensor]:
        assert value.pullback is not None
        return value.pullback(inputs, grad_output.values)


_get_executor = cache(LossExecutor)


def bind_bridged_loss(
    spec: str, call: Call, case: Case
) -> Callable[[HostTensor, HostTensor], HostTensor]:
    executor = _get_executor(case.framework, spec)
    parameters = {name: key for key, name in call.inputs.items()}

    def call_loss(x: HostTensor, y: HostTensor) -> HostTensor:
        inputs = encode_inputs(call, {"x": x.values, "y": y.values})
        invocation = Invocation(call, inputs, case.dtype, case.device)

        def pull_back(leaves: Sequence[HostTensor], cotangent: Array) -> list[HostTensor]:
            wrt = tuple(parameters["x" if leaf is x else "y"] for leaf in leaves)
            cotangent = np.ravel(cotangent).astype("float64") if cotangent.size else np.ones(1)
            gradients = executor.evaluate(
                replace(invocation, wrt=wrt, cotangent=cotangent)
            ).gradients
            return [HostTensor(gradients[key].reshape(x.shape), case.dtype) for key in wrt]

        result = executor.evaluate(invocation)
        return HostTensor(result.value, result.dtype, pull_back)

    return call_loss
