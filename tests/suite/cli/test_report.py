"""`lossbench report --compact`."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lossbench import cli
from lossbench.errors import UsageError
from lossbench.results import files

SOURCE = Path(__file__).parents[1] / "results/format_1/reference"


def run_report(*arguments):
    result = CliRunner().invoke(cli.app, ["report", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_compact_copy_survives_a_full_disk_and_regenerates_all_reports(tmp_path, monkeypatch):
    def sync_until_results_exist(descriptor):
        if (tmp_path / "bench.json.gz").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="No space left"):
        patch.setattr(os, "fsync", sync_until_results_exist)
        run_report(SOURCE, "--compact", "--out", tmp_path)
    run_report(SOURCE, "--compact", "--out", tmp_path)
    names = {path.name for path in tmp_path.glob("[!.]*")} - {"charts"}
    assert names == {"report.md", "parity.json.gz", "bench.json.gz", "train.json.gz"}
    assert repr(files.read_run(tmp_path).files) == repr(files.read_run(SOURCE).files)  # NaN ≠ NaN
    assert [*files.read_run(tmp_path / "train.json.gz").files] == ["train"]

    markdown = (tmp_path / "report.md").read_bytes()
    run_report(tmp_path)
    assert (tmp_path / "report.md").read_bytes() == markdown
    assert (tmp_path / "report.html").exists() and (tmp_path / "bench.csv").exists()


def test_compact_copy_does_not_replace_a_run(tmp_path):
    shutil.copy(SOURCE / "train.json", tmp_path)
    with pytest.raises(UsageError, match="already contains a run"):
        run_report(SOURCE, "--compact", "--out", tmp_path)
    with pytest.raises(UsageError, match="exactly one run"):
        run_report(tmp_path, "--compact")
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["train.json"]


def test_report_does_not_replace_a_user_file(tmp_path):
    (tmp_path / "train.csv").write_text("id,label\n")
    with pytest.raises(UsageError, match=r"train\.csv"):
        run_report(SOURCE, "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["id,label\n"]
