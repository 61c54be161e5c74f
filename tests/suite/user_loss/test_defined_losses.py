"""A `define_loss` loss is checked and timed against its own formula."""

import pytest

from lossbench.results.records import filter_by_type
from lossbench.results.user import ComparisonRecord
from suite.helpers import read_stored_records
from support import run_lossbench

SOURCE = """
from sigmoid_losses import define_loss, ops

@define_loss
def naive_poly1(x, y, epsilon=1.0):
    p = ops.sigmoid(x)
    return -y * ops.log(p) - (1 - y) * ops.log(1 - p) + epsilon * (y * (1 - p) + (1 - y) * p)
"""
IMPL = ("--impl", "defined.py:naive_poly1", "--preset", "quick", "--device", "cpu")


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "defined.py").write_text(SOURCE)
    return tmp_path


def test_parity_compares_the_kernel_with_the_formula(directory):
    run_lossbench("parity", *IMPL, cwd=directory)
    (record,) = filter_by_type(ComparisonRecord, read_stored_records(directory, "parity"))
    assert record.comparison.verdict == "same"
    assert {(each.kind, each.side) for each in record.comparison.observations} == {
        ("not-finite", "old")
    }


def test_bench_times_the_formula_as_the_baseline(directory):
    flags = ("--implementation", "stock", "--shape", "8x16", "--extra-time", 0)
    run_lossbench("bench", *IMPL, *flags, cwd=directory)
    records = read_stored_records(directory, "bench")
    sources = {
        r.implementation.name: r.source
        for r in records
        if r.samples and not r.implementation.control
    }
    assert sources == {IMPL[1]: IMPL[1], "stock": f"the eager formula of {IMPL[1]}"}
