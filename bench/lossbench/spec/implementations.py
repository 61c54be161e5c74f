"""The implementations that can compute a loss."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from .calls import Call
from .forms import Form

_NOT_STORED = {"exclude": True}


class Kind(StrEnum):
    BASELINE = "baseline"  # built in: available without sigmoid_losses
    LIBRARY = "library"  # built in: a back end of sigmoid_losses
    USER = "user"  # passed to --impl
    REFERENCE = "reference"  # the NumPy reference, which training takes as a loss


@dataclass(frozen=True)
class Implementation:
    name: str
    kind: Kind
    control: bool = False  # the same code timed twice, to measure noise
    # What trial calls found out about a user's loss.
    call: Call | None = field(default=None, compare=False, metadata=_NOT_STORED)
    form: Form | None = field(default=None, compare=False, metadata=_NOT_STORED)

    def __str__(self) -> str:
        return f"{self.name} (control)" if self.control else self.name

    @property
    def is_library(self) -> bool:
        return self.kind is Kind.LIBRARY

    @property
    def is_user_defined(self) -> bool:
        return self.kind is Kind.USER

    @property
    def is_baseline(self) -> bool:
        return self.kind is Kind.BASELINE

    @property
    def without_control(self) -> "Implementation":
        """The implementation that a control repeats, or an equal one if this is not a control."""
        return replace(self, control=False)


STOCK = Implementation("stock", Kind.BASELINE)
COMPILED = Implementation("compiled", Kind.BASELINE)
COMPOSED = Implementation("composed", Kind.LIBRARY)
FUSED = Implementation("fused", Kind.LIBRARY)
REFERENCE = Implementation("reference", Kind.REFERENCE)
UNASSIGNED = Implementation("", Kind.BASELINE)  # in a configuration

DESCRIPTIONS = {
    STOCK: "the framework's function, or a typical handwritten version",
    COMPILED: "stock under torch.compile or paddle.jit.to_static",
    COMPOSED: "sigmoid_losses, in the framework's own operations",
    FUSED: "sigmoid_losses, in one kernel",
}
BUILT_IN = {implementation.name: implementation for implementation in DESCRIPTIONS}
