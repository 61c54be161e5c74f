"""The speed summary and the Speed section."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..results.statistics import estimate_seconds, estimate_time_ratio
from ..results.timing import TimingRecord
from ..spec.cases import count_elements
from ..spec.implementations import COMPOSED, FUSED, UNASSIGNED, Implementation
from . import speedup_charts, speedups, versions
from .charts import ChartRenderer
from .document import SPEED, Block, Cell, Charts, Heading, Items, Row, Section, Table, Text
from .formatting import (
    EMPTY_CELL,
    format_bytes,
    format_configuration,
    format_count,
    format_digits,
    format_duration,
    format_percent,
    format_platform,
    format_ratio,
    group_by,
    make_not_run_cell,
    truncate_reason,
)
from .grades import make_grade_cell
from .search import index_benchmark
from .speedups import LARGE_INPUT, BenchmarkGroup, SpeedupSummary, Timings, get_seconds
from .times import make_time_cell

MAX_LISTED_CASES = 6  # in the summary


def _make_speedup_cell(timings: Timings, group: BenchmarkGroup, name: Implementation) -> Cell:
    """Return the speed-up of `name` over the faster baseline, which the cell names."""
    if name not in group.records:
        return EMPTY_CELL
    if group.baseline is None:
        return Cell("no baseline ran", tone="muted")
    if (speedup := group.get_speedup(name)) is None:
        return EMPTY_CELL
    text = f"{format_ratio(speedup)} against {group.baseline.implementation}"
    if speedups.has_single_threaded_stock(group.case) and (group.case.threads or 1) > 1:
        text += ", which uses 1 thread"
        if name == timings.backend and (one_thread := timings.get_one_thread_speedup(group.case)):
            text += f"; {format_ratio(one_thread)} with both on 1"
    return Cell(text, speedup.value, "good" if speedup.low > 1 else "fair")


def _format_summary(backend: Implementation, summary: SpeedupSummary) -> str:
    total = format_count(summary.case_count, "case")
    text = f"{summary.platform}: {backend} is faster in {summary.faster_count} of {total}"
    if summary.slower_count:
        text += f", slower in {summary.slower_count}"
    if inconclusive_count := summary.case_count - summary.faster_count - summary.slower_count:
        text += f", inconclusive in {inconclusive_count}"
    if summary.large_speedups:
        text += (
            f". From {LARGE_INPUT // 1000}k elements up "
            f"({format_count(len(summary.large_speedups), 'case')}), the geometric mean is "
            f"{format_digits(summary.large_mean)}× and the minimum "
            f"{format_digits(min(summary.large_speedups))}×"
        )
    return f"{text}."


def _list_notable_cases(timings: Timings) -> Iterator[str]:
    """Yield every case of a small run, or else those without a significant speed-up."""

    def format_case(group: BenchmarkGroup) -> str:
        configuration = format_configuration(group.case, timings.default_threads)
        return f"{format_platform(group.case)}, {configuration}"

    pairs = timings.collect_speedups(timings.backend)
    if not pairs:
        for group in timings.groups[:MAX_LISTED_CASES]:
            times = (
                f"{name} {make_time_cell(r.samples).text}" for name, r in group.records.items()
            )
            yield f"{format_case(group)}: {', '.join(times)}"
    prefix = ""
    if len(pairs) > MAX_LISTED_CASES:
        prefix = "No significant speed-up in "
        pairs = sorted((pair for pair in pairs if pair[1].low <= 1), key=lambda pair: pair[1].value)
    for group, _ in pairs[:MAX_LISTED_CASES]:
        speedup = _make_speedup_cell(timings, group, timings.backend)
        yield f"{prefix}{format_case(group)}: {speedup.text}"
    if remainder := pairs[MAX_LISTED_CASES:]:
        yield f"{prefix}{format_count(len(remainder), 'more case')}."


def _describe_fallback_cost(timings: Timings) -> Iterator[str]:
    if timings.backend == FUSED and (pairs := timings.collect_speedups(COMPOSED)):
        slower_count = sum(speedup.high < 1 for _, speedup in pairs)
        yield (
            f"{COMPOSED}, the fallback for {FUSED}, is slower than the baseline in "
            f"{slower_count} of {format_count(len(pairs), 'case')}."
        )


def describe_contention(timings: Timings) -> Iterator[Text]:
    groups = [*timings.groups, *timings.head_groups]
    if count := sum(group.is_contended for group in groups):
        cases = f"{count} of {format_count(len(groups), 'case')}"
        yield Text(f"Other processes competed for the CPU in {cases}; do not rely on those.", "bad")


def describe_failures(timings: Timings) -> Iterator[Text]:
    records = (record for record in timings.records if not record.implementation.is_baseline)
    for name, group in group_by(records, lambda r: r.implementation.without_control).items():
        if reasons := [record.reason for record in group if record.status == "error"]:
            cases = format_count(len(reasons), "case")
            yield Text(f"{name} failed in {cases}: {reasons[0]}", "bad")
        if wrong_count := sum(record.status == "fail" for record in group):
            cases = f"{wrong_count} of {format_count(len(group), 'case')}"
            yield Text(f"{name} is wrong in {cases}; lossbench parity gives the details.", "bad")


def _describe_user_losses(timings: Timings) -> Iterator[Text]:
    """Compare each user loss with the fastest other implementation in its first case."""
    for name in timings.user_losses:
        if group := next((g for g in timings.groups if {*g.records} > {name}), None):
            fastest = min((r for n, r in group.records.items() if n != name), key=get_seconds)
            yield Text(
                f"The time of {name} over that of {fastest.implementation}, at "
                f"{format_configuration(group.case, timings.default_threads)}: "
                f"{format_ratio(estimate_time_ratio(group.records[name], fastest))}."
            )


def _describe_method(timings: Timings) -> str:
    threads = format_count(timings.default_threads, "thread")
    text = f"A case is one loss, shape, dtype and execution mode, timed on {threads}."
    if baselines := timings.baseline_description:
        text += f" The baseline is {'the faster of ' * (' and ' in baselines)}{baselines}."
    if groups := [group for group in timings.groups if group.baseline is None]:
        stock_records = (
            timings.records_by_case.get(group.case.to_case(implementation=speedups.BASELINES[0]))
            for group in groups
        )
        reasons = dict.fromkeys(truncate_reason(r.reason) for r in stock_records if r and r.reason)
        text += f" No baseline ran in {format_count(len(groups), 'case')}"
        text += f": {'; '.join([*reasons][:3])}." if reasons else "."
    return text


def build_speed_summary(timings: Timings) -> Section:
    chart = speedup_charts.build_overview_chart(timings)
    items = [
        *(_format_summary(timings.backend, s) for s in speedups.summarize_speedups(timings)),
        " ".join(speedups.describe_paddle_threads(timings)),
        *_list_notable_cases(timings),
        *_describe_fallback_cost(timings),
    ]
    blocks: list[Block] = [
        *describe_contention(timings),
        Charts([chart] if chart else [], markdown_count=1),
        Items([*filter(None, items)]),
        *describe_failures(timings),
        *_describe_user_losses(timings),
        *versions.summarize_versions(timings.unlabeled_records, timings.default_threads),
        Text(_describe_method(timings), "muted", [SPEED]),
    ]
    return Section("How fast is it?", blocks)


def _make_result_cell(record: TimingRecord | None) -> Cell:
    """Return the time of `record`, or the reason why it has none."""
    if record is None:
        return EMPTY_CELL
    if not record.samples:
        return make_not_run_cell(record.reason)
    cell = make_time_cell(record.samples)
    if record.status == "fail":
        return cell._replace(text=f"{cell.text} ✗ wrong result", tone="bad")
    return cell


def build_case_table(timings: Timings, groups: Sequence[BenchmarkGroup]) -> Table:
    """Return a table with one row per group and one column per implementation."""
    has_speedup = timings.backend in timings.implementations
    rows = []
    for group in groups:
        configuration = format_configuration(group.case, timings.default_threads)
        cells: list[str | Cell] = [
            format_platform(group.case),
            configuration + " (contended)" * group.is_contended,
            *(
                _make_result_cell(timings.records_by_case.get(group.case.to_case(implementation=i)))
                for i in timings.implementations
            ),
            *[_make_speedup_cell(timings, group, timings.backend)] * has_speedup,
        ]
        rows.append(Row(cells, index_benchmark(group.case)))
    columns = ["Framework", "Case", *map(str, timings.implementations)]
    columns += [f"Speed-up of {timings.backend}"] * has_speedup
    return Table(columns, rows, key_column_count=2)


def _list_loss_groups(timings: Timings) -> list[BenchmarkGroup]:
    """Return every group but the linear heads, including those in which nothing ran."""
    return [group for group in timings.groups_by_case.values() if not group.case.is_head]


def build_mode_table(timings: Timings) -> list[Block]:
    """Return the times of the cases with a non-default label format or execution mode."""
    groups = [group for group in _list_loss_groups(timings) if group.case.describe_options()]
    table = replace(build_case_table(timings, groups), html_only=True)
    return [Heading("Speed by label format and execution mode"), table] if groups else []


def _describe_noise(timings: Timings) -> Iterator[str]:
    ratios = []
    for control in timings.measured_records:
        if control.implementation.control:
            case = control.to_case(implementation=control.implementation.without_control)
            if (record := timings.records_by_case.get(case)) and record.samples:
                ratios.append(estimate_time_ratio(control, record))
    if ratios:
        largest = max(max(ratio.value, 1 / ratio.value) for ratio in ratios) - 1
        yield (
            f"As a measure of noise, {format_count(len(ratios), 'control')} timed the same code "
            f"twice: the times differed by up to {largest:.1%}, and the difference was "
            f"statistically significant in {sum(ratio.is_significant for ratio in ratios)}."
        )


def _build_detail_table(timings: Timings) -> Table:
    """Return a table with one row per timing record, including throughput and memory."""
    has_device_times = any(record.device_samples for record in timings.measured_records)
    rows = []
    for record in timings.measured_records:
        group = timings.groups_by_case.get(record.to_case(implementation=UNASSIGNED))
        bandwidth = timings.bandwidths.get((record.framework, record.device))
        seconds = estimate_seconds(record.device_samples or record.samples)
        throughput = count_elements(record) / get_seconds(record) / 1e6
        cells: list[str | Cell] = [
            format_platform(record),
            format_configuration(record, timings.default_threads),
            f"{record.implementation}{' (contended)' * bool(record.disturbed)}",
            make_time_cell(record.samples),
            *[make_time_cell(record.device_samples)] * has_device_times,
            _make_speedup_cell(timings, group, record.implementation) if group else EMPTY_CELL,
            Cell(format_digits(throughput), throughput),
            format_bytes(record.bytes),
            format_percent((record.bytes or 0) / seconds / bandwidth if bandwidth else None),
            format_bytes(record.peak_memory),
            format_duration(max(record.first_calls, default=None)),
            make_grade_cell(record.grade, record.error) if record.grade else EMPTY_CELL,
        ]
        rows.append(Row(cells, index_benchmark(record, record.implementation.name)))
    columns = (
        "Framework", "Case", "Implementation", "Time", *["Device time"] * has_device_times,
        "Speed-up", "M elements/s", "Minimum traffic", "Share of memory bandwidth",
        "Peak memory", "First call", "Result",
    )  # fmt: skip
    return Table(columns, rows, f"All {len(rows)} timings", html_only=True, key_column_count=3)


def build_speed_section(timings: Timings, renderer: ChartRenderer) -> Section:
    method = [
        "Each time is for one call of the public function, forward and backward unless stated "
        "otherwise. Times and ratios have a 95% confidence interval."
    ]
    if all(record.yardstick for record in timings.measured_records):
        method.append(
            "The implementations were interleaved and ratios are paired by round, so a ratio can "
            "be more precise than its two times."
        )
    blocks: list[Block] = [
        Text(" ".join([*method, *_describe_noise(timings)]), "muted"),
        *describe_contention(timings),
    ]
    if thread_note := " ".join(speedups.describe_paddle_threads(timings)):
        blocks.append(Text(thread_note))
    charts = list(speedup_charts.build_case_charts(timings, renderer))
    blocks += [
        build_case_table(timings, _list_loss_groups(timings)),
        Charts(charts, collapsed_title="Charts of the speed-up over stock"),
        _build_detail_table(timings),
        *versions.build_version_tables(timings.unlabeled_records, timings.default_threads),
    ]
    return Section(SPEED, blocks)
