"""Pass criteria for a user's loss. Each function takes the records of one implementation."""

from collections.abc import Sequence

from ..spec.arrays import get_finfo
from ..spec.cases import count_elements
from .parity import AccuracyRecord, select_accuracy_records
from .records import Record
from .user import AnalysisRecord, ComparisonRecord, StatementRecord

TYPICAL_FAMILIES = ("ordinary", "mixup", "detector", "trained", "data")
# Families whose logits are all finite and at most 30 in size.
MODERATE_FAMILIES = (*TYPICAL_FAMILIES, "zeros", "strided")
LONG_SUM_ELEMENTS, MAX_SUM_ERROR = 50_000, 1e-3  # the error is relative


def _is_batch(record: AccuracyRecord) -> bool:
    return 0 not in record.shape and record.direction != "labels"


def _is_summation_error(record: AccuracyRecord) -> bool:
    """Return whether the framework's summation of many elements can explain the error."""
    is_long_sum = (
        record.quantity == "value"
        and record.reduction != "none"
        and count_elements(record) > LONG_SUM_ELEMENTS
    )
    return is_long_sum and (record.error or 0) * float(get_finfo(record.dtype).eps) < MAX_SUM_ERROR


def select_basic_records(records: Sequence[Record]) -> list[AccuracyRecord]:
    """Return the checks that every loss must support: batches of the run's rank."""
    graded = select_accuracy_records(records)
    ranks = {len(record.shape) for record in graded if record.family == "saturated"}
    return [record for record in graded if _is_batch(record) and len(record.shape) in ranks]


def select_failures(records: Sequence[Record], strict: bool) -> list[AccuracyRecord]:
    """Return the records that make the command exit with 1."""
    if strict:
        return [
            r
            for r in select_accuracy_records(records)
            if r.status == "error" or r.grade in ("close", "wrong")
        ]
    raised = [
        r
        for r in select_basic_records(records)
        if r.status == "error" and r.family in MODERATE_FAMILIES
    ]
    return raised + [
        r
        for r in select_accuracy_records(records)
        if r.wrong_within_30 and _is_batch(r) and not _is_summation_error(r)
    ]


def is_passing(records: Sequence[Record], strict: bool) -> bool:
    """Return whether the analysis, the comparisons and the accuracy checks found no bug."""
    analysis_records = (
        r for r in records if isinstance(r, (AnalysisRecord, StatementRecord, ComparisonRecord))
    )
    return all(record.status != "fail" for record in analysis_records) and not select_failures(
        records, strict
    )
