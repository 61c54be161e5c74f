"""Speed-ups, and how the report presents them."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from lossbench.report import costs, speedup_charts, speedups, timing, versions
from lossbench.report.assemble import build_document
from lossbench.report.charts import ChartRenderer
from lossbench.report.document import Items, Table, Text
from lossbench.report.speedups import Timings
from lossbench.results.timing import TimingRecord
from lossbench.spec.implementations import COMPILED, COMPOSED, FUSED, STOCK
from suite.report.sample_runs import LOSS_NAMES, NO_KERNEL, make_run, make_timing

ONE_THREAD_NOTE = "Paddle's stock operations use one thread"


def get_speed_rows(records):
    section = timing.build_speed_section(Timings(records, {}), ChartRenderer())
    table = next(block for block in section.blocks if isinstance(block, Table))
    return [[cell.text for cell in row] for row in table.cells]


def get_text(section):
    texts = [block.text for block in section.blocks if isinstance(block, Text)]
    texts += [cell.text for b in section.blocks if isinstance(b, Items) for cell in b.cells]
    return " ".join(texts)


def make_unavailable(implementation, **axes):
    return TimingRecord.make_pending(make_timing(1, implementation, **axes)).with_failure(NO_KERNEL)


def test_every_case_has_a_row_with_its_times_or_reasons():
    rows = get_speed_rows([
        *(make_timing(s, name) for s, name in ((8, STOCK), (3, COMPILED), (1, FUSED))),
        make_unavailable(STOCK, dtype="float16"),
        make_timing(1, FUSED, dtype="float16"),
        make_unavailable(STOCK, loss="bce"),
    ])  # fmt: skip
    not_run = f"not run: {NO_KERNEL.reason}"
    assert [row[2:] for row in rows] == [
        ["8 s ±0%", "3 s ±0%", "1 s ±0%", "3× (3–3) against compiled"],
        [not_run, "–", "1 s ±0%", "no baseline ran"],
        [not_run, "–", "–", "–"],
    ]


def test_summary_counts_and_lists_the_cases_without_a_speedup():
    speedup_by_row_count = {1: 0.5, 2: 1, 4: 3, 8: 3, 16: 3, 64: 2, 128: 8}
    records = [
        make_timing(seconds, name, shape=(row_count, 1000))
        for row_count, speedup in speedup_by_row_count.items()
        for name, seconds in (
            (STOCK, 2 * speedup),
            (COMPILED, speedup),
            (FUSED, 1),
            (COMPOSED, 2.5),
        )
    ]
    timings = Timings(records, {})
    (summary,) = speedups.summarize_speedups(timings)
    assert (summary.case_count, summary.faster_count, summary.slower_count) == (7, 5, 1)
    assert summary.large_speedups == pytest.approx([2, 8])
    assert summary.large_mean == pytest.approx(4)
    text = get_text(timing.build_speed_summary(timings))
    assert "1×1000, float32, mean: 0.5×" in text and "2×1000, float32, mean: inconclusive" in text
    assert "4×1000" not in text and "slower than the baseline in 3 of 7" in text


def test_each_control_is_counted_once():
    records = [make_timing(1, FUSED), make_timing(1.1, replace(FUSED, control=True))]
    text = get_text(timing.build_speed_section(Timings(records, {}), ChartRenderer()))
    assert "1 control " in text and "10.0%" in text


def test_slower_version_is_reported_unless_its_timing_was_contended():
    records = [
        make_timing(1, STOCK, version="2.6"),
        make_timing(4, STOCK, version="2.7", interpreter=1),
    ]
    (summary,) = versions.summarize_versions(records, 2)
    assert summary.tone == "bad" and "4× (4–4)" in summary.text
    _, table = versions.build_version_tables(records, 2)
    assert table.columns[2:4] == ("torch 2.6", "torch 2.7")

    contended = [replace(record, disturbed=1) for record in records]
    assert [text.tone for text in versions.summarize_versions(contended, 2)] == [""]
    assert timing.build_speed_summary(Timings(contended, {})).blocks[0].tone == "bad"


def test_paddle_speedup_is_stated_with_the_one_thread_ratio(sample_run):
    timings = Timings(sample_run.get_records("bench"), {})
    (comparison,) = speedups.compare_paddle_threads(timings)
    assert comparison == ("paddle", 2, 1, pytest.approx(20), pytest.approx(40))

    document, summaries = build_document([sample_run])
    speed_section = next(section for section in document.sections if section.title == "Speed")
    for section in (document.answers[2], *summaries["timing"], speed_section):
        text = get_text(section)
        assert ONE_THREAD_NOTE in text and "20× on one thread" in text, section.title
    assert "paddle fused (stock: 1 thread)" in speedup_charts.build_overview_chart(timings).svg
    rows = {tuple(row[:2]): row[-1] for row in get_speed_rows(timings.records)}
    assert "20× (20–20)" in rows["paddle", "focal, 256×1000, float32, mean"]
    assert "1 thread" in rows["paddle", "bce, 32×152, float32, mean"]


@pytest.mark.parametrize(
    "axes, has_note, suggests_one_thread",
    [
        ({"framework": "paddle"}, True, True),
        ({"framework": "paddle", "threads": 1}, True, False),
        ({"framework": "paddle", "device": "cuda"}, False, False),
        ({"framework": "torch"}, False, False),
    ],
)
def test_thread_note_applies_to_paddle_on_a_cpu(axes, has_note, suggests_one_thread):
    run = make_run(bench=[make_timing(9, STOCK, **axes), make_timing(1, FUSED, **axes)])
    text = get_text(build_document([run])[0].answers[2])
    assert (ONE_THREAD_NOTE in text, "--threads 1" in text) == (has_note, suggests_one_thread)


def test_memory_chart_covers_every_loss():
    cases = [{"shape": (row_count, 10**6)} for row_count in range(2, 9)] + [{"loss": "bce"}]
    records = [replace(make_timing(1, FUSED, **axes), peak_memory=10**6) for axes in cases]
    (chart,) = costs.build_memory_section(Timings(records, {}), ChartRenderer()).blocks[1].charts
    assert "bce, 256×1000" in chart.svg and chart.svg.count("focal, ") == 5


def test_every_chart_row_names_its_loss(sample_run):
    other_shape = [
        make_timing(1, name, loss="varifocal", shape=(8, 4, 9)) for name in (STOCK, FUSED)
    ]
    timings = Timings([*sample_run.get_records("bench"), *other_shape], {})
    chart = next(speedup_charts.build_case_charts(timings, ChartRenderer()))
    labels = [
        "".join(element.itertext()).strip()
        for element in ElementTree.fromstring(chart.svg).iter()
        if element.get("id", "").startswith("ytick")
    ]
    assert labels == [*LOSS_NAMES, "focal, 1 thread", "focal, γ = 1.5", "varifocal, 8×4×9"]
