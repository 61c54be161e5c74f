import os
import subprocess
import sys
import time

import pytest

from lossbench.timing import machine
from lossbench.timing.interleaving import MAX_WAIT_FRACTION


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long a thread waited")
def test_busy_process_on_the_same_core_is_detected():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as competitor:
        try:
            competitor.stdout.readline()
            before, start = machine.read_contention(), time.perf_counter()
            while time.perf_counter() < start + 0.2:
                pass
            assert machine.get_contended_seconds(before) > MAX_WAIT_FRACTION * 0.2
        finally:
            competitor.kill()
            os.sched_setaffinity(0, allowed)
