from lossbench.results.records import filter_by_type
from lossbench.results.user import AnalysisRecord, ComparisonRecord
from suite.helpers import SMALL_RUN_FLAGS, read_stored_records
from support import run_lossbench


def test_two_impls_are_each_graded_and_then_compared(project):
    impls = ("--impl", "losses.py:in_torch", "--impl", "losses:InPaddle", "--impl-arg", "scale=2")
    flags = (*SMALL_RUN_FLAGS[2:], "--preset", "quick")
    summary = run_lossbench("parity", *flags, *impls, cwd=project, status=1)
    assert summary.count("Your loss passes") == 2
    records = read_stored_records(project, "parity")
    assert all(record.implementation.is_user_defined for record in records)
    analyses = filter_by_type(AnalysisRecord, records)
    assert {r.framework: r.analysis.formula.positives for r in analyses} == {
        "torch": 0.25,
        "paddle": 0.5,
    }
    (record,) = filter_by_type(ComparisonRecord, records)
    (cause,) = record.comparison.causes
    assert (cause.kind, cause.factor.constant) == ("factor", 2)
