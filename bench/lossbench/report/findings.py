"""Group failing records into findings, classified by their minimal failing input."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..errors import Cause
from ..results.parity import SYMPTOMS, AccuracyRecord, ArgumentsRecord, Example
from ..results.records import Record, filter_by_type
from ..spec.arrays import get_finfo
from ..spec.bounds import MAX_MODERATE_LOGIT
from ..spec.catalog import ALL_LOSSES, DTYPES
from ..spec.implementations import COMPILED, STOCK
from ..spec.inputs import MAX_BLOCK_ELEMENTS
from ..spec.invalid_calls import INVALID_CALLS
from .finding_kinds import FINDING_KINDS
from .formatting import group_by, join_words

# The records that can show a failure of one implementation.
type Evidence = AccuracyRecord | ArgumentsRecord

# Findings are listed in this order.
LIBRARY_RANK, USER_RANK, BASELINE_RANK = range(3)
KINDS_BY_FAMILY = {
    "strided": "strided",
    "zeros": "zero",
    "saturated": "saturated",
    "nan": "swallowed",
    "non-finite": "infinite",
    "masked": "infinite",
    "sweep": "huge",
}


@dataclass(frozen=True)
class Finding:
    kind: str  # a key of FINDING_KINDS
    records: Sequence[Evidence]
    number: int  # its position in the report, from 1

    @property
    def heading(self) -> str:
        return f"{self.number}. {self.title}"

    @property
    def title(self) -> str:
        return FINDING_KINDS[self.kind].title

    @property
    def records_by_implementation(self) -> dict[str, list[Evidence]]:
        """The records, without those of `compiled` for a loss in which `stock` fails too."""
        stock = {(r.framework, r.loss) for r in self.records if r.implementation == STOCK}
        records = (
            record
            for record in self.records
            if record.implementation != COMPILED or (record.framework, record.loss) not in stock
        )
        return group_by(records, lambda record: f"{record.framework} {record.implementation}")

    @property
    def description(self) -> str:
        quantities = (record.quantity for record in filter_by_type(AccuracyRecord, self.records))
        clause = FINDING_KINDS[self.kind].description.format(quantity=join_words(quantities, "or"))
        return f"In {join_words(self.records_by_implementation)}, {clause}."


def select_best_example(records: Sequence[Evidence]) -> Evidence:
    """Return the record that makes the best bug report: reproducible, severe and simple."""

    def compute_priority(record: Evidence) -> tuple[float, ...]:
        symptom, example = None, None
        if isinstance(record, AccuracyRecord):
            symptom, example = record.symptom, record.example
        logit = abs(example.logit) if example else 0
        return (
            record.reproducer is not None,
            SYMPTOMS.index(symptom) if symptom else 0,
            not record.handwritten,
            record.implementation != COMPILED,
            logit <= MAX_MODERATE_LOGIT,
            -DTYPES.index(record.dtype) if record.dtype in DTYPES else 0,
            -math.prod((example or record).shape),
            not (
                example and ALL_LOSSES[record.loss].get_non_default_parameters(example.parameters)
            ),
            -logit,
        )

    return max(records, key=compute_priority)


def classify_record(record: Evidence) -> str | None:
    """Return the key in FINDING_KINDS for `record`, or None if it shows no failure."""
    if isinstance(record, ArgumentsRecord):
        return INVALID_CALLS[record.mistake].kind if record.status == "fail" else None
    if record.cause is Cause.UNFINISHED or record.status == "unavailable":
        return None
    if record.status == "error":
        return "raises"
    if record.symptom is None or (record.symptom == "inexact" and record.status == "pass"):
        return None
    if record.example is not None:
        return _classify_example(record, record.example)
    return _classify_batch(record) if record.grade == "wrong" else None


def _classify_example(record: AccuracyRecord, example: Example) -> str:
    """Classify by the properties that remain after minimization, since the failure needs them."""
    x, loss = example.logit, ALL_LOSSES[record.loss]
    exponents = loss.get_exponents(example.parameters)
    parameters = loss.get_non_default_parameters(example.parameters)
    is_disabled = any(parameter.disabled_value == value for parameter, value in parameters.items())
    is_user_defined = record.implementation.is_user_defined
    is_half = record.dtype in ("float16", "bfloat16")
    is_wrong, is_non_finite = record.grade == "wrong", record.symptom == "not finite"
    is_reduced = record.quantity == "value" and (example.reduction != "none" or loss.reduces_rows)
    is_long = math.prod(example.shape) > _get_min_example_size(record, example)
    has_exponent_below_one = any(0 < exponent < 1 for exponent in exponents)
    rules = (
        ("ignored", example.label == record.ignore_index or math.isnan(example.label)),
        ("label", record.quantity in ("label gradient", "weight gradient") and is_wrong),
        ("disabled alpha", is_disabled and not is_user_defined),
        ("swallowed", math.isnan(x)),
        ("infinite", math.isinf(x)),
        ("reduction", is_long and is_wrong and _is_off_by_count(record, example)),
        ("overflow", is_long and is_reduced and is_non_finite),
        ("drift", is_long and is_reduced and _is_within_summation_error(record, example)),
        ("size", is_long and is_wrong),
        ("scaling", example.upstream > 1000 and (is_non_finite or is_half)),
        ("grad_output", example.upstream != 1 and is_wrong and not is_half),
        (
            "exponent below 1",
            is_non_finite and record.quantity == "gradient" and has_exponent_below_one,
        ),
        ("huge", is_non_finite and abs(x) > 1000),
        ("nan", is_non_finite),
        ("zero", x == 0),
        ("half", is_half and record.symptom == "wrong" and abs(x) <= MAX_MODERATE_LOGIT),
        ("weights", abs(x) <= 1 and is_wrong and (example.weight or example.pos_weight)),
        ("mode", example.mode not in (None, "autocast") and is_wrong),
        ("soft", is_user_defined and 0 < example.label < 1 and abs(x) <= 1 and is_wrong),
        ("formula", abs(x) <= 1 and is_wrong),
        ("exponent", abs(x) <= 1 and record.dtype == "float64" and any(e % 1 for e in exponents)),
        ("inexact", abs(x) <= 1),
        ("saturated", is_wrong),
    )
    return next((kind for kind, applies in rules if applies), "tail")


def _classify_batch(record: AccuracyRecord) -> str:
    """Classify a failure that no constant input reproduces by the properties of its batch."""
    if 0 in record.shape:
        return "empty"
    if not record.is_elementwise:
        return _classify_unminimized(record)
    return "grad_output" if record.upstream else KINDS_BY_FAMILY.get(record.family, "batch")


def _classify_unminimized(record: AccuracyRecord) -> str:
    """Classify a failure of a segmentation loss or a head, whose inputs are not minimized."""
    exponents = ALL_LOSSES[record.loss].get_exponents(record.parameters)
    size, is_non_finite = math.prod(record.shape), record.symptom == "not finite"
    is_half, is_long = record.dtype in ("float16", "bfloat16"), size > MAX_BLOCK_ELEMENTS
    rules = (
        ("overflow", is_long and is_half and is_non_finite and record.quantity == "value"),
        ("drift", is_long and not is_half and (record.error or 0) <= size),
        (KINDS_BY_FAMILY.get(record.family, ""), record.family in KINDS_BY_FAMILY),
        ("half", is_half),
        ("exponent below 1", is_non_finite and any(0 < exponent < 1 for exponent in exponents)),
        ("nan", is_non_finite),
        ("saturated", record.family == "ramp"),
    )
    return next((kind for kind, applies in rules if applies), "unminimized")


def _is_off_by_count(record: AccuracyRecord, example: Example) -> bool:
    """Return whether the result is off by the number of rows, classes or elements."""
    size, class_count = math.prod(example.shape), example.shape[-1]
    actual, expected = record.got or 0, record.expected or 0
    return math.isfinite(actual) and any(
        math.isclose(actual, expected * count**power, rel_tol=1e-3)
        for count in {size, class_count, size // class_count} - {1}
        for power in (1, -1)
    )


def _is_within_summation_error(record: AccuracyRecord, example: Example) -> bool:
    """Return whether sequential summation of the example's elements could cause the error."""
    eps = float(get_finfo(record.dtype).eps)
    bound = math.prod(example.shape) * eps * abs(record.expected or 0)
    return abs((record.got or 0) - (record.expected or 0)) <= bound


def _get_min_example_size(record: AccuracyRecord, example: Example) -> int:
    """Return the smallest size that was tried: `compiled` keeps its shape, a user loss a row."""
    if record.implementation == COMPILED:
        return math.prod(record.shape)
    keeps_row = record.implementation.is_user_defined and example.shape[-1:] == record.shape[-1:]
    return record.shape[-1] if keeps_row and record.shape[-1] < 10**6 else 1


def _get_rank(record: Record) -> int:
    if record.implementation.is_library:
        return LIBRARY_RANK
    return USER_RANK if record.implementation.is_user_defined else BASELINE_RANK


def collect_findings(records: Iterable[Record]) -> list[Finding]:
    """Return the findings of the library, the user and the baselines, each by severity."""
    groups = group_by(
        (record for record in records if isinstance(record, (AccuracyRecord, ArgumentsRecord))),
        lambda record: (_get_rank(record), classify_record(record)),
    )
    for (rank, kind), group in list(groups.items()):
        checks = filter_by_type(AccuracyRecord, group)
        variants = (variant for record in checks for variant in record.expand_variants())
        group += [variant for variant in variants if classify_record(variant) == kind]
        if (rank, kind) == (USER_RANK, "formula") and all(r.quantity == "gradient" for r in checks):
            groups[rank, "gradient"] = groups.pop((rank, kind))
    order = sorted((rank, [*FINDING_KINDS].index(kind), kind) for rank, kind in groups if kind)
    return [Finding(kind, groups[rank, kind], n) for n, (rank, _, kind) in enumerate(order, 1)]
