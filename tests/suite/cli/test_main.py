"""The entry point: required packages, interrupts and exit statuses."""

import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from lossbench import __main__, report
from lossbench.cli.measure import run_measurement
from lossbench.results import files
from lossbench.version import get_source_version

ROOT = Path(__file__).parents[3]
RUN = ROOT / "reports/cpu/train.json.gz"


@pytest.fixture
def run_main(monkeypatch):
    """Return a function that runs the command in this process and returns its exit status."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["lossbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            __main__.main()
        return raised.value.code

    return run_command


def make_raising_function(error):
    def raise_error(*_):
        raise error

    return raise_error


def test_bare_install_names_the_extra():
    command = [sys.executable, "-S", "-m", "lossbench", "--help"]  # -S hides site-packages
    process = subprocess.run(command, cwd=ROOT / "bench", capture_output=True, text=True)
    assert process.returncode == 2
    assert "lossbench[suite]" in process.stderr and "Traceback" not in process.stderr


def test_required_modules_match_the_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = [re.split("[>;]", line)[0] for line in project["optional-dependencies"]["suite"]]
    assert sorted(name.replace("-", "_") for name in names) == sorted(__main__.SUITE_MODULES)


def test_version_is_the_one_in_result_files(run_main, capsys):
    assert run_main("--version") == 0
    assert capsys.readouterr().out == f"{get_source_version()}\n"


def test_unwritable_output_exits_with_2():
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(
            [sys.executable, "-m", "lossbench", "compare", RUN, RUN],
            stdout=full_device, stderr=subprocess.PIPE, text=True,
        )  # fmt: skip
    assert process.returncode == 2
    assert "No space left" in process.stderr and "Traceback" not in process.stderr


@pytest.mark.parametrize(
    "error, status",
    [
        (ZeroDivisionError(), 70),
        (EOFError(), 70),
        (BrokenPipeError(32, "Broken pipe"), 2),
        (MemoryError(), 2),
        (KeyboardInterrupt(), 130),
    ],
    ids=repr,
)
def test_exception_never_exits_with_a_verdict_status(run_main, monkeypatch, capsys, error, status):
    monkeypatch.setattr(files, "read_run", make_raising_function(error))
    assert run_main("compare", RUN, RUN) == status
    assert ("Traceback" in capsys.readouterr().err) == (status == 70)


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_interrupt_during_imports_exits_silently(tmp_path, signal_name):
    (tmp_path / "typer.py").write_text(f"import signal; signal.raise_signal(signal.{signal_name})")
    search_path = os.pathsep.join([str(tmp_path), str(ROOT / "bench")])
    process = subprocess.run(
        [sys.executable, "-m", "lossbench", "--help"],
        env=os.environ | {"PYTHONPATH": search_path}, capture_output=True, text=True,
    )  # fmt: skip
    assert (process.returncode, process.stderr) == (130, "")


@pytest.mark.parametrize("stage", ["before publishing", "after publishing", "in the report"])
def test_interrupt_reports_whether_results_changed(
    tmp_path, monkeypatch, capsys, environment, stage
):
    def run_command(options):
        if stage != "before publishing":
            files.write_results(tmp_path, "bench", environment, [])
        if stage != "in the report":
            raise KeyboardInterrupt
        return True

    files.write_results(tmp_path, "bench", environment, [])
    monkeypatch.setattr(report, "write_reports", make_raising_function(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        run_measurement(run_command, "timing", {"out": tmp_path})
    expected = "unchanged" if stage == "before publishing" else "new results are stored"
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize("command", ["parity", "bench", "train"])
def test_user_file_is_rejected_before_measuring(run_main, tmp_path, command):
    (tmp_path / f"{command}.json").write_text("[1, 2]")
    assert run_main(command, "--out", tmp_path) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1, 2]"]
