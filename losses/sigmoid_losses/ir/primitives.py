"""Constructors for the graph operations that have no Python operator."""

from .expression import Expression, Operand, make_node


def where(condition: Expression, if_true: Operand, if_false: Operand) -> Expression:
    return make_node("where", condition, if_true, if_false)


def equal(a: Operand, b: Operand) -> Expression:
    return make_node("equal", a, b)


def relu(x: Expression) -> Expression:
    return make_node("relu", x)


def exp(x: Expression) -> Expression:
    return make_node("exp", x)


def log(x: Expression) -> Expression:
    return make_node("log", x)


def log1p(x: Expression) -> Expression:
    return make_node("log1p", x)


def sigmoid(x: Expression) -> Expression:
    return make_node("sigmoid", x)


def softplus(x: Expression) -> Expression:
    """log(1 + eˣ), which is −log σ(−x)."""
    return make_node("softplus", x)


def detach(x: Expression) -> Expression:
    return make_node("detach", x)


def clamp(x: Expression, low: Operand | None, high: Operand | None) -> Expression:
    """Limit `x` to [low, high]. NaN stays NaN. At either limit the derivative is that of `x`."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def assume_range(x: Expression, low: float, high: float) -> Expression:
    """Return `x`, declared to be in [low, high] or NaN, so that lowering can use cheaper code."""
    return make_node("assume", x, low, high)


def make_probability(value: Expression, complement: Expression) -> Expression:
    """Return `value`, declared to be in [0, 1], for which `1 - value` means `complement`."""
    return make_node("probability", value, complement)


def are_complements(a: Expression, b: Expression) -> bool:
    """Whether `a + b` is 1 by construction."""
    if a.operation == b.operation == "probability":
        return a.operands == b.operands[::-1]
    if a.operation == b.operation == "assume":
        return are_complements(a.operands[0], b.operands[0])
    return b is 1.0 - a or a is 1.0 - b
