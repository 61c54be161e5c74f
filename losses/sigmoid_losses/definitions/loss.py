"""The record that defines a loss, and the registry of those records."""

import math
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from ..ir.lowering import UNROLLED_EXPONENTS

FLOAT_MAX = sys.float_info.max
# At this exponent every base that rounds below 1 has underflowed; a larger one only overflows.
MAX_EXPONENT = 2.0**60


class _AllValues:
    def __contains__(self, value: object) -> bool:
        return True


ALL_VALUES = _AllValues()


@dataclass(frozen=True, slots=True)
class Parameter:
    """An argument of a loss that is a scalar, or a tensor that broadcasts to the logits."""

    name: str
    default: float = math.nan
    low: float = -math.inf
    high: float = math.inf
    expected: str = "a number"  # the valid values, for error messages
    compiled_values: Container[float] = ()  # become constants; others are kernel arguments
    none_value: float | None = None  # what None means, if it is allowed
    accepts_tensor: bool = True

    @property
    def is_bounded(self) -> bool:
        return self.low > -math.inf

    def check_value(self, value: float) -> float:
        """Return the value to compute with, or raise ValueError if `value` is out of range."""
        if self.low <= value <= self.high or value == self.none_value:
            return value
        if not self.is_bounded:
            return math.nan  # always the same object, so that it works as a cache key
        if self.high == MAX_EXPONENT < value < math.inf:
            return MAX_EXPONENT
        raise ValueError(f"{self.name} is {value:g}; expected {self.expected}")


def make_fraction(
    name: str,
    default: float,
    compiled_values: Container[float] = (),
    none_value: float | None = None,
) -> Parameter:
    return Parameter(name, default, 0.0, 1.0, "a number in [0, 1]", compiled_values, none_value)


def make_nonnegative(name: str, default: float) -> Parameter:
    return Parameter(name, default, 0.0, FLOAT_MAX, "a finite number that is at least 0")


def make_exponent(name: str, default: float) -> Parameter:
    expected = "a finite number that is at least 0"
    return Parameter(name, default, 0.0, MAX_EXPONENT, expected, UNROLLED_EXPONENTS)


def make_flag(name: str) -> Parameter:
    return Parameter(name, 0.0, 0.0, 1.0, "True or False", ALL_VALUES, accepts_tensor=False)


# The inputs of a call are the logits, the labels, these, and the loss's own parameters.
COMMON_PARAMETERS = (
    Parameter("weight", 1.0, compiled_values=(1.0,), none_value=1.0),
    Parameter("pos_weight", 1.0, compiled_values=(1.0,), none_value=1.0),
    Parameter(
        "ignore_index", -100.0, compiled_values=ALL_VALUES, none_value=-100.0, accepts_tensor=False
    ),
    make_fraction("label_smoothing", 0.0, compiled_values=(0.0,), none_value=0.0),
)
LOGITS, LABELS, WEIGHT, POS_WEIGHT, IGNORE_INDEX, LABEL_SMOOTHING, FIRST_LOSS_PARAMETER = range(7)


@dataclass(frozen=True, eq=False)
class LossDefinition:
    """A loss, built-in or custom.

    Attributes:
        key: Identifies the loss in `DEFINITIONS`, and in compiled and traced graphs.
        formula: Maps the traced values `(x, y, pos_weight, *loss_parameters)` to one element's
            loss, or to a tuple of `output_count` values.
        has_labels: If false, the formula takes `x` alone.
        averages_rows: Whether the mean over the last axis precedes the reduction.
        output_count: Above 1, the row means of the outputs are stacked on a new first axis.
        is_asymptotically_linear: Whether the loss is known to be linear in a huge logit.
    """

    key: str
    formula: Callable[..., Any]
    loss_parameters: tuple[Parameter, ...] = ()
    has_labels: bool = True
    averages_rows: bool = False
    output_count: int = 1
    is_asymptotically_linear: bool = True
    parameters: tuple[Parameter, ...] = field(init=False)  # the inputs from WEIGHT on

    def __post_init__(self) -> None:
        parameters = (*COMMON_PARAMETERS, *self.loss_parameters) if self.has_labels else ()
        object.__setattr__(self, "parameters", parameters)


DEFINITIONS: dict[str, LossDefinition] = {}


def register_loss(definition: LossDefinition) -> LossDefinition:
    """Return the registered definition with this key, which is `definition` if the key is new."""
    return DEFINITIONS.setdefault(definition.key, definition)
