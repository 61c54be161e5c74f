"""Rewrites that turn a naively written formula into one that is accurate on saturated logits.

Each replaces a subtraction from 1, or a logarithm of a rounded probability, by an algebraically
equal expression without cancellation. docs/custom-losses.md lists them for users.
"""

from collections.abc import Sequence

from .expression import ONE, Expression, make_node, split_sign
from .primitives import (
    are_complements,
    assume_range,
    detach,
    log,
    log1p,
    make_probability,
    sigmoid,
    softplus,
    where,
)
from .traversal import Rules, evaluate_graph, rebuild_node, rewrite_graph


def stabilize_graph(outputs: Sequence[Expression]) -> tuple[Expression, ...]:
    return rewrite_graph(outputs, _RULES)


def _find_complement(x: Expression) -> Expression | None:
    """Return an expression for `1 - x` that does not cancel, or None if there is none."""
    match x.operation, x.operands:
        case "constant", _:
            return 1.0 - x
        case "sigmoid", (z,):
            return sigmoid(-z)
        case "exp", (z,):
            return -make_node("expm1", z)
        case "probability", (value, complement):
            return make_probability(complement, value)
        case "assume", (value, low, high):
            return assume_range(1.0 - value, 1.0 - high.value, 1.0 - low.value)
        case "subtract", (minuend, value) if minuend is ONE:
            return value
        case "where", (condition, a, b) if all(map(_find_complement, (a, b))):
            return where(condition, _rewrite_subtract(ONE, a), _rewrite_subtract(ONE, b))
        case "add", (left, right) if left.operation == right.operation == "multiply":
            # 1 − (w·a + (1−w)·b) = w·(1−a) + (1−w)·(1−b), as in 1 − p_t.
            for w, a in (left.operands, left.operands[::-1]):
                for not_w, b in (right.operands, right.operands[::-1]):
                    if are_complements(w, not_w):
                        return w * _rewrite_subtract(ONE, a) + not_w * _rewrite_subtract(ONE, b)
    return None


def _rewrite_subtract(a: Expression, b: Expression) -> Expression:
    if a is ONE:
        return _find_complement(b) or a - b
    if b is ONE:
        return -_rewrite_subtract(ONE, a)
    if (a.operation, b.operation) == ("probability", "sigmoid"):  # y − p = y·q − (1−y)·p
        return a * _rewrite_subtract(ONE, b) - _rewrite_subtract(ONE, a) * b
    if (a.operation, b.operation) == ("sigmoid", "probability"):
        return -_rewrite_subtract(b, a)
    return a - b


def _find_addend_of_one(x: Expression) -> Expression | None:
    """Return t if `x` is 1 + t."""
    if x.operation == "add" and ONE in x.operands:
        return x.operands[x.operands[0] is ONE]
    return -x.operands[1] if x.operation == "subtract" and x.operands[0] is ONE else None


def _rewrite_log(x: Expression) -> Expression:
    match x.operation, x.operands:
        case "sigmoid", (z,):
            return -softplus(-z)
        case "exp", (z,):
            return z
        case "where", (condition, a, b):
            return where(condition, _rewrite_log(a), _rewrite_log(b))
    addend = _find_addend_of_one(x)
    return log(x) if addend is None else _rewrite_log1p(addend)


def _rewrite_log1p(x: Expression) -> Expression:
    is_negated, magnitude = split_sign(x)
    if x.operation == "exp":
        return softplus(x.operands[0])
    if is_negated and magnitude.operation == "sigmoid":
        return -softplus(magnitude.operands[0])
    return log1p(x)


def _rewrite_divide(a: Expression, b: Expression) -> Expression:
    addend = _find_addend_of_one(b)
    if addend is None or addend.operation != "exp":
        return a / b
    (z,) = addend.operands
    return sigmoid(z) if a is addend else a * sigmoid(-z)


def _rewrite_power(base: Expression, exponent: Expression) -> Expression:
    is_even = exponent.constant is not None and exponent.value % 2 == 0
    return (base.operands[0] if is_even and base.operation == "abs" else base) ** exponent


def _push_detach(x: Expression) -> Expression:
    """Detach the tensor inputs of `x` instead of `x`, so that the other rules still match it."""

    def detach_inputs(node: Expression, operands: list[Expression]) -> Expression:
        if node.operation == "detach":
            return operands[0]
        return detach(node) if node.operation == "tensor" else rebuild_node(node, operands)

    return evaluate_graph([x], detach_inputs)[0]


_RULES: Rules = {
    "subtract": _rewrite_subtract,
    "log": _rewrite_log,
    "log1p": _rewrite_log1p,
    "divide": _rewrite_divide,
    "power": _rewrite_power,
    "detach": _push_detach,
}
