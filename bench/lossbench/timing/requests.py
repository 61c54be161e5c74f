"""Requests to a timing worker. The response to any of them may be a `Failure`."""

from typing import NamedTuple

from ..spec.cases import Case


class CheckRequest(NamedTuple):
    """Make the first call, grade it and measure memory. The response is a `TimingRecord`."""

    case: Case


class OpenRequest(NamedTuple):
    """Allocate a case's tensors for a trial. An unassigned case is the calibration workload."""

    case: Case


class TimeRequest(NamedTuple):
    """Time an open case once. The response is a `Sample`."""

    case: Case


class CloseRequest(NamedTuple):
    """Free the trial's tensors."""


class IdleRequest(NamedTuple):
    """Respond once no thread is spinning, before another worker is timed."""


class BandwidthRequest(NamedTuple):
    """Measure memory bandwidth. The response is in bytes per second."""

    device: str
    threads: int


class Sample(NamedTuple):
    seconds: float  # wall-clock time per call
    device_seconds: float | None  # from CUDA events
    wait_fraction: float  # time the threads waited for a core / elapsed time


type Request = (
    CheckRequest | OpenRequest | TimeRequest | CloseRequest | IdleRequest | BandwidthRequest
)
