"""Exception types, and the reasons why a case can have no result."""

import errno
import os
import re
from dataclasses import dataclass
from enum import StrEnum

# Control characters except tab and newline, bidirectional overrides, and code points that UTF-8 or
# XML cannot represent.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def sanitize_text(text: str) -> str:
    """Replace the characters of `text` that are unsafe in a file, an HTML page or a terminal."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


class UsageError(Exception):
    """Invalid arguments or input files, or nothing could run: exit status 2."""

    def __str__(self) -> str:
        return sanitize_text(super().__str__())


class InternalError(Exception):
    """A bug in lossbench itself: exit status 70."""


class UnavailableError(Exception):
    """A case cannot run in this environment. The message becomes the record's `reason`."""


class Cause(StrEnum):
    EXCEPTION = "exception"
    CRASH = "crash"  # the worker died
    TIMEOUT = "timeout"
    UNFINISHED = "unfinished"  # the command was interrupted before the case ran
    NO_REFERENCE = "no reference"  # the reference training run did not finish
    NO_KERNEL = "no kernel"  # the framework has no kernel for this dtype and device
    NO_MEMORY = "no memory"  # the host or the device ran out of memory
    NO_SPACE = "no space"  # writing a compiler cache or temporary file hit a full disk
    UNSUPPORTED = "unsupported"  # any other limitation of the environment

    @property
    def is_unavailable(self) -> bool:
        """Whether this is a limitation of the environment, not an error in the implementation."""
        return self in (Cause.NO_KERNEL, Cause.NO_MEMORY, Cause.NO_SPACE, Cause.UNSUPPORTED)

    @property
    def is_temporary(self) -> bool:
        """Whether the cause is unrelated to the case, so that a retry may succeed."""
        return self in (Cause.UNFINISHED, Cause.NO_MEMORY, Cause.NO_SPACE)


@dataclass(frozen=True)
class Failure:
    """The reason why a case has no result."""

    cause: Cause
    reason: str  # human-readable; never parsed
    exception: str | None = None  # the exception's class name

    @classmethod
    def from_exception(cls, error: BaseException) -> "Failure":
        if isinstance(error, UnavailableError):
            return cls(Cause.UNSUPPORTED, str(error))
        if _is_out_of_memory(error):
            return cls(
                Cause.NO_MEMORY, f"the machine ran out of memory: {summarize_exception(error)}"
            )
        if os.strerror(errno.ENOSPC) in str(error):  # compilers wrap the OSError
            return cls(Cause.NO_SPACE, f"the disk is full: {summarize_exception(error)}")
        return cls(Cause.EXCEPTION, summarize_exception(error), type(error).__name__)


def _is_out_of_memory(error: BaseException) -> bool:
    """Match on the message too: Torch's CPU allocator and the CUDA driver raise generic types."""
    pattern = "can't allocate memory|not enough memory|out.of.memory|bad_alloc|ResourceExhausted"
    return isinstance(error, MemoryError) or bool(re.search(pattern, str(error), re.IGNORECASE))


def summarize_exception(error: BaseException) -> str:
    """Return the exception's type and message as one line of bounded length."""
    text = str(error).strip()
    if text.startswith("In transformed code"):  # to_static puts a traceback before the cause
        text = text.rpartition(f"{type(error).__name__}: ")[2]
    text = sanitize_text(" ".join(text.split()))
    return f"{type(error).__name__}: {text if len(text) <= 300 else text[:299] + '…'}"
