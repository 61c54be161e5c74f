"""Charts of time against size, peak memory, and accuracy against speed."""

from collections.abc import Callable, Iterable

from ..results.statistics import Ratio
from ..results.timing import TimingRecord
from ..spec.arrays import get_numpy_dtype
from ..spec.cases import Case, count_elements
from .charts import ChartRenderer, ReferenceLine, Series, clamp_error
from .document import Block, Chart, Charts, Section, Text
from .formatting import (
    format_case_options,
    format_count,
    format_implementation,
    format_platform,
    group_by,
    join_words,
)
from .speedup_charts import format_row_label
from .speedups import BenchmarkGroup, Timings, describe_paddle_threads, get_seconds, select_groups

MIN_LOGITS_BYTES = 2**19  # below this, page granularity makes peak memory too coarse
MAX_SCALING_CHARTS = 8
LARGEST_CASE_COUNT = 5  # in a memory chart, in addition to the largest case of each loss


def _make_series(
    groups: Iterable[BenchmarkGroup],
    get_x: Callable[[TimingRecord], float],
    get_y: Callable[[TimingRecord], float],
) -> list[Series]:
    """Return one series per implementation, with one point per group."""
    records = (record for group in groups for record in group.records.values())
    return [
        Series(name, [*map(get_x, points)], [*map(get_y, points)])
        for name, points in group_by(records, lambda r: str(r.implementation)).items()
    ]


def _make_timing_note(text: str, timings: Timings) -> Text:
    return Text(" ".join([text, *describe_paddle_threads(timings)]), "muted")


def build_scaling_section(timings: Timings, renderer: ChartRenderer) -> Section | None:
    charts: list[Chart] = []
    by_size = sorted(timings.groups, key=lambda group: count_elements(group.case))
    for case in dict.fromkeys(group.case.to_case(shape=()) for group in timings.groups):
        groups = [group for group in by_size if group.case.to_case(shape=()) == case]
        if len(groups) < 3 or len(charts) >= MAX_SCALING_CHARTS:
            continue
        series = _make_series(groups, count_elements, lambda record: 1e3 * get_seconds(record))
        lower_bound = None
        if bandwidth := timings.bandwidths.get((case.framework, case.device)):
            endpoints = [next(iter(groups[index].records.values())) for index in (0, -1)]
            lower_bound = ReferenceLine(
                f"memory at {bandwidth / 1e9:.0f} GB/s",
                [*map(count_elements, endpoints)],
                [1e3 * (record.bytes or 0) / bandwidth for record in endpoints],
            )
        options = format_case_options(case, timings.default_threads)
        title = ", ".join([case.loss, format_platform(case), case.dtype, case.reduction, *options])
        charts.append(
            renderer.plot_lines(title, "elements", "milliseconds", series, lower_bound, "xy")
        )
    note = _make_timing_note(
        "The thin line is the time to read each input and write each output once in main memory. "
        "An input that fits in a cache can be faster.",
        timings,
    )
    blocks: list[Block] = [note, Charts(charts, markdown_count=1)]
    return Section("Time against size", blocks) if charts else None


def _count_logits_bytes(case: Case) -> int:
    return count_elements(case) * int(get_numpy_dtype(case.dtype).itemsize)


def build_memory_section(timings: Timings, renderer: ChartRenderer) -> Section | None:
    charts: list[Chart] = []
    for platform, groups in timings.groups_by_platform.items():
        large_groups = [
            group
            for group in sorted(groups, key=lambda group: -count_elements(group.case))
            if _count_logits_bytes(group.case) >= MIN_LOGITS_BYTES
            and any(record.peak_memory is not None for record in group.records.values())
        ]
        rows = {}
        for case, records in select_groups(large_groups, large_groups[:LARGEST_CASE_COUNT]):
            label = format_row_label(case, Case(loss=case.loss, shape=()), timings.default_threads)
            rows[label] = {
                str(name): Ratio(*[record.peak_memory / _count_logits_bytes(case)] * 3)
                for name, record in records.items()
                if record.peak_memory is not None
            }
        if rows:
            x_label = "peak extra memory / size of the logits"
            charts.append(renderer.plot_ratios(platform, x_label, rows, is_logarithmic=False))
    note = Text(
        "The peak memory that one call allocates. With a backward pass, 1× is the gradient itself.",
        "muted",
    )
    return Section("Memory", [note, Charts(charts)], html_only=True) if charts else None


def build_tradeoff_section(timings: Timings, renderer: ChartRenderer) -> Section | None:
    charts = [
        renderer.plot_lines(
            platform,
            "million elements per second",
            "largest error, in eps",
            _make_series(
                groups,
                lambda record: count_elements(record) / get_seconds(record) / 1e6,
                lambda record: clamp_error(record.error or 0),
            ),
            log_axes="xy",
            is_connected=False,
        )
        for platform, groups in timings.groups_by_platform.items()
    ]
    note = (
        "One point per timed case of any loss, checked against the reference. The lower right is "
        "best. eps is the dtype's machine epsilon."
    )
    blocks: list[Block] = [_make_timing_note(note, timings), Charts(charts)]
    failures = (record for record in timings.measured_records if record.status == "fail")
    for name, records in group_by(failures, format_implementation).items():
        is_library = records[0].implementation.is_library
        outcome = "exceeded its error bound" if is_library else "returned a wrong result"
        cases = format_count(len(records), "timed case")
        losses = join_words(record.loss for record in records)
        blocks.append(Text(f"✗ {name} {outcome} in {cases} of {losses}.", "bad"))
    return Section("Accuracy against speed", blocks, html_only=True) if charts else None
