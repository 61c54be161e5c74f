"""The grid of findings by loss and implementation, and the Findings section that it links to."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..results.parity import AccuracyRecord, ArgumentsRecord, select_accuracy_records
from ..results.records import Record, filter_by_type
from ..spec.cases import MODES, get_mode_name
from ..spec.catalog import ALL_LOSSES, DTYPES
from ..spec.invalid_calls import INVALID_CALLS
from .document import (
    ACCURACY,
    FINDINGS,
    MODES_AND_LABELS,
    Block,
    Cell,
    Code,
    Entries,
    Entry,
    Facets,
    Section,
    Table,
    Text,
)
from .findings import Evidence, Finding, select_best_example
from .formatting import (
    EMPTY_CELL,
    format_configuration,
    format_count,
    format_digits,
    format_parameters,
    format_platform,
    format_shape,
    get_base_framework,
    get_owner,
    group_by,
    join_words,
    make_not_run_cell,
    truncate_reason,
)
from .search import index_failures

HANDWRITTEN_NOTE = "* No such function is installed, so stock is the usual handwritten formula."
MAX_EXCEPTIONS = 3  # distinct messages per implementation in one finding


def _get_grid_facets(record: Record) -> Facets:
    return Facets(format_platform(record), record.loss, implementation=get_owner(record))


def _make_grid_cell(facets: Facets, records: Sequence[AccuracyRecord], finding_count: int) -> Cell:
    if finding_count:
        text = f"✗ {format_count(finding_count, 'finding')}"
        return Cell(text, finding_count, "bad", FINDINGS, facets)
    checks = select_accuracy_records(records)
    if not checks:
        return make_not_run_cell(records[0].reason) if records else EMPTY_CELL
    if failure_count := sum(record.status != "pass" for record in checks):
        return Cell(f"✗ {failure_count} not passed", failure_count, "bad", ACCURACY)
    return Cell("✓ correct", 0, "good", ACCURACY)


def build_grid_section(records: Sequence[Record], findings: Sequence[Finding]) -> Section:
    checks = filter_by_type(AccuracyRecord, records)
    checks_by_cell = group_by(checks, _get_grid_facets)
    finding_counts = Counter(
        facets for finding in findings for facets in set(map(_get_grid_facets, finding.records))
    )
    columns = dict.fromkeys(
        _get_grid_facets(record)._replace(loss="")
        for record in sorted(checks, key=lambda record: record.implementation.is_baseline)
    )
    rows = []
    for loss in dict.fromkeys(record.loss for record in checks):
        keys = [column._replace(loss=loss) for column in columns]
        cells = [_make_grid_cell(k, checks_by_cell.get(k, ()), finding_counts[k]) for k in keys]
        rows.append([Cell(loss), *cells])
    titles = [f"{column.framework} {column.implementation}" for column in columns]
    note = Text(
        "Values and gradients against an exact reference, on ordinary and extreme inputs. Many "
        "findings occur only on the extreme ones. Where a framework lacks a loss, stock is the "
        "usual handwritten formula.",
        "muted",
        [FINDINGS, ACCURACY, MODES_AND_LABELS],
    )
    table = Table(["Loss", *titles], rows, is_filterable=False)
    return Section("Which losses are correct?", [table, note])


def _format_losses(records: Iterable[Evidence]) -> str:
    """List the losses of `records`, with the asterisk of HANDWRITTEN_NOTE where it applies."""
    by_loss = group_by(records, lambda record: record.loss)
    return ", ".join(
        loss + "*" * all(record.handwritten for record in group) for loss, group in by_loss.items()
    )


def _format_minimal_input(record: Evidence) -> str:
    if isinstance(record, ArgumentsRecord):
        return f"{record.loss}, {INVALID_CALLS[record.mistake].description}"
    if (example := record.example) is None:
        return format_configuration(record)
    parts = {
        f"{record.loss}, {record.dtype}": True,
        f"{format_shape(example.shape)} of x = {format_digits(example.logit, 6)}": True,
        f"y = {format_digits(example.label)}": ALL_LOSSES[record.loss].has_labels,
        **dict.fromkeys(format_parameters(record.loss, example.parameters), True),
        f"weight {example.weight}": example.weight is not None,
        f"pos_weight {example.pos_weight}": example.pos_weight is not None,
        f"grad_output {format_digits(example.upstream, 6)}": example.upstream != 1,
        example.reduction: example.reduction != "none",
        get_mode_name(example.mode) if example.mode else "": example.mode is not None,
        record.quantity: record.status != "error",
        "label gradient requested": record.status == "error" and record.direction == "labels",
    }
    return ", ".join(part for part, applies in parts.items() if applies)


def _format_outcome(record: Evidence) -> tuple[str, str]:
    """Return the actual and the expected result, with enough digits to distinguish them."""
    if isinstance(record, ArgumentsRecord):
        return str(record.reason), INVALID_CALLS[record.mistake].expected
    actual, expected = record.got, record.expected
    if actual is None or expected is None:
        return truncate_reason(record.reason or record.grade), "a result"
    digit_count = next(
        (n for n in range(6, 18) if format_digits(actual, n - 2) != format_digits(expected, n - 2)),
        17,
    )
    return format_digits(actual, digit_count), format_digits(expected, digit_count)


def _format_affected_cases(records: Sequence[Evidence]) -> str:
    """List the losses, dtypes and execution modes in which the failure occurred."""
    if all(isinstance(record, ArgumentsRecord) for record in records):
        return _format_losses(records)
    dtypes = [dtype for dtype in DTYPES if any(record.dtype == dtype for record in records)]
    examples = [r.example for r in filter_by_type(AccuracyRecord, records) if r.example]
    modes = {record.mode for record in records} | {example.mode for example in examples}
    framework = get_base_framework(records[0])
    mode_names = [
        names[framework] for m, names in MODES.items() if m in modes and framework in names
    ]
    text = f"{_format_losses(records)} in "
    text += "every dtype" if len(dtypes) == len(DTYPES) else join_words(dtypes)
    if mode_names:
        text += f"; {join_words(['in eager mode'] * (None in modes) + mode_names)}"
    return text


def _build_entry(finding: Finding) -> Entry:
    rows: list[list[str | Cell]] = []
    reproducers: list[Code] = []
    for name, records in finding.records_by_implementation.items():
        # Each distinct exception is a separate bug.
        by_exception = group_by(records, lambda r: r.status == "error" and str(r.reason)[:40])
        for group in [*by_exception.values()][:MAX_EXCEPTIONS]:
            record = select_best_example(group)
            actual, expected = _format_outcome(record)
            affected, minimal_input = _format_affected_cases(group), _format_minimal_input(record)
            rows.append([name, affected, minimal_input, Cell(actual, tone="bad"), expected])
            if record.reproducer:
                title = f"Reproduce it in {name}"
                reproducers.append(Code(record.reproducer, title, html_only=bool(reproducers)))
    table = Table(("Implementation", "Affects", "Minimal input", "Actual", "Expected"), rows)
    summary = f"{join_words(finding.records_by_implementation)}: {_format_losses(finding.records)}"
    blocks: list[Block] = [Text(finding.description), table, *reproducers]
    return Entry(finding.heading, summary, blocks, index_failures(finding.records))


def build_findings_section(findings: Sequence[Finding]) -> Section:
    if not findings:
        return Section(FINDINGS, [Text("No bug was found.", "good")])
    note = (
        "The most serious come first. Each was measured and, for an elementwise loss, reduced "
        "to a minimal input. "
        "“Affects” lists each loss, dtype and execution mode in which it occurred."
    )
    if any(record.handwritten for finding in findings for record in finding.records):
        note += f" {HANDWRITTEN_NOTE}"
    entries = Entries([*map(_build_entry, findings)], "findings")
    return Section(FINDINGS, [Text(note, "muted"), entries])
