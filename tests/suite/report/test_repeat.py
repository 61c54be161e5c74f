"""The script that repeats a run, executed against stub programs."""

import shlex
import subprocess
from dataclasses import replace

import pytest
import typer

from lossbench import cli
from lossbench.report import repeat
from lossbench.report.document import Code
from suite.report.sample_runs import ENVIRONMENT

# Logs its arguments. As `python -m venv DIRECTORY`, it copies itself into that directory.
STUB = """#!/bin/sh
[ "$1" = --version ] && { echo "$INSTALLED_VERSION"; exit; }
(IFS='|'; echo "${0##*/}|$*") >> log
[ "$1" = -m ] && mkdir -p "$3/bin" && cp "$0" "$3/bin/pip" && cp "$0" "$3/bin/lossbench"
[ "$1" != parity ]
"""


def run_script(runs, directory, installed_version=ENVIRONMENT.lossbench):
    """Return the exit status of the script, and the argument list of each program that it ran."""
    (script,) = (b.text for b in repeat.build_repeat_section(runs).blocks if isinstance(b, Code))
    for name in ("python3.15", "python3.13"):
        (directory / name).write_text(STUB)
        (directory / name).chmod(0o755)
    environment = {"PATH": f"{directory}:/usr/bin:/bin", "INSTALLED_VERSION": installed_version}
    result = subprocess.run(["sh", "-c", script], cwd=directory, env=environment, check=False)
    calls = [line.split("|") for line in (directory / "log").read_text().splitlines()]
    return result.returncode, calls


def parse_commands(calls):
    commands = typer.main.get_command(cli.app).commands
    return [
        (name, commands[name].make_context(name, arguments).params)
        for program, name, *arguments in calls
        if program == "lossbench"
    ]


def test_script_pins_the_versions_and_the_threads(sample_run, tmp_path):
    status, calls = run_script([sample_run], tmp_path)
    assert status == 0
    assert [call[0] for call in calls[:4]] == ["python3.15", "pip", "python3.13", "pip"]
    assert calls[1][2:] == [".[suite]", "lossbench==0.3.0", "torch==2.16.0", "numpy==2.5.5"]
    assert calls[3][2:] == [".[suite]", "lossbench==0.3.0", "paddlepaddle==3.3.1", "numpy==2.4.6"]
    commands = dict(parse_commands(calls))  # bench runs although the stub's parity exits with 1
    assert {name: flags["threads"] for name, flags in commands.items()} == {"parity": 4, "bench": 2}
    assert list(commands["bench"]["shape"]) == ["2 x 3"]
    assert list(commands["bench"]["python"]) == [
        f"torch={calls[0][3]}/bin/python",
        f"paddle={calls[2][3]}/bin/python",
    ]


@pytest.mark.parametrize("installed_version", ["0.3.0+ffffffff", "0.3.0"])
def test_script_rejects_other_sources_of_the_same_release(sample_run, tmp_path, installed_version):
    status, calls = run_script([sample_run], tmp_path, installed_version)
    assert (status, parse_commands(calls)) == (1, [])


def test_script_repeats_several_runs_with_shell_characters_in_their_names(sample_run, tmp_path):
    name = "it's $(touch injected)"
    bench = sample_run.files["bench"]
    command = shlex.join(["lossbench", "bench", "--impl", f"{name}.py:f", "--threads=1"])
    bench = replace(bench, environment=replace(bench.environment, command=command))
    _, calls = run_script(
        [sample_run, replace(sample_run, name=name, files={"bench": bench})], tmp_path
    )
    *_, (_, flags), (last_command, report_flags) = parse_commands(calls)
    assert (flags["threads"], list(flags["impl"])) == (1, [f"{name}.py:f"])
    assert last_command == "report"
    assert [*map(str, report_flags["runs"])] == ["runs/my run", f"runs/{name}"]
    assert not (tmp_path / "injected").exists()
