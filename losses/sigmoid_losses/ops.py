"""The functions that loss formulas are written in.

Inside `define_loss` they record the formula. Given Torch or Paddle tensors they call that
framework's function, so an undecorated formula also runs eagerly, for debugging or comparison.

Example:
    >>> @define_loss
    ... def weighted_bce_loss(x, y, beta=2.0):
    ...     return ops.where(y > 0, beta, 1.0) * ops.bce_with_logits(x, y)
"""

import sys
from types import ModuleType
from typing import Any

from .ir.tracing import TracedValue, call_function

__all__ = [
    "abs", "bce_with_logits", "clamp", "detach", "exp", "expm1", "log", "log1p", "logsigmoid",
    "maximum", "minimum", "sigmoid", "softplus", "sqrt", "tanh", "where",
]  # fmt: skip

type Element = Any  # a traced value, a Torch or Paddle tensor, or a Python number


def _find_framework(*operands: Element) -> ModuleType | None:
    """Return `torch` or `paddle` if an operand is its tensor and none is being traced."""
    if not any(isinstance(each, TracedValue) for each in operands):
        for name in ("torch", "paddle"):
            framework = sys.modules.get(name)
            if framework is not None and any(_is_tensor(each, framework) for each in operands):
                return framework
    return None


def _is_tensor(value: Element, framework: ModuleType) -> bool:
    if framework.__name__ == "paddle" and isinstance(value, framework.pir.Value):
        return True
    return isinstance(value, framework.Tensor)


def _as_tensors(framework: ModuleType, *operands: Element) -> list[Element]:
    like = next(each for each in operands if _is_tensor(each, framework))
    return [
        each if _is_tensor(each, framework) else framework.full_like(like, each)
        for each in operands
    ]


def _apply_function(name: str, *operands: Element) -> Element:
    """Apply a function that has the same `name` in both frameworks."""
    if (framework := _find_framework(*operands)) is not None:
        return getattr(framework, name)(*_as_tensors(framework, *operands))
    return _record_function(name, *operands)


def _record_function(name: str, *operands: Element, **keywords: object) -> Element:
    """Trace the function `name`. If all operands are Python numbers, so is the result."""
    result = call_function(name, *operands, **keywords)
    is_traced = any(isinstance(each, TracedValue) for each in operands)
    return result if is_traced else result.expression.value


def sigmoid(x: Element) -> Element:
    """σ(x) = 1 / (1 + e⁻ˣ)."""
    return _apply_function("sigmoid", x)


def logsigmoid(x: Element) -> Element:
    """log σ(x)."""
    if (framework := _find_framework(x)) is None:
        return _record_function("logsigmoid", x)
    functional = framework.nn.functional
    return functional.logsigmoid(x) if framework.__name__ == "torch" else functional.log_sigmoid(x)


def softplus(x: Element) -> Element:
    """log(1 + eˣ)."""
    framework = _find_framework(x)
    return framework.nn.functional.softplus(x) if framework else _record_function("softplus", x)


def bce_with_logits(x: Element, y: Element) -> Element:
    """−y·log σ(x) − (1−y)·log σ(−x), for a logit `x` and a target `y`."""
    if (framework := _find_framework(x, y)) is None:
        return _record_function("binary_cross_entropy_with_logits", x, y, reduction="none")
    x, y = _as_tensors(framework, x, y)
    y = (y if y.shape == x.shape else y.expand(x.shape)).to(x.dtype)
    return framework.nn.functional.binary_cross_entropy_with_logits(x, y, reduction="none")


def exp(x: Element) -> Element:
    """eˣ."""
    return _apply_function("exp", x)


def expm1(x: Element) -> Element:
    """eˣ − 1, accurate near x = 0."""
    return _apply_function("expm1", x)


def log(x: Element) -> Element:
    """The natural logarithm: −inf at 0, and NaN below 0."""
    return _apply_function("log", x)


def log1p(x: Element) -> Element:
    """log(1 + x), accurate near x = 0."""
    return _apply_function("log1p", x)


def sqrt(x: Element) -> Element:
    """√x. In a defined loss its gradient at 0 is 0, not infinity."""
    return _apply_function("sqrt", x)


def tanh(x: Element) -> Element:
    """The hyperbolic tangent."""
    return _apply_function("tanh", x)


def abs(x: Element) -> Element:
    """|x|. Its gradient at 0 is 0."""
    return _apply_function("abs", x)


def minimum(a: Element, b: Element) -> Element:
    """The smaller of `a` and `b`, or NaN if either is. A tie splits the gradient evenly."""
    return _apply_function("minimum", a, b)


def maximum(a: Element, b: Element) -> Element:
    """The larger of `a` and `b`, or NaN if either is. A tie splits the gradient evenly."""
    return _apply_function("maximum", a, b)


def clamp(x: Element, min: Element = None, max: Element = None) -> Element:
    """`x` limited to [min, max]. Either limit may be None."""
    if (framework := _find_framework(x)) is None:
        return _record_function("clamp", x, min, max)
    return framework.clip(x, min, max)


def where(condition: Element, a: Element, b: Element) -> Element:
    """`a` where `condition` is true or nonzero, otherwise `b`.

    In a defined loss, a NaN or infinity in the other branch does not reach the gradient.
    """
    if (framework := _find_framework(condition)) is not None:
        return framework.where(
            condition if condition.dtype == framework.bool else condition != 0, a, b
        )
    if isinstance(condition, TracedValue):
        return call_function("where", condition, a, b)
    return a if condition else b


def detach(x: Element) -> Element:
    """`x`, treated as a constant by differentiation."""
    return x.detach() if _find_framework(x) else _record_function("detach", x)
