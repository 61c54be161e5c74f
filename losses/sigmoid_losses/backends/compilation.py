"""Error and signal handling around importing and running a compiler."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import KernelUnavailableError


@contextmanager
def guard_compilation() -> Iterator[None]:
    """Convert any exception into `KernelUnavailableError`, and defer SIGINT until the exit.

    Ctrl-C is deferred because a partly imported Numba or Triton cannot be imported again.
    """
    handler = signal.getsignal(signal.SIGINT)
    defers_signal = threading.current_thread() is threading.main_thread() and callable(handler)
    received: list[int] = []
    if defers_signal:
        signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    except KernelUnavailableError:
        raise
    except Exception as error:
        last_line = (str(error).strip().splitlines() or [""])[-1]
        reason = f"a kernel could not be built or loaded ({type(error).__name__}: {last_line})"
        raise KernelUnavailableError(reason, is_unexpected=True) from error
    finally:
        if defers_signal:
            signal.signal(signal.SIGINT, handler)
            if received:
                signal.raise_signal(signal.SIGINT)
