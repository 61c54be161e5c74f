"""Comparing two runs."""

import math
from dataclasses import replace

import numpy as np
import pytest

from lossbench.errors import Cause, Failure, UsageError
from lossbench.report.comparison import render_comparison
from lossbench.results import files
from lossbench.results.compare import compare_runs
from lossbench.results.files import FORMAT_VERSION, Results, Run
from lossbench.results.parity import AccuracyRecord
from lossbench.spec.implementations import STOCK
from support import run_lossbench

ACCURACY_RECORD = AccuracyRecord(
    loss="bce", framework="torch", implementation=STOCK, shape=(2, 3), status="fail",
    error=math.inf, got=-math.inf, out_of_bounds=2, wrong=1,
)  # fmt: skip


@pytest.fixture
def compared(environment):
    def compare_records(old, new):
        runs = (
            Run("r", {"bench": Results(FORMAT_VERSION, environment, side)}) for side in (old, new)
        )
        return compare_runs(*runs, 0.1)

    return compare_records


def get_change_kinds(comparison):
    return [change.title for change in comparison.changes]


@pytest.mark.parametrize(
    "code, machine, noise, title, verdict",
    [
        (1, 1, 0.02, None, "No regression"),
        (1.05, 1, 0.001, None, "No regression"),
        (1.25, 1, 0.02, "Slower", "Regression"),
        (0.5, 1, 0.02, "Faster", "No regression"),
        (1, 1.5, 0.02, "Slower machine", "No regression"),
        (1.25, 0.8, 0.02, "Slower", "Regression"),  # the same time as before
        (1.25, 1, 0.5, "Inconclusive", "Inconclusive"),
        (1, 5, 0.02, "Inconclusive", "Inconclusive"),
    ],
)
def test_slower_code_is_distinguished_from_a_slower_machine_and_noise(
    compared, timed, code, machine, noise, title, verdict
):
    comparison = compared([timed(1, noise=noise)], [timed(code, noise=noise, slowed=machine)])
    text = render_comparison(comparison)
    assert comparison.verdict == verdict and f"**{verdict}.**" in text
    assert text.split("\n## ")[1].startswith(title or "Environment")
    assert ("The machine was slower" in text) == (machine > 1)


def test_error_rates_on_a_simulated_drifting_machine(compared, timed):
    """Machine speed varies by trial, and memory layout by run."""
    rng = np.random.default_rng(1)

    def make_run(code):
        drift = rng.uniform(1, 1.3) * rng.uniform(1, 2, (4, 5))
        layout_noise = np.exp(rng.normal(0, 0.02, 4))
        return [timed(code * layout_noise[n], shape=(n, 9), slowed=drift[n]) for n in range(4)]

    unchanged, delayed = (
        [compared(make_run(1), make_run(code)).verdict for _ in range(100)] for code in (1, 1.25)
    )
    assert "Regression" not in unchanged and unchanged.count("No regression") >= 95
    assert "No regression" not in delayed and delayed.count("Regression") >= 95


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    "invalidate",
    [
        lambda r: replace(r, samples=r.samples[:1], yardstick=r.yardstick[:1]),
        lambda r: replace(r, samples=(), yardstick=()),
        lambda r: replace(r, disturbed=1),
        lambda r: r.make_pending(r),
        lambda r: r.make_pending(r).with_failure(Failure.from_exception(MemoryError())),
    ],
    ids=["one trial", "only checked", "contended", "not started", "no memory"],
)
def test_incomplete_or_contended_timing_is_inconclusive(compared, timed, side, invalidate):
    sides = [[timed(seconds), timed(1, shape=(2, 2))] for seconds in (1, 1.5)]
    sides[side][0] = invalidate(sides[side][0])
    comparison = compared(*sides)
    assert (comparison.verdict, get_change_kinds(comparison)) == ("Inconclusive", ["Inconclusive"])
    assert "Inconclusive" in render_comparison(comparison)


@pytest.mark.parametrize(
    "old_seconds, slowdown, fields, is_regression",
    [
        (1e-4, 3.5, {"disturbed": 5, "threads": 2, "wait_fraction": 1.0}, True),
        (1e-2, 3.5, {"disturbed": 4, "threads": 2, "wait_fraction": 1.0}, True),
        (1e-2, 4.9, {"disturbed": 5, "threads": 2, "wait_fraction": 0.5}, True),
        (1e-2, 3.5, {"disturbed": 5, "threads": 1}, True),
        (1e-4, 1.9, {"disturbed": 5, "threads": 1}, False),
        (1e-2, 4.9, {"disturbed": 5, "threads": 1, "wait_fraction": 0.8}, False),
        # Unchanged two-thread code beside a busy process, where every barrier stalls.
        (3e-3, 100, {"disturbed": 5, "threads": 2, "wait_fraction": 1.0}, False),
        (3e-4, 26, {"disturbed": 5, "threads": 2}, False),
    ],
)
def test_slowdown_beyond_contention_is_a_regression(
    compared, timed, old_seconds, slowdown, fields, is_regression
):
    old = replace(timed(old_seconds), threads=fields["threads"])
    new = replace(timed(old_seconds * slowdown), **fields)
    assert get_change_kinds(compared([old], [new])) == [
        "Slower" if is_regression else "Inconclusive"
    ]


@pytest.mark.parametrize("slowdown, is_regression", [(1, False), (3.5, True), (4.9, True)])
def test_slowdown_beyond_noise_is_a_regression(compared, timed, slowdown, is_regression):
    """Each trial is up to 30 times slower than the fastest, which the calibration misses."""
    old, new = (
        replace(timed(1), samples=tuple((seconds * factor,) * 2 for factor in (1, 30, 1.2, 9, 2)))
        for seconds in (1, slowdown)
    )
    assert get_change_kinds(compared([old], [new])) == [
        "Slower" if is_regression else "Inconclusive"
    ]


def test_empty_run_does_not_pass(compared, timed):
    assert compared([timed(1)], []).verdict == "Regression"
    with pytest.raises(UsageError, match="no results"):
        compared([], [timed(1)])


@pytest.mark.parametrize("code, found", [(1, []), (1.25, ["Slower"])])
def test_run_without_calibration_is_compared_by_raw_times(compared, timed, code, found):
    comparison = compared([replace(timed(1), yardstick=())], [timed(code)])
    assert get_change_kinds(comparison) == found and "no calibration workload" in render_comparison(
        comparison
    )


def test_a_slower_numpy_does_not_hide_slower_code(environment, timed):
    def make_run(numpy, record):
        workers = {"torch": replace(environment.workers["torch"], packages={"numpy": numpy})}
        return Run(
            "r", {"bench": Results(FORMAT_VERSION, replace(environment, workers=workers), [record])}
        )

    old, slower = make_run("1", timed(1)), timed(1, slowed=1.5)
    assert get_change_kinds(compare_runs(old, make_run("1", slower), 0.1)) == ["Slower machine"]
    assert get_change_kinds(compare_runs(old, make_run("2", slower), 0.1)) == ["Slower"]


def test_each_verdict_has_its_exit_status(tmp_path, environment, timed):
    for name, seconds in (("old", 1), ("same", 1), ("slow", 2), ("stale", 1)):
        files.write_results(tmp_path / name, "bench", environment, [timed(seconds)])
    files.write_results(tmp_path / "stale" / files.CHECKPOINT_DIRECTORY, "bench", environment, [])
    run_lossbench("compare", "old", "same", cwd=tmp_path)
    run_lossbench("compare", "old", "slow", cwd=tmp_path, status=1)
    assert "out of date" in run_lossbench("compare", "old", "stale", cwd=tmp_path, status=3)


@pytest.mark.parametrize(
    "records, heading, regressed",
    [
        ([replace(ACCURACY_RECORD, out_of_bounds=3)], "Less accurate", True),
        ([replace(ACCURACY_RECORD, wrong=0)], "More accurate", False),
        ([ACCURACY_RECORD.with_failure(Failure(Cause.UNSUPPORTED, "gone"))], "Missing", True),
        ([], "Missing", True),
    ],
)
def test_parity_results_alone_can_be_compared(environment, records, heading, regressed):
    old = Run("old", {"parity": Results(FORMAT_VERSION, environment, [ACCURACY_RECORD])})
    new = Run(
        "new", {"parity": Results(FORMAT_VERSION, replace(environment, lossbench="7"), records)}
    )
    comparison = compare_runs(old, new, 0.1)
    text, failed = render_comparison(comparison), comparison.verdict == "Regression"
    assert f"## {heading}" in text and "| lossbench | 0 | 7 |" in text
    assert failed == regressed
