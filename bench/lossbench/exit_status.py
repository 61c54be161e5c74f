"""Exit statuses of the `lossbench` command."""

from enum import IntEnum


class ExitStatus(IntEnum):
    SUCCESS = 0
    FAILURE = 1  # a loss failed, two losses differ, or `compare` found a regression
    USAGE_ERROR = 2
    INCONCLUSIVE = 3
    INTERNAL_ERROR = 70  # EX_SOFTWARE in sysexits.h
    INTERRUPTED = 130
