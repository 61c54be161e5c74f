"""`lossbench compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..errors import UsageError
from ..exit_status import ExitStatus
from ..results import files

EXIT_STATUS_BY_VERDICT = {
    "No regression": ExitStatus.SUCCESS,
    "Regression": ExitStatus.FAILURE,
    "Inconclusive": ExitStatus.INCONCLUSIVE,
}


def compare(
    old: Annotated[Path, Argument(help="The directory of the earlier run.")],
    new: Annotated[Path, Argument(help="The directory of the later run.")],
    threshold: Annotated[
        float, Option(min=0, metavar="PERCENT", help="The largest accepted slowdown.")
    ] = 10.0,
) -> None:
    """List what got slower, faster or less accurate, as Markdown.

    Exits with 1 on a significant slowdown beyond the threshold, more elements out of bounds, or a
    missing case, in any implementation. Exits with 3 if the result is inconclusive: a run was
    interrupted, contended or too noisy. A slower machine is detected, and is not a regression.
    """
    from ..report.comparison import render_comparison
    from ..results.compare import compare_runs as compare_runs

    if not math.isfinite(threshold):
        raise UsageError(f"--threshold is {threshold}; expected a percentage, such as 10")
    comparison = compare_runs(files.read_run(old), files.read_run(new), threshold / 100)
    typer.echo(render_comparison(comparison))
    raise typer.Exit(EXIT_STATUS_BY_VERDICT[comparison.verdict])
