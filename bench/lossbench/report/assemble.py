"""Assemble the records of one or more runs into a document."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..results.files import Run
from ..results.parity import AccuracyRecord
from ..results.records import Record, filter_by_type
from ..results.timing import TimingRecord
from . import (
    answers,
    costs,
    environment,
    findings,
    grades,
    model_losses,
    overview,
    parity,
    repeat,
    scope,
    search,
    timing,
    training,
    user,
)
from .charts import ChartRenderer
from .document import MODES_AND_LABELS, Block, Document, Section
from .speedups import Timings


def disambiguate_run_names(runs: Sequence[Run]) -> list[Run]:
    """Append a number to the name of each run that shares its name with another."""
    counts = Counter(run.name for run in runs)
    return [
        replace(run, name=f"{run.name} {number}") if counts[run.name] > 1 else run
        for number, run in enumerate(runs, 1)
    ]


def _qualify_framework(runs: Sequence[Run], run: Run, framework: str) -> str:
    """Append the run's name if there are several, so that grouping by framework separates runs."""
    return framework if len(runs) == 1 else f"{framework} [{run.name}]"


def _collect_records(runs: Sequence[Run], command: str) -> list[Record]:
    """Return the records of `command` with display names for frameworks and user losses."""
    short_names = user.get_short_names(
        record for run in runs for file in run.files.values() for record in file.records
    )
    records = [
        (run, user.rename_implementation(record, short_names))
        for run in runs
        for record in run.get_records(command)
    ]
    if len(runs) == 1:
        return [record for _, record in records]
    return [replace(r, framework=_qualify_framework(runs, run, r.framework)) for run, r in records]


def _collect_bandwidths(runs: Sequence[Run]) -> dict[tuple[str, str], float]:
    """Return the highest bandwidth that any worker of a run measured, by framework and device."""
    bandwidths = {}
    for run in runs:
        workers = run.files["bench"].environment.workers if "bench" in run.files else {}
        for name, worker in workers.items():
            for device in worker.bandwidth:
                maximum = max(other.bandwidth.get(device, 0) for other in workers.values())
                bandwidths[_qualify_framework(runs, run, name), device] = maximum
    return bandwidths


def _collapse_sections(sections: Iterable[Section | None]) -> list[Section]:
    return [replace(section, collapsed=True) for section in sections if section]


def build_document(runs: Sequence[Run]) -> tuple[Document, dict[str, list[Section]]]:
    """Return the document, and the sections of the terminal summary by topic."""
    port_records, parity_records, bench_records, train_records = (
        _collect_records(runs, command) for command in ("port", "parity", "bench", "train")
    )
    records = [*port_records, *parity_records, *bench_records, *train_records]
    accuracy_records = filter_by_type(AccuracyRecord, parity_records)
    timings = Timings(filter_by_type(TimingRecord, bench_records), _collect_bandwidths(runs))
    all_findings = findings.collect_findings(parity_records)
    renderer = ChartRenderer()

    summaries: dict[str, list[Section]] = {"port": [], "parity": [], "timing": [], "training": []}
    expanded_sections: list[Section | None] = []
    for topic, topic_records in (("port", port_records), ("parity", parity_records)):
        for verdict, *details in user.build_port_sections(topic_records):
            summaries[topic].append(verdict)
            expanded_sections += details
    expanded_sections.append(user.build_script_sections([*port_records, *parity_records]))
    summaries["parity"] += user.build_verdict_sections(parity_records)
    verdicts = [*summaries["port"], *summaries["parity"]]

    # A verdict replaces the parity summary when only user losses ran. Format 1 has no verdicts.
    has_parity_summary = bool(parity_records) and not (
        user.has_verdicts(parity_records)
        and all(record.implementation.is_user_defined for record in parity_records)
    )
    answer_sections: list[Section] = []
    if has_parity_summary or any(
        r.implementation.is_library and not r.is_head for r in timings.records
    ):
        answer_sections = answers.build_answers(parity_records, all_findings, timings)
    overview_sections: list[Section] = []
    if timings.groups:
        summaries["timing"].append(timing.build_speed_summary(timings))
    if timings.head_groups:
        summaries["timing"].append(model_losses.build_head_summary(timings))
    overview_sections += summaries["timing"]
    if has_parity_summary:
        summaries["parity"] += answer_sections
        overview_sections.append(overview.build_grid_section(parity_records, all_findings))
    overview_sections.append(scope.build_scope_section(runs, records))
    if train_records:
        summaries["training"].append(training.summarize_training(train_records))
        overview_sections += summaries["training"]

    if accuracy_records:
        expanded_sections.append(parity.build_user_data_section(parity_records))
        expanded_sections.append(overview.build_findings_section(all_findings))
    if timings.groups:
        expanded_sections.append(timing.build_speed_section(timings, renderer))
    expanded_sections.append(model_losses.build_head_section(timings))
    expanded_sections.append(model_losses.build_segmentation_section(timings))

    mode_blocks: list[Block] = [
        *grades.build_mode_tables(accuracy_records),
        *timing.build_mode_table(timings),
    ]
    collapsed_sections = _collapse_sections([
        parity.build_agreement_section(parity_records),
        parity.build_accuracy_section(parity_records),
        Section(MODES_AND_LABELS, mode_blocks) if mode_blocks else None,
        parity.build_error_curve_section(parity_records, renderer),
        costs.build_scaling_section(timings, renderer),
        costs.build_memory_section(timings, renderer),
        costs.build_tradeoff_section(timings, renderer),
        training.build_training_section(train_records, renderer) if train_records else None,
        parity.build_checklist(parity_records),
        scope.build_not_run_section(records),
        repeat.build_installation_section(records),
        repeat.build_repeat_section(runs),
        environment.build_environment_section(runs, records),
    ])  # fmt: skip
    document = Document(
        subtitle=scope.format_subtitle(runs, records),
        notices=list(environment.collect_notices(runs)),
        verdicts=verdicts,
        answers=answer_sections,
        overview=overview_sections,
        sections=[*filter(None, expanded_sections), *collapsed_sections],
        search_aliases=search.get_loss_aliases(),
    )
    return document, summaries
