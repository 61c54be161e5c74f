"""The command line, with one module per command. Slow imports are deferred until a command runs."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ..errors import InternalError, UsageError
from ..version import get_source_version
from . import bench, compare, parity, port, report, train


class _CommandGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Convert the two exceptions that typer would turn into exit status 1, a verdict."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError as error:
            raise UsageError("cannot write the output: the pipe is closed") from error
        except EOFError as error:
            raise InternalError("unexpected end of file") from error


app = typer.Typer(
    cls=_CommandGroup,
    help="Check sigmoid losses in Torch and Paddle against an exact reference, and time them.\n\n"
    "Exit status: 0 success; 1 sigmoid_losses or your loss failed, port found a difference, or "
    "compare found a regression; 2 invalid arguments or input, or nothing could run; 3 compare "
    "is inconclusive; 70 internal error; 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (port.port, parity.parity, bench.bench, train.train, report.report, compare.compare):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(get_source_version())
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    pass
