"""Interleaved trials, with mock workers."""

import random
from dataclasses import replace

import pytest

from lossbench.errors import Cause, Failure
from lossbench.results.statistics import estimate_interval, estimate_time_ratio
from lossbench.results.timing import TimingRecord
from lossbench.spec.implementations import FUSED, STOCK, UNASSIGNED
from lossbench.timing.interleaving import ROUNDS_PER_TRIAL, get_max_margin, run_trial
from lossbench.timing.requests import Sample, TimeRequest

STOCK_RECORD = TimingRecord(loss="bce", shape=(2, 3), implementation=STOCK, status="pass")
GROUP = [STOCK_RECORD, replace(STOCK_RECORD, implementation=FUSED)]
SECONDS = {STOCK: 4.0, FUSED: 1.0, UNASSIGNED: 2.0}


def run_trials(conditions, group=GROUP):
    """Run one trial for each (machine slowdown, wait fraction) in `conditions`."""
    rng, order = random.Random(0), []
    for slowed, wait_fraction in conditions:

        def send_request(record, request, slowed=slowed, wait_fraction=wait_fraction):
            if not isinstance(request, TimeRequest):
                return None
            order.append(request.case.implementation)
            return Sample(slowed * SECONDS[order[-1]], None, wait_fraction)

        group = run_trial(group, send_request, rng)
    return group, order


def test_each_round_times_every_candidate_once_in_random_order():
    _, order = run_trials([(1, 0)] * 5)
    rounds = [tuple(order[start : start + 3]) for start in range(0, len(order), 3)]
    assert len(rounds) == 5 * ROUNDS_PER_TRIAL and all(
        set(implementations) == set(SECONDS) for implementations in rounds
    )
    assert len(set(rounds)) > 3


def test_drift_cancels_within_a_round():
    (stock, fused), _ = run_trials((slowed, 0) for slowed in (1, 2, 1, 8, 3))
    assert tuple(estimate_time_ratio(stock, fused)) == pytest.approx((4, 4, 4))
    assert get_max_margin([stock, fused]) < 1e-6 < 1 < estimate_interval(stock.samples).margin


def test_uncontended_trials_replace_contended_ones():
    group, _ = run_trials([(1, 0), (80, 0.5), (1, 0), (80, 0.5), (1, 0), (80, 0.5)])
    assert [(len(record.samples), record.disturbed) for record in group] == [(5, 2)] * 2
    (stock, _), _ = run_trials([(1, 0)] * 3 + [(80, 0.5)], group)
    assert [record.wait_fraction for record in group] == [0.5, 0.5]
    assert (stock.disturbed, stock.wait_fraction) == (0, None)
    assert (stock.samples, stock.yardstick) == (
        ((4.0,) * ROUNDS_PER_TRIAL,) * 6,
        ((2.0,) * ROUNDS_PER_TRIAL,) * 6,
    )


def test_failure_changes_only_its_record():
    def send_request(record, request):
        if isinstance(request, TimeRequest):
            is_fused = request.case.implementation == FUSED
            return Failure(Cause.CRASH, "gone") if is_fused else Sample(1.0, None, 0)
        return None

    before, _ = run_trials([(1, 0)])
    stock, fused = run_trial(before, send_request, random.Random(0))
    assert stock == before[0] and (fused.cause, fused.samples) == (Cause.CRASH, ())
