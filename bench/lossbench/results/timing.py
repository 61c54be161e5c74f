"""The records of bench.json."""

from dataclasses import dataclass
from typing import Literal

from .records import Grade, Record, RecordKey

# Seconds per call, indexed by trial, then by round.
type Samples = tuple[tuple[float, ...], ...]

MIN_TRIALS = 5  # a finished record has at least this many


@dataclass(frozen=True, kw_only=True)
class TimingRecord(Record):
    """Timings of one case.

    The records of one configuration are interleaved, so their samples are paired. Records of format
    1 are not, and have no calibration samples.
    """

    check: Literal["timing"] = "timing"
    interpreter: int = 0  # index among the framework's --python flags
    version: str | None = None  # of the framework, if the run has several
    samples: Samples = ()
    device_samples: Samples = ()  # measured with CUDA events
    yardstick: Samples = ()  # the calibration workload, in the same rounds
    disturbed: int = 0  # number of contended trials, which are stored first
    # The largest fraction of a contended round that the threads, summed, waited for a core.
    wait_fraction: float | None = None
    first_calls: tuple[float, ...] = ()  # seconds, including compilation
    bytes: int | None = None  # each input read and each output written once
    peak_memory: int | None = None
    grade: Grade | None = None
    error: float | None = None

    def get_key(self) -> RecordKey:
        return (*super().get_key(), self.interpreter)
