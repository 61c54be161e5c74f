"""Interval analysis, which proves where a cheaper implementation of a function is valid."""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

from ..dtypes import SMALLEST_NORMAL
from .expression import Expression, evaluate_scalars

INCREASING_OPERATIONS = ("relu", "exp", "expm1", "log", "log1p", "sqrt", "sigmoid", "softplus")
TINY_BOUND = SMALLEST_NORMAL["float32"]  # the value that this analysis uses for the `TINY` leaf


class Range(NamedTuple):
    """A closed interval that contains every value of an expression other than NaN."""

    low: float = -math.inf
    high: float = math.inf

    def is_within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


def _make_hull(*values: float) -> Range:
    return Range() if any(map(math.isnan, values)) else Range(min(values), max(values))


@cache
def infer_range(node: Expression) -> Range:
    match node.operation, [infer_range(each) for each in node.operands]:
        case "constant", _:
            return _make_hull(node.value)
        case "tiny", _:
            return _make_hull(TINY_BOUND)
        case "assume", [_, low, high]:
            return Range(low.low, high.high)
        case "probability", _:
            return Range(0.0, 1.0)
        case "detach", [a]:
            return a
        case "where", [_, a, b]:
            return _make_hull(*a, *b)
        case "negative", [a]:
            return Range(-a.high, -a.low)
        case "abs", [a]:
            return Range(max(a.low, -a.high, 0.0), max(-a.low, a.high))
        case "add", [a, b]:
            return _make_hull(a.low + b.low, a.high + b.high)
        case "subtract", [a, b]:
            return _make_hull(a.low - b.high, a.high - b.low)
        case "multiply", [a, b]:
            return _make_hull(*(u * v if u and v else 0.0 for u, v in product(a, b)))
        case "divide", [a, b] if b.low > 0:
            return _make_hull(*(u / v for u, v in product(a, b)))
        case "power", [a, b] if a.low >= 0:
            return _make_hull(*(evaluate_scalars("power", u, v) for u, v in product(a, b)))
        case operation, [a] if operation in INCREASING_OPERATIONS:
            return _make_hull(*(evaluate_scalars(operation, end) for end in a))
    return Range()
