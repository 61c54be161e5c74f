"""Crashes, timeouts, startup errors and interrupts, with real workers."""

import signal
import subprocess
import sys
import time
import venv

import psutil
import pytest

from lossbench.errors import Cause
from lossbench.harness.directory_lock import lock_directory
from lossbench.results import files
from suite.helpers import SMALL_RUN_FLAGS, TORCH_FUSED_FLAGS, read_stored_records
from support import run_lossbench

STOCK_IN_TORCH = ("--framework", "torch", "--implementation", "stock")


def test_timeout_and_crash_fail_only_their_cases(project):
    flags = ("--preset", "quick", "--impl", "losses.py:crash_or_hang", "--time-limit", "8")
    stock = ("--framework", "torch", "--implementation", "stock")  # which need not compile in time
    run_lossbench("parity", *SMALL_RUN_FLAGS, *stock, *flags, cwd=project)
    user_records = [
        r for r in read_stored_records(project, "parity") if r.implementation.is_user_defined
    ]
    failed = {r.family: r for r in user_records if r.status == "error"}
    assert failed.keys() == {"saturated", "masked"}
    assert (failed["saturated"].cause, failed["masked"].cause) == (Cause.TIMEOUT, Cause.CRASH)
    assert (
        "timed out after 8 s" in failed["saturated"].reason
        and "signal 6" in failed["masked"].reason
    )
    assert any(
        record.family == "zeros" and record.grade == "within bound" for record in user_records
    )


def test_startup_error_names_the_cause_and_keeps_stored_results(project, environment):
    files.write_results(project / "reports/latest", "parity", environment, [])
    result_path = project / "reports/latest/parity.json"
    original = result_path.read_bytes()
    venv.create(project / "bare")
    for arguments, expected_text in (
        (("--impl", "losses.py:focal"), "it needs a value for sigmoid"),
        (("--impl", "losses.py:absent"), "it has focal, in_torch"),
        (("--python", "torch=bare"), "pip install torch numpy"),
        (("--shape", "100000x1000000"), "needs about"),
    ):
        assert expected_text in run_lossbench(
            "parity", *SMALL_RUN_FLAGS, *TORCH_FUSED_FLAGS, *arguments, cwd=project, status=2
        )
    assert result_path.read_bytes() == original


def test_training_on_a_missing_gpu_changes_no_file(project, environment):
    files.write_results(project / "reports/latest", "train", environment, [])
    result_path = project / "reports/latest/train.json"
    original = result_path.read_bytes()
    arguments = ("--device", "cuda:99", "--loss", "focal", "--steps", 1, *STOCK_IN_TORCH)
    assert "sees no GPU" in run_lossbench("train", *arguments, cwd=project, status=2)
    assert (
        result_path.read_bytes() == original
        and not (result_path.parent / files.CHECKPOINT_DIRECTORY).exists()
    )


@pytest.mark.parametrize("command", ["parity", "bench", "train"])
def test_locked_output_directory_is_rejected(tmp_path, command):
    with lock_directory(tmp_path):
        assert "another lossbench command" in run_lossbench(command, "--out", tmp_path, status=2)


def test_timing_a_user_loss_requires_the_loss_flag(project):
    message = run_lossbench("bench", "--impl", "losses.py:in_torch", cwd=project, status=2)
    assert "needs one --loss" in message


def test_invalid_utf8_and_out_of_memory_are_reported(project):
    impls = ("--impl", "losses.py:raise_invalid_text", "--impl", "losses.py:exhaust_memory")
    output = run_lossbench(
        "parity", *SMALL_RUN_FLAGS, *STOCK_IN_TORCH, "--preset", "quick", *impls, cwd=project
    )
    failed = {
        r.implementation.name: r
        for r in read_stored_records(project, "parity")
        if r.family == "masked"
    }
    assert failed["losses.py:raise_invalid_text"].reason.startswith(
        "ValueError: caf\ufffd \ufffd[31m\ufffd"
    )
    out_of_memory = failed["losses.py:exhaust_memory"]
    assert (out_of_memory.status, out_of_memory.cause) == ("unavailable", Cause.NO_MEMORY)
    pages = [path.read_text("utf-8") for path in project.glob("reports/latest/*.*")]
    assert not {"\x1b", "\x00"} & set("".join([output, *pages]))


def test_interrupted_run_keeps_stored_results_and_resumes_with_the_same_options(
    project, environment, timed
):
    directory = project / "reports/latest"
    files.write_results(directory, "bench", environment, [timed(1)])
    before, checkpoint_directory = (
        (directory / "bench.json").read_bytes(),
        directory / files.CHECKPOINT_DIRECTORY,
    )
    arguments = ("bench", *SMALL_RUN_FLAGS, *STOCK_IN_TORCH, "--preset", "quick")
    arguments += ("--shape", "64x100", "--threads", "1")
    arguments += ("--impl", "losses.py:in_torch")
    # Write a checkpoint after every trial, and never reach the target margin.
    program = (
        "from lossbench import __main__, harness, timing; import lossbench.timing.run; "
        "harness.session.SAVE_INTERVAL = 0; timing.run.TARGET_MARGIN = 0; "
        "timing.run.MAX_TRIALS = 10**6; "
        "__main__.main()"
    )
    command = [sys.executable, "-P", "-c", program, *arguments, "--extra-time", "200"]
    process = subprocess.Popen(command, cwd=project)

    def read_checkpoint():
        path = checkpoint_directory / "bench.json"
        return files.read_results(path).records if path.exists() else []

    while process.poll() is None and not any(record.samples for record in read_checkpoint()):
        time.sleep(0.05)
    workers = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 130
    assert workers and not any(worker.is_running() for worker in workers)
    assert (directory / "bench.json").read_bytes() == before
    interrupted = read_checkpoint()

    resume = (*arguments, "--resume", "--extra-time", 0)
    assert "other filters" in run_lossbench(*resume, "--shape", "8x8", cwd=project, status=2)
    (project / "helper.py").write_text("SCALE = 2")  # which losses.py imports
    message = run_lossbench(*resume, "--seed", 1, cwd=project, status=2)
    assert "seed was 0 and is 1" in message and "sources of losses.py:in_torch was" in message
    (project / "helper.py").write_text("SCALE = 1")
    assert read_checkpoint() == interrupted

    run_lossbench(*resume, cwd=project)
    assert not checkpoint_directory.exists()
    for old, new in zip(interrupted, read_stored_records(project, "bench"), strict=True):
        assert new.cause is None and len(new.samples) >= 5
        assert set(old.samples) <= set(new.samples) and new.first_calls == old.first_calls
