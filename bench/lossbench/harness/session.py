"""State that the measuring commands share: cases, progress, checkpoints and resuming.

A run is saved as a checkpoint, which replaces the stored results only when it is complete.
"""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..errors import Cause, Failure, UsageError
from ..results import files
from ..results.environment import diff_properties, flatten_environment, get_worker_name
from ..results.output_directory import publish_results
from ..results.records import Record, RecordKey
from ..spec.cases import Case
from ..spec.catalog import FRAMEWORKS
from ..spec.implementations import REFERENCE, Implementation
from ..spec.options import Options
from . import environment, workers
from .users import load_user_losses

SAVE_INTERVAL = 15.0  # seconds


class Session[R: Record]:
    def __init__(self, command: str, options: Options, settings: dict[str, str]) -> None:
        self.command, self.options = command, options
        if command != "bench" and any(len(paths) > 1 for paths in options.pythons.values()):
            raise UsageError(
                f"only bench takes --python twice for one framework. Run {command} with each, "
                "into two directories, and pass both to `lossbench compare` or `lossbench report`"
            )
        self.result_path = options.output_directory / f"{command}.json"
        self.checkpoint_path = files.get_checkpoint_path(options.output_directory, command)
        # The report reads every result file in the directory, so validate them before measuring.
        for other_command, path in files.find_result_files(options.output_directory).items():
            if other_command != command:
                files.read_results(path)
        self.users = load_user_losses(command, options)
        if self.users and (user := self.users[0]).baselines and user.loss:
            self.options = options = replace(
                options,
                losses=(user.loss,),
                frameworks=(user.framework,),
                implementations=options.implementations or user.baselines,
            )
        if command != "parity" and options.impls and not options.losses:
            raise UsageError(
                f"{command} --impl needs one --loss; `lossbench parity --impl` finds which it is"
            )
        user_workers = {user.framework: user.worker for user in self.users}
        # Checking only a user's losses needs no other framework.
        is_user_only = command == "parity" and not options.implementations
        self.environment = environment.describe_environment(
            options, settings, user_workers if is_user_only else None
        )
        if not options.impls:
            environment.warn_about_unavailable_frameworks(self.environment)
        for user in self.users:
            self.environment.workers.setdefault(user.framework, user.worker)
            self.environment.settings[f"sources of {user.implementation}"] = user.sources
        self.records: dict[RecordKey, R] = {}
        self._resumed: list[R] = self._load_resumed_records() if options.resume else []
        self.resumed_records = [r for r in self._resumed if not (r.cause and r.cause.is_temporary)]
        self._saved_at = time.monotonic()

    def expand_cases(
        self, configuration: Case, implementations: Sequence[Implementation]
    ) -> Iterator[Case]:
        """Yield `configuration` for each selected framework, device and implementation."""
        has_gpu = any(worker.devices for worker in self.environment.workers.values())
        devices = self.options.devices or (("cpu", "cuda") if has_gpu else ("cpu",))
        # These carry the inferred call, which equality ignores.
        users = {
            each: (user, each)
            for user in self.users
            for each in (user.implementation, *user.baselines)
        }
        frameworks = dict.fromkeys(
            [*self.options.selected_frameworks, *(user.framework for user in self.users)]
        )
        for framework, implementation, device in itertools.product(
            frameworks, implementations, devices
        ):
            if not configuration.allows_platform(framework, device):
                continue
            user, resolved = users.get(implementation, (None, implementation))
            case = configuration.to_case(
                framework=framework, implementation=resolved, device=device
            )
            if case.is_supported and (
                user.supports_case(case) if user else framework in FRAMEWORKS
            ):
                yield case

    def get_unavailable_failure(self, case: Case, interpreter: int = 0) -> Failure | None:
        """Return a `Failure` if the case's framework or device is unavailable, otherwise None."""
        worker = self.environment.workers[get_worker_name(case.framework, interpreter)]
        if worker.reason is not None:
            return Failure(Cause.UNSUPPORTED, worker.reason)
        if case.device != "cpu" and case.device not in worker.devices:
            return Failure(Cause.UNSUPPORTED, f"{case.framework} sees no GPU")
        return None

    def make_jobs(
        self, task: workers.Task, cases: Sequence[Case], **extra: Any
    ) -> list[workers.Job]:
        """Return one job per framework, and a separate job for each user-defined loss."""
        groups: dict[tuple[str, Implementation | None], list[Case]] = {}
        for case in cases:
            owner = case.implementation if case.implementation.is_user_defined else None
            groups.setdefault((case.framework, owner), []).append(case)
        return [workers.Job(name, task, items, **extra) for (name, _), items in groups.items()]

    def add_records(self, *records: R) -> None:
        self.records |= {record.get_key(): record for record in records}

    @contextmanager
    def record_progress(self, pending: Sequence[R], steps: int) -> Iterator[Callable[[int], None]]:
        """Yield a callback that advances the progress bar and writes periodic checkpoints.

        If the block succeeds, its records replace the stored results. Otherwise they stay in the
        checkpoint.
        """
        self._check_resumed_cases(pending)
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        bar = Progress(*columns, console=console, refresh_per_second=1, speed_estimate_period=300)
        advance_bar = partial(bar.advance, bar.add_task(self.command, total=steps))

        def advance_progress(count: int) -> None:
            advance_bar(count)
            if time.monotonic() - self._saved_at > SAVE_INTERVAL:
                self._save_progress(pending)

        # Write a checkpoint immediately, so that `compare` sees that the stored results are stale.
        is_first = not self.checkpoint_path.exists()
        if is_first:
            self._write_checkpoint(pending)
        try:
            with bar:
                yield advance_progress
        finally:
            self._save_progress(pending)
        if self._has_results():
            for backup_directory in publish_results(self.options.output_directory, self.command):
                print(
                    f"The replaced {self.command} results have cases that this run lacks, so they "
                    f"are kept in {backup_directory}. `lossbench compare` and `lossbench report` "
                    "accept that path.",
                    file=sys.stderr,
                )
        elif is_first:
            self.checkpoint_path.unlink()
        with suppress(OSError):  # it may contain another command's checkpoint
            self.checkpoint_path.parent.rmdir()
        if not self._has_results():
            reasons = dict.fromkeys(r.reason for r in self.records.values() if r.reason)
            raise UsageError(
                f"nothing could run: {'; '.join(reasons) or 'no case matches the filters'}"
            )

    @contextmanager
    def run_jobs(
        self, pending: Sequence[R], jobs: Sequence[workers.Job], max_workers: int = 1
    ) -> Iterator[Iterator[workers.JobResult]]:
        """Run `jobs` under `record_progress`, and yield an iterator over their results."""

        def track_progress(stream: Iterator[workers.JobResult]) -> Iterator[workers.JobResult]:
            for job_result in stream:
                yield job_result
                advance_progress(1)

        with (
            self.record_progress(pending, sum(len(job.items) for job in jobs)) as advance_progress,
            closing(workers.run_jobs(jobs, self.options, max_workers)) as stream,
        ):
            yield track_progress(stream)

    def _save_progress(self, pending: Sequence[R]) -> None:
        if self._has_results():  # do not overwrite an earlier checkpoint with an empty one
            self._write_checkpoint(pending)

    def _write_checkpoint(self, pending: Sequence[R]) -> None:
        order = {record.to_case(): index for index, record in enumerate(pending)}
        records = list(({record.get_key(): record for record in pending} | self.records).values())
        records.sort(key=lambda record: order.get(record.to_case(), len(order)))
        files.write_results(self.checkpoint_path.parent, self.command, self.environment, records)
        self._saved_at = time.monotonic()

    def _has_results(self) -> bool:
        return any(
            record.status != "unavailable" and record.implementation != REFERENCE
            for record in self.records.values()
        )

    def _load_resumed_records(self) -> list[R]:
        path = self.checkpoint_path if self.checkpoint_path.exists() else self.result_path
        if not path.exists():
            raise UsageError(
                f"{self.options.output_directory} has no {self.command} run to resume; "
                "omit --resume to start one"
            )
        previous_results = files.read_results(path)
        old, new = (
            flatten_environment(e) | e.settings
            for e in (previous_results.environment, self.environment)
        )
        if changes := diff_properties(old, new):
            description = "; ".join(f"{name} was {a} and is {b}" for name, a, b in changes)
            raise UsageError(
                f"cannot resume, since that would mix results: {description}. "
                "Omit --resume to start again"
            )
        self.environment = previous_results.environment
        return previous_results.records

    def _check_resumed_cases(self, pending: Sequence[R]) -> None:
        old, new = (
            {record.to_case() for record in records} for records in (self._resumed, pending)
        )
        if self.options.resume and old != new:
            raise UsageError(
                f"cannot resume with other filters: they omit {len(old - new):,} of the run's "
                f"cases and add {len(new - old):,}. The run was: {self.environment.command}"
            )
