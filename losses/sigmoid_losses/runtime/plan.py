"""A plan is what is validated and compiled once for all calls with the same cache key.

That key is the loss, the dtypes and device of its inputs, and the few values that are compiled in,
such as an integer exponent. Sizes and all other scalars are arguments of the `Call`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..backends.framework import FrameworkAdapter, Tensor, TensorDescription
from ..definitions.loss import LABELS, LOGITS, WEIGHT
from ..definitions.signature import GraphSignature, InputSpec, TensorSpec
from ..dtypes import FLOAT_DTYPES
from ..errors import KernelUnavailableError
from . import validation
from .request import LABEL_VALUES, ROW_OFFSETS, Request

# Indexed like `Request.arguments`: tensors, and floats for scalars.
type Inputs[T] = list[T | float]

ABSENT = 0.0  # among the inputs, stands for label values or row offsets that a call does not have


def get_tensor[T](inputs: Sequence[T | float], index: int) -> T:
    value = inputs[index]
    assert not isinstance(value, float)
    return value


class Plan[T: Tensor]:
    """The validated options, dtypes and graph signature of a call.

    Attributes:
        tensor_indices: The input index of each of `Call.tensors`.
        scalar_indices: The input index of each of `Call.scalars`.
        precision: The dtype of the arithmetic.
        returns_rows: Whether the result has one value for each row of the last axis.
    """

    def __init__(
        self,
        adapter: FrameworkAdapter[T],
        request: Request,
        inputs: Inputs[T],
        promote_to_float32: bool,
    ) -> None:
        self.adapter, self.promote_to_float32 = adapter, promote_to_float32
        self.loss, self.encoding, self.class_dim = request.loss, request.encoding, request.class_dim
        self.reduction = validation.parse_choice(
            "reduction", request.reduction, validation.REDUCTIONS
        )
        self.backend = validation.parse_choice("backend", request.backend, validation.BACKENDS)
        self.descriptions = {
            index: adapter.describe_tensor(value)
            for index, value in enumerate(inputs)
            if not isinstance(value, float)
        }
        logits = self.descriptions[LOGITS]
        validation.check_logits(self.loss, logits)
        names = [
            "logits",
            "labels",
            *(each.name for each in self.loss.parameters),
            "labels",
            "labels",
        ]
        for index, description in self.descriptions.items():
            validation.check_operand(names[index], description, logits)

        specs = self._get_input_specs(inputs)
        self.signature = GraphSignature(self.loss, specs, self.encoding, self.reduction)
        self.dtype, self.device = logits.dtype, logits.device
        self.tensor_indices = list(self.descriptions)
        self.scalar_indices = [index for index, spec in enumerate(specs) if spec is None]
        self.constants = [value if isinstance(value, float) else ABSENT for value in inputs]
        self.tensor_keys = [
            adapter.get_cache_key(get_tensor(inputs, i)) for i in self.tensor_indices
        ]
        self.returns_rows = self.loss.averages_rows and self.reduction == "none"
        self.is_elementwise_loss = (
            self.loss.has_labels and self.reduction == "none" and not self.returns_rows
        )
        self.precision, self.result_dtype = self._choose_dtypes(logits)
        # Owned by `passes.py`: an executor for each `LabelStorage`, or why there can be none.
        self.executors: dict[str, Any] = {}
        self.kernel_error: KernelUnavailableError | None = None

    def _get_input_specs(self, inputs: Inputs[T]) -> tuple[InputSpec, ...]:
        logits = self.descriptions[LOGITS]
        specs: list[InputSpec] = [TensorSpec(logits.dtype, logits.has_axes)]
        if self.encoding != "dense":
            validation.check_index_dtype(self.descriptions[LABELS].dtype)
            values = self.descriptions.get(len(inputs) + LABEL_VALUES)
            specs.append(TensorSpec("bool" if values is None else values.dtype))
        elif self.loss.has_labels:
            specs.append(TensorSpec(self.descriptions[LABELS].dtype, logits.has_axes))
        for index, parameter in enumerate(self.loss.parameters, WEIGHT):
            if isinstance(value := inputs[index], float):
                specs.append(value if value in parameter.compiled_values else None)
            else:
                description = self.descriptions[index]
                specs.append(TensorSpec(description.dtype, description.has_axes))
        return tuple(specs)

    def _choose_dtypes(self, logits: TensorDescription) -> tuple[str, str]:
        """Return the dtype of the arithmetic and that of the result."""
        # As in Torch, a 0-d tensor does not promote a tensor that has axes.
        float_dtypes = {
            index: spec.dtype
            for index, spec in enumerate(self.signature.inputs)
            if isinstance(spec, TensorSpec) and spec.dtype in FLOAT_DTYPES
            if spec.has_axes or not logits.has_axes
        }
        precision = "float64" if "float64" in float_dtypes.values() else "float32"
        weights_promote = self.loss.key in self.adapter.WEIGHT_PROMOTING_LOSSES
        dtypes = {
            dtype for index, dtype in float_dtypes.items() if index <= LABELS or weights_promote
        }
        is_promoted = self.promote_to_float32 and self.loss.has_labels
        if self.reduction != "none" or is_promoted or self.loss.output_count > 1:
            dtypes.add("float32")
        if len(dtypes) == 1:
            return precision, logits.dtype
        return precision, "float64" if "float64" in dtypes else "float32"

    def get_class_axis(self, shape: Sequence[int]) -> int:
        return validation.normalize_axis("the class axis `dim`", self.class_dim, len(shape))

    def get_nominal_scale(self, shape: Sequence[int]) -> float:
        """Return the factor that the reduction applies to each element, if none is ignored."""
        if self.reduction == "mean":
            return 1 / (math.prod(shape) or 1)
        return 1 / (shape[-1] or 1) if self.loss.averages_rows else 1.0

    def get_result_shape(self, shape: Sequence[int]) -> Sequence[int]:
        if self.reduction != "none":
            return ()
        if self.loss.output_count > 1:
            return (self.loss.output_count, *shape[:-1])
        return shape[:-1] if self.returns_rows else shape

    def needs_framework_autograd(self, wrt_indices: Sequence[int]) -> bool:
        """Whether a gradient is needed for label values, which the graph does not differentiate."""
        return wrt_indices[-1] >= len(self.signature.inputs)


class ClassWindow(NamedTuple):
    """Locates logits that are a range of columns within the classes that their labels index."""

    first_class: int
    class_count: int


@dataclass(slots=True)
class Call[T: Tensor]:
    """A validated call: a plan, and the inputs that are not compiled into it."""

    plan: Plan[T]
    tensors: Sequence[T]
    scalars: Sequence[float]
    window: ClassWindow | None = None

    def get_inputs(self) -> Inputs[T]:
        """Merge the tensors, the scalars and the plan's constants, ordered by input index."""
        inputs: Inputs[T] = [*self.plan.constants]
        for index, tensor in zip(self.plan.tensor_indices, self.tensors, strict=True):
            inputs[index] = tensor
        for index, scalar in zip(self.plan.scalar_indices, self.scalars, strict=True):
            inputs[index] = scalar
        return inputs

    def get_window(self) -> ClassWindow:
        shape = self.tensors[LOGITS].shape
        return self.window or ClassWindow(0, shape[self.plan.get_class_axis(shape)])

    def check_shapes(self) -> None:
        plan, inputs, shape = self.plan, self.get_inputs(), self.tensors[LOGITS].shape
        for parameter, value in zip(plan.loss.parameters, inputs[WEIGHT:], strict=False):
            if not isinstance(value, float):
                validation.check_broadcast(parameter.name, value.shape, shape)
        if plan.encoding == "indices":
            values = inputs[LABEL_VALUES]
            validation.check_index_shape(
                self.tensors[LABELS].shape, None if isinstance(values, float) else values.shape,
                shape, plan.get_class_axis(shape),
            )  # fmt: skip
        elif plan.encoding == "sparse":
            lengths = [get_tensor(inputs, i).shape[0] for i in (LABELS, LABEL_VALUES, ROW_OFFSETS)]
            validation.check_csr_lengths(*lengths, math.prod(shape[:-1]))  # type: ignore[call-arg]
        elif plan.loss.has_labels:
            validation.check_label_shape(self.tensors[LABELS].shape, shape)

    def check_saved_tensors(self, grad_output: T) -> None:
        """`x.data = ...` changes a tensor's size or dtype without the framework noticing."""
        plan = self.plan
        expected_shape = plan.get_result_shape(self.tensors[LOGITS].shape)
        keys = [*map(plan.adapter.get_cache_key, self.tensors)]
        if keys != plan.tensor_keys or [*grad_output.shape] != [*expected_shape]:
            raise RuntimeError(
                "an input of the loss changed size or dtype before the backward pass"
            )
