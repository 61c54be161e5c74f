"""The entry point of every public function: choose what runs a request.

An eager call is one autograd node (`eager.py`), and a call under torch.compile is an operator
(`custom_ops.py`). Export, tracing and torch.func get Torch's own operations.
"""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..definitions.custom import CustomFormula, get_dynamic_arguments
from ..definitions.loss import DEFINITIONS, LABELS, LOGITS, WEIGHT
from ..definitions.signature import LabelEncoding
from ..labels import Indices
from ..runtime.linear_head import LinearLogits
from ..runtime.request import Request
from . import custom_ops as custom_ops  # registers the operators
from . import tiling
from .eager import run_eager
from .memory import is_concrete
from .unwrapping import unwrap_and_run


def evaluate_request(request: Request) -> Tensor:
    logits = request.arguments[LOGITS]
    labels = request.arguments[LABELS] if request.loss.has_labels else logits
    if isinstance(labels, Indices):
        request, labels = request.unpack_indices(labels), labels.indices
    if torch.compiler.is_compiling():
        from . import compiling  # loads Dynamo

        return compiling.trace_request(request, _run_with_overrides)
    if type(logits) is Tensor and type(labels) is Tensor:
        if logits.layout is labels.layout is torch.strided and not (
            logits.is_nested or labels.is_nested
        ):
            return run_eager(request)
    elif type(logits) is LinearLogits:
        return _evaluate_linear_head(request)
    return _run_with_overrides(request)


def evaluate_formula(
    formula: CustomFormula, kinds: tuple[object, ...], common_arguments: Sequence[Any],
    parameters: Sequence[Any], reduction: str, backend: str,
) -> Tensor:  # fmt: skip
    """Evaluate a defined loss. `common_arguments` are the inputs before its own `parameters`."""
    if torch.compiler.is_compiling():
        from . import compiling  # loads Dynamo

        loss = compiling.trace_definition(formula, kinds, parameters)
    else:
        loss = formula.get_definition(kinds, parameters, formula.get_captured_scalars())
    return evaluate_request(
        Request(
            loss, (*common_arguments, *get_dynamic_arguments(loss, parameters)), reduction, backend
        )
    )


def _evaluate_linear_head(request: Request) -> Tensor:
    operands, labels = (
        [each for each in request.arguments[LOGITS] if each is not None],
        request.labels,
    )
    if (
        all(type(each) in (Tensor, torch.nn.Parameter) for each in operands)
        and tiling.can_tile(request)
        and type(labels) is Tensor
        and all(is_concrete(each) for each in operands)
    ):
        return _call_without_dynamo(tiling.run_tiled, tiling.run_eager_head, request)
    return evaluate_request(tiling.materialize_logits(request))


def _run_with_overrides(request: Request) -> Tensor:
    options = (request.loss.key, request.encoding, request.reduction, request.backend)
    return sigmoid_loss(*options, *request.arguments, class_dim=request.class_dim)


def sigmoid_loss(
    key: str,
    encoding: LabelEncoding,
    reduction: str,
    backend: str,
    *arguments: object,
    class_dim: int = -1,
) -> Tensor:
    """The function that `__torch_function__` receives. Pickled torch.fx graphs refer to it."""
    if any(type(each) is not Tensor and has_torch_function((each,)) for each in arguments[:WEIGHT]):
        value: Tensor = handle_torch_function(
            sigmoid_loss,
            arguments,
            key,
            encoding,
            reduction,
            backend,
            *arguments,
            class_dim=class_dim,
        )
        return value
    request = Request(DEFINITIONS[key], arguments, reduction, backend, encoding, class_dim)
    return _call_without_dynamo(unwrap_and_run, run_eager, request)


def _call_without_dynamo(function: Callable[..., Tensor], *arguments: object) -> Tensor:
    """Where Dynamo gives up on a frame, as it does on sparse labels, it traces the frames below."""
    if "torch._dynamo" not in sys.modules:
        return function(*arguments)
    from . import dynamo

    value: Tensor = dynamo.call_untraced(function, *arguments)
    return value


def make_fx_leaf[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Make `function` a leaf for torch.fx, because its Python code depends on shapes."""

    @wraps(function)
    def dispatch_function(*arguments: P.args, **keywords: P.kwargs) -> Tensor:
        proxies = [
            each for each in (*arguments, *keywords.values()) if isinstance(each, torch.fx.Proxy)
        ]
        if not proxies:
            return function(*arguments, **keywords)
        value: Tensor = handle_torch_function(dispatch_function, proxies, *arguments, **keywords)
        return value

    return dispatch_function
