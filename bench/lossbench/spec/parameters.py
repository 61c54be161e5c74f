"""Declarations of a loss's parameters, and their values in one call."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

type Value = bool | float


@dataclass(frozen=True)
class Parameter:
    name: str  # the keyword, in every implementation
    symbol: str  # shown in reports and messages
    default: Value
    low: float = 0.0
    high: float = math.inf
    disabled_value: float | None = None  # an out-of-range value that disables the parameter
    is_exponent: bool = False  # amplifies rounding errors, so it enters the error bound
    is_divisor: bool = False  # the gradient may be divided by this value
    extra_test_values: tuple[Value, ...] = ()  # values that select another branch

    def accepts(self, value: Value) -> bool:
        return value == self.disabled_value or (
            math.isfinite(value) and self.low <= value <= self.high
        )


class Parameters(Mapping[str, Value]):
    """Values by name. It is immutable and hashable, so it can be an axis of a case."""

    def __init__(self, values: Mapping[str, Value] | None = None, /, **overrides: Value) -> None:
        self._values = {**(values or {}), **overrides}

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __or__(self, changes: Mapping[str, Value]) -> "Parameters":
        return Parameters(self._values, **changes)

    def __repr__(self) -> str:
        return f"Parameters({self._values})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: Callable[[Any], Any]) -> Any:
        """Serialize as a plain JSON object."""
        from pydantic_core import core_schema  # optional in a worker

        return core_schema.no_info_after_validator_function(
            cls,
            handler(dict[str, Value]),
            serialization=core_schema.plain_serializer_function_ser_schema(dict),
        )


NO_PARAMETERS = Parameters()
