"""Worker side: handle timing requests from inside a pytest-benchmark session."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ..errors import Failure, InternalError, UnavailableError
from ..results.records import get_grade_status
from ..results.timing import TimingRecord
from ..spec import inputs
from ..spec.arrays import get_numpy_dtype
from ..spec.cases import Case, count_elements
from ..spec.implementations import UNASSIGNED
from ..worker.runner import Runner, get_weight_names
from ..worker.targets import Target
from . import calls, machine
from .requests import (
    BandwidthRequest,
    CheckRequest,
    CloseRequest,
    IdleRequest,
    OpenRequest,
    Request,
    Sample,
    TimeRequest,
)
from .timer import TimerPlugin

FLUSH_SECONDS = 1e-4  # minimum duration of one L2 flush, on the fastest GPU


class BenchmarkPlugin(TimerPlugin):
    """The pytest plugin that handles requests, and holds the state shared between them."""

    def __init__(
        self, runner: Runner, requests: Iterable[Request], send: Callable[[Any], None]
    ) -> None:
        super().__init__(requests, send)
        self.runner = runner
        self._device_clock = machine.DeviceClock(runner.adapter)
        self._targets: dict[Case, Target] = {}  # so that each is compiled once
        self._open_steps: dict[Case, Callable[[], Any]] = {}
        self._is_heap_warm = False

    def respond(self, request: Request) -> Any:
        try:
            return self._handle_request(request)
        except InternalError:
            raise
        except (Exception, SystemExit) as error:
            if case := getattr(request, "case", None):
                return self.runner.classify_error(case, error)
            return Failure.from_exception(error)

    def _handle_request(self, request: Request) -> Any:
        match request:
            case CheckRequest(case):
                return self._check_case(case)
            case TimeRequest(case):
                return self._time_case(case)
            case BandwidthRequest(device, threads):
                workload, byte_count = machine.make_bandwidth_workload(
                    self.runner.adapter, device, threads
                )
                return byte_count / min(
                    self.measure_rounds(workload, self._get_wall_clock(device), rounds=6)
                )
            case OpenRequest(case):
                self._open_steps[case], self._is_heap_warm = self._make_step(case), False
            case CloseRequest():
                self._open_steps.clear()
            case IdleRequest():
                machine.wait_until_idle()
        return None

    def _get_wall_clock(self, device: str) -> Callable[[], float]:
        def read_synchronized_clock() -> float:
            self.runner.adapter.synchronize()
            return time.perf_counter()

        return time.perf_counter if device == "cpu" else read_synchronized_clock

    def _bind_call(self, case: Case, case_inputs: inputs.Inputs) -> calls.TimedCall:
        self.runner.adapter.set_threads(case.threads or 1)
        return calls.bind_call(self.runner, case, self._targets[case], case_inputs)

    def _check_case(self, case: Case) -> TimingRecord:
        runner, read_clock = self.runner, self._get_wall_clock(case.device)
        case_inputs = inputs.generate_inputs(case, runner.options)
        start = read_clock()
        target = self._targets[case] = runner.resolve_target(case, get_weight_names(case_inputs))
        setup_seconds = read_clock() - start
        call = self._bind_call(case, case_inputs)
        start = read_clock()
        value = call.step()
        first_call_seconds = setup_seconds + read_clock() - start
        grade_results = calls.grade_call(runner, case, case_inputs, call, value)
        del value
        worst = max(grade_results, key=lambda grade_result: grade_result.severity)
        record = TimingRecord(
            **case.get_axes(),
            status=get_grade_status(case.implementation, worst.grade),
            source=target.source,
            handwritten=target.handwritten,
            first_calls=(float(f"{first_call_seconds:.4g}"),),
            bytes=calls.count_min_bytes(case, case_inputs),
            peak_memory=self._measure_peak_memory(case, call),
            grade=worst.grade,
            error=float(f"{max(grade_result.error for grade_result in grade_results):.3g}"),
        )
        if (call_signature := case.implementation.call) and not call_signature.is_graded:
            return replace(record, status="pass", grade=None, error=None)
        return record

    def _measure_peak_memory(self, case: Case, call: calls.TimedCall) -> int | None:
        for leaf in call.leaves:
            self.runner.adapter.clear_gradient(leaf)
        if case.device == "cpu":
            return machine.measure_peak_host_memory(call.step)
        try:
            return self.runner.adapter.measure_peak_device_memory(call.step)
        except UnavailableError:
            return None

    def _make_step(self, case: Case) -> Callable[[], Any]:
        if case.implementation == UNASSIGNED:
            return machine.make_calibration_workload(
                self.runner.adapter, case.device, count_elements(case)
            )
        if case not in self._targets:  # this worker replaces one that crashed
            self._check_case(case)
        return self._bind_call(case, inputs.generate_inputs(case, self.runner.options)).step

    def _time_case(self, case: Case) -> Sample:
        step, read_clock = self._open_steps[case], self._get_wall_clock(case.device)
        if case.device == "cpu" and not self._is_heap_warm:
            machine.warm_up_heap(count_elements(case) * get_numpy_dtype(case.dtype).itemsize)
            self._is_heap_warm = True
        contention, start = machine.read_contention(), read_clock()
        seconds = self.measure_seconds(case, step, read_clock)
        elapsed = read_clock() - start
        wait_fraction = machine.get_contended_seconds(contention) / elapsed
        return Sample(seconds, self._measure_device_seconds(case, step, seconds), wait_fraction)

    def _measure_device_seconds(
        self, case: Case, step: Callable[[], Any], wall: float
    ) -> float | None:
        """Measure GPU time separately, so that cache flushes never count as wall-clock time."""
        if case.device == "cpu" or case.implementation == UNASSIGNED:
            return None
        clock = self._device_clock
        clock.flush_count = min(100, math.ceil(2 * wall / FLUSH_SECONDS))
        return float(
            statistics.median(
                self.measure_rounds(step, clock.read_seconds, setup=clock.flush_cache, rounds=3)
            )
        )


def serve_requests(
    runner: Runner, requests: Iterable[Request], send: Callable[[Any], None]
) -> None:
    BenchmarkPlugin(runner, requests, send).run_session()
