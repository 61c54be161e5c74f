"""Elementwise expression graphs.

Nodes are interned: structurally equal expressions are the same object, so a subexpression that a
value and its derivative share is computed once. `make_node` folds constants and applies algebraic
identities, so a weight of 1 or a label smoothing of 0 costs nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

type Operand = Expression | float


class Expression:
    """A graph node: an operation applied to operands, or a leaf.

    Attributes:
        operation: A key of `SCALAR_FUNCTIONS`, a back end's instruction, or the kind of a leaf.
        operands: Empty for a leaf.
        value: For a "constant" leaf, its value. For a "tensor", "scalar" or "complement" leaf (one
            minus a scalar), the index of the input.
    """

    __slots__ = ("operands", "operation", "value")

    def __init__(self, operation: str, operands: tuple[Expression, ...], value: float) -> None:
        self.operation, self.operands, self.value = operation, operands, value

    @property
    def constant(self) -> float | None:
        """The value of a constant leaf; None for any other node."""
        return self.value if self.operation == "constant" else None

    def __add__(self, other: Operand) -> Expression:
        return make_node("add", self, other)

    def __sub__(self, other: Operand) -> Expression:
        return make_node("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return make_node("subtract", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return make_node("multiply", self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return make_node("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return make_node("divide", other, self)

    def __pow__(self, other: Operand) -> Expression:
        return make_node("power", self, other)

    def __neg__(self) -> Expression:
        return make_node("negative", self)

    def __abs__(self) -> Expression:
        return make_node("abs", self)

    def __lt__(self, other: Operand) -> Expression:
        return make_node("less", self, other)

    def __le__(self, other: Operand) -> Expression:
        return make_node("less_equal", self, other)

    def __gt__(self, other: Operand) -> Expression:
        return make_node("less", other, self)

    def __ge__(self, other: Operand) -> Expression:
        return make_node("less_equal", other, self)

    def __and__(self, other: Expression) -> Expression:
        return make_node("and", self, other)

    def __or__(self, other: Expression) -> Expression:
        return make_node("or", self, other)

    def __invert__(self) -> Expression:
        return make_node("not", self)

    __radd__ = __add__
    __rmul__ = __mul__


_interned: dict[tuple[str, tuple[Expression, ...], str], Expression] = {}


def make_leaf(operation: str, value: float = 0) -> Expression:
    return _interned.setdefault((operation, (), repr(value)), Expression(operation, (), value))


def as_expression(value: Operand) -> Expression:
    # Adding 0.0 turns −0.0 into 0.0.
    return value if isinstance(value, Expression) else make_leaf("constant", float(value) + 0.0)


ZERO, ONE = as_expression(0.0), as_expression(1.0)
FALSE, TRUE = ZERO, ONE
TINY = make_leaf("tiny")  # the smallest normal number of the compute dtype

BOOLEAN_OPERATIONS = ("less", "less_equal", "equal", "and", "or", "not")

# The meaning of each operation, on NumPy scalars. The less usual ones are:
#   cross_entropy(x, a, b)         −a·log σ(x) − b·log σ(−x)
#   log_complement(x, complement)  log(1 − x), given an accurate 1 − x as `complement`
#   assume(x, low, high)           x, declared to be in that range
#   probability(x, complement)     x, declared to be in [0, 1], with an accurate 1 − x
SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
    "abs": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": lambda condition, a, b: a if condition else b,
    "relu": lambda x: np.maximum(x, 0.0),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0.0, -x)),
    "softplus": lambda x: np.logaddexp(0.0, x),
    "cross_entropy": lambda x, a, b: a * np.logaddexp(0.0, -x) + b * np.logaddexp(0.0, x),
    "log_complement": lambda x, complement: -np.log1p(x / complement),
    "detach": lambda x: x,
    "assume": lambda x, low, high: x,
    "probability": lambda x, complement: x,
}


def evaluate_scalars(operation: str, *operands: float) -> float:
    """Apply `operation` in float64, with IEEE results instead of Python's exceptions."""
    with np.errstate(all="ignore"):
        return float(SCALAR_FUNCTIONS[operation](*map(np.float64, operands)))


def make_node(operation: str, *arguments: Operand) -> Expression:
    """Return the interned, simplified node for `operation` applied to `arguments`."""
    operands = tuple(map(as_expression, arguments))
    if operation in SCALAR_FUNCTIONS and all(each.constant is not None for each in operands):
        return as_expression(evaluate_scalars(operation, *(each.value for each in operands)))
    simplified = _apply_identities(operation, *operands) or _hoist_negation(operation, *operands)
    if simplified is not None:
        return simplified
    return _interned.setdefault((operation, operands, ""), Expression(operation, operands, 0))


def _apply_identities(
    operation: str, a: Expression, b: Expression = ZERO, c: Expression = ZERO
) -> Expression | None:
    """A product with the constant 0 is 0 even if the other factor is NaN: the term is absent."""
    match operation, a.constant, b.constant:
        case ("add" | "or", 0.0, _) | ("multiply" | "and", 1.0, _) | ("where", 1.0, _):
            return b
        case ("add" | "subtract" | "or", _, 0.0) | (
            "multiply" | "divide" | "and" | "power",
            _,
            1.0,
        ):
            return a
        case ("multiply" | "divide" | "and", 0.0, _) | ("multiply" | "and", _, 0.0):
            return ZERO
        case ("or", 1.0, _) | ("or", _, 1.0) | ("power", _, 0.0):
            return ONE
        case ("subtract", 0.0, _) | ("multiply", -1.0, _):
            return -b
        case "multiply", _, -1.0:
            return -a
        case "subtract", 1.0, _ if b.operation == "scalar":
            return make_leaf("complement", b.value)  # 1 − α is computed in float64, then rounded
        case "where", _, _ if a is FALSE or b is c:
            return c
    return None


def _hoist_negation(
    operation: str, a: Expression, b: Expression = ZERO, c: Expression = ZERO
) -> Expression | None:
    """Move negations outward, so that they cancel and u·v and (−u)·v share one product."""
    (is_a_negated, u), (is_b_negated, v) = split_sign(a), split_sign(b)
    match operation, is_a_negated, is_b_negated:
        case "negative", True, _:
            return u
        case "abs", True, _:
            return abs(u)
        case "add", _, True:
            return a - v
        case "add", True, _:
            return b - u
        case "subtract", _, True:
            return a + v
        case "subtract", True, _:
            return -(u + b)
        case ("multiply" | "divide", True, _) | ("multiply" | "divide", _, True):
            result = make_node(operation, u, v)
            return result if is_a_negated == is_b_negated else -result
    return None


def split_sign(x: Expression) -> tuple[bool, Expression]:
    """Return (True, u) if `x` is −u, otherwise (False, x)."""
    return (True, x.operands[0]) if x.operation == "negative" else (False, x)
