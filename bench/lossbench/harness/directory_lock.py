"""Allow only one command at a time to write to an output directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import UsageError

LOCK_FILE_NAME = ".lossbench.lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. The operating system releases the lock when the process ends."""
    lock = FileLock(directory / LOCK_FILE_NAME)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UsageError(
            f"another lossbench command is writing to {directory}; "
            "wait for it, or choose another --out"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot use {directory} as the output directory: {error}") from error
    try:
        yield
    finally:
        lock.release()
