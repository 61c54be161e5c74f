"""Attach a Python backward function to Paddle's autograd graph.

A `PyLayer` is not usable: `backward()` frees its context even with `retain_graph`, after which
`paddle.grad` crashes, and it discards what a hook on its output returns. So the nodes are those of
Paddle's own views, which copy nothing. A view of an input is given the loss's value as its data,
and a hook on that view replaces grad_output by the input's gradient.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, _C_ops
from paddle.base import core

from . import adapter

REQUIRED_ATTRIBUTES = (
    (Tensor, "_share_underline_tensor_to"),
    (Tensor, "_register_grad_hook"),
    (Tensor, "_is_initialized"),
    (Tensor, "_offset"),
    (Tensor, "_holder_size"),
    (_C_ops, "empty"),
    (_C_ops, "reshape"),
)


class _ContextProvider(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Only its context class is used: it exposes saved tensors to `recompute` and other hooks."""


_TOKEN = Tensor(np.zeros(1, "float32"), paddle.CPUPlace())
_Context: Any = getattr(_ContextProvider, "_backward_function", None)


def find_missing_api() -> str | None:
    names = [name for owner, name in REQUIRED_ATTRIBUTES if not hasattr(owner, name)]
    return "_backward_function" if _Context is None else names[0] if names else None


def _is_graph_retained() -> bool:
    """Read `retain_graph` from the Paddle frame that called the hook; there is no API for it."""
    caller = sys._getframe(2)
    if not caller.f_globals.get("__name__", "").startswith("paddle."):
        return True
    return bool(caller.f_locals.get("retain_graph", True))


class BackwardNode(ABC):
    """Saves tensors, and computes the gradients of some inputs. Create it with gradients disabled.

    Args:
        precomputed: Passed to the first call of `compute_gradients`, unless `recompute` frees it.
    """

    __slots__ = ("context", "gradients", "is_hook_on_input", "place", "strided_tensors", "versions")

    def __init__(self, tensors: Sequence[Tensor], precomputed: object) -> None:
        self.versions = [(id(tensor), tensor.inplace_version) for tensor in tensors]
        self.place = adapter.HAS_DEVICES and tensors[0].place
        # `recompute` restores a strided tensor with the wrong strides, so those are kept here.
        self.strided_tensors = [None if tensor.is_contiguous() else tensor for tensor in tensors]
        contiguous = [tensor for tensor in tensors if tensor.is_contiguous()]
        token = _TOKEN.detach()
        token.precomputed = precomputed
        self.context = _Context()
        self.context.save_for_backward(*contiguous, token)

    def finalize_gradients(self, precomputed: Any, grad_output: Tensor) -> list[Tensor] | None:
        """Return the gradients if `precomputed` suffices, so that no saved tensor is needed."""
        return None

    @abstractmethod
    def compute_gradients(
        self, tensors: list[Tensor], precomputed: Any, grad_output: Tensor, create_graph: bool
    ) -> list[Tensor]: ...

    def run_hook(self, grad_output: Tensor) -> Tensor:
        """Return the only input's gradient; or store several for `pop_gradient`, and return 0."""
        if self.context is None:
            raise RuntimeError("the loss's graph has been freed; pass retain_graph=True to keep it")
        *contiguous, token = self.context.saved_tensor()
        strided_tensors = self.strided_tensors
        # Autograd takes ownership of a gradient, so a second backward pass computes its own.
        precomputed = token.__dict__.pop("precomputed", None)
        if not _is_graph_retained():
            self.context, self.strided_tensors = None, []
        create_graph = not grad_output.is_leaf  # it has passed through a view, which left a node
        if adapter.HAS_DEVICES and not grad_output.place._equals(self.place):
            grad_output = adapter.move_tensor(grad_output, self.place)
        gradients = None
        if precomputed is not None and not create_graph:
            gradients = self.finalize_gradients(precomputed, grad_output)
        if gradients is None:
            tensors: list[Tensor] = [
                contiguous.pop(0) if each is None else each for each in strided_tensors
            ]
            for tensor, (identity, version) in zip(tensors, self.versions, strict=True):
                if id(tensor) == identity and tensor.inplace_version != version:
                    raise make_overwrite_error()
            was_enabled = paddle.is_grad_enabled()
            core._set_has_grad(was_enabled and create_graph)
            try:
                gradients = self.compute_gradients(tensors, precomputed, grad_output, create_graph)
            finally:
                core._set_has_grad(was_enabled)
        if self.is_hook_on_input:
            return gradients[0]
        self.gradients = gradients
        return _make_zero(grad_output)

    def pop_gradient(self, position: int) -> Tensor:
        gradient, self.gradients[position] = self.gradients[position], None
        return gradient

    def connect_inputs(self, inputs: Sequence[Tensor], value: Tensor) -> Tensor:
        """Return `value` as a function of `inputs`. AMP must be off: it would cast the views."""
        # Paddle casts a view's grad_output to the dtype that the view was created with.
        self.is_hook_on_input = len(inputs) == 1 and inputs[0].dtype == value.dtype
        if self.is_hook_on_input:
            hooked = _make_view_with_data(inputs[0], value)
        else:  # each view holds a zero, and their sum holds the value
            views = [_make_view_with_data(tensor, _make_zero(tensor)) for tensor in inputs]
            for position, view in enumerate(views):
                view._register_grad_hook(lambda _, position=position: self.pop_gradient(position))
            zeros = [view.astype("float32") for view in views]
            hooked = _make_view_with_data(sum(zeros[1:], zeros[0]).astype(value.dtype), value)
        hooked._register_grad_hook(self.run_hook)
        # The caller's hooks go on this second view, and so run before ours.
        return _C_ops.reshape(hooked, value.shape)


def make_overwrite_error() -> RuntimeError:
    return RuntimeError("an input of the loss was changed in place before the backward pass")


def _make_zero(like: Tensor) -> Tensor:
    return _C_ops.full([], 0.0, like.dtype, like.place)


def _make_view_with_data(tensor: Tensor, data: Tensor) -> Tensor:
    """Return a tensor that holds `data`, and whose gradient goes to `tensor` unchanged."""
    view = _C_ops.reshape(tensor, tensor.shape)
    data._share_underline_tensor_to(view)
    return view
