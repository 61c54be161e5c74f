"""Render records as CSV, one row per record."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import zip_longest
from typing import Any

from ..results.files import Run
from ..results.parity import Example
from ..results.records import Record
from ..results.statistics import estimate_interval, estimate_seconds
from ..results.timing import TimingRecord
from ..spec.catalog import ALL_PARAMETER_NAMES
from ..spec.implementations import Implementation
from ..spec.parameters import Parameters

# Arrays and source code are stored only in the JSON files.
OMITTED_FIELDS = (
    "samples",
    "device_samples",
    "yardstick",
    "error_by_logit",
    "reproducer",
    "losses",
    "distances",
    "analysis",
    "comparison",
)


def _format_value(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return ("x" if name.endswith("shape") else " ").join(map(str, value))
    if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@"):
        return f"'{value}"  # prevents a spreadsheet from evaluating it as a formula
    return value


def _flatten_fields(item: Record | Example, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (column, value) for each field, each parameter and each field of the example."""
    for name in (field.name for field in fields(item) if field.name not in OMITTED_FIELDS):
        value = getattr(item, name)
        if isinstance(value, Parameters):
            yield from ((prefix + key, value.get(key)) for key in ALL_PARAMETER_NAMES)
        elif isinstance(value, Example):
            yield from _flatten_fields(value, f"{name}_")
        elif isinstance(value, Implementation):
            yield name, str(value)
        elif name != "example":
            yield prefix + name, value


def _format_times(record: TimingRecord) -> dict[str, str]:
    names = ("seconds", "seconds_low", "seconds_high", "device_seconds")
    times = [*estimate_interval(record.samples)] if record.samples else []
    times += [estimate_seconds(record.device_samples)] if record.device_samples else []
    return dict(zip_longest(names, (f"{time:.5g}" for time in times), fillvalue=""))


def render_csv(runs: Sequence[Run], command: str) -> str:
    rows = []
    for run in runs:
        for record in run.get_records(command):
            row = {"run": run.name} if len(runs) > 1 else {}
            row |= _flatten_fields(record)
            if isinstance(record, TimingRecord):
                row |= _format_times(record)
            rows.append({name: _format_value(name, value) for name, value in row.items()})
    buffer = io.StringIO()
    columns = dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(buffer, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()
