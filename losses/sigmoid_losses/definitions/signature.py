"""The part of a call that determines its expression graph. It is the key of the graph caches."""

from typing import Literal, NamedTuple

from ..dtypes import get_eps
from ..ir.expression import Expression, as_expression, make_leaf
from .loss import IGNORE_INDEX, LABELS, WEIGHT, LossDefinition, Parameter

LABEL_TOLERANCE_EPS = 4  # a label this many eps outside [0, 1] is clamped instead of rejected
IGNORED_ROW_LABEL = -100.0  # the dense label of each class in a row that `Indices` ignore


class TensorSpec(NamedTuple):
    dtype: str
    has_axes: bool = True  # false for a 0-d tensor


# A tensor; a float that is compiled in as a constant; or None for a scalar kernel argument.
type InputSpec = TensorSpec | float | None
type LabelEncoding = Literal["dense", "indices", "sparse"]


def make_input(spec: InputSpec, index: int) -> Expression:
    """Return the leaf that reads input `index`."""
    if isinstance(spec, TensorSpec):
        return make_leaf("tensor", index)
    return make_leaf("scalar", index) if spec is None else as_expression(spec)


class GraphSignature(NamedTuple):
    """It contains no size, and no value that a schedule changes from step to step."""

    loss: LossDefinition
    inputs: tuple[InputSpec, ...]  # indexed by LOGITS, LABELS, WEIGHT and so on
    encoding: LabelEncoding
    reduction: str

    def get_input(self, index: int) -> Expression:
        return make_input(self.inputs[index], index)

    def get_dtype(self, index: int) -> str:
        spec = self.inputs[index]
        assert isinstance(spec, TensorSpec)
        return spec.dtype

    def get_bounded_tensors(self) -> dict[int, Parameter]:
        """Return the parameters that have a valid range and are tensors, by input index."""
        return {
            index: parameter
            for index, parameter in enumerate(self.loss.parameters, WEIGHT)
            if parameter.is_bounded and isinstance(self.inputs[index], TensorSpec)
        }

    @property
    def ignore_index(self) -> float:
        return self.get_input(IGNORE_INDEX).value

    @property
    def label_tolerance(self) -> float:
        return LABEL_TOLERANCE_EPS * get_eps(self.get_dtype(LABELS))
