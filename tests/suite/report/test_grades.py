from dataclasses import replace

import pytest

from lossbench.report import findings, formatting
from lossbench.report.grades import make_worst_grade_cell
from lossbench.results.parity import AccuracyRecord, Example
from lossbench.spec.implementations import STOCK

PASSING = AccuracyRecord(
    loss="bce", framework="torch", implementation=STOCK, shape=(2, 3), status="pass",
    grade="within bound", error=1.0, elements=1000,
)  # fmt: skip


@pytest.mark.parametrize(
    "changes, text",
    [
        ({}, "✓ within bound (1 eps)"),
        ({"grade": "close", "error": 500.0}, "≈ close (4 digits)"),
        ({"grade": "close", "error": 4.5e15, "dtype": "float64"}, "≈ close (tiny values lost)"),
        ({"grade": "wrong", "wrong": 998}, "✗ wrong (100%)"),
        ({"grade": "wrong", "wrong": 1, "elements": 10**7}, "✗ wrong (under 0.01%)"),
        ({"grade": None, "status": "unavailable", "reason": "no kernel"}, "not run: no kernel"),
    ],
)
def test_grade_cell_text(changes, text):
    assert make_worst_grade_cell([replace(PASSING, **changes)]).text == text


def test_passing_records_do_not_hide_an_error():
    assert (
        make_worst_grade_cell([PASSING, replace(PASSING, grade=None, status="error")]).text
        == "✗ 1 error"
    )


@pytest.mark.parametrize(
    "names, expected", [("abcde", "all"), ("abde", "all except c"), ("aba", "a and b")]
)
def test_subset_is_listed_in_its_shorter_form(names, expected):
    assert formatting.format_subset(names, "abcde") == expected


def test_rounding_up_adds_no_exponent():
    assert [formatting.format_digits(value) for value in (999.6, 99.96)] == ["1,000", "100"]


def test_overflowing_sum_is_not_classified_as_a_wrong_divisor():
    example = Example(shape=(1, 16), logit=-4e307, label=1, upstream=1, reduction="mean")
    record = replace(
        PASSING, dtype="float64", status="fail", grade="wrong", symptom="not finite",
        example=example, got=float("inf"), expected=4e307,
    )  # fmt: skip
    assert findings.classify_record(record) == "overflow"
