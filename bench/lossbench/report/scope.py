"""What was tested, on which machine, and what did not run and why."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..results.files import Run
from ..results.records import Record
from ..spec.catalog import FRAMEWORKS
from ..spec.implementations import DESCRIPTIONS
from .document import (
    ENVIRONMENT,
    NOT_RUN,
    REPEAT,
    Block,
    Cell,
    Items,
    Section,
    Table,
    Text,
)
from .formatting import (
    LIBRARY,
    format_count,
    format_implementation,
    format_subset,
    get_base_framework,
    get_default_threads,
    group_by,
    join_words,
    truncate_reason,
)

SUMMARY_REASON_COUNT = 3


def list_used_frameworks(run: Run, command: str) -> set[str]:
    """Return the frameworks of `command`. Port records name only one, so port returns all."""
    if command == "port":
        return set(run.files[command].environment.workers)
    return {record.framework for record in run.get_records(command)}


def _describe_losses(records: Sequence[Record]) -> str:
    user_records = [record for record in records if record.implementation.is_user_defined]
    names = [*filter(None, (getattr(record, "against", None) for record in user_records))]
    names += [str(record.implementation) for record in user_records]
    losses = [*dict.fromkeys(r.loss for r in records if r.implementation in DESCRIPTIONS)]
    if losses:
        names.append(f"The {losses[0]} loss" if len(losses) == 1 else f"{len(losses)} losses")
    return join_words(names) or "No loss"


def _describe_frameworks(run: Run) -> str:
    versions = []
    for command, file in run.files.items():
        used_frameworks = list_used_frameworks(run, command)
        versions += [
            f"{name.split()[0]} {worker.version}"
            for name, worker in file.environment.workers.items()
            if worker.version and name.split()[0] in used_frameworks
        ]
    return (join_words(versions) or "no framework") + " installed" * ("port" in run.files)


def _describe_hardware(run: Run) -> str:
    devices = []
    for file in run.files.values():
        machine, workers = file.environment.machine, file.environment.workers.values()
        devices.append(f"{machine.get('processor')} ({machine.get('cores')} cores)")
        if any(record.device != "cpu" for record in file.records):
            devices += [name for worker in workers for name in worker.devices.values()]
    by_threads = group_by(run.files, lambda command: get_default_threads(run.get_records(command)))
    threads = "; ".join(
        format_count(count, "thread") + f" for {join_words(commands)}" * (len(by_threads) > 1)
        for count, commands in by_threads.items()
    )
    return f"{join_words(devices)}, using {threads}"


def format_subtitle(runs: Sequence[Run], records: Sequence[Record]) -> str:
    """Name the losses, frameworks and hardware, and define the terms that the answers use."""
    setups = [
        f"with {_describe_frameworks(run)} on {_describe_hardware(run)}"
        + f" [{run.name}]" * (len(runs) > 1)
        for run in runs
    ]
    sentences = [f"{_describe_losses(records)} {'; and '.join(setups)}."]
    if any(record.implementation.is_baseline for record in records):
        sentences.append("“Stock” is the framework's function, or else a handwritten formula.")
    if any(record.implementation.is_library for record in records):
        sentences.append(f"{LIBRARY} is lossbench's own library.")
    return " ".join(sentences)


def _describe_omissions(runs: Sequence[Run], records: Sequence[Record]) -> str:
    attempted = [record for record in records if record.status != "unavailable"]
    commands = {command for run in runs for command in run.files}
    frameworks = set(map(get_base_framework, attempted))
    omissions = {
        "GPUs": all(record.device == "cpu" for record in attempted),
        **{name: name not in frameworks and "port" not in commands for name in FRAMEWORKS},
        "accuracy": not commands & {"parity", "port"},
        "speed": not commands & {"bench", "port"},
        "model training": not commands & {"train", "port"},
    }
    names = join_words(name for name, applies in omissions.items() if applies)
    return names and f"Not tested: {names}."


def _select_not_run(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.status in ("unavailable", "error")]


def _summarize_not_run(records: Sequence[Record]) -> Iterator[Block]:
    """Yield the number of cases without a result, followed by the most frequent reasons."""
    counts = Counter(truncate_reason(record.reason) for record in _select_not_run(records))
    if not counts:
        return
    frequent = counts.most_common(SUMMARY_REASON_COUNT)
    items = [Cell(f"{format_count(count, 'case')}: {reason}") for reason, count in frequent]
    if remainder := counts.total() - sum(count for _, count in frequent):
        reasons = format_count(len(counts) - len(frequent), "other reason")
        items.append(Cell(f"{format_count(remainder, 'case')}: {reasons}", link=NOT_RUN))
    yield Text(f"{format_count(counts.total(), 'case')} could not run:")
    yield Items(items)


def build_scope_section(runs: Sequence[Run], records: Sequence[Record]) -> Section:
    implementations = {record.implementation for record in records}
    glossary = [f"“{i}” is {text}" for i, text in DESCRIPTIONS.items() if i in implementations]
    paragraphs = [glossary and f"{'; '.join(glossary)}.", _describe_omissions(runs, records)]
    blocks = [
        *(Text(paragraph) for paragraph in paragraphs if paragraph),
        *_summarize_not_run(records),
        Text("", links=[NOT_RUN, REPEAT, ENVIRONMENT]),
    ]
    return Section("What was tested?", blocks)


def build_not_run_section(records: Sequence[Record]) -> Section | None:
    groups = group_by(
        sorted(_select_not_run(records), key=lambda record: record.status != "error"),
        lambda record: (record.status, truncate_reason(record.reason)),
    )
    all_losses = dict.fromkeys(record.loss for record in records)
    rows: list[list[str | Cell]] = [
        [
            reason,
            Cell("✗ error", tone="bad") if status == "error" else Cell("unavailable", tone="muted"),
            join_words(map(format_implementation, group)),
            format_subset((record.loss for record in group), all_losses),
            Cell(f"{len(group):,}", len(group)),
        ]
        for (status, reason), group in groups.items()
    ]
    note = Text("An unavailable case, such as a dtype without a kernel, is not a failure.", "muted")
    table = Table(("Reason", "Status", "Implementation", "Losses", "Cases"), rows)
    return Section(NOT_RUN, [note, table]) if rows else None
