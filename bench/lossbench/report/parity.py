"""The detailed parity sections: agreement, accuracy, error curves and Paddle's checklist."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..results.parity import (
    AccuracyRecord,
    AgreementRecord,
    ArgumentsRecord,
    select_accuracy_records,
)
from ..results.records import Record, filter_by_type
from ..spec.bounds import get_error_bound, get_fused_bound
from ..spec.implementations import COMPILED, COMPOSED
from ..spec.invalid_calls import INVALID_CALLS
from .charts import ChartRenderer, ReferenceLine, Series, clamp_error
from .document import (
    ACCURACY,
    AGREEMENT,
    Block,
    Cell,
    Charts,
    Facets,
    Heading,
    Items,
    Row,
    SearchIndex,
    Section,
    Table,
    Text,
)
from .formatting import (
    EMPTY_CELL,
    format_implementation,
    format_percent,
    format_platform,
    get_base_framework,
    group_by,
    join_words,
    make_not_run_cell,
)
from .grades import GRADE_LEGEND, build_grade_table, make_worst_grade_cell

# To keep the page short, a run with any of these losses has error curves for them only.
PREFERRED_CURVE_LOSSES = {"log-sigmoid", "focal"}
AGREEMENT_LEGEND = Text(
    "A comparison is one value or gradient on one input. “differ”: the two results are further "
    "apart than rounding allows. “both wrong”: they match each other, but not the exact reference.",
    "muted",
)


def select_agreement_records(records: Sequence[Record], check: str) -> list[AgreementRecord]:
    """Return the comparisons between "frameworks" or between "devices"."""
    return [record for record in filter_by_type(AgreementRecord, records) if record.check == check]


def count_disagreements(records: Sequence[AgreementRecord]) -> tuple[int, int]:
    """Return the number of comparisons that differ, and that agree on a wrong result."""
    outcomes = [record.agreement for record in records]
    return outcomes.count("differ"), outcomes.count("both wrong")


def _make_agreement_cell(records: Sequence[AgreementRecord]) -> Cell:
    differ_count, both_wrong_count = count_disagreements(records)
    parts = [f"✗ differ in {differ_count}"] * bool(differ_count)
    parts += [f"‼ both wrong in {both_wrong_count}"] * bool(both_wrong_count)
    if parts:
        return Cell(f"{', '.join(parts)} of {len(records)}", differ_count + both_wrong_count, "bad")
    return Cell(f"✓ agree in {len(records)}", 0, "good")


def _build_agreement_table(
    comparisons: Sequence[AgreementRecord], records: Sequence[Record]
) -> Table:
    """Return a table by loss and dtype. `records` supply the reason for a missing comparison."""
    has_one_framework = len({record.framework for record in comparisons}) == 1

    def get_column(record: Record) -> str:
        return record.implementation.name if has_one_framework else format_implementation(record)

    cells = {
        (record.loss, record.dtype, get_column(record)): make_not_run_cell(record.reason)
        for record in reversed(filter_by_type(AccuracyRecord, records))
        if record.status == "unavailable"
    }
    groups = group_by(comparisons, lambda record: (record.loss, record.dtype, get_column(record)))
    cells |= {key: _make_agreement_cell(group) for key, group in groups.items()}
    columns = [*dict.fromkeys(map(get_column, comparisons))]
    rows = [
        Row(
            [loss, dtype, *(cells.get((loss, dtype, column), EMPTY_CELL) for column in columns)],
            SearchIndex([Facets(loss=loss, dtype=dtype)]),
        )
        for loss, dtype in dict.fromkeys((record.loss, record.dtype) for record in comparisons)
    ]
    return Table(["Loss", "Dtype", *columns], rows, key_column_count=2)


def build_agreement_section(records: Sequence[Record]) -> Section | None:
    if not (comparisons := select_agreement_records(records, "frameworks")):
        return None
    return Section(AGREEMENT, [AGREEMENT_LEGEND, _build_agreement_table(comparisons, records)])


def _make_invalid_call_cell(records: Sequence[ArgumentsRecord]) -> Cell:
    if failures := [record for record in records if record.status == "fail"]:
        return Cell(f"✗ {failures[0].reason}: {join_words(r.loss for r in failures)}", tone="bad")
    exceptions = [record.exception or "✓" for record in records if record.status == "pass"]
    return Cell(", ".join(dict.fromkeys(exceptions))) if exceptions else EMPTY_CELL


def _build_invalid_call_table(records: Sequence[ArgumentsRecord]) -> Iterator[Block]:
    rows = []
    for name, group in group_by(records, format_implementation).items():
        by_call = group_by(group, lambda record: record.mistake)
        cells = [_make_invalid_call_cell(by_call.get(call, ())) for call in INVALID_CALLS]
        rows.append([Cell(name), *cells])
    if rows:
        yield Heading("Responses to invalid calls")
        yield Table(["Implementation", *(c.description for c in INVALID_CALLS.values())], rows)


def build_accuracy_section(records: Sequence[Record]) -> Section | None:
    if not (checks := filter_by_type(AccuracyRecord, records)):
        return None
    blocks: list[Block] = [GRADE_LEGEND, build_grade_table(checks, ("loss",))]
    for quantity, group in group_by(checks, lambda record: record.quantity).items():
        title = f"{quantity.capitalize()}s, by loss and dtype"
        blocks.append(build_grade_table(group, ("loss", "dtype"), title))
    blocks.append(build_grade_table(checks, ("loss", "family"), "By loss and input family"))
    if comparisons := select_agreement_records(records, "devices"):
        table = _build_agreement_table(comparisons, records)
        blocks += [Heading("CPU against GPU"), AGREEMENT_LEGEND, table]
    blocks += _build_invalid_call_table(filter_by_type(ArgumentsRecord, records))
    return Section(ACCURACY, blocks)


def build_user_data_section(records: Sequence[Record]) -> Section | None:
    checks = [record for record in select_accuracy_records(records) if record.family == "data"]
    rows = []
    for key, group in group_by(
        checks, lambda r: (r.loss, r.dtype, format_implementation(r))
    ).items():
        values, gradients = ([r for r in group if r.quantity == q] for q in ("value", "gradient"))
        fraction = max(((r.not_finite or 0) / (r.elements or 1) for r in gradients), default=None)
        non_finite = format_percent(fraction)._replace(tone="bad" if fraction else "")
        cells = [make_worst_grade_cell(values), make_worst_grade_cell(gradients), non_finite]
        facets = Facets(format_platform(group[0]), *key[:2], group[0].implementation.name)
        rows.append(Row([*key, *cells], SearchIndex([facets])))
    columns = ("Loss", "Dtype", "Implementation", "Value", "Gradient", "NaN or inf in the gradient")
    return Section("On your data", [Table(columns, rows, key_column_count=3)]) if rows else None


def build_error_curve_section(records: Sequence[Record], renderer: ChartRenderer) -> Section | None:
    curves = [
        record
        for record in select_accuracy_records(records)
        if record.error_by_logit and record.implementation != COMPILED
    ]
    curves = [record for record in curves if record.dtype == curves[0].dtype]
    curves = [record for record in curves if record.loss in PREFERRED_CURVE_LOSSES] or curves
    if not any(record.implementation.is_user_defined for record in curves):
        curves = [r for r in curves if (r.loss, r.quantity) != ("log-sigmoid", "gradient")]
    logits, charts = np.arange(-40.0, 41.0, 2), []
    groups = group_by(curves, lambda r: f"{r.loss} {r.quantity}, {format_platform(r)}, {r.dtype}")
    for title, group in groups.items():
        series = [
            Series(
                record.implementation.name,
                [logit for logit, _ in record.error_by_logit or ()],
                [clamp_error(error) for _, error in record.error_by_logit or ()],
            )
            for record in group
        ]
        fused_bound = get_fused_bound(group[0], logits)
        bound = get_error_bound(fused_bound, np.ones_like(logits), group[0].dtype, COMPOSED)
        reference = ReferenceLine("error bound", logits.tolist(), bound.tolist())
        charts.append(
            renderer.plot_lines(title, "logit", "largest error, in eps", series, reference)
        )
    note = Text(
        "Lower is better. eps is the dtype's machine epsilon, so at 8M eps a float32 result has no "
        "correct digit. Where the exact result underflows, 0 is correct again.",
        "muted",
    )
    blocks: list[Block] = [note, Charts(charts)]
    return Section("Error against logit", blocks, html_only=True) if charts else None


def _format_pass_counts(records: Sequence[Record]) -> str:
    counts = [
        f"{name} {sum(record.status == 'pass' for record in group)}/{len(group)}"
        for name, group in group_by(records, lambda record: record.implementation).items()
    ]
    return ", ".join(counts) or "not run"


def build_checklist(records: Sequence[Record]) -> Section | None:
    """Return the four checks that Paddle's RFC for the multilabel soft-margin loss requires."""
    records = [
        record
        for record in records
        if (get_base_framework(record), record.loss) == ("paddle", "soft-margin")
        and record.status != "unavailable"
        and record.implementation != COMPILED
        and not record.is_head
    ]
    if not records:
        return None
    checks = [r for r in select_accuracy_records(records) if r.family in ("ordinary", "mixup")]
    dynamic = _format_pass_counts([record for record in checks if record.mode != "static"])
    static = _format_pass_counts([record for record in checks if record.mode == "static"])
    reductions = "; ".join(
        f"{reduction}: {_format_pass_counts(group)}"
        for reduction, group in group_by(checks, lambda record: record.reduction).items()
    )
    items = [
        f"Dynamic and static graphs against NumPy. Dynamic: {dynamic}; static: {static}",
        f"CPU against GPU: {_format_pass_counts(select_agreement_records(records, 'devices'))}",
        f"Every reduction. {reductions or 'not run'}",
        f"Argument checks: {_format_pass_counts(filter_by_type(ArgumentsRecord, records))}",
    ]
    note = Text("The tests that Paddle's RFC for this loss requires, as passed/run.", "muted")
    return Section("Paddle's soft-margin checklist", [note, Items(items)])
