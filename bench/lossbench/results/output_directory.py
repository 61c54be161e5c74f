"""Replace files in a run's directory without losing a user's files or earlier results.

A file that lossbench wrote is recognized by its name and content, not by a manifest, so that
directories from earlier releases, copies and version-controlled runs are recognized too.
"""

import gzip
import itertools
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from ..errors import UsageError
from . import files

CHARTS_DIRECTORY = "charts"
REPLACED_DIRECTORY = "replaced"
REPORT_NAMES = ("report.html", "report.md")
PORT_SCRIPT_NAME = "port_difference.py"
CHART_MARKER = "<!-- lossbench chart -->"

_RESULT_SIGNATURE = r'\A\s*\{\s*"format":\s*\d+,\s*"environment":\s*\{\s*"lossbench":'
# By suffix: a pattern that every release's files match within their first `_HEADER_BYTES`.
_SIGNATURES = {
    ".json": _RESULT_SIGNATURE,
    ".gz": _RESULT_SIGNATURE,
    ".csv": r"\A(run,)?loss,framework,implementation,",
    ".py": r'\A"""Written by lossbench\.',
    ".md": r"\A# lossbench report",
    ".html": r"<title>lossbench report",
    # Charts up to 0.2.0 have no marker: they are Matplotlib's SVG without its XML prolog, and
    # with our text colour.
    ".svg": rf'(?s)\A{CHART_MARKER}|\A<svg xmlns:xlink.*?id="figure_1".*?#222233',
}
_HEADER_BYTES = 2**16


def is_generated_file(path: Path) -> bool:
    """Return whether `path` is a result file, report, CSV file or chart that lossbench wrote."""
    if not path.is_file():
        return False
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            header = file.read(_HEADER_BYTES).decode(errors="replace")
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False
    return re.search(_SIGNATURES[path.suffix], header) is not None


def _is_foreign_file(path: Path) -> bool:
    return os.path.lexists(path) and not is_generated_file(path)


def _reject_foreign_files(paths: Iterable[Path]) -> None:
    if foreign_paths := list(filter(_is_foreign_file, paths)):
        raise UsageError(
            f"refusing to overwrite or read {', '.join(map(str, foreign_paths))}: not written by "
            "lossbench, or damaged. Choose another --out, or move the listed files"
        )


def _list_result_paths(directory: Path, command: str) -> list[Path]:
    return [directory / f"{command}{suffix}" for suffix in files.SUFFIXES]


def check_output_directory(directory: Path, commands: Collection[str]) -> None:
    """Raise `UsageError` if writing results and reports of `commands` would touch a user's file."""
    reported_commands = dict.fromkeys([*commands, *files.find_result_files(directory)])
    paths = [directory / name for name in REPORT_NAMES]
    for command in reported_commands:
        paths += [*_list_result_paths(directory, command), directory / f"{command}.csv"]
        paths.append(files.get_checkpoint_path(directory, command))
    if "port" in commands:
        paths.append(directory / PORT_SCRIPT_NAME)
    subdirectories = (CHARTS_DIRECTORY, REPLACED_DIRECTORY, files.CHECKPOINT_DIRECTORY)
    for path in (directory / name for name in subdirectories):
        if os.path.lexists(path) and not path.is_dir():
            raise UsageError(f"{path} is not a directory. Choose another --out, or move it")
    _reject_foreign_files(paths)


def _list_report_charts(directory: Path) -> list[Path]:
    """Return the charts that report.md links to, excluding any that the user added to it."""
    report_path = directory / "report.md"
    text = report_path.read_text("utf-8", "replace") if is_generated_file(report_path) else ""
    names = re.findall(rf"\]\(({CHARTS_DIRECTORY}/[a-z0-9-]+\.svg)\)", text)
    return [directory / name for name in names if is_generated_file(directory / name)]


def _iterate_numbered_paths(path: Path) -> Iterator[Path]:
    return (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))


def write_report_files(directory: Path, texts: Mapping[str, str]) -> None:
    """Write a report's `texts`, keyed by relative path, and delete the previous report's charts.

    Chart names depend on the results, so a collision with a user's chart cannot be rejected before
    measuring. Such a chart gets a numbered name instead.
    """
    contents = {directory / name: text for name, text in texts.items()}
    markdown_path = directory / "report.md"
    for path in [path for path in contents if path.suffix == ".svg"]:
        svg = contents.pop(path)
        free_path = next(
            candidate
            for candidate in itertools.chain([path], _iterate_numbered_paths(path))
            if candidate not in contents and not _is_foreign_file(candidate)
        )
        contents[free_path] = CHART_MARKER + svg
        contents[markdown_path] = contents[markdown_path].replace(
            f"]({CHARTS_DIRECTORY}/{path.name})", f"]({CHARTS_DIRECTORY}/{free_path.name})"
        )
    _reject_foreign_files(contents)
    stale_charts = set(_list_report_charts(directory)) - set(contents)
    files.write_atomically(contents)
    for path in stale_charts:
        path.unlink(missing_ok=True)


def write_port_script(directory: Path, script: str | None) -> None:
    """Replace the script that shows a port's difference, or with None delete it."""
    _reject_foreign_files([path := directory / PORT_SCRIPT_NAME])
    if script:
        files.write_atomically({path: script})
    else:
        path.unlink(missing_ok=True)


def _compress_file(path: Path) -> bytes:
    """Return the gzipped JSON of a result file. Equal results give equal bytes."""
    return gzip.compress(files.read_json_bytes(path), mtime=0)


def compress_results(source: Path, directory: Path) -> None:
    """Copy the result files of the run at `source` into `directory`, gzipped.

    An identical copy may already exist, so that a command that failed later can be retried.
    """
    contents = {
        directory / f"{command}.json.gz": _compress_file(path)
        for command, path in files.find_result_files(source).items()
    }
    existing_paths = files.find_result_files(directory).values()
    if any(contents.get(path) != path.read_bytes() for path in existing_paths):
        raise UsageError(f"{directory} already contains a run; remove it, or choose another --out")
    files.write_atomically(contents)


def _get_completed_cases(path: Path) -> set[object]:
    records = files.read_results(path).records
    return {record.to_case() for record in records if record.status in ("pass", "fail")}


def _is_superseded(old_path: Path, new_path: Path) -> bool:
    """Return whether `new_path` has a result for every case that `old_path` has one for."""
    try:
        return _get_completed_cases(old_path) <= _get_completed_cases(new_path)
    except UsageError:  # damaged, or of a newer format
        return False


def publish_results(directory: Path, command: str) -> list[Path]:
    """Replace the stored results of `command` with its checkpoint.

    Returns:
        The directories that now hold replaced results with cases that the new ones lack.
    """
    checkpoint_path = files.get_checkpoint_path(directory, command)
    result_path, compressed_path = result_paths = _list_result_paths(directory, command)
    _reject_foreign_files(result_paths)
    backup_directories = []
    for path in filter(Path.exists, result_paths):
        if not _is_superseded(path, checkpoint_path):
            candidates = _iterate_numbered_paths(directory / REPLACED_DIRECTORY / command)
            backup_directory = next(itertools.filterfalse(os.path.lexists, candidates))
            files.write_atomically({backup_directory / compressed_path.name: _compress_file(path)})
            backup_directories.append(backup_directory)
    # Delete derived files first, so that an interruption cannot leave a stale report.
    derived_paths = [directory / name for name in (*REPORT_NAMES, f"{command}.csv")]
    for path in filter(is_generated_file, [*_list_report_charts(directory), *derived_paths]):
        path.unlink()
    checkpoint_path.replace(result_path)
    compressed_path.unlink(missing_ok=True)
    return backup_directories
