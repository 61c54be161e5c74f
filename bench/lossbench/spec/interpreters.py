"""Locate the Python interpreter that runs a framework's worker."""

import os
import shutil
import sys
from pathlib import Path

from ..errors import UsageError


def resolve_interpreter(value: str, source: str) -> str:
    """Return the executable for `value`: a path, a command name or a virtual environment.

    `source` is the flag or environment variable that supplied `value`, for the error message.
    """
    path = Path(value).expanduser()
    command = path / "bin" / "python" if path.is_dir() else os.path.expanduser(value)  # noqa: PTH111
    if (executable := shutil.which(command)) is None:
        raise UsageError(f"{source}={value}: not a Python interpreter or virtual environment")
    return str(Path(executable).absolute())


def get_interpreter_variable(framework: str) -> str:
    return f"LOSSBENCH_{framework.upper()}_PYTHON"


def get_default_interpreter(framework: str) -> str:
    """Return the interpreter in `LOSSBENCH_<FRAMEWORK>_PYTHON`, or else the current one."""
    variable = get_interpreter_variable(framework)
    value = os.environ.get(variable)
    return resolve_interpreter(value, variable) if value else sys.executable
