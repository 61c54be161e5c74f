"""The part of a call that Dynamo traces: the choice between our operator and Torch's operations."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import symbolic_shapes

from ..definitions.custom import ArgumentKind, CustomFormula
from ..definitions.loss import DEFINITIONS, LOGITS, WEIGHT, LossDefinition, Parameter
from ..definitions.signature import LabelEncoding
from ..errors import KernelUnavailableError, check_fallback
from ..runtime import validation
from ..runtime.linear_head import LinearLogits
from ..runtime.plan import ABSENT
from ..runtime.request import Request
from . import dynamo
from .eager import run_decomposed
from .tiling import materialize_logits
from .unwrapping import unwrap_and_run

# AOTAutograd's disk cache does not cover the Python code behind an operator. As a constant
# argument, this makes it miss after an upgrade. A defined loss's key contains its own digest.
_SOURCE_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
LIBRARY_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCE_FILES)).hexdigest()[
    :20
]
CAN_DETECT_TRANSFORMS = hasattr(torch._C, "_are_functorch_transforms_active")


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _decompose_in_graph(
    library_digest: str, key: str, reduction: str, backend: str, encoding: LabelEncoding,
    class_dim: int, *arguments: object,
) -> Tensor:  # fmt: skip
    check_fallback(KernelUnavailableError("it is being exported or transformed"), backend)
    # These operations depend on an exponent's value, so here a symbolic scalar is a constant.
    arguments = tuple(
        float(v) if isinstance(v, (torch.SymFloat, torch.SymInt)) else v for v in arguments
    )
    return unwrap_and_run(
        run_decomposed,
        Request(DEFINITIONS[key], arguments, reduction, backend, encoding, class_dim),
    )


def _is_function_subclass(value: object) -> bool:
    """The compiler fails on such a subclass if it reaches an operator, or is saved as a view."""
    is_subclass = isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter)
    return is_subclass and not hasattr(value, "__tensor_flatten__")


def _can_use_operator(request: Request) -> bool:
    return (
        request.backend != "composed"
        and CAN_DETECT_TRANSFORMS
        and not torch.compiler.is_exporting()
        and torch.compiler.is_dynamo_compiling()
        and not torch._C._are_functorch_transforms_active()
    )


def trace_request(request: Request, run_untraced: Callable[[Request], Tensor]) -> Tensor:
    """Emit `request` into the graph, or at a graph break pass it to `run_untraced`."""
    logits, linear_weight, linear_bias = request.arguments[LOGITS], None, None
    if isinstance(logits, LinearLogits):
        are_plain = all(
            each is None or type(each) in (Tensor, torch.nn.Parameter) for each in logits
        )
        others = request.arguments[1:]
        if (
            are_plain
            and _can_use_operator(request)
            and not any(_is_function_subclass(each) for each in others)
        ):
            logits, linear_weight, linear_bias = logits
        else:
            request = materialize_logits(request)
            logits = request.arguments[LOGITS]
    arguments = [logits, *request.arguments[1:]]
    has_subclass = any(_is_function_subclass(each) for each in arguments)
    if has_subclass and torch.compiler.is_dynamo_compiling() and dynamo.can_break_graph():
        value: Tensor = dynamo.call_untraced(run_untraced, request)
        return value
    options = (
        request.loss.key,
        request.reduction,
        request.backend,
        request.encoding,
        request.class_dim,
    )
    if (
        has_subclass
        or not _can_use_operator(request)
        or not all(each is None or isinstance(each, (Tensor, int, float)) for each in arguments)
    ):
        request = request if linear_weight is None else materialize_logits(request)
        decomposed: Tensor = _decompose_in_graph(LIBRARY_DIGEST, *options, *request.arguments)
        return decomposed
    for index, parameter in enumerate(request.loss.parameters, WEIGHT):
        arguments[index] = _avoid_guard(parameter, arguments[index])
    tensors = [each if isinstance(each, Tensor) else None for each in arguments]
    scalars = [float(each) if isinstance(each, (int, float)) else ABSENT for each in arguments]
    result: Tensor = torch.ops.sigmoid_losses.loss(
        tensors, scalars, *options, linear_weight, linear_bias, LIBRARY_DIGEST
    )
    return result


def _avoid_guard(parameter: Parameter, value: object) -> object:
    """Pass a scalar that has changed as a tensor. As a scalar, each value would recompile."""
    if value is None:
        return validation.parse_scalar(parameter, None)
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        if not parameter.accepts_tensor:
            return symbolic_shapes.guard_scalar(value)
        if not symbolic_shapes.has_static_value(value):
            return torch.ones((), dtype=torch.float64, device="cpu") * value
    return value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_static_indices(formula: CustomFormula, kinds: Any, captured: Any) -> tuple[int, ...]:
    """Before the formula's first trace, every scalar may be static."""
    indices = formula.find_static_indices(tuple(kinds), tuple(captured))
    return (
        tuple(i for i, kind in enumerate(kinds) if kind is ArgumentKind.SCALAR)
        if indices is None
        else indices
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _get_definition(
    formula: CustomFormula, kinds: Any, scalars: Any, captured: Any
) -> LossDefinition:
    return formula.get_definition(tuple(kinds), scalars, tuple(captured))


def trace_definition(
    formula: CustomFormula, kinds: tuple[object, ...], parameters: Sequence[Any]
) -> LossDefinition:
    """Look up a custom loss at compile time, with guards only on the scalars that it depends on."""
    captured = tuple([_guard_scalar(each) for each in formula.get_captured_scalars()])
    indices = _find_static_indices(formula, kinds, captured)
    scalars = [
        _guard_scalar(value) if index in indices else None for index, value in enumerate(parameters)
    ]
    definition: LossDefinition = _get_definition(formula, kinds, scalars, captured)
    return definition


def _guard_scalar(value: Any) -> object:
    return symbolic_shapes.guard_scalar(value) if isinstance(value, (int, float)) else value
