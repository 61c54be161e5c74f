"""Entry point of the `lossbench` command.

Only the standard library is imported at module level, so that an install without the `suite`
extra can still report what is missing.
"""

import importlib.util
import os
import signal
import sys
from typing import NoReturn

from .exit_status import ExitStatus

SUITE_MODULES = (
    "filelock", "jinja2", "matplotlib", "ml_dtypes", "psutil", "pydantic", "pytest",
    "pytest_benchmark", "rich", "safetensors", "scipy", "tabulate", "typer",
)  # fmt: skip
INTERRUPT_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _exit_with_error(message: str, status: ExitStatus) -> NoReturn:
    try:
        print(f"lossbench: {message}", file=sys.stderr)
    finally:  # an unwritable stderr must not change the status
        sys.exit(status)


def _run_cli() -> None:
    # Nothing needs cleanup yet, and a KeyboardInterrupt inside the import of an extension module
    # can surface as an ImportError.
    for number in INTERRUPT_SIGNALS:
        signal.signal(number, lambda *_: os._exit(ExitStatus.INTERRUPTED))
    if missing := [name for name in SUITE_MODULES if importlib.util.find_spec(name) is None]:
        _exit_with_error(
            f"the command requires the `suite` extra; missing modules: {', '.join(missing)}. "
            "Install it from the same source as this copy: pip install 'path/to/lossbench[suite]'",
            ExitStatus.USAGE_ERROR,
        )
    from .cli import app

    for number in INTERRUPT_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    app(prog_name="lossbench")


def main() -> None:
    """Run the command, and map every uncaught exception to a status that is not a verdict."""
    try:
        _run_cli()
    except KeyboardInterrupt:
        sys.exit(ExitStatus.INTERRUPTED)
    except Exception as error:
        import traceback

        from .errors import UsageError, sanitize_text, summarize_exception

        if isinstance(error, UsageError):
            _exit_with_error(str(error), ExitStatus.USAGE_ERROR)
        if isinstance(error, OSError | MemoryError):  # for example, a full disk
            _exit_with_error(summarize_exception(error), ExitStatus.USAGE_ERROR)
        _exit_with_error(
            "internal error. This is a bug in lossbench, not a verdict on any loss; please report "
            f"it with this traceback.\n{sanitize_text(traceback.format_exc()).rstrip()}",
            ExitStatus.INTERNAL_ERROR,
        )


if __name__ == "__main__":
    main()
