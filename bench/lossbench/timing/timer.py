"""Worker side: take timing samples with pytest-benchmark, for `bench` and for `port`."""

import copy
import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

import pytest

from ..errors import InternalError

WARM_UP_SECONDS = 0.002  # refills caches and wakes threads before each sample
BATCH_SECONDS = 0.0015  # duration of one pytest-benchmark round
BATCH_COUNT = 3  # per sample, if a call is shorter than a batch
SLOW_CALL_SECONDS = 0.05  # a call this long gains nothing from a warm-up


class TimerPlugin:
    """A pytest plugin that answers requests from inside a test, with the `benchmark` fixture."""

    def __init__(self, requests: Iterable[Any], send: Callable[[Any], None]) -> None:
        self.requests, self.send = requests, send
        self._timer: Callable[[], float] = time.perf_counter
        self._benchmark: Any = None
        self._recent_seconds: dict[Hashable, float] = {}  # latest seconds per call
        self.internal_error: InternalError | None = None

    def respond(self, request: Any) -> Any:
        raise NotImplementedError

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        mark = pytest.mark.benchmark(timer=lambda: self._timer(), disable_gc=True)
        metafunc.parametrize("plugin", [pytest.param(self, marks=mark)])

    def handle_requests(self, benchmark: Any) -> None:
        self._benchmark = benchmark
        try:
            for request in self.requests:
                self.send(self.respond(request))
        except InternalError as error:
            self.internal_error = error
            raise

    def measure_rounds(
        self, call: Callable[[], Any], timer: Callable[[], float], **pedantic_options: Any
    ) -> Any:
        """Return the seconds per call of each round. The fixture is single-use, so it is copied."""
        self._timer, benchmark = timer, copy.copy(self._benchmark)
        benchmark.pedantic(call, **pedantic_options)
        return benchmark.stats.stats.data

    def measure_seconds(
        self, key: Hashable, step: Callable[[], Any], read_clock: Callable[[], float]
    ) -> float:
        """Warm `step` up, and return one sample of its duration. `key` identifies it."""
        call_seconds, start = self._recent_seconds.get(key, 0.0), read_clock()
        while (
            call_seconds < SLOW_CALL_SECONDS and (before := read_clock()) < start + WARM_UP_SECONDS
        ):
            step()
            call_seconds = read_clock() - before
        if call_seconds > BATCH_SECONDS:
            round_count = 2 if call_seconds < BATCH_COUNT * BATCH_SECONDS else 1
            rounds = self.measure_rounds(step, read_clock, rounds=round_count)
        else:
            iterations = int(BATCH_SECONDS / max(call_seconds, 1e-6))
            rounds = self.measure_rounds(
                step, read_clock, rounds=BATCH_COUNT, iterations=iterations
            )
        seconds = self._recent_seconds[key] = statistics.median(rounds)
        return float(seconds)

    def run_session(self) -> None:
        """Run pytest until the requests end."""
        for name in [name for name in os.environ if name.startswith("PYTEST_")]:
            del os.environ[name]  # PYTEST_XDIST_WORKER alone would disable timing
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        # A separate root directory and ini file isolate the session from the caller's.
        directory = Path(os.environ["LOSSBENCH_SCRATCH"])
        settings, test = directory / "pytest.ini", directory / "test_lossbench_requests.py"
        settings.write_text("[pytest]\n")
        test.write_text(f"from {__name__} import test_requests\n")
        arguments = [str(test), "-c", str(settings), "--noconftest", "-qxs", "--assert=plain"]
        arguments += ["-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider"]
        arguments += ["-p", "no:warnings", f"--benchmark-storage={directory}", "--benchmark-quiet"]
        if status := pytest.main(arguments, plugins=[self]):
            raise self.internal_error or InternalError(f"pytest exited with status {status}")


def test_requests(benchmark: Any, plugin: TimerPlugin) -> None:
    plugin.handle_requests(benchmark)
