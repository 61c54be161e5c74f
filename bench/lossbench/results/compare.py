"""Compare two runs. docs/method.md gives the rule for timings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal, NamedTuple, get_args

from ..errors import UsageError
from .environment import diff_properties, flatten_environment
from .files import Run
from .parity import AccuracyRecord, PairRecord
from .records import Record, filter_by_type
from .statistics import CONFIDENCE, Ratio, divide_paired, estimate_seconds, estimate_unpaired_ratio
from .timing import MIN_TRIALS, TimingRecord
from .user import StatementRecord

type ChangeKind = Literal[
    "Slower",
    "Less accurate",
    "Missing",
    "Inconclusive",
    "Slower machine",
    "Faster",
    "More accurate",
]
type Verdict = Literal["Regression", "Inconclusive", "No regression"]

CHANGE_KINDS: tuple[ChangeKind, ...] = get_args(ChangeKind.__value__)
REGRESSIONS: tuple[ChangeKind, ...] = ("Slower", "Less accurate", "Missing")

# No measurement distinguishes a slowdown just under the threshold from one just over it. A case
# passes if its interval excludes a slowdown this far over the threshold.
TOLERANCE = 0.15
# A busy host does not slow a loss and the calibration workload equally. If the calibration time
# changes by a factor m, the interval widens by m to this power.
CALIBRATION_ERROR_EXPONENT = 0.25


# A slowdown this many times past the threshold and past the measured noise is a regression even
# in a contended or noisy run.
NOISE_MARGIN = 2.0
# A call that waits for a descheduled thread loses at least this long: two scheduler time slices.
MIN_STALL_SECONDS = 0.002


class Change(NamedTuple):
    title: ChangeKind
    old: Record
    new: Record | None
    size: float = 0  # sort key, descending
    code: Ratio | None = None  # new time / old time, corrected for machine speed
    machine: float | None = None  # new calibration time / old calibration time
    reason: str | None = None  # why it is inconclusive, or how it was decided


@dataclass(frozen=True)
class Comparison:
    old: str  # the runs' names
    new: str
    threshold: float
    compared: int  # record count
    changes: list[Change]
    interrupted: list[tuple[str, str]]  # run name and command with stale stored results
    timed: bool  # whether any speed was compared
    machine: float | None  # median calibration ratio; None without calibration
    environment: list[tuple[str, str, str]]  # differences: name, old value, new value

    @property
    def verdict(self) -> Verdict:
        titles = {change.title for change in self.changes}
        if titles.intersection(REGRESSIONS):
            return "Regression"
        return "Inconclusive" if self.interrupted or "Inconclusive" in titles else "No regression"


def _has_result(record: Record) -> bool:
    return record.status in ("pass", "fail")


def _compare_accuracy(old: Record, new: Record) -> Iterator[Change]:
    if isinstance(old, AccuracyRecord) and isinstance(new, AccuracyRecord):
        before, after = ((r.out_of_bounds or 0, r.wrong or 0) for r in (old, new))
        growth = max(b - a for a, b in zip(before, after, strict=True))
        if before != after:
            yield Change("Less accurate" if growth > 0 else "More accurate", old, new, abs(growth))
    elif old.status != new.status and not isinstance(old, PairRecord):
        yield Change("Less accurate" if new.status == "fail" else "More accurate", old, new)


def _get_machine_ratio(old: TimingRecord, new: TimingRecord) -> float | None:
    has_calibration = old.yardstick and new.yardstick
    return (
        estimate_seconds(new.yardstick) / estimate_seconds(old.yardstick)
        if has_calibration
        else None
    )


def _estimate_code_ratio(
    old: TimingRecord, new: TimingRecord, confidence: float = CONFIDENCE
) -> Ratio:
    """Return new time / old time, each normalized by its calibration samples if both have them."""
    machine = _get_machine_ratio(old, new)
    if machine is None:
        change = estimate_unpaired_ratio(new.samples, old.samples, confidence)
        # Noise only adds time, so the ratio of the fastest trials is equally credible.
        after, before = (
            min(estimate_seconds([rounds]) for rounds in r.samples) for r in (new, old)
        )
        return Ratio(
            change.value, min(change.low, after / before), max(change.high, after / before)
        )
    new_ratios, old_ratios = (divide_paired(r.samples, r.yardstick) for r in (new, old))
    change = estimate_unpaired_ratio(new_ratios, old_ratios, confidence)
    widening = max(machine, 1 / machine) ** CALIBRATION_ERROR_EXPONENT
    return Ratio(change.value, change.low / widening, change.high * widening)


def _get_contention_bound(record: TimingRecord, added_seconds: float) -> float:
    """Return the largest factor by which waiting for a core can have inflated the fastest round."""
    if record.disturbed < len(record.samples) or added_seconds < MIN_STALL_SECONDS:
        return 1.0
    if record.wait_fraction is None:  # not recorded up to 0.2.0
        return 1.0 if (record.threads or 1) == 1 else math.inf
    return 1 / (1 - record.wait_fraction) if record.wait_fraction < 1 else math.inf


def _exceeds_noise(old: TimingRecord, new: TimingRecord, limit: float) -> bool:
    """Return whether `new` is over `limit` times slower by a margin that noise cannot explain.

    Noise only adds time, so the fastest rounds are compared.
    """
    old_seconds, new_seconds = (min(map(min, record.samples)) for record in (old, new))
    noise = _get_contention_bound(new, new_seconds - old_seconds)
    if old.yardstick and new.yardstick:
        noise *= max(1.0, min(map(min, new.yardstick)) / min(map(min, old.yardstick)))
    return new_seconds / old_seconds > NOISE_MARGIN * noise * limit


def _compare_speed(
    old: TimingRecord, new: TimingRecord, threshold: float, record_count: int
) -> Change | None:
    sides = {"old": old, "new": new}
    for side, record in sides.items():
        if len(record.samples) < MIN_TRIALS:
            return Change("Inconclusive", old, new, reason=f"the {side} run was interrupted")
    code, machine, limit = (
        _estimate_code_ratio(old, new),
        _get_machine_ratio(old, new),
        1 + threshold,
    )
    if _exceeds_noise(old, new, limit):
        reason = None if code.low > limit else "even its fastest round is far slower"
        return Change("Slower", old, new, code.value, code, machine, reason)
    for side, record in sides.items():
        if record.disturbed:
            return Change("Inconclusive", old, new, reason=f"the {side} run had CPU contention")
    # Without the Bonferroni correction, a large run would nearly always have a false positive.
    is_significant = _estimate_code_ratio(
        old, new, 1 - (1 - CONFIDENCE) / record_count
    ).is_significant
    if is_significant and code.low > limit:
        return Change("Slower", old, new, code.value, code, machine)
    if code.low > limit or code.high >= limit + TOLERANCE:
        return Change("Inconclusive", old, new, code.value, code, machine, "too noisy")
    if is_significant and code.high < 1 / limit:
        return Change("Faster", old, new, 1 / code.value, code, machine)
    if machine and machine > limit and machine * code.value > limit:
        return Change("Slower machine", old, new, machine, code, machine)
    return None


def _find_changes(
    old: Sequence[Record], new: Sequence[Record], threshold: float
) -> Iterator[Change]:
    new_by_key = {record.get_key(): record for record in new}
    failed = {record.to_case(): record for record in new if record.cause}
    # A control only measures noise, and a diagnosis only restates other records.
    comparable = [
        r for r in old if not (r.implementation.control or isinstance(r, StatementRecord))
    ]
    for before in comparable:
        after = new_by_key.get(before.get_key()) or failed.get(before.to_case())
        sides = (("old", before), ("new", after if _has_result(before) else None))
        if temporary_failures := [
            (s, r.cause) for s, r in sides if r and r.cause and r.cause.is_temporary
        ]:
            yield Change(
                "Inconclusive",
                before,
                after,
                reason="in the {} run: {}".format(*temporary_failures[0]),
            )
        elif not _has_result(before):
            continue
        elif after is None or not _has_result(after):
            yield Change("Missing", before, after)
        else:
            yield from _compare_accuracy(before, after)
            if isinstance(before, TimingRecord) and isinstance(after, TimingRecord):
                yield from filter(None, [_compare_speed(before, after, threshold, len(comparable))])


def _drop_port_results(run: Run) -> Run:
    if not (kept := {command: file for command, file in run.files.items() if command != "port"}):
        raise UsageError(f"{run.name} contains only port results, which compare does not read")
    return replace(run, files=kept)


def _drop_incomparable_calibration(old: Run, new: Run) -> Run:
    """Return `old`, without its calibration samples where the NumPy version differs in `new`."""
    if "bench" not in old.files or "bench" not in new.files:
        return old
    before, after = (flatten_environment(run.files["bench"].environment) for run in (old, new))
    records = [
        record
        if before.get(numpy := f"{record.framework}: numpy") == after.get(numpy)
        else replace(record, yardstick=())
        for record in old.get_records("bench")
    ]
    return replace(old, files=old.files | {"bench": replace(old.files["bench"], records=records)})


def compare_runs(old: Run, new: Run, threshold: float) -> Comparison:
    old, new = _drop_port_results(old), _drop_port_results(new)
    old = _drop_incomparable_calibration(old, new)
    shared = [command for command in old.files if command in new.files]
    if not shared:
        raise UsageError(
            f"the old run has {' and '.join(old.files)} results and the new one "
            f"{' and '.join(new.files)}: there is nothing to compare"
        )
    environment: dict[tuple[str, str, str], None] = {}
    for command in shared:
        if not any(map(_has_result, old.get_records(command))):
            raise UsageError(f"the old run's {command}.json has no results to compare with")
        before, after = (run.files[command].environment for run in (old, new))
        environment |= dict.fromkeys(
            diff_properties(
                flatten_environment(before) | before.settings,
                flatten_environment(after) | after.settings,
            )
        )
    new_by_key = {
        r.get_key(): r for r in filter_by_type(TimingRecord, new.get_records("bench")) if r.samples
    }
    machine_ratios = [
        _get_machine_ratio(record, new_by_key[record.get_key()])
        for record in old.get_records("bench")
        if record.samples and record.get_key() in new_by_key
    ]
    return Comparison(
        old=old.name,
        new=new.name,
        threshold=threshold,
        compared=sum(_has_result(record) for name in old.files for record in old.get_records(name)),
        changes=[
            change
            for name in old.files
            for change in _find_changes(old.get_records(name), new.get_records(name), threshold)
        ],
        interrupted=[(run.name, command) for run in (old, new) for command in run.interrupted],
        timed=bool(machine_ratios),
        machine=median(known) if (known := [m for m in machine_ratios if m]) else None,
        environment=list(environment),
    )
