"""The three answers that open the report: agreement, failures and a recommendation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum

from ..results.parity import AccuracyRecord, AgreementRecord, select_accuracy_records
from ..results.records import Record
from ..results.verdict import MODERATE_FAMILIES
from ..spec.cases import count_elements
from . import speedups
from .document import (
    AGREEMENT,
    FINDINGS,
    INSTALLATION,
    SPEED,
    Block,
    Cell,
    Items,
    Section,
    Text,
)
from .findings import Finding
from .formatting import (
    LIBRARY,
    format_count,
    format_digits,
    format_implementation,
    format_parameters,
    format_platform,
    get_owner,
    group_by,
    join_words,
)
from .parity import count_disagreements, select_agreement_records
from .speedups import LARGE_INPUT, Timings

HEADLINE_COUNT = 3
LONG_REDUCTION = 10**6  # elements
FAMILY_DESCRIPTIONS = {
    **dict.fromkeys(("non-finite", "masked", "nan"), "non-finite logits"),
    **dict.fromkeys(("saturated", "ramp", "sweep"), "large logits"),
    "zeros": "logits of exactly 0",
    "data": "your data",
}


class Recommendation(StrEnum):
    """The answer to "What should I use?". The value is the sentence that the report prints."""

    LIBRARY = "Use sigmoid_losses."
    LIBRARY_FOR_ACCURACY = "Use sigmoid_losses for its accuracy."
    STOCK = "The stock losses are sufficient."
    LIBRARY_FAILED = "Do not rely on sigmoid_losses in this environment."
    NOT_MEASURED = "This run does not compare sigmoid_losses with the stock losses."


def describe_condition(record: AgreementRecord) -> str:
    """Return the property of the case that most likely explains a difference."""
    if record.is_head:
        return "linear heads"
    if record.quantity not in ("value", "gradient"):
        return f"{record.quantity}s"
    if record.family in FAMILY_DESCRIPTIONS:
        return FAMILY_DESCRIPTIONS[record.family]
    if count_elements(record) >= LONG_REDUCTION and record.quantity == "value":
        return "very long reductions"
    options = [*format_parameters(record.loss, record.parameters), *record.describe_options()]
    if options:
        return options[0]
    return "ordinary inputs" if record.family in MODERATE_FAMILIES else f"{record.family} inputs"


def _describe_agreement(owner: str, records: Sequence[AgreementRecord]) -> str:
    subject = "The stock losses" if records[0].implementation.is_baseline else f"With {owner} they"
    differ_count, both_wrong_count = count_disagreements(records)
    total = format_count(len(records), "comparison")
    if differ_count:
        conditions = Counter(describe_condition(r) for r in records if r.agreement == "differ")
        names = [name for name, _ in conditions.most_common(4)]
        if remainder := len(conditions) - len(names):
            names.append(format_count(remainder, "other condition"))
        sentence = f"{subject} differ in {differ_count:,} of {total}: on {join_words(names)}."
    else:
        sentence = f"{subject} agree in all {total}."
    if both_wrong_count:
        sentence += f" In {both_wrong_count:,}{' more' * bool(differ_count)}, both are wrong."
    return sentence


def _answer_agreement(records: Sequence[Record]) -> list[Block]:
    comparisons = select_agreement_records(records, "frameworks")
    if not comparisons:
        return [Text("That needs lossbench parity with both frameworks.", lead="Not compared.")]
    by_owner = group_by(sorted(comparisons, key=lambda r: r.implementation.is_library), get_owner)
    differ_count, _ = count_disagreements(comparisons)
    lead = (
        "No." if differ_count > len(comparisons) / 2 else "Not always." if differ_count else "Yes."
    )
    sentences = [_describe_agreement(owner, group) for owner, group in by_owner.items()]
    return [Text(" ".join(sentences), lead=lead, links=[AGREEMENT])]


def _make_headline(finding: Finding) -> Cell:
    """Name the framework's own functions that `finding` affects, or else the handwritten ones."""
    records = [record for record in finding.records if not record.handwritten] or finding.records
    losses = [*dict.fromkeys(record.loss for record in records)]
    if len(losses) > HEADLINE_COUNT:
        losses[HEADLINE_COUNT - 1 :] = [f"{len(losses) - HEADLINE_COUNT + 1} more"]
    locations = join_words(
        format_platform(r) if r.implementation.is_baseline else format_implementation(r)
        for r in records
    )
    text = f"{'handwritten ' * records[0].handwritten}{join_words(losses)} in {locations}"
    if len(records) < len(finding.records):
        text += ", and handwritten losses"
    return Cell(f"{finding.title}: {text}", link=finding.heading)


def _answer_failures(checks: Sequence[AccuracyRecord], findings: Sequence[Finding]) -> list[Block]:
    if not checks and not findings:
        return [Text("lossbench parity checks values and gradients.", lead="Not checked.")]
    by_owner = group_by(findings, lambda finding: get_owner(finding.records[0]))
    counts = [
        f"{format_count(len(group), 'finding')} in "
        + ("the stock losses" if group[0].records[0].implementation.is_baseline else owner)
        for owner, group in by_owner.items()
    ]
    library_checks = [record for record in checks if record.implementation.is_library]
    total = f"{format_count(len(library_checks), 'check')} against an exact reference"
    if failure_count := sum(record.status != "pass" for record in library_checks):
        text = f"{LIBRARY} did not pass {failure_count:,} of {total}."
    else:
        text = f"{LIBRARY} passed all {total}." if library_checks else ""
    if not findings:
        return [Text(text, lead="No bug was found.")]
    headlines = [_make_headline(finding) for finding in findings[:HEADLINE_COUNT]]
    introduction = "The most serious:" if len(findings) > HEADLINE_COUNT else ""
    return [
        Text(introduction, lead=f"{join_words(counts)}."),
        Items(headlines),
        Text(text, "bad" if failure_count else "", [FINDINGS]),
    ]


def choose_recommendation(
    records: Sequence[Record], findings: Sequence[Finding], timings: Timings
) -> Recommendation:
    """Decide from the parity `records`, their `findings` and the `timings` of the same runs."""
    library_records = [
        record
        for record in (*select_accuracy_records(records), *timings.records)
        if record.implementation.is_library and record.status != "unavailable"
        if not (record.cause and record.cause.is_temporary)
    ]
    implementations = [finding.records[0].implementation for finding in findings]
    if any(record.status != "pass" for record in library_records) or any(
        implementation.is_library for implementation in implementations
    ):
        return Recommendation.LIBRARY_FAILED
    summaries = speedups.summarize_speedups(timings)
    if summaries and all(s.faster_count > s.case_count / 2 for s in summaries):
        return Recommendation.LIBRARY
    checked = {record.implementation for record in select_accuracy_records(records)}
    is_library_checked = any(implementation.is_library for implementation in checked)
    if is_library_checked and any(i.is_baseline for i in implementations):
        return Recommendation.LIBRARY_FOR_ACCURACY
    if summaries or (is_library_checked and any(i.is_baseline for i in checked)):
        return Recommendation.STOCK
    return Recommendation.NOT_MEASURED


def _describe_speed(timings: Timings) -> Iterator[str]:
    summaries = speedups.summarize_speedups(timings)
    if not summaries:
        yield "Its speed was not compared; lossbench bench does that."
        return
    faster_count = sum(summary.faster_count for summary in summaries)
    total = format_count(sum(summary.case_count for summary in summaries), "case")
    sentence = f"It is faster than {timings.baseline_description} in {faster_count} of {total}"
    means = [
        f"{format_digits(summary.large_mean)}× in {summary.platform}"
        for summary in summaries
        if summary.large_speedups
    ]
    if means:
        sentence += f", on average {join_words(means)} from {LARGE_INPUT // 1000}k elements up"
    yield f"{sentence}."
    yield from speedups.describe_paddle_threads(timings)


def _answer_recommendation(
    records: Sequence[Record], findings: Sequence[Finding], timings: Timings
) -> list[Block]:
    recommendation = choose_recommendation(records, findings, timings)
    if recommendation is Recommendation.NOT_MEASURED:
        return [Text(recommendation.value, lead="No recommendation.")]
    if recommendation is Recommendation.LIBRARY_FAILED:
        failures = [
            f"{record.loss} in {format_platform(record)}"
            for record in (*records, *timings.records)
            if record.implementation.is_library and record.status in ("fail", "error")
            if not (record.cause and record.cause.is_temporary)
        ]
        text = f"It failed for {join_words(failures)}."
        return [Text(text, "bad", [FINDINGS, SPEED], recommendation.value)]
    text = " ".join(_describe_speed(timings))
    if recommendation is Recommendation.STOCK:
        text = f"This run shows no consistent advantage for {LIBRARY}. {text}"
    return [Text(text, links=[SPEED, INSTALLATION], lead=recommendation.value)]


def build_answers(
    records: Sequence[Record], findings: Sequence[Finding], timings: Timings
) -> list[Section]:
    """Return the three answers. `records` are the parity records."""
    checks = select_accuracy_records(records)
    return [
        Section("Do Paddle and Torch agree?", _answer_agreement(records)),
        Section("What is broken?", _answer_failures(checks, findings)),
        Section("What should I use?", _answer_recommendation(records, findings, timings)),
    ]
