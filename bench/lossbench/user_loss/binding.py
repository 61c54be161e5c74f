"""Inspect a user's function, instance or class, and bind it to a `Call`."""

import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from sigmoid_losses import DefinedLoss

from ..errors import UsageError
from ..results.user import SourceExcerpt, SourceLocation
from ..spec.calls import Call, OutputReduction
from . import source
from .adapters import LossAdapter, Tensor, TensorFunction

# From 3.14, annotations are evaluated on request, and may name a module that is not imported.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _get_signature = functools.partial(inspect.signature, annotation_format=Format.STRING)
else:
    _get_signature = inspect.signature

_COPY_NUMBERS = itertools.count()
_PLAIN_TYPES = (bool, int, float, str, type(None))


class Signature(NamedTuple):
    positional: tuple[str, ...]  # the call's positional parameters, in order
    call_parameters: tuple[str, ...]  # those and its keyword-only ones
    constructor_parameters: tuple[str, ...]
    required: tuple[str, ...]
    defaults: dict[str, Any]  # those that are None, scalars or strings
    has_var_positional: bool
    has_var_keyword: bool
    is_class: bool

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.call_parameters, *self.constructor_parameters)))


def get_entry_function(loss: Any) -> Any:
    """Return the function or method whose parameters are those of a call of `loss`."""
    if inspect.isroutine(loss) or isinstance(loss, functools.partial):
        return loss
    if hasattr(loss, "forward"):
        return loss.forward
    return loss if hasattr(loss, "__wrapped__") else loss.__call__


def inspect_signature(loss: Any) -> Signature:
    if not callable(loss):
        raise UsageError(f"it is a {type(loss).__name__}, not a function, a class or a module")
    entry, is_class = get_entry_function(loss), inspect.isclass(loss)
    static = inspect.getattr_static(loss, getattr(entry, "__name__", ""), entry)
    try:
        constructor = list(_get_signature(loss).parameters.values()) if is_class else []
        call = list(_get_signature(entry).parameters.values())
    except ValueError:  # a built-in function without a signature
        return Signature((), (), (), (), {}, True, True, False)
    call = call[is_class and inspect.isfunction(static) :]

    def list_named(parameters: list[inspect.Parameter]) -> dict[str, inspect.Parameter]:
        return {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}

    named = list_named(call) | list_named(constructor)
    defaults = {
        name: p.default.value if isinstance(p.default, Enum) else p.default
        for name, p in named.items()
    }
    return Signature(
        tuple(p.name for p in list_named(call).values() if p.kind is not p.KEYWORD_ONLY),
        tuple(list_named(call)),
        tuple(list_named(constructor)),
        tuple(name for name, p in named.items() if p.default is p.empty),
        {name: value for name, value in defaults.items() if type(value) in _PLAIN_TYPES},
        any(p.kind is p.VAR_POSITIONAL for p in call),
        any(p.kind is p.VAR_KEYWORD for p in (constructor if is_class else call)),
        is_class,
    )


def locate_source(loss: Any) -> tuple[SourceExcerpt | None, dict[str, SourceLocation]]:
    """Return the source of the entry function, and the location of each parameter."""
    entry = get_entry_function(loss)
    entry = getattr(entry, "func", entry)  # of a partial
    locations = source.locate_parameters(entry)
    if inspect.isclass(loss):
        locations |= source.locate_parameters(loss.__init__)
    definition = source.find_definition(entry)
    return definition and source.make_excerpt(*definition), locations


def split_arguments(signature: Signature, call: Call) -> tuple[list[str], list[str]]:
    """Return the names of the arguments for the constructor, and of those for the call."""
    if not signature.is_class:
        return [], list(call.arguments)
    call_only = {*signature.call_parameters} - {*signature.constructor_parameters}
    return (
        [name for name in call.arguments if name not in call_only],
        [name for name in call.arguments if name in call_only],
    )


def get_tensor_arguments(call: Call) -> dict[str, Any]:
    """Return the arguments that are passed as tensors, as arrays."""
    return {
        name: value if isinstance(value, np.ndarray) else np.array(value, "float64", ndmin=1)
        for name, value in call.arguments.items()
        if name in call.tensor_arguments or isinstance(value, np.ndarray)
    }


def get_tensor_dtype(array: Any, float_dtype: str) -> str:
    """Return `float_dtype` for a float array, and the array's own dtype otherwise."""
    return str(array.dtype.name) if array.dtype.kind in "biu" else float_dtype


def make_tensors(
    adapter: LossAdapter, values: Mapping[str, Any], dtype: str, device: str
) -> dict[str, Any]:
    """Convert the arrays among `values` to tensors."""
    return {
        name: adapter.to_tensor(value, get_tensor_dtype(value, dtype), device)
        if isinstance(value, np.ndarray)
        else value
        for name, value in values.items()
    }


def copy_function(function: Any) -> Any:
    """Return a copy for a compiler, which keeps guards and counts recompilations by code object."""
    # Code objects with one name compare equal, and Paddle would then run one loss for another.
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_COPY_NUMBERS)}")
    return types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )


def _reduce_output(output: Tensor, reduction: OutputReduction | None) -> Tensor:
    if reduction is None:
        return output
    method = getattr(output, reduction.removeprefix("class "))
    return method(-1) if reduction.startswith("class ") else method()


def is_defined_loss(loss: Any) -> bool:
    return isinstance(loss, DefinedLoss)


def _wrap_formula(loss: DefinedLoss, adapter: Any, is_compiled: bool) -> Callable[..., Tensor]:
    """Return the undecorated formula followed by a reduction, as users would write it."""
    formula = loss.formula
    fixed = {"reduction": "none"} if "reduction" in _get_signature(formula).parameters else {}

    def call_formula(x: Tensor, y: Tensor, reduction: str = "mean", **parameters: Any) -> Tensor:
        elements = formula(x, y, **parameters, **fixed)
        if reduction == "none":
            return elements
        return elements.mean() if reduction == "mean" else elements.sum()

    return adapter.compile_function(copy_function(call_formula)) if is_compiled else call_formula


def bind_loss(
    loss: Any, call: Call, adapter: LossAdapter, dtype: str, device: str
) -> TensorFunction:
    """Construct `loss` if it is a class, and return it as a function of its inputs."""
    values = {**call.arguments, **make_tensors(adapter, get_tensor_arguments(call), dtype, device)}
    constructor_names, call_names = split_arguments(inspect_signature(loss), call)
    if call.formula_mode:
        loss = _wrap_formula(loss, adapter, call.formula_mode == "compiled")
    if inspect.isclass(loss):
        loss = loss(**{name: values[name] for name in constructor_names})
    if device != "cpu" and hasattr(loss, "buffers"):
        loss.to("gpu" if hasattr(loss, "sublayers") else device)
    keywords = {name: values[name] for name in call_names}
    names = list(call.inputs)
    positional, named = names[: call.positional_count], names[call.positional_count :]

    def call_loss(inputs: Mapping[str, Any]) -> Tensor:
        output = loss(*(inputs[n] for n in positional), **{n: inputs[n] for n in named}, **keywords)
        if isinstance(output, dict) and len(output) == 1:
            (output,) = output.values()
        if not adapter.is_tensor(output):
            raise UsageError(
                f"it returned a {type(output).__name__}; expected a tensor, or a dict of one"
            )
        return _reduce_output(output, call.output_reduction)

    return call_loss
