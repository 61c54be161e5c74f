"""Users' files and earlier results survive a run."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from lossbench import report
from lossbench.errors import Cause, Failure, UsageError
from lossbench.results import files
from lossbench.results.compare import compare_runs
from lossbench.results.output_directory import (
    check_output_directory,
    compress_results,
    is_generated_file,
    publish_results,
    write_report_files,
)

FORMAT_1_RUN = Path(__file__).with_name("format_1") / "reference"
COMMITTED_RUN = Path(__file__).parents[3] / "reports/cpu"
USER_CHART = '<?xml version="1.0"?><svg><g id="figure_1"/></svg>'
# The start of each kind of file as releases 0.1.0 and 0.2.0 wrote it.
RELEASED_HEADERS = {
    "report.md": "# lossbench report\n\ntorch 2.13.0+cpu",
    "report.html": '<!doctype html>\n<html lang="en">\n<head>\n<title>lossbench report</title>',
    "bench.csv": "loss,framework,implementation,dtype,reduction,device,shape",
    "train.csv": "run,loss,framework,implementation,dtype,reduction,device,shape",
    "chart.svg": '<svg xmlns:xlink="" width="345.6pt">\n <g id="figure_1">\n <g fill: #222233',
}


def read_tree(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


@pytest.fixture
def publish(tmp_path, environment):
    def publish_records(records):
        files.write_results(tmp_path / files.CHECKPOINT_DIRECTORY, "bench", environment, records)
        return publish_results(tmp_path, "bench")

    return publish_records


@pytest.mark.parametrize(
    "name",
    [
        "report.md",
        "report.html",
        "bench.csv",
        "bench.json",
        "bench.json.gz",
        "train.json",
        "charts",
    ],
)
def test_user_file_with_one_of_our_names_is_rejected(tmp_path, name):
    (tmp_path / name).write_text('{"format": 2}')
    with pytest.raises(UsageError, match=name):
        check_output_directory(tmp_path, ["bench"])


def test_dangling_symlink_is_rejected(tmp_path):
    (tmp_path / "report.md").symlink_to("missing.md")
    with pytest.raises(UsageError, match=r"report\.md"):
        check_output_directory(tmp_path, ["bench"])


def test_csv_file_is_rejected_only_if_it_would_be_written(tmp_path):
    (tmp_path / "train.csv").write_text("id,label\n")
    check_output_directory(tmp_path, ["bench"])
    shutil.copy(FORMAT_1_RUN / "train.json", tmp_path)
    with pytest.raises(UsageError, match=r"train\.csv"):
        check_output_directory(tmp_path, ["bench"])


def test_files_of_every_release_are_recognized(tmp_path):
    for name, text in RELEASED_HEADERS.items():
        (tmp_path / name).write_text(text)
    report.write_reports([files.read_run(FORMAT_1_RUN)], tmp_path / "current")
    paths = [
        path for root in (tmp_path, FORMAT_1_RUN, COMMITTED_RUN) for path in root.rglob("[!.]*.*")
    ]
    assert {path.suffix for path in paths} == {".md", ".html", ".csv", ".svg", ".json", ".gz"}
    assert [path for path in paths if not is_generated_file(path)] == []


def test_user_charts_survive_name_collisions_and_links_from_the_report(tmp_path, publish):
    (tmp_path / "charts").mkdir()
    user_files = {f"charts/{name}.svg": USER_CHART.encode() for name in ("loss", "roc")}
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    markdown = "# lossbench report\n![](charts/loss.svg)\n"
    for _ in range(2):
        write_report_files(tmp_path, {"report.md": markdown, "charts/loss.svg": "<svg/>"})
    assert read_tree(tmp_path).keys() == {*user_files, "report.md", "charts/loss-1.svg"}
    with (tmp_path / "report.md").open("r+") as file:
        assert "(charts/loss-1.svg)" in file.read()
        file.write("![](charts/roc.svg)\n")

    publish([])
    (tmp_path / "bench.json").unlink()
    assert read_tree(tmp_path) == user_files


def test_publishing_deletes_stale_reports_and_compressed_results(tmp_path, publish, timed):
    records = [timed(1)]
    publish(records)
    report.write_reports([files.read_run(tmp_path)], tmp_path)
    compress_results(tmp_path, tmp_path / "copy")
    (tmp_path / "copy/bench.json.gz").rename(tmp_path / "bench.json.gz")
    assert publish(records) == []
    assert read_tree(tmp_path).keys() == {"bench.json"}


def test_filtered_runs_keep_every_fuller_run(tmp_path, publish, timed):
    records = [timed(1, shape=(size, 2)) for size in (1, 2, 3)]
    publish(records)
    backups = [*publish(records[:2]), *publish(records[:1]), *publish(records)]
    assert backups == [tmp_path / "replaced/bench-1", tmp_path / "replaced/bench-2"]
    full_run, partial_run = map(files.read_run, backups)
    assert full_run.get_records("bench") == records
    assert partial_run.get_records("bench") == records[:2]
    assert compare_runs(full_run, files.read_run(tmp_path), 0.1).compared == 3


def test_results_are_kept_if_their_cases_are_now_unavailable(publish, timed):
    records = [timed(1), replace(timed(1), framework="paddle")]
    publish(records)
    unavailable = records[1].with_failure(Failure(Cause.UNSUPPORTED, "paddle is not installed"))
    (backup,) = publish([records[0], unavailable])
    assert files.read_run(backup).get_records("bench") == records


def test_results_of_a_newer_format_are_kept(tmp_path, publish):
    (tmp_path / "bench.json").write_text('{"format":99,"environment":{"lossbench":"9"}}')
    (backup,) = publish([])
    assert b'"format":99' in files.read_json_bytes(backup / "bench.json.gz")
