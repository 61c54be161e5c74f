"""Worker side: run each case, grade it, and shrink any failure."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..oracle import grading
from ..oracle.expected import compute_expected_outputs
from ..oracle.grading import GradeResult, Output
from ..results.parity import SYMPTOMS, AccuracyRecord, ArgumentsRecord
from ..results.records import Record, get_grade_status
from ..spec import inputs
from ..spec.cases import Case, Quantity
from ..spec.inputs import Inputs
from ..worker.runner import Runner, get_weight_names
from . import arguments, examples

LOGIT_STEP = 2  # bin width of `error_by_logit`


# A request to the worker is the pending record of the check.
type Check = AccuracyRecord | ArgumentsRecord


class Outcome(NamedTuple):
    records: Sequence[Record]
    outputs: dict[Quantity, Output]  # one block each, for comparing implementations


def serve_requests(
    runner: Runner, checks: Sequence[Check], send: Callable[[Outcome], None]
) -> None:
    @lru_cache(maxsize=1)
    def prepare_inputs(configuration: Case) -> tuple[Inputs, dict[Quantity, grading.Expected]]:
        case_inputs = inputs.generate_inputs(configuration, runner.options)
        return case_inputs, compute_expected_outputs(configuration, case_inputs)

    for check in checks:
        case = check.to_case()
        match check:
            case AccuracyRecord():
                configuration = (
                    case if case.implementation.is_user_defined else case.to_configuration()
                )
                send(_check_accuracy(runner, case, *prepare_inputs(configuration)))
            case ArgumentsRecord():
                send(Outcome([arguments.check_invalid_call(runner, case, check.mistake)], {}))


def _check_accuracy(
    runner: Runner, case: Case, case_inputs: Inputs, expected: dict[Quantity, grading.Expected]
) -> Outcome:
    origin: dict[str, Any] = {}
    try:
        target = runner.resolve_target(case, get_weight_names(case_inputs))
        origin = {"source": target.source, "handwritten": target.handwritten}
        outputs = runner.run_case(case, case_inputs)
    except (Exception, SystemExit) as error:
        record = AccuracyRecord.make_pending(case, **origin).with_failure(
            runner.classify_error(case, error)
        )
        if record.status == "error" and case.is_elementwise:
            record = replace(
                record, **examples.minimize_exception(runner, case, case_inputs, type(error))
            )
        return Outcome([record], {})

    records, blocks = [], {}
    for quantity, output in outputs.items():
        grade_result = grading.grade_output(case, output, expected[quantity])
        record = replace(
            _make_accuracy_record(case, quantity, grade_result, output.values.size), **origin
        )
        if (
            case.family == "ramp"
            and case.is_elementwise
            and grade_result.errors.shape == case_inputs.logits.shape
            and not case.upstream
        ):
            record = replace(
                record, error_by_logit=_bin_errors_by_logit(case_inputs.logits, grade_result.errors)
            )
        if record.status == "fail" or record.symptom not in (None, "inexact"):
            if case.is_elementwise:
                fields = examples.minimize_failure(
                    runner, case, case_inputs, quantity, grade_result
                )
            else:  # a result depends on many elements, so report the worst one as it is
                fields = dict(zip(("got", "expected"), grade_result.worst_element, strict=True))
            record = replace(record, **fields)
        records.append(record)
        blocks[quantity] = Output(grade_result.actual, output.dtype)
    return Outcome(records, blocks)


def _make_accuracy_record(
    case: Case, quantity: Quantity, grade_result: GradeResult, elements: int
) -> AccuracyRecord:
    def count_flagged(mask: Any) -> int:
        return int(np.count_nonzero(mask)) * (elements // max(grade_result.errors.size, 1))

    return AccuracyRecord(
        **case.get_axes(),
        status=get_grade_status(case.implementation, grade_result.grade),
        quantity=quantity,
        grade=grade_result.grade,
        error=_round_significant(grade_result.error),
        elements=elements,
        out_of_bounds=count_flagged(grade_result.severities),
        wrong=count_flagged(grade_result.wrong),
        wrong_within_30=count_flagged(grade_result.wrong & grade_result.moderate),
        not_finite=count_flagged(grade_result.severities == len(SYMPTOMS)),
        symptom=SYMPTOMS[grade_result.severity - 1] if grade_result.severity else None,
    )


def _round_significant(number: float) -> float:
    return float(f"{number:.3g}")


def _bin_errors_by_logit(logits: Any, errors: Any) -> tuple[tuple[float, float], ...]:
    bins = (np.floor(logits / LOGIT_STEP) + 0.5) * LOGIT_STEP
    return tuple((float(x), _round_significant(errors[bins == x].max())) for x in np.unique(bins))
