"""Files that earlier releases wrote, cut down to one record of each kind.

`format_1/reference` is from its reference run, and `format_1/users` from a run with two `--impl`.
`format_2/users` is from release 0.2.0's `port` and `parity --impl`.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from lossbench import report
from lossbench.errors import Cause
from lossbench.results import files
from lossbench.results.compare import compare_runs
from lossbench.results.files import FORMAT_VERSION, RECORD_TYPES
from lossbench.results.user import (
    AnalysisRecord,
    ComparisonRecord,
    Family,
    PortRecord,
    StatementRecord,
)
from lossbench.spec.implementations import FUSED, REFERENCE, STOCK, Implementation, Kind

RUNS = Path(__file__).with_name("format_1")
FORMAT_2_RUN = Path(__file__).with_name("format_2") / "users"
FILES = pytest.mark.parametrize(
    "path", sorted(RUNS.glob("*/*.json")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)


def flatten_to_format_1(record):
    """Return a record of the current format with format 1's field names."""
    example = record.get("example", {})
    flat = record | record["parameters"]
    flat |= {f"example_{k}": v for k, v in (example | example.get("parameters", {})).items()}
    who = record["implementation"]
    flat["implementation"] = who["name"] + " (control)" * who["control"]
    if record["check"] == "statement":
        flat["check"] = "convention"
    if flat["check"] in ("arguments", "convention"):
        flat |= {"family": record.get("mistake", "probes"), "quantity": "value"}
        if record["status"] == "unavailable":
            flat["check"] = "reference"
    if "differing" in record:
        flat["out_of_bounds"] = record["differing"]
    if record.get("grade") == "within bound":
        flat["grade"] = "exact"
    return flat


@FILES
def test_every_value_survives(path, tmp_path):
    loaded = files.read_results(path)
    files.write_results(tmp_path, path.stem, loaded.environment, loaded.records)
    old, new = (json.loads(file.read_bytes()) for file in (path, tmp_path / path.name))
    assert (old["format"], new["format"]) == (1, FORMAT_VERSION)
    assert new["environment"] == old["environment"]
    for before, after in zip(old["records"], map(flatten_to_format_1, new["records"]), strict=True):
        assert {name: after.get(name, []) for name in before} == before
    assert len({record.get_key() for record in loaded.records}) == len(loaded.records)


def test_strings_become_types():
    runs = [files.read_run(directory) for directory in RUNS.iterdir()]
    records = [record for run in runs for file in run.files.values() for record in file.records]
    assert {type(record) for record in records} == set(sum(RECORD_TYPES.values(), ())) - {
        AnalysisRecord,
        ComparisonRecord,
    }
    assert {r.implementation for r in records} >= {
        STOCK,
        FUSED,
        replace(FUSED, control=True),
        REFERENCE,
        Implementation("planted.py:summed", Kind.USER),
    }
    assert {r.source for r in records if r.handwritten} >= {
        "the usual lines over torch's BCE with logits"
    }
    assert not any(r.handwritten for r in records if r.implementation.is_library)
    assert {(r.status, r.cause, r.exception) for r in records if r.cause} == {
        ("unavailable", Cause.NO_KERNEL, None),
        ("unavailable", Cause.UNSUPPORTED, None),
        ("error", Cause.EXCEPTION, "ValueError"),
    }


@pytest.mark.parametrize(
    "reason, cause",
    [
        ("not run: the command was stopped first; --resume goes on from here", Cause.UNFINISHED),
        ("no answer in 120 s (see --time-limit)", Cause.TIMEOUT),
        ("the worker died of signal 6 (Aborted)", Cause.CRASH),
        ("the reference run did not finish", Cause.NO_REFERENCE),
    ],
)
def test_errors_that_those_runs_did_not_meet(tmp_path, reason, cause):
    content = json.loads((RUNS / "reference/train.json").read_bytes())
    content["records"][0] |= {"status": "error", "reason": reason}
    (tmp_path / "train.json").write_text(json.dumps(content))
    assert files.read_results(tmp_path / "train.json").records[0].cause is cause


@pytest.mark.parametrize("name", ["reference", "users"])
def test_an_old_run_reports_and_compares(name, tmp_path):
    run = files.read_run(RUNS / name)
    assert "What is broken?" in report.write_reports([run], tmp_path)
    assert {change.title for change in compare_runs(run, run, 0.1).changes} <= {"Inconclusive"}


@pytest.mark.parametrize("command", ["port", "parity"])
def test_every_value_of_format_2_survives(command, tmp_path):
    path = FORMAT_2_RUN / f"{command}.json"
    loaded = files.read_results(path)
    files.write_results(tmp_path, command, loaded.environment, loaded.records)
    old, new = (json.loads(file.read_bytes()) for file in (path, tmp_path / path.name))
    assert (old["format"], new["environment"]) == (2, old["environment"])
    for before, after in zip(old["records"], new["records"], strict=True):
        changed = {name for name in before if after[name] != before[name]}
        assert changed <= ({"family", "agreement"} if before["check"] == "port" else {"check"})


def test_the_statements_of_format_2_are_reported(tmp_path):
    run = files.read_run(FORMAT_2_RUN)
    records = [*run.get_records("port"), *run.get_records("parity")]
    summary = report.write_reports([run], tmp_path)
    statements = [record for record in records if isinstance(record, StatementRecord)]
    assert {"verdict", "difference", "fault", "formula"} <= {each.topic for each in statements}
    assert [each.reason for each in statements if each.reason not in summary] == []
    rows = [record for record in records if isinstance(record, PortRecord)]
    assert rows and all(row.family in Family for row in rows)
