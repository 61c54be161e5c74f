"""Worker side: measure machine speed, CPU contention, peak memory and GPU time."""

import contextlib
import ctypes
import mmap
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..worker.frameworks import Adapter

STREAM_ELEMENTS = {"cpu": 2**25, "cuda": 2**27}  # float32; far beyond any cache
FLUSH_ELEMENTS = 2**26  # 256 MB, several times the largest L2
MAX_CALIBRATION_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}  # elements
IDLE_POLL_SECONDS = 0.005  # seconds
MAX_SPIN_SECONDS = 0.5  # Intel's OpenMP keeps its threads spinning for 0.2 s

# Intel's OpenMP, which Paddle uses, spins for 200 ms, and each thread of a static graph's executor
# has its own thread pool. Those would compete with the next implementation in the round.
SHORT_SPIN_ENVIRONMENT = {"KMP_BLOCKTIME": "1"}

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
MMAP_THRESHOLD = 2**25
SPARE_TENSORS = 24
# glibc's allocator initially returns every large block to the system, and raises its thresholds
# over time. These are its values in a long training run, where temporaries cause no page faults.
STEADY_ALLOCATOR_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD),
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
}


def warm_up_heap(tensor_bytes: int) -> None:
    """Bring the heap to the steady state of a long training run, regardless of earlier cases.

    In that state, tensors under the mmap threshold reuse resident pages, and larger ones get fresh
    pages on each call. A new heap keeps growing for many calls, at up to ten times the cost.
    """
    if tensor_bytes < MMAP_THRESHOLD:
        blocks = [np.empty(tensor_bytes, "uint8") for _ in range(SPARE_TENSORS)]
        for block in blocks:
            block[:: mmap.PAGESIZE] = 0
    elif HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def measure_peak_host_memory(step: Callable[[], Any]) -> int | None:
    """Return how many bytes one call adds to the peak resident set, or None without glibc."""
    if not HAS_GLIBC:
        return None

    def read_status_bytes(name: str) -> int:
        match = re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
        assert match is not None
        return int(match[1]) * 1024

    ctypes.CDLL(None).malloc_trim(0)  # otherwise the call reuses freed pages, unmeasured
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return None
    before = read_status_bytes("VmRSS")
    _result = step()
    return max(0, read_status_bytes("VmHWM") - before)


class Contention(NamedTuple):
    wait_seconds: float  # total time that this process's threads spent runnable but not running
    has_competitor: bool  # whether a thread of another process is runnable


def read_contention() -> Contention:
    """Read the scheduler's statistics. They are zero on systems other than Linux."""
    nanoseconds = competitor_count = 0
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread may have exited
            nanoseconds += int((thread / "schedstat").read_bytes().split()[1])
            competitor_count -= (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    with contextlib.suppress(OSError):
        competitor_count += int(Path("/proc/loadavg").read_bytes().split()[3].partition(b"/")[0])
    return Contention(nanoseconds / 1e9, competitor_count > 0)


def get_contended_seconds(before: Contention) -> float:
    """Return the seconds spent waiting for a core since `before`, or 0 if no process competed."""
    after = read_contention()
    return (
        after.wait_seconds - before.wait_seconds
        if before.has_competitor and after.has_competitor
        else 0.0
    )


def wait_until_idle() -> None:
    """Wait until this process's threads have stopped spinning after their work."""
    for _ in range(int(MAX_SPIN_SECONDS / IDLE_POLL_SECONDS)):
        before = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - before < IDLE_POLL_SECONDS / 5:
            return


def make_calibration_workload(adapter: Adapter, device: str, elements: int) -> Callable[[], Any]:
    """Return a fixed workload of about `elements` elements, independent of any loss.

    Like a loss, it is bound by the interpreter when small, and by arithmetic and memory when large.
    Stored runs are compared through it, so changing it requires a new result format.
    """
    count = min(elements, MAX_CALIBRATION_ELEMENTS[device])
    x, y, out = (np.linspace(-4, 4, count, dtype="float32") for _ in "xyo")
    if device == "cuda":
        source, destination = (adapter.make_tensor(array, "float32", device) for array in (x, out))
        return lambda: adapter.copy(source, destination)

    def run_workload() -> None:
        np.exp(x, out=out)
        np.multiply(out, y, out=out)
        np.add(out, x, out=out)

    return run_workload


def make_bandwidth_workload(
    adapter: Adapter, device: str, threads: int
) -> tuple[Callable[[], Any], int]:
    """Return a memory-bound function, and the number of bytes that it reads and writes."""
    count = STREAM_ELEMENTS[device]
    if device == "cuda":
        source, destination = (
            adapter.make_tensor(np.ones(count, "float32"), "float32", device) for _ in "st"
        )
        return lambda: adapter.copy(source, destination), 8 * count
    # c = a + b has the access pattern of a loss with its gradient: two reads and one write.
    chunks = [np.array_split(np.ones(count, "float32"), threads) for _ in "abc"]

    def add_arrays() -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(np.add, *chunks))

    return add_arrays, 12 * count


class DeviceClock:
    """A pytest-benchmark timer based on CUDA events.

    `flush_cache` evicts the L2 cache. It also keeps the GPU busy for longer than the host needs to
    launch the call, so that the events measure the kernels without launch gaps.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._start: Any = None
        self._buffers: list[Any] = []
        self.flush_count = 1

    def flush_cache(self) -> None:
        if not self._buffers:
            zeros = np.zeros(FLUSH_ELEMENTS, "float32")
            self._buffers = [self._adapter.make_tensor(zeros, "float32", "cuda") for _ in "st"]
        for _ in range(self.flush_count):
            self._adapter.copy(*self._buffers)

    def read_seconds(self) -> float:
        """Return 0 before a measurement, and the elapsed seconds after it."""
        event = self._adapter.record_event()
        if self._start is None:
            self._start = event
            return 0.0
        event.synchronize()
        start, self._start = self._start, None
        return float(start.elapsed_time(event)) / 1000
