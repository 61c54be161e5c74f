"""Invalid calls, which every implementation should reject."""

from typing import Literal, NamedTuple

from .cases import Case
from .implementations import STOCK


class InvalidCall(NamedTuple):
    description: str
    logits: tuple[int, ...] | None = None  # None: the case's N×C
    labels: tuple[int, ...] | None = None
    reduction: str | None = None
    dtype: str | None = None
    label: float = 1
    kind: Literal["accepted", "bad label", "example"] = "accepted"  # of the finding
    expected: str = "an error"

    def applies_to(self, case: Case) -> bool:
        """A user's loss may define its own ignore value, and only `stock` has doc examples."""
        if self.kind == "example":
            return case.implementation == STOCK
        return self.kind == "accepted" or not case.implementation.is_user_defined


INVALID_CALLS = {
    "label shape": InvalidCall("logits of 3×1 with labels of 3", logits=(3, 1), labels=(3,)),
    "unknown reduction": InvalidCall("reduction='average'", reduction="average"),
    "integer logits": InvalidCall("int64 logits", dtype="int64"),
    "label 255": InvalidCall("labels of 255", label=255, kind="bad label"),
    "label -1": InvalidCall("labels of −1", label=-1, kind="bad label"),
    "documented labels": InvalidCall(
        "the example in its docstring", kind="example", expected="labels in [0, 1]"
    ),
}
