"""The base record and the pass criterion. docs/results.md describes each field."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from ..errors import Cause, Failure
from ..spec.cases import Case
from ..spec.implementations import Implementation

type Status = Literal["pass", "fail", "unavailable", "error"]
type Grade = Literal["within bound", "close", "wrong"]
type RecordKey = tuple[object, ...]

GRADES: tuple[Grade, ...] = get_args(Grade.__value__)  # best first


@dataclass(frozen=True, kw_only=True)
class Record(Case):
    check: str  # the record type's tag, fixed by each subclass
    status: Status
    cause: Cause | None = None  # why there is no result
    reason: str | None = None  # human-readable; never parsed
    exception: str | None = None  # the exception's class name
    source: str | None = None  # the function that ran
    handwritten: bool = False  # `stock` is from handwritten.py, as the framework lacks the loss

    @classmethod
    def make_pending(cls, case: Case, **extra: Any) -> Self:
        """Return the placeholder record for a `case` that has not run yet."""
        reason = "not run: the command was interrupted; continue it with --resume"
        return cls(
            **case.get_axes(), status="error", cause=Cause.UNFINISHED, reason=reason, **extra
        )

    def with_failure(self, failure: Failure) -> Self:
        status: Status = "unavailable" if failure.cause.is_unavailable else "error"
        return replace(
            self,
            status=status,
            cause=failure.cause,
            reason=failure.reason,
            exception=failure.exception,
        )

    def get_key(self) -> RecordKey:
        """Return the key that identifies this record within its file."""
        return (self.to_case(), self.check)


def filter_by_type[R: Record](record_type: type[R], records: Iterable[Record]) -> list[R]:
    return [record for record in records if isinstance(record, record_type)]


def get_grade_status(implementation: Implementation, grade: Grade) -> Status:
    """sigmoid_losses promises its error bound. Any other implementation need only be close."""
    is_passing = grade == "within bound" or (grade == "close" and not implementation.is_library)
    return "pass" if is_passing else "fail"


def all_records_pass(records: Iterable[Record]) -> bool:
    """Return whether a command may exit with 0. A baseline's bug is a finding, not a failure."""
    return not any(
        r.status in ("fail", "error") and not r.implementation.is_baseline for r in records
    )
