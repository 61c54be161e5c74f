"""Render the output of `lossbench compare` as Markdown."""

from collections.abc import Iterator

from ..errors import sanitize_text
from ..results.compare import CHANGE_KINDS, TOLERANCE, Change, Comparison
from ..results.files import CHECKPOINT_DIRECTORY
from ..results.parity import AccuracyRecord, ArgumentsRecord, PairRecord
from ..results.records import Record
from ..results.timing import TimingRecord
from . import formatting
from .markdown import escape_markdown, render_table
from .times import make_time_cell

MAX_ROWS = 30


def _format_old_and_new(change: Change) -> tuple[str, str]:
    old, new = change.old, change.new
    if change.reason and not change.code:
        return old.status, change.reason
    if new is None or change.title == "Missing":
        return old.status, (new and new.reason) or "not in the new run"
    if isinstance(old, AccuracyRecord) and isinstance(new, AccuracyRecord):
        before, after = (
            f"{r.out_of_bounds or 0:,} out of bounds, {r.wrong or 0:,} wrong" for r in (old, new)
        )
        return before, after
    if isinstance(old, TimingRecord) and isinstance(new, TimingRecord) and change.code:
        value, low, high = (f"{factor - 1:+.0%}" for factor in change.code)
        parts = [make_time_cell(new.samples).text, f"{value} ({low} to {high})", change.reason]
        if change.machine:
            parts[1] = f"the code {parts[1]}, the machine {change.machine - 1:+.0%}"
        return make_time_cell(old.samples).text, ": ".join(filter(None, parts))
    return old.status, new.status


def _format_case(record: Record) -> str:
    configuration = formatting.format_configuration(record, 1)
    if isinstance(record, TimingRecord) and record.version:
        return f"{configuration}, version {record.version}"
    if isinstance(record, ArgumentsRecord):
        return f"{configuration}, {record.mistake}"
    if isinstance(record, (AccuracyRecord, PairRecord)):
        return f"{configuration}, {record.quantity}"
    return configuration


def _render_changes(changes: list[Change]) -> list[str]:
    largest = sorted(changes, key=lambda change: -change.size)[:MAX_ROWS]
    rows = [
        [formatting.format_implementation(c.old), _format_case(c.old), *_format_old_and_new(c)]
        for c in largest
    ]
    overflow_note = [f"… and {len(changes) - MAX_ROWS:,} more."] * (len(changes) > MAX_ROWS)
    return [render_table(("Implementation", "Case", "Old", "New"), rows), *overflow_note]


def _generate_notes(comparison: Comparison) -> Iterator[str]:
    for run, command in comparison.interrupted:
        yield escape_markdown(
            f"In {run}, a later {command} run has not finished, so the stored one is out of date. "
            f"Finish it, or delete {CHECKPOINT_DIRECTORY}/{command}.json there."
        )
    if comparison.machine is not None:
        change = comparison.machine - 1
        speed = f"{'slower' if change > 0 else 'faster'}: it took {change:+.0%} on"
        speed = speed if abs(change) >= 0.05 else "as fast as before, within 5%, on"
        yield f"The machine was {speed} the calibration workload. The verdict excludes that change."
    elif comparison.timed:
        yield (
            "The runs share no calibration workload (one has format 1, or another NumPy version), "
            "so a slower machine counts as slower code."
        )
    if any(
        change.title == "Inconclusive" and change.old.check == "timing"
        for change in comparison.changes
    ):
        limit = comparison.threshold + TOLERANCE
        yield (
            f"A timing passes if it rules out a slowdown of {limit:.0%}. "
            "Repeat a noisy run on a less contended machine, or with more `--extra-time`."
        )


def render_comparison(comparison: Comparison) -> str:
    groups = formatting.group_by(comparison.changes, lambda change: change.title)
    titles = [title for title in CHANGE_KINDS if title in groups]
    counts = ", ".join(f"{len(groups[title]):,} {title.lower()}" for title in titles)
    summary = (
        f"**{comparison.verdict}.** "
        f"Of {comparison.compared:,} records: {counts or 'no change'}. "
        f"The threshold is {comparison.threshold:.0%}."
    )
    parts = [
        f"# {escape_markdown(comparison.old)} against {escape_markdown(comparison.new)}",
        summary,
        *_generate_notes(comparison),
    ]
    for title in titles:
        parts += [f"## {title}", *_render_changes(groups[title])]
    rows = comparison.environment
    parts += [
        "## Environment",
        render_table(("", "Old", "New"), rows) if rows else "No differences.",
    ]
    return sanitize_text("\n\n".join(parts))
