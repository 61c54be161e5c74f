"""Compare several versions of one framework that were timed in the same run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..results.statistics import estimate_time_ratio
from ..results.timing import TimingRecord
from .document import Block, Cell, Heading, Row, Table, Text
from .formatting import format_configuration, format_count, format_ratio, group_by
from .search import index_benchmark
from .times import make_time_cell

# The summary counts a ratio whose entire confidence interval is beyond this factor.
CHANGE_THRESHOLD = 1.1


def _format_framework(record: TimingRecord, records: Sequence[TimingRecord]) -> str:
    """Append the version if the run has several, and the interpreter's number if two share it."""
    if record.version is None:
        return record.framework
    is_duplicate = any(
        (other.framework, other.version) == (record.framework, record.version)
        and other.interpreter < record.interpreter
        for other in records
    )
    return f"{record.framework} {record.version}{f' ({record.interpreter + 1})' * is_duplicate}"


def label_versions(records: Sequence[TimingRecord]) -> list[TimingRecord]:
    """Include the version in `framework`, so that grouping by framework separates versions."""
    return [replace(record, framework=_format_framework(record, records)) for record in records]


def _pair_records(
    records: Sequence[TimingRecord],
) -> dict[tuple[str, str], list[tuple[TimingRecord, TimingRecord]]]:
    """Pair the first interpreter's records with each later one's, by the two framework labels."""
    records = [r for r in records if r.samples and r.version and not r.implementation.control]
    first = {record.to_case(): record for record in records if record.interpreter == 0}
    pairs = [(first[r.to_case()], r) for r in records if r.interpreter and r.to_case() in first]
    return group_by(
        pairs, lambda p: (_format_framework(p[0], records), _format_framework(p[1], records))
    )


def summarize_versions(records: Sequence[TimingRecord], default_threads: int) -> Iterator[Text]:
    for (old_name, new_name), pairs in _pair_records(records).items():
        ratios = [(estimate_time_ratio(new, old), new) for old, new in pairs if not new.disturbed]
        slower = [(ratio, record) for ratio, record in ratios if ratio.low > CHANGE_THRESHOLD]
        faster_count = sum(ratio.high < 1 / CHANGE_THRESHOLD for ratio, _ in ratios)
        text = (
            f"Against {old_name}, {new_name} is over {CHANGE_THRESHOLD - 1:.0%} slower in "
            f"{len(slower)} of {format_count(len(ratios), 'uncontended timing')}, "
            f"and that much faster in {faster_count}."
        )
        if slower:
            ratio, record = max(slower, key=lambda pair: pair[0].value)
            text += (
                f" The worst is {record.implementation} at "
                f"{format_configuration(record, default_threads)}: {format_ratio(ratio)} the time."
            )
        yield Text(text, "bad" if slower else "")


def build_version_tables(records: Sequence[TimingRecord], default_threads: int) -> Iterator[Block]:
    for (old_name, new_name), pairs in _pair_records(records).items():
        ratios = [(estimate_time_ratio(new, old), old, new) for old, new in pairs]
        rows = []
        for ratio, old, new in sorted(ratios, key=lambda row: -row[0].value):
            device = "" if old.device == "cpu" else f", on {old.device}"
            cells: list[str | Cell] = [
                format_configuration(old, default_threads) + device,
                str(old.implementation) + " (contended)" * bool(old.disturbed),
                make_time_cell(old.samples),
                make_time_cell(new.samples),
                Cell(
                    format_ratio(ratio), ratio.value, "bad" if ratio.low > CHANGE_THRESHOLD else ""
                ),
            ]
            rows.append(Row(cells, index_benchmark(old, old.implementation.name)))
        yield Heading(f"{new_name} against {old_name}")
        columns = ("Case", "Implementation", old_name, new_name, "Time ratio")
        yield Table(columns, rows, key_column_count=2)
