"""Start and monitor worker processes. A crash or timeout fails only the item being processed."""

import contextlib
import importlib.util
import itertools
import os
import pickle
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import Cause, Failure, InternalError
from ..spec.options import Options
from ..worker import boot
from ..worker.runner import Runner
from ..worker.serialization import serialize_message

# Import name and distribution name of each package that a worker needs besides its framework.
WORKER_REQUIREMENTS = {
    "numpy": "numpy",
    "ml_dtypes": "ml_dtypes",
    "numba": "numba",
    "psutil": "psutil",
    "pytest_benchmark": "pytest-benchmark",
}
STARTUP_TIMEOUT = 180.0  # seconds to import a framework, from a cold disk
# Idle OpenMP threads of one worker must not spin on cores that another worker needs.
PASSIVE_WAIT_ENVIRONMENT = {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0"}

type Task = Callable[[Runner, Any, Callable[[Any], None]], None]


@dataclass(frozen=True)
class Job:
    """Items for one worker, which calls `task(runner, items, send)` to send one result per item."""

    framework: str
    task: Task
    items: Sequence[Any]
    environment: Mapping[str, str] = field(default_factory=dict)
    interpreter: int = 0  # index into the framework's interpreters


@dataclass(frozen=True)
class WorkerFailure(Failure):
    """The result of an item whose worker crashed, timed out or could not start."""

    missing_modules: Sequence[str] = ()  # import names


type JobResult = tuple[Job, Any, Any]  # an item of the job, and its result


class _WorkerProcess:
    def __init__(self, job: Job, options: Options, reply_queue: "queue.Queue[Any]") -> None:
        self.job, self.pending = job, deque(job.items)
        self.ready, self.deadline = False, time.monotonic() + STARTUP_TIMEOUT
        self._timeout, self._initial_oom_kills = options.timeout, _count_oom_kills()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `terminate`)
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="lossbench-")
        self._process = subprocess.Popen(
            [options.get_interpreters(job.framework)[job.interpreter], "-P", boot.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # The worker is killed when its job ends, so the parent owns its temporary directory.
            env={
                **_build_worker_environment(options),
                **job.environment,
                "LOSSBENCH_SCRATCH": self._temporary_directory.name,
            },
            start_new_session=True,  # so that its children can be killed with it
        )
        request = serialize_message((_locate_packages(), list(WORKER_REQUIREMENTS), job.framework))
        request += serialize_message((job.task, options, list(job.items)))
        threading.Thread(
            target=self._read_replies, args=(request, reply_queue), daemon=True
        ).start()

    def send_message(self, message: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # `_read_replies` reports the exit
            self._process.stdin.write(message)
            self._process.stdin.flush()

    def _read_replies(self, request: bytes, reply_queue: "queue.Queue[Any]") -> None:
        assert self._process.stdout is not None
        self.send_message(request)
        with contextlib.suppress(Exception), self._process.stdout:
            while True:
                reply_queue.put((self, *pickle.load(self._process.stdout)))
        reply_queue.put((self, "exited", None))

    def reset_deadline(self) -> None:
        """Mark the worker as ready, and start the timeout for its next item."""
        self.ready, self.deadline = True, time.monotonic() + self._timeout

    def handle_failure(self, kind: str, content: Any) -> WorkerFailure:
        """Terminate the worker after a message that is not a result, and return the failure."""
        exit_description = self.terminate(grace_seconds=2.0 if kind == "exited" else 0.0)
        if kind == "timeout":
            limit = self._timeout if self.ready else STARTUP_TIMEOUT
            return WorkerFailure(Cause.TIMEOUT, f"timed out after {limit:g} s (see --time-limit)")
        if kind == "raised":
            failure, worker_traceback = content
            # A task handles the exceptions of the loss, so one that escapes it is our bug.
            if self.ready and failure.cause is Cause.EXCEPTION:
                raise InternalError(f"in the {self.job.framework} worker:\n{worker_traceback}")
            return WorkerFailure(failure.cause, failure.reason, failure.exception)
        killed = kind == "exited" and self._process.returncode == -signal.SIGKILL
        if killed and _count_oom_kills() > self._initial_oom_kills:
            return WorkerFailure(
                Cause.NO_MEMORY, "the machine ran out of memory, and killed the worker"
            )
        return WorkerFailure(
            Cause.CRASH, exit_description, missing_modules=content if kind == "missing" else ()
        )

    def terminate(self, grace_seconds: float = 0.0) -> str:
        """Kill the process group after `grace_seconds`, and describe how the worker exited."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        with contextlib.suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()
        self._temporary_directory.cleanup()
        with self._log:
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        if status < 0:
            return f"the worker was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"the worker exited with status {status}: {last_line[:300]}".rstrip(": ")


def _count_oom_kills() -> int:
    """Return the number of processes that Linux's OOM killer has killed, or 0 on other systems."""
    vmstat_path = Path("/proc/vmstat")
    tokens = vmstat_path.read_text().split() if vmstat_path.exists() else []
    return int(dict(zip(tokens[::2], tokens[1::2], strict=True)).get("oom_kill", 0))


def _build_worker_environment(options: Options) -> dict[str, str]:
    """Return a worker's environment. With cuda:N, that GPU is the only visible one."""
    if options.gpu is None:
        return dict(os.environ)
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    selected = (
        [str(options.gpu)]
        if visible_devices is None
        else visible_devices.split(",")[options.gpu :][:1]
    )
    return {**os.environ, "CUDA_VISIBLE_DEVICES": "".join(selected).strip()}


def _locate_packages() -> dict[str, str | None]:
    specs = {name: importlib.util.find_spec(name) for name in ("sigmoid_losses", "lossbench")}
    return {name: spec.origin for name, spec in specs.items() if spec}


def run_jobs(
    jobs: Iterable[Job], options: Options, max_workers: int = 1
) -> Generator[JobResult, None, None]:
    """Yield (job, item, result) as items finish. Closing the generator terminates every worker."""
    reply_queue: queue.Queue[Any] = queue.Queue()
    queued_jobs = (job for job in jobs if job.items)
    running: list[_WorkerProcess] = []
    try:
        while True:
            for job in itertools.islice(queued_jobs, max_workers - len(running)):
                running.append(_WorkerProcess(job, options, reply_queue))
            if not running:
                return
            next_to_expire = min(running, key=lambda process: process.deadline)
            try:
                process, kind, content = reply_queue.get(
                    timeout=max(0, next_to_expire.deadline - time.monotonic())
                )
            except queue.Empty:
                process, kind, content = next_to_expire, "timeout", None
            if process not in running:
                continue
            job, pending = process.job, process.pending
            if kind in ("ready", "result"):
                process.reset_deadline()
                if kind == "result":
                    yield job, pending.popleft(), content
                if pending:
                    continue
            running.remove(process)
            failure = process.handle_failure(kind, content)
            # A worker that cannot even start would fail the same way for every item.
            for _ in range(min(len(pending), 1) if process.ready else len(pending)):
                yield job, pending.popleft(), failure
            if pending:
                running.append(
                    _WorkerProcess(replace(job, items=list(pending)), options, reply_queue)
                )
    finally:
        for process in running:
            process.terminate()


class WorkerClient:
    """A worker that handles one request at a time, and is restarted after a crash or timeout."""

    def __init__(self, job: Job, options: Options) -> None:
        self._job, self._options = job, options
        self._process: _WorkerProcess | None = None
        self._reply_queue: queue.Queue[Any] = queue.Queue()
        self._closed = False
        self._lock = threading.Lock()  # `close` may race with a pending request

    def request(self, item: Any) -> Any:
        """Return the result of `item`, or a `WorkerFailure`."""
        with self._lock:
            if self._closed:
                return WorkerFailure(Cause.UNFINISHED, "the command was interrupted")
            if self._process is None:
                self._reply_queue = queue.Queue()
                self._process = _WorkerProcess(self._job, self._options, self._reply_queue)
            process = self._process
        kind, content = ("ready", None) if process.ready else self._wait_for_reply(process)
        if kind == "ready":
            process.reset_deadline()
            process.send_message(serialize_message(item))
            kind, content = self._wait_for_reply(process)
        if kind == "result":
            return content
        with self._lock:
            if self._closed:
                return WorkerFailure(Cause.UNFINISHED, "the command was interrupted")
            self._process = None
            return process.handle_failure(kind, content)

    def _wait_for_reply(self, process: _WorkerProcess) -> tuple[str, Any]:
        try:
            _, kind, content = self._reply_queue.get(
                timeout=max(0, process.deadline - time.monotonic())
            )
        except queue.Empty:
            return "timeout", None
        return kind, content

    def close(self) -> None:
        with self._lock:
            self._closed = True
            process, self._process = self._process, None
            if process is not None:
                process.terminate()
