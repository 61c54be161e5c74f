from dataclasses import replace

import pytest

from lossbench.results.statistics import estimate_interval, estimate_time_ratio


@pytest.mark.parametrize("is_paired", [True, False])
def test_interval_has_95_percent_coverage(timed, is_paired):
    change = {} if is_paired else {"yardstick": ()}
    pairs = [(timed(2.0, noise=0.1), timed(1.0, noise=0.05)) for _ in range(1000)]
    ratios = [estimate_time_ratio(replace(a, **change), b) for a, b in pairs]
    assert 0.93 < sum(r.low <= 2 <= r.high for r in ratios) / 1000 < 0.98


def test_drift_widens_a_time_interval_but_not_a_ratio_interval(timed):
    a, b = (timed(seconds, noise=0.01, slowed=[1, 3, 1, 2, 9]) for seconds in (2.0, 1.0))
    assert estimate_interval(a.samples).margin > 1
    assert estimate_time_ratio(a, b).margin < 0.05 and estimate_time_ratio(
        a, b
    ).value == pytest.approx(2, 0.05)
