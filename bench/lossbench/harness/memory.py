"""Reject a run that would not fit in memory, before it starts."""

from collections.abc import Iterable

import psutil

from ..errors import UsageError
from ..spec.cases import Case, count_elements
from ..spec.implementations import COMPOSED, FUSED

# Roughly how many buffers of the logits' size a backward pass holds at once.
BUFFER_COUNTS = {COMPOSED: 64, FUSED: 8}
BASELINE_BUFFER_COUNT = 24


def _estimate_bytes(case: Case) -> int:
    backward = BUFFER_COUNTS.get(case.implementation.without_control, BASELINE_BUFFER_COUNT)
    buffers = backward if case.device == "cpu" and case.gradient else 8
    return count_elements(case) * (8 if case.dtype == "float64" else 4) * buffers


def get_max_worker_count(cases: Iterable[Case]) -> int:
    """Return how many workers can run the largest of `cases` concurrently."""
    return psutil.virtual_memory().available // max([1, *map(_estimate_bytes, cases)])


def check_memory_requirement(cases: Iterable[Case], worker_count: int = 1) -> None:
    largest, available = (
        max(cases, key=_estimate_bytes, default=None),
        psutil.virtual_memory().available,
    )
    if largest is not None and (required := _estimate_bytes(largest) * worker_count) > available:
        raise UsageError(
            f"{largest.implementation} at shape {'x'.join(map(str, largest.shape))} in "
            f"{largest.dtype} needs about {required / 1e9:,.1f} GB, and {available / 1e9:.1f} GB "
            "is available; use a smaller --shape, or fewer implementations"
        )
