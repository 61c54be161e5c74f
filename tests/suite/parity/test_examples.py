"""The frameworks' bugs, and the scripts that reproduce them."""

import contextlib
import io
import math
from functools import cache

import pytest

from lossbench.report import findings
from lossbench.results.parity import ArgumentsRecord, select_accuracy_records
from lossbench.spec.cases import Case
from lossbench.spec.implementations import STOCK
from lossbench.spec.invalid_calls import INVALID_CALLS
from lossbench.spec.options import Options
from suite.helpers import (
    check_faulty_loss,
    check_implementation,
    get_finding_kinds,
    requires_known_bugs,
    run_checks,
)

FRAMEWORKS = ["torch", pytest.param("paddle", marks=pytest.mark.paddle)]
KNOWN_BUGS = {
    "torch": {"exponent below 1", "tail", "overflow", "scaling", "infinite", "huge", "accepted"},
    "paddle": {
        "zero", "exponent below 1", "tail", "drift", "infinite", "huge", "exponent",
        "label", "raises", "disabled alpha", "bad label", "example",
    },
}  # fmt: skip


@cache
def check_stock_losses(framework):
    options = Options(losses=("log-sigmoid", "soft-margin", "focal"))
    case = Case(loss="soft-margin", shape=(3, 7), framework=framework, implementation=STOCK)
    checks = [ArgumentsRecord.make_pending(case, mistake=name) for name in INVALID_CALLS]
    records = [outcome.records[0] for outcome in run_checks(framework, options, checks)]
    return check_implementation(framework, STOCK, options) + records


def select_stock_records(framework, kind):
    records = select_accuracy_records(check_stock_losses(framework))
    return [record for record in records if findings.classify_record(record) == kind]


def assert_reproducers_work(records):
    examples = [
        findings.select_best_example(evidence)
        for finding in findings.collect_findings(records)
        for evidence in finding.records_by_implementation.values()
    ]
    examples = [record for record in examples if record.reproducer]
    assert examples
    for record in examples:
        if record.status == "error":
            with pytest.raises(Exception) as raised:
                exec(record.reproducer, {})
            assert raised.typename == record.exception
            continue
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(record.reproducer, {})
        actual, expected = output.getvalue().strip().split(" should be ")
        recorded = pytest.approx(record.got, rel=1e-12, abs=0, nan_ok=True)
        assert float(actual) == recorded, record.reproducer
        if expected != "an error":
            assert not math.isclose(float(actual), float(expected), rel_tol=1e-13)


@requires_known_bugs
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_known_bugs_are_found_in_the_pinned_release(framework):
    assert get_finding_kinds(check_stock_losses(framework)) >= KNOWN_BUGS[framework]


@requires_known_bugs
def test_bug_is_tried_in_every_dtype_and_mode():
    record = next(
        r for r in select_stock_records("torch", "exponent below 1") if r.dtype == "float32"
    )
    logits = {(v.dtype, v.mode): abs(v.example.logit) for v in record.expand_variants()}
    assert (logits["float16", None], logits["float64", None]) == (9, 37)
    assert {("bfloat16", None), ("float32", "compile")} <= logits.keys()


@requires_known_bugs
@pytest.mark.paddle
def test_bug_in_one_dtype_is_not_claimed_for_others():
    records = select_stock_records("paddle", "exponent")
    assert {v.dtype for r in records for v in [r, *r.expand_variants()]} == {"float64"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_reproducers_show_the_framework_bugs(framework):
    assert_reproducers_work(check_stock_losses(framework))


def test_reproducer_shows_a_user_bug():
    assert_reproducers_work(check_faulty_loss("wrong_at_zero"))
