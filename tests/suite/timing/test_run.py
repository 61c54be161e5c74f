"""`lossbench bench`, with real workers."""

import sys

from lossbench.errors import Cause
from suite.helpers import SMALL_RUN_FLAGS, read_stored_records
from support import run_lossbench

BENCH = (
    "bench", *SMALL_RUN_FLAGS, "--preset", "quick", "--threads", 1,
    "--framework", "torch", "--implementation", "stock",
)  # fmt: skip
TWO_INTERPRETERS = ("--python", f"torch={sys.executable}") * 2


def test_two_interpreters_are_interleaved_and_reported_side_by_side(project):
    output = run_lossbench(
        *BENCH, *TWO_INTERPRETERS, "--shape", "8x8", "--extra-time", 0, cwd=project
    )
    first, second = (
        r for r in read_stored_records(project, "bench") if not r.implementation.control
    )
    assert (first.interpreter, second.interpreter) == (0, 1)
    assert first.yardstick == second.yardstick and first.samples != second.samples
    names = f"torch {first.version}", f"torch {first.version} (2)"
    assert "Against {}, {} is".format(*names) in output
    assert "| {} | {} |".format(*names) in (project / "reports/latest/report.md").read_text("utf-8")
    assert "only bench" in run_lossbench("parity", *TWO_INTERPRETERS, cwd=project, status=2)


def test_crash_between_rounds_fails_only_its_case(project):
    flags = ("--impl", "losses.py:crash_after_first_calls", "--shape", "3x8,4x8", "--extra-time", 0)
    run_lossbench(*BENCH, *flags, cwd=project, status=1)
    records = read_stored_records(project, "bench")
    incomplete = [(r.implementation.name, r.shape, r.cause) for r in records if len(r.samples) != 5]
    assert len(records) == 6 and incomplete == [
        ("losses.py:crash_after_first_calls", (3, 8), Cause.CRASH)
    ]
