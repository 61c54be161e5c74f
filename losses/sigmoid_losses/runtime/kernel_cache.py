"""The compiled kernels of one plan. Each is compiled when it is first needed."""

from typing import NamedTuple

from ..backends.compilation import guard_compilation
from ..backends.framework import Tensor
from ..backends.kernel import Kernel, KernelBackend, KernelSpec
from ..definitions.loss import LOGITS
from ..definitions.signature import InputSpec, TensorSpec
from ..dtypes import FLOAT_DTYPES, INTEGER_DTYPES
from ..errors import KernelUnavailableError
from .launch_arguments import LaunchArgumentBuilder


def load_backend(device: str) -> KernelBackend:
    """Import a back end on first use, because Numba and Triton are slow to load."""
    if device == "cpu":
        from ..backends import cpu

        return cpu
    if device.startswith("cuda"):
        from ..backends import cuda

        return cuda
    reason = f"there is no kernel for the device {device}"
    raise KernelUnavailableError(reason, is_unexpected=device.startswith("rocm"))


class KernelKey(NamedTuple):
    """What distinguishes the kernels of a plan. With no output dtype, the kernel only rescales."""

    value_dtype: str | None
    gradient_dtype: str | None
    grad_output: InputSpec = None
    scale: InputSpec = None
    wrt_index: int = LOGITS


class KernelCache[T: Tensor](dict[KernelKey, Kernel[T]]):
    def __init__(self, builder: LaunchArgumentBuilder[T]) -> None:
        self.builder, plan = builder, builder.plan
        dtypes = {each.dtype for each in plan.descriptions.values()}
        if unsupported := dtypes.difference(FLOAT_DTYPES, INTEGER_DTYPES):
            raise KernelUnavailableError(f"the kernels cannot read {min(unsupported)}")
        if any(each.device != plan.device for each in plan.descriptions.values()):
            raise KernelUnavailableError("an input is on a different device than the logits")
        with guard_compilation():
            self.backend = load_backend(plan.device)
            self.backend.check_support(plan.device, dtypes)

    def __missing__(self, key: KernelKey) -> Kernel[T]:
        with guard_compilation():
            spec = self._make_spec(key)
            kernel = self[key] = self.backend.make_kernel(self.builder.adapter, spec)
        return kernel

    def _make_spec(self, key: KernelKey) -> KernelSpec:
        builder, plan = self.builder, self.builder.plan
        factors = (*[key.grad_output] * plan.loss.output_count, key.scale)
        if key.value_dtype is None and key.gradient_dtype is None:
            inputs = (TensorSpec(plan.dtype), *factors)
            return KernelSpec(plan.device, None, plan.dtype, inputs, None, plan.dtype)
        return KernelSpec(
            plan.device, plan.signature, plan.precision, (*builder.input_specs, *factors),
            key.value_dtype, key.gradient_dtype, builder.label_storage, builder.has_label_values,
            key.wrt_index,
        )  # fmt: skip
