"""An eager call, fused or composed, as a node of Paddle's autograd graph.

`copy_` and `set_value` overwrite a tensor without incrementing its version. So the backward pass
does not trust the labels and weights that it reads: either the forward pass copies them, or the
backward pass checks that they still reproduce the gradient that the forward pass wrote.
"""

from collections.abc import Sequence

from paddle import Tensor
from paddle.base import core

from ..definitions.loss import LOGITS
from ..runtime import passes
from ..runtime.executor import ForwardResult, PrecomputedGradient
from ..runtime.plan import Call
from . import operations
from .hooks import BackwardNode, make_overwrite_error


class _LossNode(BackwardNode):
    __slots__ = ("plan", "scalars", "scale", "wrt_indices")

    def __init__(
        self, call: Call[Tensor], wrt_indices: Sequence[int], result: ForwardResult[Tensor]
    ) -> None:
        self.plan, self.scalars, self.wrt_indices, self.scale = (
            call.plan,
            call.scalars,
            wrt_indices,
            result.scale,
        )
        tensors = call.tensors
        if result.gradient is None or not result.gradient.executor.is_cpu:
            tensors = [_copy_if_constant(tensor) for tensor in tensors]
        super().__init__(tensors, result.gradient)

    def finalize_gradients(
        self, precomputed: PrecomputedGradient[Tensor], grad_output: Tensor
    ) -> list[Tensor] | None:
        if len(self.wrt_indices) > 1:
            return None
        gradient = precomputed.executor.finalize_gradient(precomputed, self.scale, grad_output)
        return None if gradient is None else [gradient]

    def compute_gradients(
        self,
        tensors: list[Tensor],
        precomputed: PrecomputedGradient[Tensor] | None,
        grad_output: Tensor,
        create_graph: bool,
    ) -> list[Tensor]:
        call = Call(self.plan, tensors, self.scalars)
        call.check_saved_tensors(grad_output)
        if (
            precomputed is not None
            and precomputed.executor.is_cpu
            and not precomputed.executor.matches_inputs(precomputed, call)
        ):
            return [self._rescale_precomputed(precomputed, grad_output, create_graph)]
        return passes.compute_gradients(
            call, self.scale, grad_output, self.wrt_indices, precomputed, None, create_graph, None
        )

    def _rescale_precomputed(
        self, precomputed: PrecomputedGradient[Tensor], grad_output: Tensor, create_graph: bool
    ) -> Tensor:
        """Return the gradient at the forward pass's inputs, which have since been overwritten."""
        written_factor = precomputed.grad_output * precomputed.scale
        if create_graph or len(self.wrt_indices) > 1 or grad_output.shape or not written_factor:
            raise make_overwrite_error()
        with operations.disable_amp():
            gradient = operations.cast_tensor(precomputed.tensor, self.plan.precision)
            factor = grad_output.item() * float(self.scale) / written_factor
            return operations.cast_tensor(
                gradient * operations.make_constant(factor, gradient), self.plan.dtype
            )


def _copy_if_constant(tensor: Tensor) -> Tensor:
    """Copy labels and weights, which callers refill. A tensor with a gradient is not copied."""
    return tensor.clone() if tensor.stop_gradient else tensor


def run_differentiable(
    call: Call[Tensor], wrt_indices: Sequence[int], inputs: Sequence[Tensor]
) -> Tensor:
    """`inputs` are the tensors of `call` that need a gradient, at input indices `wrt_indices`."""
    core._set_has_grad(False)
    try:
        result = passes.run_forward(call, wrt_indices[0] == LOGITS, None, True)
        node = _LossNode(call, wrt_indices, result)
    finally:
        core._set_has_grad(True)  # the hooks of `recompute` also leave it disabled
    return node.connect_inputs(inputs, result.value)
