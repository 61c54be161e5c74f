"""Times and ratios from raw samples.

Each trial uses new tensors at a different time in the run, so trials are the sampling unit of every
confidence interval.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from .timing import TimingRecord

CONFIDENCE = 0.95

type TrialSamples = Sequence[Sequence[float]]  # indexed by trial, then by round


class Ratio(NamedTuple):
    """An estimate with its interval."""

    value: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        return not self.low <= 1 <= self.high

    @property
    def margin(self) -> float:
        """0.1 for an interval of ±10%."""
        return self.high / self.value - 1


def _compute_log_medians(samples: TrialSamples) -> np.ndarray:
    return np.array([np.median(np.log(rounds)) for rounds in samples])


def _make_interval(
    mean: float, variance: float, degrees_of_freedom: float, confidence: float
) -> Ratio:
    margin = stdtrit(degrees_of_freedom, (1 + confidence) / 2) * np.sqrt(variance)
    with np.errstate(over="ignore"):
        return Ratio(*np.exp([mean, mean - margin, mean + margin]).tolist())


def estimate_seconds(samples: TrialSamples) -> float:
    """Return the geometric mean of the trials' medians."""
    return float(np.exp(_compute_log_medians(samples).mean()))


def estimate_interval(samples: TrialSamples) -> Ratio:
    """Return `estimate_seconds` with Student's t interval on the logarithms."""
    x = _compute_log_medians(samples)
    if len(x) < 2:
        return Ratio(estimate_seconds(samples), 0.0, np.inf)
    return _make_interval(x.mean(), x.var(ddof=1) / len(x), len(x) - 1, CONFIDENCE)


def divide_paired(a: TrialSamples, b: TrialSamples) -> TrialSamples:
    """Return a / b within each round, which cancels any slowdown common to both."""
    return [np.divide(x, y).tolist() for x, y in zip(a, b, strict=True)]


def estimate_unpaired_ratio(
    a: TrialSamples, b: TrialSamples, confidence: float = CONFIDENCE
) -> Ratio:
    """Return a / b for samples from different rounds, with Welch's interval on the logarithms."""
    x, y = _compute_log_medians(a), _compute_log_medians(b)
    if min(len(x), len(y)) < 2:
        return Ratio(estimate_seconds(a) / estimate_seconds(b), 0.0, np.inf)
    variances = [max(float(z.std(ddof=1)), 1e-9) ** 2 / len(z) for z in (x, y)]
    degrees_of_freedom = sum(variances) ** 2 / (
        variances[0] ** 2 / (len(x) - 1) + variances[1] ** 2 / (len(y) - 1)
    )
    return _make_interval(x.mean() - y.mean(), sum(variances), degrees_of_freedom, confidence)


def estimate_time_ratio(a: TimingRecord, b: TimingRecord) -> Ratio:
    """Return a's time / b's time, for two records of one configuration in one run."""
    if a.yardstick and a.yardstick == b.yardstick:  # they were interleaved
        return estimate_interval(divide_paired(a.samples, b.samples))
    return estimate_unpaired_ratio(a.samples, b.samples)
