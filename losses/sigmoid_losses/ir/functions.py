"""The elementwise functions that a traced value supports, with Torch's names and semantics."""

from collections.abc import Callable

from .expression import (
    BOOLEAN_OPERATIONS,
    ONE,
    ZERO,
    Expression,
    make_leaf,
    make_node,
)
from .primitives import clamp, detach, equal, log, relu, softplus, where

type Function = Callable[..., Expression]

LOGITS_LEAF = make_leaf("tensor", 0)


def as_number(x: Expression) -> Expression:
    return where(x, 1.0, 0.0) if x.operation in BOOLEAN_OPERATIONS else x


def as_condition(x: Expression) -> Expression:
    """Bool tensors are loaded as 0 and 1, so any nonzero number counts as true."""
    return x if x.operation in BOOLEAN_OPERATIONS else ~equal(x, 0.0)


def detach_number(x: Expression) -> Expression:
    """Detach `x` unless it is a comparison, which has no gradient and must stay a condition."""
    return detach(x) if as_number(x) is x else x


def _add_operands(input: Expression, other: Expression, alpha: Expression = ONE) -> Expression:
    """As in Torch, the sum of two comparisons is their logical OR."""
    if input.operation in BOOLEAN_OPERATIONS and other.operation in BOOLEAN_OPERATIONS:
        return input | other
    return as_number(input) + alpha * as_number(other)


def _multiply_operands(a: Expression, b: Expression) -> Expression:
    """A product with a comparison is a selection, so that a masked infinity is not NaN."""
    mask, other = (a, b) if a.operation in BOOLEAN_OPERATIONS else (b, a)
    return where(mask, as_number(other), 0.0) if mask.operation in BOOLEAN_OPERATIONS else a * b


def maximum(a: Expression, b: Expression) -> Expression:
    """At a tie each operand gets half of the gradient."""
    return where(a < b, b, where(b < a, a, 0.5 * a + 0.5 * b))


def minimum(a: Expression, b: Expression) -> Expression:
    return where(b < a, b, where(a < b, a, 0.5 * a + 0.5 * b))


def _is_logit(x: Expression) -> bool:
    """Whether `x` is the logit, possibly negated or scaled, as by a temperature."""
    if x.operation in ("negative", "multiply", "divide"):
        return any(map(_is_logit, x.operands[: 1 if x.operation == "divide" else 2]))
    return x is LOGITS_LEAF


# max(x, 0) − x·y + log1p(exp(−|x|)) is smooth at x = 0, but only a slope of ½ for its first term
# gives the correct gradient there. So a logit that is limited at 0 is treated as in `maximum`.


def _apply_relu(input: Expression, inplace: Expression = ZERO) -> Expression:
    if inplace is not ZERO:
        raise TypeError("relu(inplace=True) is not supported in a loss formula")
    return maximum(input, ZERO) if _is_logit(input) else relu(input)


def _apply_clamp(
    input: Expression, min: Expression | None = None, max: Expression | None = None
) -> Expression:
    if _is_logit(input) and min is ZERO:
        return clamp(maximum(input, ZERO), None, max)
    if _is_logit(input) and max is ZERO:
        return minimum(clamp(input, min, None), ZERO)
    return clamp(input, min, max)


def _apply_softplus(
    input: Expression, beta: Expression = ONE, threshold: Expression | None = None
) -> Expression:
    """`threshold` only avoids an overflow in Torch, which cannot occur here."""
    return softplus(beta * input) / beta


def _check_unreduced(reduction: object, size_average: object, reduce: object) -> None:
    if reduce is not ZERO and (
        reduction != "none" or size_average is not None or reduce is not None
    ):
        raise TypeError(
            f"a loss formula computes one element's loss, but it passes reduction={reduction!r}; "
            "pass reduction='none'"
        )


def _compute_bce_with_logits(
    input: Expression, target: Expression, weight: Expression | None = None,
    size_average: object = None, reduce: object = None, reduction: object = "mean",
    pos_weight: Expression | None = None,
) -> Expression:  # fmt: skip
    _check_unreduced(reduction, size_average, reduce)
    positive = (pos_weight or ONE) * target
    return (weight or ONE) * make_node("cross_entropy", input, positive, 1.0 - target)


def _compute_bce(
    input: Expression, target: Expression, weight: Expression | None = None,
    size_average: object = None, reduce: object = None, reduction: object = "mean",
) -> Expression:  # fmt: skip
    _check_unreduced(reduction, size_average, reduce)
    total = _compute_xlogy(target, input) + _compute_xlogy(1.0 - target, 1.0 - input)
    return -(weight or ONE) * total


def _compute_xlogy(input: Expression, other: Expression) -> Expression:
    return where(equal(input, 0.0), 0.0, input * log(other))


def _make_constructor(operation: str) -> Function:
    def apply_operation(*operands: Expression, **options: object) -> Expression:
        if options:
            raise TypeError(f"{operation}() takes no keyword {min(options)!r} in a loss formula")
        return make_node(operation, *operands)

    return apply_operation


_SAME_NAME = ("abs", "exp", "expm1", "log", "log1p", "tanh", "sigmoid")

# Functions whose operands are numbers: a comparison that is passed to one becomes 0 or 1.
NUMERIC_FUNCTIONS: dict[str, Function] = {
    **{name: _make_constructor(name) for name in _SAME_NAME},
    "sub": _make_constructor("subtract"),
    "div": _make_constructor("divide"),
    "neg": _make_constructor("negative"),
    "pow": lambda input, exponent: input**exponent,
    "lt": lambda input, other: input < other,
    "le": lambda input, other: input <= other,
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input >= other,
    "eq": equal,
    "ne": lambda input, other: ~equal(input, other),
    "sqrt": lambda input: input**0.5,
    "rsqrt": lambda input: input**-0.5,
    "square": lambda input: input**2.0,
    "reciprocal": lambda input: 1.0 / input,
    "sign": lambda input: where(input < 0.0, -1.0, where(input > 0.0, 1.0, 0.0)),
    "lerp": lambda input, end, weight: (1.0 - weight) * input + weight * end,
    "xlogy": _compute_xlogy,
    "logsigmoid": lambda input: -softplus(-input),
    "softplus": _apply_softplus,
    "relu": _apply_relu,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _apply_clamp,
    "clamp_min": lambda input, min: _apply_clamp(input, min, None),
    "clamp_max": lambda input, max: _apply_clamp(input, None, max),
    "zeros_like": lambda input, **_: ZERO,
    "ones_like": lambda input, **_: ONE,
    "full_like": lambda input, fill_value, **_: fill_value,
    "binary_cross_entropy_with_logits": _compute_bce_with_logits,
    "binary_cross_entropy": _compute_bce,
}
# Functions that convert their operands themselves.
LOGICAL_FUNCTIONS: dict[str, Function] = {
    "add": _add_operands,
    "mul": _multiply_operands,
    "logical_and": lambda input, other: as_condition(input) & as_condition(other),
    "logical_or": lambda input, other: as_condition(input) | as_condition(other),
    "logical_not": lambda input: ~as_condition(input),
    "where": lambda condition, input, other: where(
        as_condition(condition), as_number(input), as_number(other)
    ),
    "masked_fill": lambda input, mask, value: where(as_condition(mask), value, as_number(input)),
    "bool": as_condition,
    "detach": detach_number,
    "clone": lambda input: input,
    "float": as_number,
}
ALIASES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "max": "maximum",
    "min": "minimum",
    "log_sigmoid": "logsigmoid",
    "special_expit": "sigmoid",
    "double": "float",
    "contiguous": "clone",
}
