"""Steps that the measuring commands share: parse flags, run, write the reports and exit."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import typer

from ..exit_status import ExitStatus
from ..harness.directory_lock import lock_directory
from ..results import files
from ..results.output_directory import check_output_directory
from ..spec.options import Options
from . import parsing

COMMAND_BY_TOPIC = {"timing": "bench", "training": "train"}


def _get_inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


def run_measurement(
    run: Callable[[Options], bool | None], topic: str, flags: Mapping[str, Any]
) -> None:
    """Call `run` with the parsed `flags`, then print the report's summary of `topic`.

    `run` returns whether it succeeded, or None if it is inconclusive.
    """
    from .. import report

    command = COMMAND_BY_TOPIC.get(topic, topic)
    options = parsing.parse_options(flags, parsing.format_command_line(sys.argv[1:]))
    directory = options.output_directory
    result_path = directory / f"{command}.json"
    check_output_directory(directory, [command])
    with lock_directory(directory):
        old_inode = _get_inode(result_path)  # publishing renames a new file over the old one
        try:
            succeeded = run(options)
            summary = report.write_reports([files.read_run(directory)], directory, topic)
        except BaseException as error:
            if _get_inode(result_path) != old_inode:
                typer.echo(
                    f"The new results are stored in {directory}; "
                    "run `lossbench report` on it to write their report.",
                    err=True,
                )
            elif isinstance(error, KeyboardInterrupt):
                can_resume = files.get_checkpoint_path(directory, command).exists()
                hint = " Add --resume to continue." if can_resume and "resume" in flags else ""
                typer.echo(f"Interrupted. The stored results are unchanged.{hint}", err=True)
            raise
    typer.echo(summary)
    if succeeded is None:
        raise typer.Exit(ExitStatus.USAGE_ERROR)
    raise typer.Exit(ExitStatus.SUCCESS if succeeded else ExitStatus.FAILURE)
