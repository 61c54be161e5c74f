"""The values that a formula receives while it is traced. They record an expression graph.

Whatever cannot be recorded raises a TypeError, so that no formula is traced incorrectly.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from .expression import Expression, as_expression
from .functions import ALIASES, LOGICAL_FUNCTIONS, NUMERIC_FUNCTIONS, as_number, detach_number

type Value = TracedValue | float

REDUCTIONS = ("sum", "mean", "max", "min", "amax", "amin", "prod", "norm", "any", "all", "softmax")
FUNCTIONS_WITH_OPTIONS = ("clamp", "binary_cross_entropy", "softplus")  # which take None or strings


def _list_loaded_frameworks() -> list[ModuleType]:
    return [module for name in ("torch", "paddle") if (module := sys.modules.get(name))]


@contextmanager
def enable_gradients() -> Iterator[None]:
    """Trace inside this context, so that only the formula's own `no_grad` blocks detach."""
    with ExitStack() as stack:
        for framework in _list_loaded_frameworks():
            stack.enter_context(framework.enable_grad())
        yield


def get_expression(value: object) -> Expression:
    """Return the graph node of a traced value or a real number."""
    if isinstance(value, TracedValue):
        return value.expression
    if isinstance(value, Real | np.bool_):
        return as_expression(float(value))
    if hasattr(value, "shape"):
        raise TypeError(
            f"a loss formula cannot capture or create a tensor (got shape {tuple(value.shape)}); "
            "pass the tensor as an argument of the loss, or use a Python number"
        )
    raise TypeError(f"expected a traced value or a number in a loss formula, got {value!r}")


def call_function(name: str, *arguments: object, **keywords: object) -> TracedValue:
    """Record the function that Torch calls `name`."""
    if name in REDUCTIONS and not (name in ALIASES and len(arguments) == 2 and _is_pair(arguments)):
        raise TypeError(
            f"{name}() reduces over elements, but a loss formula computes the loss of one element; "
            "pass `reduction` to the loss instead"
        )
    name = ALIASES.get(name, name)
    function = NUMERIC_FUNCTIONS.get(name) or LOGICAL_FUNCTIONS.get(name)
    if function is None:
        supported = ", ".join(sorted([*NUMERIC_FUNCTIONS, *LOGICAL_FUNCTIONS]))
        raise TypeError(f"{name}() is not supported in a loss formula; supported: {supported}")

    def convert_argument(value: object) -> object:
        if (value is None or isinstance(value, str)) and name.startswith(FUNCTIONS_WITH_OPTIONS):
            return value
        return (
            as_number(get_expression(value)) if name in NUMERIC_FUNCTIONS else get_expression(value)
        )

    keywords = {key: value for key, value in keywords.items() if key not in ("dtype", "device")}
    converted = {key: convert_argument(value) for key, value in keywords.items()}
    result = function(*map(convert_argument, arguments), **converted)
    is_recording = all(framework.is_grad_enabled() for framework in _list_loaded_frameworks())
    return TracedValue(result if is_recording else detach_number(result))


def _is_pair(arguments: Sequence[object]) -> bool:
    """`torch.max(a, b)` is elementwise, but `torch.max(a, 1)` reduces over axis 1."""
    return not isinstance(arguments[1], int)


def _make_operator(name: str, *, is_reflected: bool = False) -> Callable[..., TracedValue]:
    return lambda *operands: call_function(name, *(operands[::-1] if is_reflected else operands))


def _make_inplace_operator(name: str) -> Callable[..., TracedValue]:
    def update_value(self: TracedValue, *arguments: object, **keywords: object) -> TracedValue:
        self.expression = call_function(name, self, *arguments, **keywords).expression
        return self

    return update_value


class _OpaqueAttribute:
    """The shape, dtype or device of a traced value: it can be passed on, but not inspected."""

    def __eq__(self, other: object) -> bool:
        return True if other is self else self._raise_error()

    def _raise_error(self, *_: object) -> NoReturn:
        raise TypeError(
            "a loss formula cannot depend on the shape, dtype or other metadata of its inputs"
        )

    __getitem__ = __len__ = __iter__ = __bool__ = _raise_error
    __hash__ = object.__hash__


class TracedValue:
    """One element of a tensor, or a scalar parameter, inside a formula that is being traced.

    It supports arithmetic, comparisons, the usual elementwise tensor methods and, through
    `__torch_function__`, Torch's elementwise functions.
    """

    __slots__ = ("expression",)
    __array_ufunc__ = None  # NumPy scalars defer to the reflected operators
    __hash__ = None  # type: ignore[assignment]
    shape = dtype = device = ndim = requires_grad = is_cuda = _OpaqueAttribute()

    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    __add__, __radd__ = _make_operator("add"), _make_operator("add", is_reflected=True)
    __sub__, __rsub__ = _make_operator("sub"), _make_operator("sub", is_reflected=True)
    __mul__, __rmul__ = _make_operator("mul"), _make_operator("mul", is_reflected=True)
    __truediv__, __rtruediv__ = _make_operator("div"), _make_operator("div", is_reflected=True)
    __pow__, __rpow__ = _make_operator("pow"), _make_operator("pow", is_reflected=True)
    __iadd__, __isub__ = _make_inplace_operator("add"), _make_inplace_operator("sub")
    __imul__, __itruediv__ = _make_inplace_operator("mul"), _make_inplace_operator("div")
    __ipow__ = _make_inplace_operator("pow")
    __neg__, __abs__, __pos__ = (
        _make_operator("neg"),
        _make_operator("abs"),
        _make_operator("clone"),
    )
    __lt__, __le__ = _make_operator("lt"), _make_operator("le")
    __gt__, __ge__ = _make_operator("gt"), _make_operator("ge")
    __eq__, __ne__ = _make_operator("eq"), _make_operator("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _make_operator("logical_and")
    __or__ = __ror__ = _make_operator("logical_or")
    __invert__ = _make_operator("logical_not")

    def __bool__(self) -> bool:
        if self.expression.constant is None:
            raise TypeError(
                "a loss formula cannot use an element in `if`, `and`, `or`, `max` or `min`; "
                "use ops.where(condition, a, b), `&`, `|`, ops.maximum or ops.minimum"
            )
        return self.expression.constant != 0

    def __float__(self) -> float:
        raise TypeError(
            "a loss formula cannot convert an element to a Python number or an array; "
            "use sigmoid_losses.ops instead of math or NumPy"
        )

    def __array__(self, *_: object, **__: object) -> float:
        return float(self)

    def __getitem__(self, *_: object) -> NoReturn:
        raise TypeError("a loss formula cannot index an element; use ops.where(mask, a, b)")

    __setitem__ = __getitem__

    def __getattr__(self, name: str) -> Callable[..., TracedValue]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith("_"):
            return partial(_make_inplace_operator(name[:-1]), self)
        return partial(call_function, name, self)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, arguments: Sequence[object] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> TracedValue:  # fmt: skip
        return call_function(function.__name__.strip("_"), *arguments, **(keywords or {}))

    # Methods whose arguments differ from those of the function with the same name.

    def where(self, condition: Value, other: Value) -> TracedValue:
        return call_function("where", condition, self, other)

    @property
    def data(self) -> TracedValue:
        return call_function("detach", self)

    def size(self, *axis: int) -> _OpaqueAttribute:
        return self.shape[axis] if axis else self.shape

    def to(self, *targets: object, **keywords: object) -> TracedValue:
        """Formulas are evaluated in float32 or float64, so a cast to a float dtype does nothing."""
        names = " ".join(str(each) for each in (*targets, *keywords.values())).lower()
        if "int" in names:
            raise TypeError("a loss formula cannot cast to an integer dtype; use ops.where")
        return call_function("bool" if "bool" in names else "float", self)

    type = type_as = astype = cast = to

    def __repr__(self) -> str:
        return f"TracedValue({self.expression.operation})"
