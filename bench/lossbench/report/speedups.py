"""Group timing records by benchmark case, and compute speed-ups over the faster baseline."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from ..results.statistics import Ratio, estimate_seconds, estimate_time_ratio
from ..results.timing import TimingRecord
from ..spec.cases import Case, count_elements
from ..spec.implementations import COMPILED, COMPOSED, FUSED, STOCK, UNASSIGNED, Implementation
from . import versions
from .formatting import (
    format_count,
    format_digits,
    format_platform,
    get_base_framework,
    get_default_threads,
    group_by,
    join_words,
)

BASELINES = (STOCK, COMPILED)
LARGE_INPUT = 64_000  # elements; the summary's mean and minimum cover inputs of at least this size


def get_seconds(record: TimingRecord) -> float:
    return estimate_seconds(record.samples)


def has_single_threaded_stock(case: Case) -> bool:
    """Return whether the stock operations of `case` ignore the thread count, as Paddle's do.

    Its matrix products can use every thread, so this is false for a linear head.
    """
    return get_base_framework(case) == "paddle" and case.device == "cpu" and not case.is_head


class BenchmarkGroup(NamedTuple):
    """The implementations that were timed for one configuration, framework and device."""

    case: Case
    records: dict[Implementation, TimingRecord]

    @property
    def baseline(self) -> TimingRecord | None:
        """The faster of stock and compiled."""
        baselines = [self.records[name] for name in BASELINES if name in self.records]
        return min(baselines, key=get_seconds, default=None)

    @property
    def is_contended(self) -> bool:
        return any(record.disturbed for record in self.records.values())

    def get_speedup(self, implementation: Implementation) -> Ratio | None:
        """Return the baseline's time over that of `implementation`, if they are two timings."""
        baseline, record = self.baseline, self.records.get(implementation)
        if baseline is None or record is None or record is baseline:
            return None
        return estimate_time_ratio(baseline, record)


def select_groups(
    groups: Sequence[BenchmarkGroup], preferred: Sequence[BenchmarkGroup]
) -> list[BenchmarkGroup]:
    """Return `preferred`, followed by the first of `groups` for each loss that it lacks."""
    losses = {group.case.loss for group in preferred}
    by_loss = group_by(groups, lambda group: group.case.loss)
    return [*preferred, *(same[0] for loss, same in by_loss.items() if loss not in losses)]


class Timings:
    """The timing records of a report, indexed by benchmark case."""

    def __init__(
        self, records: Sequence[TimingRecord], bandwidths: Mapping[tuple[str, str], float]
    ) -> None:
        """`bandwidths` is in bytes per second, by framework and device."""
        self.unlabeled_records = records
        self.records = versions.label_versions(records)
        self.measured_records = [record for record in self.records if record.samples]
        self.records_by_case = {record.to_case(): record for record in self.records}
        self.bandwidths = {
            (labeled.framework, record.device): bandwidths.get((record.framework, record.device))
            for record, labeled in zip(records, self.records, strict=True)
        }
        self.default_threads = get_default_threads(self.measured_records)

        candidates = [record for record in self.records if not record.implementation.control]
        by_case = group_by(candidates, lambda record: record.to_case(implementation=UNASSIGNED))
        # Includes the cases in which no implementation could run, unlike `groups`.
        self.groups_by_case = {
            case: BenchmarkGroup(case, {r.implementation: r for r in group if r.samples})
            for case, group in by_case.items()
        }
        measured_groups = [group for group in self.groups_by_case.values() if group.records]
        # A head's time is mostly that of its matrix products, so the summaries exclude it.
        self.groups = [group for group in measured_groups if not group.case.is_head]
        self.head_groups = [group for group in measured_groups if group.case.is_head]
        self.groups_by_platform = group_by(self.groups, lambda group: format_platform(group.case))

        self.implementations = [*dict.fromkeys(record.implementation for record in candidates)]
        measured = {name for group in measured_groups for name in group.records}
        self.backend = COMPOSED if COMPOSED in measured and FUSED not in measured else FUSED
        self.user_losses = [i for i in self.implementations if i.is_user_defined and i in measured]
        self.baseline_description = join_words(str(name) for name in BASELINES if name in measured)

    def collect_speedups(self, name: Implementation) -> list[tuple[BenchmarkGroup, Ratio]]:
        return [(group, speedup) for group in self.groups if (speedup := group.get_speedup(name))]

    def get_one_thread_speedup(self, case: Case) -> Ratio | None:
        """Return the speed-up of `backend` for the same case on one thread, if that was timed."""
        group = self.groups_by_case.get(case.to_case(threads=1))
        return group.get_speedup(self.backend) if group else None


class SpeedupSummary(NamedTuple):
    """The speed-ups of the library's back end on one framework and device."""

    platform: str
    case_count: int
    faster_count: int
    slower_count: int
    large_speedups: list[float]  # from `LARGE_INPUT` elements up, at the default thread count

    @property
    def large_mean(self) -> float:
        return geometric_mean(self.large_speedups)


def summarize_speedups(timings: Timings) -> list[SpeedupSummary]:
    speedups = timings.collect_speedups(timings.backend)
    return [
        SpeedupSummary(
            platform,
            case_count=len(pairs),
            faster_count=sum(speedup.low > 1 for _, speedup in pairs),
            slower_count=sum(speedup.high < 1 for _, speedup in pairs),
            large_speedups=[
                speedup.value
                for group, speedup in pairs
                if count_elements(group.case) >= LARGE_INPUT
                and group.case.threads in (None, timings.default_threads)
            ],
        )
        for platform, pairs in group_by(
            speedups, lambda pair: format_platform(pair[0].case)
        ).items()
    ]


class ThreadComparison(NamedTuple):
    """Geometric mean speed-ups over the cases that ran on both one and `threads` threads."""

    platform: str
    threads: int
    case_count: int
    one_thread: float
    multithreaded: float


def compare_paddle_threads(timings: Timings) -> list[ThreadComparison]:
    pairs = [
        (group.case, one_thread.value, speedup.value)
        for group, speedup in timings.collect_speedups(timings.backend)
        if has_single_threaded_stock(group.case) and (group.case.threads or 1) > 1
        if (one_thread := timings.get_one_thread_speedup(group.case))
    ]
    by_platform = group_by(pairs, lambda pair: (format_platform(pair[0]), pair[0].threads or 1))
    return [
        ThreadComparison(
            platform,
            threads,
            case_count=len(group),
            one_thread=geometric_mean(one_thread for _, one_thread, _ in group),
            multithreaded=geometric_mean(multithreaded for *_, multithreaded in group),
        )
        for (platform, threads), group in by_platform.items()
    ]


def describe_paddle_threads(timings: Timings) -> Iterator[str]:
    """Yield the sentences that must accompany any speed-up over Paddle's baselines on a CPU."""
    cases = [
        group.case
        for group in timings.groups
        if has_single_threaded_stock(group.case) and group.baseline and len(group.records) > 1
    ]
    if not cases:
        return
    if all((case.threads or 1) == 1 for case in cases):
        yield "Paddle's stock operations use one thread, as did every Paddle case in this run."
        return
    yield "Paddle's stock operations use one thread."
    comparisons = compare_paddle_threads(timings)
    for comparison in comparisons:
        platform = f" in {comparison.platform}" if len(comparisons) > 1 else ""
        yield (
            f"In the {format_count(comparison.case_count, 'case')} timed both ways{platform}, the "
            f"speed-up is {format_digits(comparison.one_thread)}× on one thread and "
            f"{format_digits(comparison.multithreaded)}× on {comparison.threads}."
        )
    if not comparisons:
        yield "This run has no one-thread ratio; lossbench bench --threads 1 measures it."
