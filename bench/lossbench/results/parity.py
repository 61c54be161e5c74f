"""The records of parity.json. Those specific to a user's loss are in `user.py`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from ..spec.cases import Mode, Quantity
from ..spec.parameters import NO_PARAMETERS, Parameters
from .records import Grade, Record, RecordKey, filter_by_type, get_grade_status

type Symptom = Literal["inexact", "digits lost", "no digit right", "wrong", "not finite"]
type Agreement = Literal["agree", "both wrong", "differ"]

SYMPTOMS: tuple[Symptom, ...] = get_args(Symptom.__value__)  # mildest first


@dataclass(frozen=True, kw_only=True)
class Example:
    """The smallest input found that shows a failure. All elements have the same values."""

    shape: tuple[int, ...]
    logit: float
    label: float
    parameters: Parameters = NO_PARAMETERS
    weight: float | None = None
    pos_weight: float | None = None
    upstream: float
    reduction: str
    mode: Mode | None = None


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Another dtype or mode in which the example also fails."""

    dtype: str
    mode: Mode | None = None
    logit: float  # a wider dtype may need a larger one
    symptom: Symptom | None = None  # these four are None if it raises
    grade: Grade | None = None
    got: float | None = None
    expected: float | None = None


@dataclass(frozen=True, kw_only=True)
class AccuracyRecord(Record):
    """A value or a gradient against the reference."""

    check: Literal["reference"] = "reference"
    quantity: Quantity = "value"

    grade: Grade | None = None
    error: float | None = None  # the largest, in eps
    elements: int | None = None
    out_of_bounds: int | None = None
    wrong: int | None = None
    wrong_within_30: int | None = None  # of those, at finite logits with |x| ≤ 30
    not_finite: int | None = None  # of those, NaN or infinite where the reference is not
    error_by_logit: tuple[tuple[float, float], ...] | None = None

    symptom: Symptom | None = None  # the worst
    example: Example | None = None
    got: float | None = None  # on the example
    expected: float | None = None
    reproducer: str | None = None
    also_in: tuple[Variant, ...] | None = None

    def get_key(self) -> RecordKey:
        return (*super().get_key(), self.quantity)

    def expand_variants(self) -> list[Self]:
        """Return a copy of this record for each other dtype and mode in which its example fails.

        `example.mode` is unchanged: it is the mode that the failure requires.
        """
        if self.example is None:
            return []
        return [
            replace(
                self, dtype=v.dtype, mode=v.mode, symptom=v.symptom, grade=v.grade,
                status=get_grade_status(self.implementation, v.grade) if v.grade else self.status,
                got=v.got, expected=v.expected, example=replace(self.example, logit=v.logit),
                reproducer=None, also_in=None,
            )
            for v in self.also_in or ()
        ]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ArgumentsRecord(Record):
    """The outcome of an invalid call, which passes if the call raises."""

    check: Literal["arguments"] = "arguments"
    mistake: str  # key in INVALID_CALLS
    got: float | None = None
    reproducer: str | None = None

    def get_key(self) -> RecordKey:
        return (*super().get_key(), self.mistake)


@dataclass(frozen=True, kw_only=True)
class PairRecord(Record):
    """A value or a gradient against another implementation's."""

    quantity: Quantity
    against: str
    agreement: Agreement
    elements: int
    differing: int

    def get_key(self) -> RecordKey:
        return (*super().get_key(), self.quantity, self.against)


@dataclass(frozen=True, kw_only=True)
class AgreementRecord(PairRecord):
    """One implementation in two frameworks, or on two devices."""

    check: Literal["frameworks", "devices"]


def select_accuracy_records(records: Iterable[Record]) -> list[AccuracyRecord]:
    """Return the accuracy records whose status is not "unavailable"."""
    return [r for r in filter_by_type(AccuracyRecord, records) if r.status != "unavailable"]
