"""`lossbench report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..errors import UsageError
from ..harness.directory_lock import lock_directory
from ..results import files
from ..results.output_directory import check_output_directory, compress_results
from .flags import DEFAULT_OUTPUT_DIRECTORY


def report(
    runs: Annotated[
        list[Path] | None, Argument(metavar="[RUN]...", help="Result directories.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIRECTORY",
            help="Default: the run's directory, or reports/latest for several runs.",
        ),
    ] = None,
    compact: Annotated[
        bool,
        Option(
            "--compact",
            help="Write a small copy of one run to a new --out, to commit: report.md, its charts "
            "and the gzipped results.",
        ),
    ] = False,
) -> None:
    """Regenerate the reports from stored runs. Several runs are shown side by side."""
    from ..report import write_reports

    paths = [path.expanduser() for path in runs or [DEFAULT_OUTPUT_DIRECTORY]]
    if compact and (out is None or len(paths) > 1):
        raise UsageError("--compact requires exactly one run, and --out for the copy")
    loaded_runs = [files.read_run(path) for path in paths]
    run_directory = paths[0].parent if paths[0].is_file() else paths[0]
    directory = (
        out or (run_directory if len(paths) == 1 else DEFAULT_OUTPUT_DIRECTORY)
    ).expanduser()
    check_output_directory(directory, [command for run in loaded_runs for command in run.files])
    with lock_directory(directory):
        if compact:
            compress_results(paths[0], directory)
        typer.echo(write_reports(loaded_runs, directory, compact=compact))
