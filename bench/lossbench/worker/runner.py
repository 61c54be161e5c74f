"""Build a case's tensors, call its function, and classify any exception."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sigmoid_losses import KernelUnavailableError

from ..errors import Cause, Failure, UnavailableError
from ..oracle.grading import Output
from ..spec import labels
from ..spec.arrays import Array, get_transfer_dtype
from ..spec.cases import SPARSE_FORMS, Case, Quantity
from ..spec.catalog import SIGLIP
from ..spec.inputs import Inputs, get_output_shape
from ..spec.options import Options
from ..user_loss.execution import describe_user_error
from . import heads
from .frameworks import Adapter, StaticGraph, Tensor
from .targets import Target, resolve_target


@dataclass(frozen=True)
class Runner:
    """Runs cases with one framework's adapter and the run's options."""

    adapter: Adapter
    options: Options

    def resolve_target(self, case: Case, weights: tuple[str, ...] = ()) -> Target:
        return resolve_target(case, weights, self.options)

    def make_tensors(self, case: Case, inputs: Inputs) -> dict[str, Tensor]:
        """Return the target function's keyword arguments: logits `x`, labels `y` and any others."""
        tracked = {tensor_name for _, tensor_name in case.gradients}
        tensors = {}
        for name, (array, dtype) in self.make_arrays(case, inputs).items():
            is_full = name == "x" or (
                array.shape == case.shape and name not in heads.PARAMETER_NAMES
            )
            tensor = self._make_tensor_with_layout(case, array, dtype, name in "xy" and is_full)
            tensor = self.adapter.wrap_tensor(tensor, case.mode, is_full)
            tensors[name] = self.adapter.make_leaf(tensor) if name in tracked else tensor
        if case.label_form in SPARSE_FORMS:
            tensors["y"] = self._make_sparse_labels(case, tensors["y"], tensors.pop("values"))
        return tensors

    def _make_tensor_with_layout(
        self, case: Case, array: Array, dtype: str, may_permute: bool
    ) -> Tensor:
        axes = list(range(array.ndim))  # from the largest stride to the smallest
        if may_permute and case.family == "strided":
            axes.reverse()
        elif may_permute and case.mode == "channels-last":
            axes = [*axes[:1], *axes[2:], *axes[1:2]]
        if axes == sorted(axes):
            return self.adapter.make_tensor(array, dtype, case.device)
        stored = self.adapter.make_tensor(array.transpose(axes).copy(), dtype, case.device)
        return self.adapter.permute(stored, np.argsort(axes).tolist())

    def _make_sparse_labels(self, case: Case, coordinates: Tensor, values: Tensor) -> Tensor:
        coo = self.adapter.make_coo_tensor(coordinates, values, case.shape)
        if case.label_form == "csr" and len(case.shape) != 2:
            raise UnavailableError("the suite makes CSR labels only for logits with two axes")
        return coo.to_sparse_csr() if case.label_form == "csr" else coo

    def make_arrays(self, case: Case, inputs: Inputs) -> dict[str, tuple[Any, str]]:
        """Return each input's full-size array and dtype, by argument name."""
        label_dtype = case.label_dtype or case.dtype
        # Only sigmoid_losses and torch.compile read integer labels; the rest get them as floats.
        is_torch_compiled = case.is_compiled and case.framework == "torch"
        if "float" not in label_dtype and not (case.implementation.is_library or is_torch_compiled):
            label_dtype = case.dtype
        blocks = {
            "x": (None if inputs.head else inputs.logits, case.dtype),
            "y": (
                None if case.label_form or case.loss == SIGLIP.name else inputs.labels,
                label_dtype,
            ),
            "weight": (inputs.weight, case.dtype),
            "pos_weight": (inputs.pos_weight, case.dtype),
            "parameter": (inputs.per_class, case.dtype),
        }
        arrays = {
            name: (inputs.tile_block(block, dtype), dtype)
            for name, (block, dtype) in blocks.items()
            if block is not None
        }
        if inputs.head:
            arrays |= heads.make_head_arrays(case, inputs.head, inputs.tiles)
        if case.label_form:
            indices, values = labels.encode_labels(case, inputs.labels, inputs.tiles)
            arrays["y"] = (indices, "int64")
            if values is not None:
                arrays["values"] = (values.astype(get_transfer_dtype(label_dtype)), label_dtype)
        return arrays

    def make_grad_output_array(self, case: Case, inputs: Inputs, dtype: str) -> Any:
        block = inputs.upstream.astype(get_transfer_dtype(dtype))
        repeats = get_output_shape(case, inputs.tiles)
        return np.tile(block, repeats).reshape(get_output_shape(case, case.shape))

    def make_grad_output(self, case: Case, inputs: Inputs, dtype: str, factor: float = 1) -> Tensor:
        array = np.asarray(factor * self.make_grad_output_array(case, inputs, dtype))
        return self.adapter.wrap_tensor(
            self.adapter.make_tensor(array, dtype, case.device), case.mode, array.ndim > 0
        )

    def build_static_graph(self, case: Case, target: Target, inputs: Inputs) -> StaticGraph:
        if case.label_form in SPARSE_FORMS or case.direction != "backward":
            raise UnavailableError(
                "the suite's static graphs have dense inputs and the logits' gradient"
            )
        grad_output = self.make_grad_output_array(case, inputs, case.dtype)
        return self.adapter.build_static_graph(
            target.function, self.make_tensors(case, inputs), grad_output, case.device
        )

    def run_case(self, case: Case, inputs: Inputs) -> dict[Quantity, Output]:
        """Return the value, and the gradients that `case.direction` selects."""
        self.adapter.set_threads(case.threads or 1)
        target = self.resolve_target(case, get_weight_names(inputs))
        if case.mode == "static":
            graph = self.build_static_graph(case, target, inputs)
            return {"value": self.check_output(case, graph.run()), "gradient": graph.gradient()}
        if case.upstream == "changing":  # detects state left over from an earlier call
            self._run_eagerly(case, target, inputs, 3.0)
        return self._run_eagerly(case, target, inputs, 1.0)

    def _run_eagerly(
        self, case: Case, target: Target, inputs: Inputs, grad_output_factor: float
    ) -> dict[Quantity, Output]:
        adapter, tensors = self.adapter, self.make_tensors(case, inputs)
        autocast = case.mode == "autocast"
        with adapter.autocast(case.device, case.dtype) if autocast else contextlib.nullcontext():
            result = target.function(**tensors)
        outputs: dict[Quantity, Output] = {"value": self.check_output(case, result)}
        if case.mode in ("subclass", "dtensor") and type(result) is not type(tensors["x"]):
            input_type, result_type = (type(tensor).__name__ for tensor in (tensors["x"], result))
            raise TypeError(f"it returned a {result_type} for a {input_type}")
        if case.gradients:
            grad_output = self.make_grad_output(
                case, inputs, outputs["value"].dtype, grad_output_factor
            )
            leaves = [tensors[tensor_name] for _, tensor_name in case.gradients]
            gradients = adapter.compute_gradients(result, leaves, grad_output.reshape(result.shape))
            outputs |= self.convert_gradients(case, gradients)
        return outputs

    def convert_gradients(
        self, case: Case, gradients: Sequence[Tensor | None]
    ) -> dict[Quantity, Output]:
        outputs = {}
        for (quantity, _), gradient in zip(case.gradients, gradients, strict=True):
            if gradient is None:
                raise NotImplementedError(f"it gives no {quantity}")
            values, dtype = self.adapter.to_output(gradient)
            is_transposed = quantity == "linear weight gradient" and heads.is_transposed(case)
            outputs[quantity] = Output(values.T if is_transposed else values, dtype)
        return outputs

    def check_output(self, case: Case, result: Any) -> Output:
        if not self.adapter.is_tensor(result):
            raise TypeError(f"it returned a {type(result).__name__}, not a {case.framework} tensor")
        values, dtype = self.adapter.to_output(result)
        shape = get_output_shape(case, case.shape)
        if values.shape != shape and not (values.size == 1 and shape == ()):
            raise ValueError(
                f"it returned shape {values.shape} for logits of {case.shape}; expected {shape} "
                f"from {case.loss} with reduction {case.reduction!r}"
            )
        return Output(values.reshape(shape), dtype)

    def classify_error(self, case: Case, error: BaseException) -> Failure:
        """Classify `error`. A feature that a baseline lacks is unavailable, not a bug."""
        if case.implementation.is_user_defined:
            return describe_user_error(error)
        if isinstance(error, KernelUnavailableError):
            return Failure(Cause.UNSUPPORTED, str(error))
        if isinstance(error, Exception):
            if self.adapter.is_missing_compiler_error(error):
                return Failure(Cause.UNSUPPORTED, "torch.compile needs a C++ compiler")
            # The library's linear head calls the framework's matrix product, as `linear` does.
            needs_kernels = case.is_head or not case.implementation.is_library
            if needs_kernels and self.adapter.is_missing_kernel_error(error):
                reason = f"{case.framework} has no {case.dtype} kernel on {case.device}"
                return Failure(Cause.NO_KERNEL, reason)
            if isinstance(error, NotImplementedError) and case.implementation.is_baseline:
                return Failure(Cause.UNSUPPORTED, Failure.from_exception(error).reason)
        return Failure.from_exception(error)


def make_training_step(
    adapter: Adapter, forward: Callable[[], Tensor], leaves: list[Tensor], grad_output: Tensor
) -> Callable[[], Tensor]:
    """Return a function that clears the gradients of `leaves`, then runs forward and backward."""
    clear = adapter.clear_gradient

    def run_step() -> Tensor:
        for leaf in leaves:
            clear(leaf)
        value = forward()
        value.backward(grad_output)
        return value

    return run_step if leaves else forward


def get_weight_names(inputs: Inputs) -> tuple[str, ...]:
    return tuple(name for name in ("weight", "pos_weight") if getattr(inputs, name) is not None)
