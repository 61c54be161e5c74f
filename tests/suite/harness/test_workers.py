import operator
import os
import queue
import signal

import pytest

from lossbench.errors import Cause, Failure, InternalError
from lossbench.harness import workers
from lossbench.spec.options import Options
from lossbench.worker import probes


@pytest.mark.parametrize(
    "visible, gpu, seen", [(None, 1, "1"), ("4, 7", 1, "7"), ("4", 1, ""), ("4,7", None, "4,7")]
)
def test_gpu_index_is_relative_to_visible_devices(monkeypatch, visible, gpu, seen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert workers._build_worker_environment(Options(gpu=gpu))["CUDA_VISIBLE_DEVICES"] == seen


@pytest.mark.parametrize(
    "error, cause",
    [
        (MemoryError(), Cause.NO_MEMORY),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), Cause.NO_MEMORY),
        (RuntimeError("OSError: [Errno 28] No space left on device"), Cause.NO_SPACE),
        (RuntimeError("an illegal memory access was encountered"), Cause.EXCEPTION),
    ],
)
def test_resource_limit_is_not_attributed_to_the_loss(error, cause):
    assert Failure.from_exception(error).cause is cause
    assert cause.is_unavailable == (cause is not Cause.EXCEPTION)


@pytest.mark.parametrize("kills, cause", [(1, Cause.NO_MEMORY), (0, Cause.CRASH)])
def test_killed_worker_is_out_of_memory_only_after_an_oom_kill(monkeypatch, kills, cause):
    monkeypatch.setattr(workers, "_count_oom_kills", iter([0, kills]).__next__)
    job = workers.Job("torch", probes.describe_worker, [None])
    process = workers._WorkerProcess(job, Options(), queue.Queue())
    os.kill(process._process.pid, signal.SIGKILL)
    assert process.handle_failure("exited", None).cause is cause


def test_exception_that_escapes_a_task_is_an_internal_error():
    job = workers.Job("torch", operator.add, [None])  # a task takes three arguments
    with pytest.raises(InternalError, match=r"(?s)Traceback.*TypeError"):
        list(workers.run_jobs([job], Options()))
