"""A known form: the formula, parameters and reduction that a user's loss was found to have.

On hard labels every form is a·q^γ₊·P for a positive and b·s^γ₋·(−log(1−s)) for a negative, with
s = max(p − clip, 0). The forms differ in how they join the two on soft labels.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .arrays import Array, Shape

DEFAULT_REDUCTION = (
    ""  # the key in `Form.divisors` of the reduction that a loss has when left to itself
)
# What a sum over all elements is divided by, given the shape and the labels.
DIVISORS: dict[str, Callable[[Shape, float], float]] = {
    "elements": lambda shape, _: float(_count_rows(shape) * shape[-1]),
    "nothing": lambda *_: 1.0,
    "rows": lambda shape, _: float(_count_rows(shape)),
    "classes": lambda shape, _: float(shape[-1]),
    "positives": lambda _, positives: max(positives, 1.0),
}


def _count_rows(shape: Shape) -> int:
    return math.prod(shape[:-1])


def compute_divisor(name: str, labels: Array) -> float:
    return DIVISORS[name](labels.shape, float(labels.sum()))


@dataclass(frozen=True)
class Form:
    name: str = "split"  # in oracle/forms.py
    positives: float = 1.0  # a
    negatives: float = 1.0  # b
    gamma_pos: float = 0.0
    gamma_neg: float = 0.0
    clip: float = 0.0
    pos_weight: float = 1.0  # the part of a that lies inside the cross-entropy
    detached: bool = False  # the focusing weight is a constant to the gradient
    floor: float = 0.0  # a probability is raised to this before its logarithm is taken
    epsilon: float = 0.0  # or has this added
    by_class: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # factors of a and of b
    soft: bool = True  # whether it holds on soft labels too
    divisors: Mapping[str, str] = field(default_factory=dict)  # by reduction, if not the usual

    @property
    def is_smooth_in_labels(self) -> bool:
        """Whether every way of writing it has the same gradient to the labels."""
        is_plain = self.soft and not self.detached and "positives" not in self.divisors.values()
        has_branch = "varifocal" in self.name or self.name in ("threshold", "mixed")
        return is_plain and not has_branch and self.gamma_pos == self.gamma_neg
