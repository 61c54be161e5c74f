"""`lossbench bench`."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from ..errors import Failure
from ..harness.environment import count_usable_cores
from ..harness.memory import check_memory_requirement
from ..harness.session import Session
from ..results.environment import get_worker_name
from ..results.records import all_records_pass
from ..results.timing import MIN_TRIALS, TimingRecord
from ..spec.cases import Case
from ..spec.implementations import FUSED, UNASSIGNED
from ..spec.options import Options
from . import interleaving, presets
from .requests import BandwidthRequest
from .worker_pool import WorkerPool

CONTROL_COUNT = 3  # configurations in which one implementation is timed twice
TARGET_MARGIN = 0.05  # no extra trials once all ratios are this precise
MAX_TRIALS = 30
MIN_EXTRA_SECONDS, EXTRA_SECONDS_PER_GROUP = 8.0, 0.9  # seconds, for each framework

type RecordGroup = Sequence[TimingRecord]  # the records of one configuration, framework and device


def run_benchmarks(options: Options) -> bool:
    """Write bench.json, and return whether every check passed."""
    session = Session[TimingRecord]("bench", options, {"passes": str(MIN_TRIALS)})
    pending = [
        r
        for case in dict.fromkeys(_list_cases(session))
        for r in _make_pending_records(session, case)
    ]
    check_memory_requirement(pending)
    session.add_records(*session.resumed_records)
    groups: dict[str, dict[Case, list[TimingRecord]]] = {}
    for record in pending:
        if failure := session.get_unavailable_failure(record, record.interpreter):
            session.add_records(record.with_failure(failure))
        else:
            framework_groups = groups.setdefault(record.framework, {})
            framework_groups.setdefault(record.to_case(implementation=UNASSIGNED), []).append(
                record
            )
    steps = sum(
        len(group) + MIN_TRIALS
        for framework_groups in groups.values()
        for group in framework_groups.values()
    )
    with session.record_progress(pending, steps) as advance:
        for framework_groups in groups.values():
            with closing(WorkerPool(list(framework_groups.values()), options)) as pool:
                _FrameworkBenchmark(session, pool, advance).run_groups(
                    list(framework_groups.values())
                )
    return all_records_pass(session.records.values())


def _list_cases(session: Session[TimingRecord]) -> Iterator[Case]:
    options = session.options
    for reductions in dict.fromkeys(user.reductions for user in session.users) or [()]:
        fixed = replace(options, reductions=reductions) if len(reductions) == 1 else options
        for index, configuration in enumerate(presets.list_configurations(fixed)):
            selected = presets.select_implementations(configuration, options)
            if selected and index < CONTROL_COUNT:
                selected.append(replace(FUSED if FUSED in selected else selected[0], control=True))
            yield from session.expand_cases(configuration, selected)


def _make_pending_records(session: Session[TimingRecord], case: Case) -> Iterator[TimingRecord]:
    """Yield a pending record for each interpreter of the case's framework."""
    indices = range(len(session.options.get_interpreters(case.framework)))
    for index in indices:
        version = session.environment.workers[get_worker_name(case.framework, index)].version
        yield TimingRecord.make_pending(
            case, interpreter=index, version=version if indices[1:] else None
        )


class _FrameworkBenchmark:
    """Runs the trials of one framework."""

    def __init__(
        self, session: Session[TimingRecord], pool: WorkerPool, advance: Callable[[int], None]
    ) -> None:
        self.session, self.pool, self.advance = session, pool, advance
        self.rng = random.Random(session.options.seed)

    def run_groups(self, groups: Sequence[RecordGroup]) -> None:
        self._run_first_calls(groups)
        # Run one trial of every group before the next, so that each group's trials span the whole
        # run.
        durations = [0.0] * len(groups)
        for trial_index in range(MIN_TRIALS):
            for index in self.pool.shuffle_indices(len(groups), self.rng):
                while (active := self._get_active_records(groups[index])) and len(
                    active[0].samples
                ) <= trial_index:
                    durations[index] = self._run_trial(active)
                self.advance(1)
        self._resample_noisy_groups(groups, durations)
        self._measure_bandwidth(groups)

    def _get_active_records(self, group: RecordGroup) -> list[TimingRecord]:
        """Return the group's current records, without those that have failed or timed out."""
        records = [(self.session.records[pending.get_key()], pending) for pending in group]
        # Result files omit a user loss's call signature, so restore it on resumed records.
        return [replace(r, implementation=p.implementation) for r, p in records if r.cause is None]

    def _run_first_calls(self, groups: Sequence[RecordGroup]) -> None:
        """Make each first call. A resumed group keeps its trials if all its records are stored."""
        stored = self.session.records
        todo: list[TimingRecord] = []
        for group in groups:
            if any(pending.get_key() not in stored for pending in group):
                todo += group
                for pending in group:
                    stored.pop(pending.get_key(), None)
        self.advance(sum(map(len, groups)) - len(todo))
        for pending, response in self.pool.check_records(todo):
            if isinstance(response, Failure):
                self.session.add_records(pending.with_failure(response))
            else:
                interpreter_fields = {
                    "interpreter": pending.interpreter,
                    "version": pending.version,
                }
                self.session.add_records(replace(response, **interpreter_fields))
            self.advance(1)

    def _run_trial(self, active: Sequence[TimingRecord]) -> float:
        """Run one trial, and return its duration in seconds."""
        # With more threads than cores, waiting is expected and does not indicate contention.
        max_wait_fraction = (
            interleaving.MAX_WAIT_FRACTION
            if (active[0].threads or 1) <= count_usable_cores()
            else math.inf
        )
        start = time.monotonic()
        self.session.add_records(
            *interleaving.run_trial(active, self.pool.request, self.rng, max_wait_fraction)
        )
        return time.monotonic() - start

    def _get_relative_margin(self, group: RecordGroup) -> float:
        """Return the group's widest relative margin, or 0 if it needs no more trials."""
        active = self._get_active_records(group)
        if not active or len(active[0].samples) >= MAX_TRIALS:
            return 0.0
        margin = max(interleaving.get_max_margin(active), active[0].disturbed)
        return margin if margin > TARGET_MARGIN else 0.0

    def _resample_noisy_groups(self, groups: Sequence[RecordGroup], durations: list[float]) -> None:
        """Spend `extra_time` on contended groups and on those with the widest intervals."""
        extra = self.session.options.extra_time
        if extra is None:
            extra = max(MIN_EXTRA_SECONDS, EXTRA_SECONDS_PER_GROUP * len(groups))
        deadline = time.monotonic() + extra
        margins, attempts = (
            [self._get_relative_margin(group) for group in groups],
            [1] * len(groups),
        )
        while True:
            remaining = deadline - time.monotonic()
            todo = [
                index
                for index, margin in enumerate(margins)
                if margin and durations[index] < remaining
            ]
            if not todo:
                return
            # Divide by the time already spent, so that one noisy group cannot use all of
            # `extra_time`.
            index = max(todo, key=lambda p: margins[p] ** 2 / (attempts[p] * durations[p] + 0.01))
            durations[index] = self._run_trial(self._get_active_records(groups[index]))
            margins[index], attempts[index] = (
                self._get_relative_margin(groups[index]),
                attempts[index] + 1,
            )
            self.advance(0)

    def _measure_bandwidth(self, groups: Sequence[RecordGroup]) -> None:
        active = [record for group in groups for record in self._get_active_records(group)]
        for device, record in {record.device: record for record in active}.items():
            rate = self.pool.request(record, BandwidthRequest(device, self.session.options.threads))
            if not isinstance(rate, Failure):
                worker = self.session.environment.workers[record.framework]
                worker.bandwidth[device] = float(f"{rate:.4g}")
