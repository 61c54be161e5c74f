"""Convert between a call and the flat arguments of the operators in `custom_ops.py`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..definitions.loss import DEFINITIONS
from ..definitions.signature import LabelEncoding
from ..runtime.plan import ABSENT, Call, Inputs
from ..runtime.request import Request

OPTIONS_SCHEMA = "str key, str reduction, str backend, str encoding, int class_dim"
CALL_SCHEMA = f"Tensor[] tensors, int[] indices, float[] scalars, {OPTIONS_SCHEMA}, bool promote"


class OperatorArguments(NamedTuple):
    """The arguments of `CALL_SCHEMA`. `tensors` replace the `scalars` at `indices`."""

    tensors: Sequence[Tensor]
    indices: Sequence[int]
    scalars: Sequence[float]
    key: str
    reduction: str
    backend: str
    encoding: LabelEncoding
    class_dim: int
    promote_to_float32: bool

    def make_request(self) -> Request:
        inputs: Inputs[Tensor] = [*self.scalars]
        for index, tensor in zip(self.indices, self.tensors, strict=True):
            inputs[index] = tensor
        return Request(
            DEFINITIONS[self.key],
            inputs,
            self.reduction,
            self.backend,
            self.encoding,
            self.class_dim,
        )


def get_operator_arguments(call: Call[Tensor]) -> OperatorArguments:
    plan = call.plan
    scalars = [ABSENT if isinstance(each, Tensor) else each for each in call.get_inputs()]
    return OperatorArguments(
        list(call.tensors), plan.tensor_indices, scalars, plan.loss.key, plan.reduction,
        plan.backend, plan.encoding, plan.class_dim, plan.promote_to_float32,
    )  # fmt: skip
