"""The fused path: it allocates the outputs of a call, and launches the kernels of both passes.

A forward pass that also writes the gradient reads the inputs only once, but does not know
grad_output yet. The gradient is the derivative times `grad_output * scale`, where `scale` is the
reduction's factor; `nominal_scale` is that factor if no label is ignored. The strategies are:

- Predicted: if the last steps had the same grad_output, the forward pass writes the gradient for
  it, and the backward pass only confirms the prediction.
- Unscaled: otherwise a CPU writes the derivative, and the backward pass multiplies it in place.
- Deferred: the backward pass computes the gradient from the inputs. On a GPU that moves fewer
  bytes, and in half precision it rounds only once.

Each multiplies by the same factor last, so all produce the same bits.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..backends.compilation import guard_compilation
from ..backends.framework import AxisOrder, Tensor
from ..backends.kernel import LabelStorage, LaunchArguments
from ..definitions.graph_builder import EdgeCaseLevel, build_graph
from ..definitions.loss import LOGITS
from ..definitions.signature import InputSpec
from ..dtypes import get_itemsize
from ..errors import KernelUnavailableError
from ..ir.traversal import list_nodes
from .composed import reduce_gradient
from .diagnosis import raise_if_invalid
from .kernel_cache import KernelCache, KernelKey
from .launch_arguments import LaunchArgumentBuilder
from .plan import Call, Plan
from .prediction import GradOutputPredictor
from .self_check import verify_kernel

# From this size on, recomputing an unreduced gradient without a logarithm beats storing it.
RECOMPUTE_MIN_ELEMENTS = 2**20
# Below this size, the framework's own multiplication costs less than launching a kernel.
RESCALE_KERNEL_MIN_ELEMENTS = 2**14


@dataclass(slots=True)
class PrecomputedGradient[T: Tensor]:
    """The logits' gradient as the forward pass wrote it, for `grad_output` and `scale`."""

    executor: FusedExecutor[T]
    tensor: T
    grad_output: float
    scale: float
    order: AxisOrder


@dataclass(slots=True)
class ForwardResult[T: Tensor]:
    value: T
    scale: T | float  # the factor that the reduction applies to each element
    gradient: PrecomputedGradient[T] | None = None


class FusedExecutor[T: Tensor]:
    """Runs the calls of one plan. A small call's time is spent here, so the methods do little.

    The passes return None for empty logits.
    """

    def __init__(self, plan: Plan[T], label_storage: LabelStorage) -> None:
        self.plan, self.adapter = plan, plan.adapter
        self.builder = LaunchArgumentBuilder(plan, label_storage)
        self.kernels = KernelCache(self.builder)
        self.is_cpu = self.kernels.backend.IS_CPU
        with guard_compilation():
            self.predictor = GradOutputPredictor(self.kernels.backend.allocate_history(plan.device))
        self.is_reduced, self.is_mean = plan.reduction != "none", plan.reduction == "mean"
        # Sums are written in the compute dtype, and cast if the result has another.
        self.value_dtype = (
            plan.precision if self.is_reduced or plan.returns_rows else plan.result_dtype
        )
        self.value_key = KernelKey(self.value_dtype, gradient_dtype=None)
        self.value_and_gradient_key = KernelKey(self.value_dtype, plan.dtype)
        self.can_rescale = (
            self.is_cpu and plan.dtype == plan.precision and plan.loss.output_count == 1
        )
        # A grad_output for each output, and the scale, for a kernel that writes no gradient.
        self.unit_factors = [1.0] * (plan.loss.output_count + 1)
        derivative = list_nodes(build_graph(plan.signature, EdgeCaseLevel.NONE).derivatives)
        # Recomputing reads the saved inputs, which is safe only if overwriting them is detected.
        has_no_logarithm = {node.operation for node in derivative}.isdisjoint(
            ("softplus", "cross_entropy", "log", "log1p", "log_complement", "power")
        )
        recomputes = (
            has_no_logarithm and not self.is_reduced and self.adapter.DETECTS_INPLACE_WRITES
        )
        self.unscaled_size_limit = RECOMPUTE_MIN_ELEMENTS if recomputes else math.inf

    def run_forward(
        self, call: Call[T], with_gradient: bool, raises: bool
    ) -> ForwardResult[T] | None:
        """With `raises`, an invalid input that a CPU detects is an error instead of a NaN."""
        logits = call.tensors[LOGITS]
        shape = logits.shape
        if not (size := math.prod(shape)):
            return None
        arguments = self.builder.build_arguments(call, shape, size)
        arguments.nominal_scale = 1 / size if self.is_mean else self.plan.get_nominal_scale(shape)
        gradient = None
        if with_gradient:
            if self.is_reduced and (prediction := self.predictor.predict_next()) is not None:
                factors = (prediction, arguments.nominal_scale)
            else:
                factors, with_gradient = (
                    (1.0, 1.0),
                    self.can_rescale and size < self.unscaled_size_limit,
                )
            if with_gradient:
                tensor = self.adapter.empty_like(logits, self.plan.dtype, arguments.order)
                gradient = PrecomputedGradient(self, tensor, *factors, arguments.order)
        return self._launch_forward(call, arguments, shape, gradient, raises)

    def run_into_buffer(
        self, call: Call[T], buffer: T, factor: float, raises: bool
    ) -> ForwardResult[T]:
        """Run the forward pass, and write `factor` times the unreduced derivative to `buffer`.

        `buffer` has the layout of the logits. The linear head passes the logits themselves.
        """
        shape = call.tensors[LOGITS].shape
        arguments = self.builder.build_arguments(call, shape, math.prod(shape))
        arguments.nominal_scale = self.plan.get_nominal_scale(shape)
        gradient = PrecomputedGradient(self, buffer, 1.0, factor, arguments.order)
        return self._launch_forward(call, arguments, shape, gradient, raises)

    def _launch_forward(
        self, call: Call[T], arguments: LaunchArguments, shape: Sequence[int],
        gradient: PrecomputedGradient[T] | None, raises: bool,
    ) -> ForwardResult[T]:  # fmt: skip
        plan, adapter, logits = self.plan, self.adapter, call.tensors[LOGITS]
        if self.is_reduced:
            value = adapter.empty(logits, (), self.value_dtype)
        elif plan.returns_rows:
            value = adapter.empty(logits, plan.get_result_shape(shape), self.value_dtype)
        else:
            value = adapter.empty_like(logits, self.value_dtype, arguments.order)
        arguments.value_address = value.data_ptr()
        if gradient is None:
            arguments.scalars += self.unit_factors
        else:
            arguments.scalars += (gradient.grad_output, gradient.scale)
            arguments.gradient_address = gradient.tensor.data_ptr()
        if not self.is_cpu:
            factors = (1.0, 1.0) if gradient is None else (gradient.grad_output, gradient.scale)
            arguments.verify_code = partial(verify_kernel, call, *factors)
        key = self.value_key if gradient is None else self.value_and_gradient_key
        scale = self.kernels[key].launch(logits, arguments)
        if arguments.has_invalid_input and raises:
            raise_if_invalid(call)
        if self.value_dtype != plan.result_dtype:
            with adapter.operations.disable_amp():
                value = adapter.operations.cast_tensor(value, plan.result_dtype)
        return ForwardResult(value, scale, gradient)

    def finalize_gradient(
        self, gradient: PrecomputedGradient[T], scale: T | float, grad_output: T
    ) -> T | None:
        """Return the logits' gradient, or None if it has to be computed from the inputs."""
        if not self.is_cpu:
            return None
        if self.is_reduced:
            if (factor := self.adapter.read_scalar(grad_output)) is None:
                return None
            if factor == gradient.grad_output and scale == gradient.scale:
                self.predictor.record_grad_output(factor, is_scale_nominal=True)
                return gradient.tensor
        if not (self.can_rescale and gradient.grad_output == gradient.scale == 1):
            return None
        shape, address = gradient.tensor.shape, gradient.tensor.data_ptr()
        if (
            not self.is_reduced
            and math.prod(shape) < RESCALE_KERNEL_MIN_ELEMENTS
            and grad_output.shape == shape
            and not self.plan.returns_rows
        ):
            product: T = gradient.tensor * grad_output  # type: ignore[operator]
            return product
        arguments = LaunchArguments(
            math.prod(shape), 1, [address], [0], [0], [], order=gradient.order
        )
        arguments.gradient_address = address
        try:
            grad_output_spec, scale_spec = self._append_factors(
                arguments, shape, grad_output, scale
            )
            kernel = self.kernels[KernelKey(None, None, grad_output_spec, scale_spec)]  # rescales
        except KernelUnavailableError:
            return None
        kernel.launch(gradient.tensor, arguments)
        if self.is_reduced:
            assert factor is not None
            self.predictor.record_grad_output(factor, scale == self.plan.get_nominal_scale(shape))
        return gradient.tensor

    def matches_inputs(self, gradient: PrecomputedGradient[T], call: Call[T]) -> bool:
        """Whether the forward pass would still write `gradient`, so that no input has changed."""
        logits = call.tensors[LOGITS]
        shape, buffer = (
            logits.shape,
            self.adapter.empty_like(logits, self.plan.dtype, gradient.order),
        )
        arguments = self.builder.build_arguments(call, shape, math.prod(shape))
        repeated = PrecomputedGradient(
            self, buffer, gradient.grad_output, gradient.scale, gradient.order
        )
        self._launch_forward(call, arguments, shape, repeated, False)
        dtype = self.plan.dtype
        return np.array_equal(_view_bytes(buffer, dtype), _view_bytes(gradient.tensor, dtype))

    def run_backward(
        self, call: Call[T], scale: T | float, grad_output: T, wrt_index: int,
        precomputed: PrecomputedGradient[T] | None,
    ) -> T | None:  # fmt: skip
        """Return the gradient for input `wrt_index`, reusing the memory of `precomputed`."""
        plan, logits = self.plan, call.tensors[LOGITS]
        shape = logits.shape
        if not (size := math.prod(shape)):
            return None
        arguments = self.builder.build_arguments(call, shape, size)
        arguments.nominal_scale = 1 / size if self.is_mean else plan.get_nominal_scale(shape)
        factor_specs = self._append_factors(arguments, shape, grad_output, scale)
        is_broadcast = (
            wrt_index != LOGITS
            and call.tensors[plan.tensor_indices.index(wrt_index)].shape != shape
        )
        dtype = plan.precision if is_broadcast else plan.descriptions[wrt_index].dtype
        if (
            precomputed is not None
            and precomputed.order == arguments.order
            and precomputed.tensor.shape == shape
        ):
            gradient, arguments.predicted_grad_output = precomputed.tensor, precomputed.grad_output
        else:
            gradient = self.adapter.empty_like(logits, dtype, arguments.order)
        arguments.gradient_address = gradient.data_ptr()
        if not self.is_cpu:
            arguments.history = self.predictor.history
            arguments.verify_code = partial(verify_kernel, call, grad_output, scale)
        elif self.is_reduced and wrt_index == LOGITS:
            *_, grad_output_value, scale_value = arguments.scalars
            self.predictor.record_grad_output(
                grad_output_value, scale_value == arguments.nominal_scale
            )
        self.kernels[KernelKey(None, dtype, *factor_specs, wrt_index)].launch(logits, arguments)
        return reduce_gradient(call, gradient, wrt_index) if is_broadcast else gradient

    def _append_factors(
        self, arguments: LaunchArguments, shape: Sequence[int], grad_output: T, scale: T | float
    ) -> tuple[InputSpec, InputSpec]:
        """Append `grad_output` and `scale` to `arguments`, and return their specs."""
        spec: InputSpec = None
        if self.is_cpu and self.is_reduced:
            if (factor := self.adapter.read_scalar(grad_output)) is None:
                raise KernelUnavailableError("grad_output is not a plain 0-d tensor")
            arguments.scalars.append(factor)
        else:
            spec = self.builder.append_grad_output(arguments, shape, grad_output)
        if self.is_cpu and not isinstance(scale, float):
            scale = scale.item()
        return spec, self.builder.append_scale(arguments, scale)


def _view_bytes(tensor: Tensor, dtype: str) -> np.ndarray[tuple[int], np.dtype[np.uint8]]:
    """View the memory of a CPU tensor that has no gaps."""
    buffer = (ctypes.c_uint8 * (math.prod(tensor.shape) * get_itemsize(dtype))).from_address(
        tensor.data_ptr()
    )
    return np.frombuffer(buffer, np.uint8)
