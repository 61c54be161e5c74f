"""The sections that give time and peak memory for linear heads and for segmentation losses."""

from collections.abc import Iterator, Sequence

from .document import HEADS, SEGMENTATION, Block, Cell, Items, Row, Section, Table, Text
from .formatting import (
    EMPTY_CELL,
    format_bytes,
    format_configuration,
    format_platform,
    format_ratio,
)
from .search import index_benchmark
from .speedups import BenchmarkGroup, Timings, has_single_threaded_stock
from .times import make_time_cell
from .timing import MAX_LISTED_CASES, build_case_table, describe_contention, describe_failures


def _build_memory_table(timings: Timings, groups: Sequence[BenchmarkGroup]) -> Table:
    names = [name for name in timings.implementations if any(name in g.records for g in groups)]
    rows = []
    for case, records in groups:
        cells: list[str | Cell] = [
            format_platform(case),
            format_configuration(case, timings.default_threads),
            *(format_bytes(records[n].peak_memory) if n in records else EMPTY_CELL for n in names),
        ]
        rows.append(Row(cells, index_benchmark(case)))
    return Table(["Framework", "Case", *map(str, names)], rows, key_column_count=2)


def _build_tables(timings: Timings, groups: Sequence[BenchmarkGroup]) -> list[Block]:
    return [
        Text("", lead="Time per call."),
        build_case_table(timings, groups),
        Text("It includes the gradients, but not the inputs.", lead="Peak memory of one call."),
        _build_memory_table(timings, groups),
    ]


def _describe_heads(timings: Timings) -> Iterator[str]:
    for group in timings.head_groups[:MAX_LISTED_CASES]:
        configuration = format_configuration(group.case, timings.default_threads)
        prefix = f"{format_platform(group.case)}, {configuration}"
        baseline, speedup = group.baseline, group.get_speedup(timings.backend)
        if baseline and speedup:
            memory = [
                format_bytes(r.peak_memory) for r in (group.records[timings.backend], baseline)
            ]
            yield (
                f"{prefix}: {format_ratio(speedup)} against {baseline.implementation}, "
                f"in {memory[0].text} instead of {memory[1].text}"
            )
        else:
            results = (
                f"{name} {make_time_cell(r.samples).text} in {format_bytes(r.peak_memory).text}"
                for name, r in group.records.items()
            )
            yield f"{prefix}: {', '.join(results)}"


def build_head_summary(timings: Timings) -> Section:
    blocks: list[Block] = [Items([*_describe_heads(timings)])]
    if not timings.groups:  # otherwise the speed summary has these
        blocks += [*describe_contention(timings), *describe_failures(timings)]
    note = "The other speed-ups and their means do not include linear heads."
    return Section("How fast is a fused head?", [*blocks, Text(note, "muted", [HEADS])])


def build_head_section(timings: Timings) -> Section | None:
    groups = [group for group in timings.groups_by_case.values() if group.case.is_head]
    if not groups:
        return None
    note = (
        "Each call computes logits of the given shape from the features, then the loss and the "
        "gradients of the features, the weight and the bias. stock is the framework's linear layer "
        "followed by the stock loss, and compiled has both in one graph."
    )
    if any(has_single_threaded_stock(g.case.to_case(feature_count=None)) for g in groups):
        note += " In Paddle's baselines only the matrix products can use several threads."
    return Section(HEADS, [Text(note, "muted"), *_build_tables(timings, groups)])


def build_segmentation_section(timings: Timings) -> Section | None:
    groups = [group for group in timings.groups_by_case.values() if group.case.is_segmentation]
    note = Text(
        "stock is the usual handwritten ratio of sums over the sigmoid, plus any stock BCE or "
        "focal loss. It converts a class map to masks within the timed call.",
        "muted",
    )
    return Section(SEGMENTATION, [note, *_build_tables(timings, groups)]) if groups else None
