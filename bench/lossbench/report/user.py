"""The report's sections on a user's own loss: its verdict, and its comparison with another."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from ..results.parity import AccuracyRecord
from ..results.records import GRADES, Record, filter_by_type
from ..results.user import (
    AnalysisRecord,
    Comparison,
    ComparisonRecord,
    Family,
    PortRecord,
    SourceExcerpt,
    StatementRecord,
)
from ..results.verdict import TYPICAL_FAMILIES, is_passing, select_basic_records, select_failures
from ..spec.bounds import MAX_MODERATE_LOGIT
from ..spec.catalog import LOSSES
from . import analysis_text, comparison_text, findings, formatting
from .document import (
    ACCURACY,
    FINDINGS,
    Block,
    Cell,
    Code,
    Items,
    Listing,
    Listings,
    Section,
    Table,
    Text,
)
from .formatting import EMPTY_CELL, format_digits, group_by, join_words

type Records = Sequence[Record]

SCRIPTS = "Scripts"
MAX_SCRIPT_LENGTH = 50_000  # characters; a longer script is only in the result file
GRADE_DESCRIPTIONS = {
    "within bound": "right to its last digits",
    "close": "close enough to pass, with some digits lost",
}
AGREEMENT_CELLS = {
    "agree": Cell("✓ agree", tone="good"),
    "differ": Cell("✗ differ", tone="bad"),
    "not compared": Cell("– not compared", tone="muted"),
    "both wrong": Cell("! both wrong", tone="fair"),
}
AGREEMENT_NOTES = {
    "not compared": "“Not compared” means that the two do not both give finite numbers.",
    "both wrong": "“Both wrong” means that they agree with each other, but not with the reference.",
}
_PAIR_RECORDS = (ComparisonRecord, PortRecord, StatementRecord)


def get_short_names(records: Iterable[Record]) -> dict[str, str]:
    """Return each user's loss without its directories, or with as few as make it unique."""
    user_records = [record for record in records if record.implementation.is_user_defined]
    names = {record.implementation.name for record in user_records}
    names |= {r.against for r in user_records if isinstance(r, _PAIR_RECORDS) and r.against}

    def list_suffixes(name: str) -> list[str]:
        location, colon, rest = name.rpartition(":")
        parts = PurePath(location).parts
        return ["/".join(parts[-n:]) + colon + rest for n in range(1, len(parts))] + [name]

    counts = Counter(suffix for name in names for suffix in set(list_suffixes(name)))
    return {name: next((s for s in list_suffixes(name) if counts[s] == 1), name) for name in names}


def rename_implementation(record: Record, names: dict[str, str]) -> Record:
    if not record.implementation.is_user_defined:
        return record
    if isinstance(record, _PAIR_RECORDS) and record.against:
        record = replace(record, against=names.get(record.against, record.against))
    name = names[record.implementation.name]
    return replace(record, implementation=replace(record.implementation, name=name))


def has_verdicts(records: Records) -> bool:
    """Whether each user's loss in `records` was analyzed. In format 1, only its formula was."""
    statements = filter_by_type(StatementRecord, records)
    return bool(filter_by_type(AnalysisRecord, records)) or any(
        r.topic != "formula" for r in statements
    )


def _list_statements(records: Records, *topics: str) -> list[str]:
    statements = filter_by_type(StatementRecord, records)
    return [str(r.reason) for topic in topics for r in statements if r.topic == topic]


def _describe_accuracy(records: Sequence[AccuracyRecord]) -> Iterator[str]:
    on_data = [record for record in records if record.family == "data"]
    chosen = on_data or [r for r in select_basic_records(records) if r.family in TYPICAL_FAMILIES]
    parts = []
    for quantity, group in group_by((r for r in chosen if r.grade), lambda r: r.quantity).items():
        grade = max((record.grade for record in group if record.grade), key=GRADES.index)
        parts.append(f"the {quantity} is {GRADE_DESCRIPTIONS.get(grade, grade)}")
    if parts:
        yield f"On {'your data' if on_data else 'typical inputs'}, {' and '.join(parts)}."


def _describe_finding(finding: findings.Finding) -> str:
    """Return a finding's title, with the quantity that fails and an input."""
    record = findings.select_best_example(finding.records)
    assert isinstance(record, AccuracyRecord)
    if record.status == "error":
        return f"{finding.title}: {record.reason}."
    quantities = join_words(r.quantity for r in filter_by_type(AccuracyRecord, finding.records))
    if (example := record.example) is None or record.got is None or record.expected is None:
        return (
            f"{finding.title}, in the {quantities}: on {formatting.format_configuration(record)}."
        )
    return (
        f"{finding.title}, in the {quantities}: at x = {format_digits(example.logit)}, "
        f"y = {format_digits(example.label)} the {record.quantity} "
        f"is {format_digits(record.got, 6)}, not {format_digits(record.expected, 6)}."
    )


def select_failed_findings(
    graded: Sequence[AccuracyRecord], strict: bool
) -> list[findings.Finding]:
    failed = findings.collect_findings(select_failures(graded, strict))
    # A fault on plain inputs shows in many other checks too, and explains them.
    return (
        [each for each in failed if each.kind in ("formula", "gradient", "reduction")]
        or [each for each in failed if each.kind not in ("infinite", "huge", "swallowed")]
        or failed
    )


def _describe_outcome(
    group: Records, graded: Sequence[AccuracyRecord], strict: bool, is_checked_against_formula: bool
) -> tuple[str, Text]:
    """Return the verb of the verdict, and the sentence that closes it."""
    first = group[0]
    if not is_passing(group, strict):
        framework = formatting.get_base_framework(first)
        function = LOSSES[first.loss].functions.get(framework) if first.loss in LOSSES else None
        hint = (
            f"The nearest loss of sigmoid_losses.{framework} is {function}; "
            "lossbench port tells whether it can replace yours."
        )
        return "fails", Text(hint if function else "", "muted")
    if any(record.grade for record in graded):
        labels = "" if any(record.family == "mixup" for record in graded) else "hard labels and "
        scope = f"{labels}finite logits up to ±{MAX_MODERATE_LOGIT}"
        return "passes", Text(f"It was checked on {scope}.", "good")
    analyses = [record.analysis for record in filter_by_type(AnalysisRecord, group)]
    if any(analysis.call_summary.probabilities for analysis in analyses) and first.loss:
        text = (
            "It matches its formula on hard labels. The accuracy of a loss on probabilities is "
            "not graded."
        )
        return "passes", Text(text, "good")
    if is_checked_against_formula:
        return "passes", Text("It has no known formula, so it was compared with its own.", "good")
    return "was not graded", Text(
        "No defect was found, but there is no formula to grade it against. Name one with --loss, "
        "or compare it with its original: lossbench port OLD NEW",
        "muted",
    )


def build_verdict_sections(records: Records) -> Iterator[Section]:
    user_records = [
        r for r in records if r.implementation.is_user_defined and not getattr(r, "against", None)
    ]
    for (name, framework), group in group_by(
        user_records, lambda r: (r.implementation, r.framework)
    ).items():
        graded = filter_by_type(AccuracyRecord, group)
        analyses = [record.analysis for record in filter_by_type(AnalysisRecord, group)]
        strict = any(each.strict for each in analyses) or bool(_list_statements(group, "strict"))
        is_other_loss = any(not each.is_requested_loss for each in analyses) or any(
            (r.topic, r.status) == ("formula", "fail")
            for r in filter_by_type(StatementRecord, group)
        )
        lines = []
        if is_other_loss:  # every number is wrong then, and says nothing more
            graded, lines = [], [f"It is not the {group[0].loss} loss that was asked for."]
        lines += [analysis_text.describe_defect(d, each) for each in analyses for d in each.defects]
        lines += _list_statements(group, "fault")
        lines += map(_describe_finding, select_failed_findings(graded, strict))
        lines += [line for each in analyses for line in analysis_text.list_findings(each)]
        lines += _list_statements(group, "formula", "call", "note", "strict")
        lines += _describe_accuracy(graded)
        titles = [f"“{finding.title}”" for finding in findings.collect_findings(graded)]
        if titles and is_passing(group, strict):
            lines.append(
                f"It has faults on extreme inputs, which only --strict fails: {', '.join(titles)}."
            )
        comparisons = filter_by_type(ComparisonRecord, records)
        formula_checks = [
            r for r in comparisons if r.implementation == name and ".formula (" in r.against
        ]
        verb, outcome = _describe_outcome(
            [*group, *formula_checks], graded, strict, bool(formula_checks)
        )
        blocks: list[Block] = [Items(lines), replace(outcome, links=[SCRIPTS, FINDINGS, ACCURACY])]
        yield Section(f"Your loss {verb}: {name} ({framework})", blocks)


def _list_scripts(record: Record) -> Iterator[tuple[str, str | None]]:
    match record:
        case StatementRecord():
            yield str(record.reason), record.reproducer
        case AnalysisRecord(analysis=analysis):
            for defect in analysis.defects:
                yield analysis_text.describe_defect(defect, analysis), defect.reproducer
        case ComparisonRecord():
            for cause, _ in comparison_text.list_causes(record.comparison):
                yield comparison_text.describe_cause(cause), cause.reproducer


def build_script_sections(records: Records) -> Section | None:
    blocks: list[Block] = []
    for record in records:
        for text, script in _list_scripts(record):
            if script and len(script) <= MAX_SCRIPT_LENGTH:
                blocks += [
                    Text(f"{record.implementation}: {text}"),
                    Code(script, "The script that shows it"),
                ]
    return Section(SCRIPTS, blocks) if blocks else None


def _build_family_table(title: str, rows: Sequence[PortRecord]) -> Section:
    def format_number(value: float | None, digit_count: int) -> str | Cell:
        return EMPTY_CELL if value is None else format_digits(value, digit_count)

    shown = [same[0] for same in group_by(rows, lambda r: (r.family, r.quantity)).values()]
    cells = [
        [
            comparison_text.FAMILY_NAMES[Family(row.family)]
            if row.family in Family
            else row.family,
            row.quantity,
            AGREEMENT_CELLS[row.agreement],
            format_number(row.ratio, 6),
            format_number(row.difference, 2),
        ]
        for row in shown
    ]
    notes = [
        "Each row shows its family's batch with the largest difference. The ratio is of summed "
        "magnitudes, and the difference is relative to the largest element.",
        *(note for key, note in AGREEMENT_NOTES.items() if any(r.agreement == key for r in shown)),
    ]
    columns = ("Inputs", "Quantity", "Result", "New / old", "Largest difference")
    table = Table(columns, cells, key_column_count=2, is_filterable=False)
    return Section(f"{title}, by input", [Text(" ".join(notes), "muted"), table])


def _build_listings(comparison: Comparison) -> list[Block]:
    """Return each side's functions that contain a cause, or else its entry function."""
    causes = [cause for cause, _ in comparison_text.list_causes(comparison)]
    unshared = [cause.first_unshared for cause in causes if cause.first_unshared]
    sides = {
        "old": (comparison.old_call, [c.old_location for c in causes] + [a for a, _ in unshared]),
        "new": (comparison.new_call, [c.new_location for c in causes] + [b for _, b in unshared]),
    }
    columns = []
    for side, (call, locations) in sides.items():
        marks: dict[SourceExcerpt, set[int]] = {}
        for location in filter(None, locations):
            marks.setdefault(location.function, set()).update(
                range(location.line, location.end_line + 1)
            )
        if not marks and call.source:
            marks[call.source] = set()
        columns.append([
            Listing(f"{side}: {excerpt.path}", excerpt.first_line, excerpt.lines, sorted(lines))
            for excerpt, lines in marks.items()
        ])  # fmt: skip
    row_count = max(map(len, columns))
    return [Listings([c[n] for c in columns if n < len(c)]) for n in range(row_count)]


def _build_comparison_blocks(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = [Text(line) for line in comparison_text.list_summary(comparison)]
    for cause, is_allowed in comparison_text.list_causes(comparison):
        lead = (
            f"{comparison_text.format_heading(cause, is_allowed)} "
            f"{comparison_text.describe_cause(cause)}"
        )
        details = list(comparison_text.list_cause_details(cause))
        blocks += [Text("", lead=lead), *([Items(details)] if details else [])]
    blocks += _build_listings(comparison)
    blocks += [
        Text("What was compared:", "muted"),
        Items(list(comparison_text.list_scope(comparison))),
    ]
    if comparison.observations:
        observations = list(map(comparison_text.describe_observation, comparison.observations))
        blocks += [Text("Apart from the verdict:", "muted"), Items(observations)]
    return blocks


def _build_statement_blocks(group: Records) -> tuple[str, list[Block]]:
    """Return the verdict and the blocks of a comparison in format 1 or 2."""
    verdicts = [r for r in filter_by_type(StatementRecord, group) if r.topic == "verdict"]
    differing = [r for r in filter_by_type(PortRecord, group) if r.agreement == "differ"]
    is_different = verdicts[0].status == "fail" if verdicts else bool(differing)
    lines = _list_statements(group, "difference", "example")
    if is_different and not lines:
        lines = [f"They differ on these inputs: {join_words(r.family for r in differing)}."]
    blocks: list[Block] = [
        Items(lines + _list_statements(group, "call", "note", "timing", "verdict"))
    ]
    if observations := _list_statements(group, "shared fault", "extremes"):
        blocks += [Text("Apart from the verdict:", "muted"), Items(observations)]
    return "different" if is_different else "same", blocks


def build_port_sections(records: Records) -> Iterator[tuple[Section, ...]]:
    """For each pair of a user's losses, yield its verdict and any table by family."""
    paired = [record for record in records if isinstance(record, _PAIR_RECORDS) and record.against]
    groups = group_by(paired, lambda r: (r.against, r.implementation, r.framework))
    for (old, new, _), group in groups.items():
        if comparisons := [record.comparison for record in filter_by_type(ComparisonRecord, group)]:
            verdict, blocks = str(comparisons[0].verdict), _build_comparison_blocks(comparisons[0])
        else:
            verdict, blocks = _build_statement_blocks(group)
        title, rows = f"{old} and {new}", filter_by_type(PortRecord, group)
        tables = [_build_family_table(title, rows)] if rows else []
        blocks.append(Text("", links=[*(table.title for table in tables), SCRIPTS]))
        yield Section(f"{verdict.capitalize()}: {title}", blocks), *tables
