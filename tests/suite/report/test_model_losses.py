"""The sections for linear heads and segmentation losses."""

from dataclasses import replace

import pytest

from lossbench.report import answers, speedups
from lossbench.report.assemble import build_document
from lossbench.report.document import HEADS, SEGMENTATION, SPEED, Table
from lossbench.report.speedups import Timings
from lossbench.spec.implementations import FUSED, STOCK
from suite.report.sample_runs import make_run, make_timing


def make_pair(speedup, **axes):
    return [
        replace(make_timing(speedup, STOCK, **axes), peak_memory=8 * 10**6),
        replace(make_timing(1, FUSED, **axes), peak_memory=10**6),
    ]


def get_tables(records, title):
    document, _ = build_document([make_run(bench=records)])
    (section,) = (section for section in document.sections if section.title == title)
    tables = (block for block in section.blocks if isinstance(block, Table))
    return [[[cell.text for cell in row[2:]] for row in table.cells] for table in tables]


def test_heads_are_excluded_from_the_mean_and_the_speed_table():
    records = [*make_pair(8), *make_pair(2, feature_count=64)]
    (summary,) = speedups.summarize_speedups(Timings(records, {}))
    assert (summary.case_count, summary.large_mean) == (1, pytest.approx(8))
    assert len(get_tables(records, SPEED)[0]) == 1


@pytest.mark.parametrize(
    "title, axes", [(HEADS, {"feature_count": 64}), (SEGMENTATION, {"loss": "dice"})]
)
def test_section_has_times_and_peak_memory(title, axes):
    assert get_tables(make_pair(2, **axes), title) == [
        [["2 s ±0%", "1 s ±0%", "2× (2–2) against stock"]],
        [["8 MB", "1 MB"]],
    ]


def test_paddle_head_is_not_single_threaded():
    loss = make_timing(1, STOCK, framework="paddle")
    assert speedups.has_single_threaded_stock(loss)
    assert not speedups.has_single_threaded_stock(replace(loss, feature_count=64))


def test_wrong_head_withdraws_the_recommendation():
    wrong = replace(make_timing(1, FUSED, feature_count=64), status="fail")
    recommendation = answers.choose_recommendation([], [], Timings([*make_pair(8), wrong], {}))
    assert recommendation is answers.Recommendation.LIBRARY_FAILED
