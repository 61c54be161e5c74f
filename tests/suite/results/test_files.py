import errno
import gzip
import json
import math
import os
from pathlib import Path

import pytest

from lossbench import report
from lossbench.errors import UsageError
from lossbench.results import files
from lossbench.results.files import FORMAT_VERSION, Results
from lossbench.results.parity import AccuracyRecord
from lossbench.spec.implementations import STOCK

RECORD = AccuracyRecord(
    loss="bce", framework="torch", implementation=STOCK, shape=(2, 3), status="fail",
    error=math.inf, got=-math.inf,
)  # fmt: skip


def test_files_are_strict_json_and_round_trip(tmp_path, environment):
    files.write_results(tmp_path, "parity", environment, [RECORD])
    json.loads((tmp_path / "parity.json").read_text(), parse_constant=pytest.fail)
    assert files.read_results(tmp_path / "parity.json") == Results(
        FORMAT_VERSION, environment, [RECORD]
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"format": 1, "envir', "cannot read"),
        ("[]", "damaged at the top level"),
        ('{"format": 1, "records": []}', "damaged at environment"),
        ('{"format": 1, "records": [{"loss": "bce"}]}', "not as format 1 was written"),
        ('{"format": 99}', "upgrade"),
    ],
)
def test_damaged_or_newer_file_is_rejected(tmp_path, text, message):
    (tmp_path / "bench.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        files.read_run(tmp_path)


def test_full_disk_changes_no_file(tmp_path, monkeypatch):
    paths = [tmp_path / "a", tmp_path / "b"]
    files.write_atomically(dict.fromkeys(paths, "old"))
    remaining_writes = [1]

    def sync_one_file(descriptor):
        if not remaining_writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        remaining_writes.pop()

    monkeypatch.setattr(os, "fsync", sync_one_file)
    with pytest.raises(UsageError, match="No space left"):
        files.write_atomically(dict.fromkeys(paths, "new"))
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(paths, "old")


def test_truncated_gzip_file_is_rejected(tmp_path, environment):
    files.write_results(tmp_path, "parity", environment, [RECORD])
    path = tmp_path / "parity.json.gz"
    path.write_bytes(gzip.compress((tmp_path / "parity.json").read_bytes())[:100])
    with pytest.raises(UsageError, match="cannot read"):
        files.read_run(path)


def test_the_committed_run_opens_and_reports(tmp_path):
    run = files.read_run(Path(__file__).parents[3] / "reports/cpu")
    assert run.files.keys() == {"parity", "bench", "train"}
    report.write_reports([run], tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 3e6
