"""Accuracy grades as table cells, and tables with one column per implementation."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from ..results.parity import AccuracyRecord
from ..results.records import GRADES, Grade, Record
from ..spec.arrays import get_finfo
from ..spec.cases import LABEL_FORMS, MODES, Case, get_mode_name
from .document import NOT_RUN, Block, Cell, Facets, Heading, Row, SearchIndex, Table, Text, Tone
from .formatting import (
    EMPTY_CELL,
    format_count,
    format_digits,
    format_implementation,
    format_percent,
    format_platform,
    format_subset,
    group_by,
    make_not_run_cell,
)

GRADE_SYMBOLS: dict[Grade, tuple[str, Tone]] = {
    "within bound": ("✓", "good"),
    "close": ("≈", "fair"),
    "wrong": ("✗", "bad"),
}
GRADE_LEGEND = Text(
    "The worst result against an exact reference. ✓ Within the error bound of sigmoid_losses, "
    "with the largest error in eps, the dtype's machine epsilon. ≈ Within typical test tolerances, "
    "with the minimum number of correct digits. ✗ Outside them or not finite, with the percentage "
    "of elements. – Not tested.",
    "muted",
)


def make_grade_cell(grade: Grade, error: float | None, detail: str = "") -> Cell:
    symbol, tone = GRADE_SYMBOLS[grade]
    return Cell(f"{symbol} {grade}" + f" ({detail})" * bool(detail), error, tone)


def _format_correct_digits(records: Sequence[AccuracyRecord]) -> str:
    relative_error = max((r.error or 0) * float(get_finfo(r.dtype).eps) for r in records)
    if not 0 < relative_error <= 0.1:
        return "tiny values lost"
    return format_count(int(-math.log10(relative_error)), "digit")


def make_worst_grade_cell(records: Sequence[AccuracyRecord]) -> Cell:
    """Return the worst grade of `records`, or the reason why none has a grade."""
    graded = [record for record in records if record.grade]
    grade = max((r.grade for r in graded if r.grade), key=GRADES.index, default=None)
    if grade != "wrong" and (error_count := sum(record.status == "error" for record in records)):
        return Cell(f"✗ {format_count(error_count, 'error')}", math.inf, "bad", NOT_RUN)
    if grade is None:
        return make_not_run_cell(records[0].reason) if records else EMPTY_CELL
    error = max(record.error or 0 for record in graded)
    if grade == "wrong":
        fraction = sum(r.wrong or 0 for r in graded) / max(sum(r.elements or 0 for r in graded), 1)
        return make_grade_cell(grade, error, format_percent(fraction).text)
    if grade == "close":
        detail = _format_correct_digits([record for record in graded if record.grade == grade])
        return make_grade_cell(grade, error, detail)
    return make_grade_cell(grade, error, f"{format_digits(error, 2)} eps")


def _collect_columns(records: Iterable[Record]) -> dict[str, Facets]:
    """Return the facets of each implementation's column by title, grouped by framework."""
    return {
        format_implementation(record): Facets(platform, implementation=record.implementation.name)
        for platform, group in group_by(records, format_platform).items()
        for record in group
    }


def _make_grade_cells(records: Iterable[AccuracyRecord], columns: Iterable[str]) -> list[Cell]:
    by_column = group_by(records, format_implementation)
    return [make_worst_grade_cell(by_column.get(column, ())) for column in columns]


def build_grade_table(
    records: Sequence[AccuracyRecord], axes: Sequence[str], collapsed_title: str = ""
) -> Table:
    """Return a table with one row per combination of the record attributes in `axes`."""
    columns, rows = _collect_columns(records), []
    for key, group in group_by(records, lambda r: tuple(getattr(r, a) for a in axes)).items():
        facets = Facets(**{a: v for a, v in zip(axes, key, strict=True) if a in Facets._fields})
        rows.append(Row([*key, *_make_grade_cells(group, columns)], SearchIndex([facets])))
    table = Table(
        [*map(str.capitalize, axes), *columns], rows, collapsed_title,
        key_column_count=len(axes), column_facets=columns,
    )  # fmt: skip
    return replace(table, html_only=bool(collapsed_title))


def _has_value(axis: str, value: object, case: Case) -> bool:
    return bool(getattr(case, axis) == value)


# The predicate of each row, by table title and row title.
MODE_TABLES: dict[str, dict[str, Callable[[Case], object]]] = {
    "Label formats": {
        **{name: partial(_has_value, "label_form", form) for form, name in LABEL_FORMS.items()},
        "ignored labels": lambda case: case.ignored,
        "label smoothing": lambda case: case.label_smoothing,
        "a per-class parameter": lambda case: case.per_class,
    },
    "Execution modes": {
        **{get_mode_name(mode): partial(_has_value, "mode", mode) for mode in MODES},
        "in a linear head": lambda case: case.is_head,
        "labels that require a gradient": partial(_has_value, "direction", "labels"),
        "weights that require a gradient": partial(_has_value, "direction", "weights"),
        "under a loss scaler": partial(_has_value, "upstream", "scaled"),
        "a changing grad_output": partial(_has_value, "upstream", "changing"),
    },
}


def build_mode_tables(records: Sequence[AccuracyRecord]) -> list[Block]:
    """Return tables with one row per label format and execution mode."""
    blocks: list[Block] = []
    all_losses = dict.fromkeys(record.loss for record in records)
    for title, predicates in MODE_TABLES.items():
        groups = {name: list(filter(predicate, records)) for name, predicate in predicates.items()}
        columns = _collect_columns(record for group in groups.values() for record in group)
        rows = []
        for name, group in groups.items():
            if group:
                loss_names = format_subset((record.loss for record in group), all_losses)
                rows.append([Cell(name), Cell(loss_names), *_make_grade_cells(group, columns)])
        if rows:
            table = Table(["Case", "Losses", *columns], rows, is_filterable=False)
            blocks += [Heading(title), table]
    return [GRADE_LEGEND, *blocks] if blocks else []
