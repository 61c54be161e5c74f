"""Format a time and its confidence interval as a table cell."""

import math

from ..results.statistics import TrialSamples, estimate_interval
from .document import Cell
from .formatting import EMPTY_CELL, format_digits, format_duration

MAX_SYMMETRIC_MARGIN = 0.25  # a wider interval is too asymmetric to write with ±


def make_time_cell(samples: TrialSamples) -> Cell:
    if not samples:
        return EMPTY_CELL
    time = estimate_interval(samples)
    if not math.isfinite(time.high):
        interval = "(one trial)"
    elif time.margin > MAX_SYMMETRIC_MARGIN:
        interval = f"({format_duration(time.low).text} to {format_duration(time.high).text})"
    else:
        interval = f"±{format_digits(100 * time.margin, 2 if time.margin > 0.095 else 1)}%"
    return Cell(f"{format_duration(time.value).text} {interval}", time.value)
