"""Run one trial, in which a group's implementations and the calibration are interleaved."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..errors import Failure
from ..harness.workers import WorkerFailure
from ..results.statistics import divide_paired, estimate_interval, estimate_time_ratio
from ..results.timing import MIN_TRIALS, Samples, TimingRecord
from ..spec.implementations import UNASSIGNED
from .requests import CloseRequest, OpenRequest, Request, Sample, TimeRequest

ROUNDS_PER_TRIAL = 3  # at most
MAX_TRIAL_SECONDS = 0.15  # no further round starts after this
MAX_WAIT_FRACTION = 0.2  # a sample that waited longer for a core is contended

# Send a request to the worker that holds a record's case.
type SendRequest = Callable[[TimingRecord, Request], Any]


def run_trial(
    group: Sequence[TimingRecord],
    send_request: SendRequest,
    rng: random.Random,
    max_wait_fraction: float = MAX_WAIT_FRACTION,
) -> list[TimingRecord]:
    """Return `group` with one more trial. If a record fails, only that record changes."""
    calibration_index = len(group)  # the first record's worker times the calibration workload
    candidates = [(record, record.to_case()) for record in group]
    candidates.append((group[0], group[0].to_case(implementation=UNASSIGNED)))

    def dispatch_round(request: type[OpenRequest | TimeRequest]) -> dict[int, Any]:
        """Send `request` for each candidate in random order; stop at the first failure."""
        responses = {}
        for index in rng.sample(range(len(candidates)), len(candidates)):
            record, case = candidates[index]
            responses[index] = send_request(record, request(case))
            if isinstance(responses[index], Failure):
                break
        return responses

    def collect_failures(responses: dict[int, Any]) -> dict[int, Failure]:
        return {p % calibration_index: a for p, a in responses.items() if isinstance(a, Failure)}

    rounds: list[dict[int, Sample]] = []
    failed = collect_failures(dispatch_round(OpenRequest))
    start = time.monotonic()
    while (
        not failed
        and len(rounds) < ROUNDS_PER_TRIAL
        and time.monotonic() - start < MAX_TRIAL_SECONDS
    ):
        rounds.append(dispatch_round(TimeRequest))
        failed = collect_failures(rounds[-1])
    for index, record in enumerate(group):
        if not isinstance(failed.get(index), WorkerFailure):
            send_request(record, CloseRequest())
    if failed:
        return [make_failed_record(r, failed[p]) if p in failed else r for p, r in enumerate(group)]

    uncontended = [
        round_samples
        for round_samples in rounds
        if all(s.wait_fraction <= max_wait_fraction for s in round_samples.values())
    ]
    is_uncontended = 2 * len(uncontended) >= len(rounds)
    kept = uncontended if is_uncontended else rounds
    return [
        _add_trial(
            record, [t[index] for t in kept], [t[calibration_index] for t in kept], is_uncontended
        )
        for index, record in enumerate(group)
    ]


def make_failed_record(record: TimingRecord, failure: Failure) -> TimingRecord:
    pending = TimingRecord.make_pending(
        record, interpreter=record.interpreter, version=record.version
    )
    return pending.with_failure(failure)


def _add_trial(
    record: TimingRecord,
    samples: Sequence[Sample],
    calibration: Sequence[Sample],
    is_uncontended: bool,
) -> TimingRecord:
    """Store contended trials first, and drop one per new trial once there are `MIN_TRIALS`."""
    contended_count = record.disturbed + (not is_uncontended)
    drop_count = int(contended_count > 0 and len(record.samples) >= MIN_TRIALS)

    wait_fractions = [record.wait_fraction or 0.0, *(sample.wait_fraction for sample in samples)]

    def append_trial(trials: Samples, times: Sequence[float | None]) -> Samples:
        latest = tuple(float(f"{seconds:.4g}") for seconds in times if seconds is not None)
        return (
            ((*trials, latest) if is_uncontended else (latest, *trials))[drop_count:]
            if latest
            else ()
        )

    return replace(
        record,
        samples=append_trial(record.samples, [sample.seconds for sample in samples]),
        device_samples=append_trial(
            record.device_samples, [sample.device_seconds for sample in samples]
        ),
        yardstick=append_trial(record.yardstick, [sample.seconds for sample in calibration]),
        disturbed=contended_count - drop_count,
        wait_fraction=round(max(wait_fractions), 3) if contended_count > drop_count else None,
    )


def get_max_margin(group: Sequence[TimingRecord]) -> float:
    """Return the widest relative margin of the ratios to each baseline and to the calibration."""
    baselines = [record for record in group if record.implementation.is_baseline]
    ratios = [estimate_time_ratio(record, baseline) for record in group for baseline in baselines]
    ratios += [
        estimate_interval(divide_paired(record.samples, record.yardstick)) for record in group
    ]
    return max(each.margin for each in ratios)
