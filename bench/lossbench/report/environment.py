"""The environment table, and notices about inconsistent or interrupted runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

from ..errors import Cause
from ..results.environment import diff_properties, flatten_environment
from ..results.files import Results, Run
from ..results.records import Record, filter_by_type
from ..results.timing import TimingRecord
from ..spec.implementations import STOCK
from .document import ENVIRONMENT, Block, Facets, Row, SearchIndex, Section, Table
from .formatting import format_count, format_platform, get_default_threads

SETTING_LABELS = {"passes": "trials"}  # by the key in the result files


def _count_unfinished_cases(file: Results[Record]) -> int:
    trial_count = int(file.environment.settings.get("passes", 0))
    timings = filter_by_type(TimingRecord, file.records)
    partial_count = sum(0 < len(record.samples) < trial_count for record in timings)
    return partial_count + sum(record.cause is Cause.UNFINISHED for record in file.records)


def collect_notices(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        for (first_command, first), (second_command, second) in combinations(run.files.items(), 2):
            properties = [flatten_environment(file.environment) for file in (first, second)]
            if changes := [change for change in diff_properties(*properties) if "–" not in change]:
                details = "; ".join(f"{name} {old} against {new}" for name, old, new in changes)
                yield (
                    f"In {run.name}, {first_command} and {second_command} ran in different "
                    f"environments: {details}."
                )
        for command, file in run.files.items():
            if count := _count_unfinished_cases(file):
                cases = format_count(count, "case")
                yield f"In {run.name}, {command} was interrupted with {cases} unfinished."


def _format_threads(records: Sequence[Record]) -> str:
    default = get_default_threads(records)
    counts = Counter(r.threads for r in records if r.threads and r.threads != default)
    exceptions = [f"{threads} in {format_count(n, 'case')}" for threads, n in counts.items()]
    return f"{default} ({', '.join(exceptions)})" if exceptions else str(default)


def _list_properties(file: Results[Record]) -> dict[str, str]:
    environment = file.environment
    return {
        "date": environment.created,
        **flatten_environment(environment),
        **{SETTING_LABELS.get(key, key): value for key, value in environment.settings.items()},
        **{
            f"{name}: {device} bandwidth": f"{bandwidth / 1e9:.0f} GB/s"
            for name, worker in environment.workers.items()
            for device, bandwidth in worker.bandwidth.items()
        },
        "threads": _format_threads(file.records),
    }


def build_environment_section(runs: Sequence[Run], records: Sequence[Record]) -> Section:
    columns = {
        command if len(runs) == 1 else f"{run.name}: {command}": _list_properties(file)
        for run in runs
        for command, file in run.files.items()
    }
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(column.get(name, "–") for column in columns.values())] for name in names]
    functions = {
        (format_platform(record), record.loss, record.source)
        for record in records
        if record.implementation == STOCK and record.source
    }
    function_rows = [Row(row, SearchIndex([Facets(*row[:2])])) for row in sorted(functions)]
    blocks: list[Block] = [
        Table(["", *columns], rows, is_filterable=False),
        Table(
            ("Framework", "Loss", "Function"), function_rows, "The function behind each stock loss",
            html_only=True, key_column_count=2,
        ),
    ]  # fmt: skip
    return Section(ENVIRONMENT, blocks)
