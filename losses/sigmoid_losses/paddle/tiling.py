"""Run a call on `LinearLogits` tile by tile, as a node of Paddle's autograd graph."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

from ..definitions.loss import LABELS, LOGITS
from ..dtypes import FLOAT_DTYPES
from ..runtime import linear_head
from ..runtime.linear_head import HeadResult, LinearHead, LinearLogits
from ..runtime.plan import Call
from ..runtime.request import Request
from . import adapter, matrices, operations
from .hooks import BackwardNode


def materialize_logits(request: Request) -> Request:
    logits = matrices.compute_linear(*request.arguments[LOGITS])
    return request.replace_arguments((logits, *request.arguments[LABELS:]))


def find_tile_dtype(request: Request) -> str | None:
    """Return the dtype that `linear` would produce, or None if the request should not be tiled.

    Tiling gives no gradient to the labels or to the loss's parameters.
    """
    logits, *others = request.arguments
    operands = [each for each in logits if each is not None]
    if (
        not all(isinstance(each, Tensor) and each.is_dense() for each in operands)
        or not linear_head.should_tile(
            request, matrices.CLASS_AXIS, logits.input.place.is_cpu_place()
        )
        or any(adapter.is_tensor(each) and adapter.needs_gradient(each) for each in others)
    ):
        return None
    if operations.is_amp_on():  # the AMP lists decide, so one element is computed to see
        with paddle.no_grad():
            dtypes = {paddle.matmul(logits.input.flatten()[:1], logits.weight.flatten()[:1]).dtype}
    else:
        dtypes = {each.dtype for each in operands}
    name: str = dtypes.pop().name.lower()
    return name if not dtypes and name in FLOAT_DTYPES else None


class _HeadNode(BackwardNode):
    __slots__ = ("dtypes", "has_bias", "needs_gradients", "plan", "scalars")

    def __init__(
        self, logits: LinearLogits, call: Call[Tensor], result: HeadResult[Tensor]
    ) -> None:
        self.plan, self.scalars, self.has_bias = call.plan, call.scalars, logits.bias is not None
        self.needs_gradients = [each is not None for each in result.gradients]
        self.dtypes = [each is not None and each.dtype.name.lower() for each in logits]
        super().__init__([*logits[: 2 + self.has_bias], *call.tensors], result)

    def finalize_gradients(
        self, precomputed: HeadResult[Tensor], grad_output: Tensor
    ) -> list[Tensor]:
        with paddle.no_grad(), operations.disable_amp():
            factor = operations.ELEMENTWISE["multiply"](grad_output, precomputed.factor)
            is_unit = adapter.can_read(factor) and factor.item() == 1
            return [
                operations.cast_tensor(
                    gradient if is_unit else gradient.multiply_(factor.astype(gradient.dtype)),
                    str(dtype),
                )
                for gradient, dtype in zip(precomputed.gradients, self.dtypes, strict=True)
                if gradient is not None
            ]

    def compute_gradients(
        self, tensors: list[Tensor], precomputed: Any, grad_output: Tensor, create_graph: bool
    ) -> list[Tensor]:
        logits = LinearLogits(tensors[0], tensors[1], tensors[2] if self.has_bias else None)
        with operations.disable_amp():
            head = LinearHead(
                matrices, logits, Call(self.plan, tensors[2 + self.has_bias :], self.scalars), False
            )
            if not create_graph:
                return self.finalize_gradients(head.run_tiles(self.needs_gradients), grad_output)
            gradients = head.compute_differentiable_gradients(grad_output, self.needs_gradients)
        return [each for each in gradients if each is not None]


def run_head(logits: LinearLogits, call: Call[Tensor]) -> Tensor:
    """AMP must be off. `call` is that of the loss on placeholder logits."""
    needs_gradients = [each is not None and adapter.needs_gradient(each) for each in logits]
    was_enabled = paddle.is_grad_enabled()
    core._set_has_grad(False)
    try:
        result = LinearHead(matrices, logits, call, True).run_tiles(needs_gradients)
        if not any(needs_gradients):
            return result.value
        node = _HeadNode(logits, call, result)
    finally:
        core._set_has_grad(was_enabled)
    return node.connect_inputs(
        [each for each, is_needed in zip(logits, needs_gradients, strict=True) if is_needed],
        result.value,
    )
