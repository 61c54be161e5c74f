"""Parity on losses with one injected bug each."""

import numpy as np
import pytest

from lossbench.results.verdict import MODERATE_FAMILIES, select_failures
from lossbench.spec.cases import count_elements
from lossbench.spec.options import Options
from suite.helpers import (
    check_faulty_loss,
    check_implementation,
    get_finding_kinds,
    make_faulty_implementation,
)


@pytest.mark.parametrize(
    "name, kind, is_fatal",
    [
        ("wrong_at_zero", "zero", True),
        ("one_minus_p", "tail", False),
        ("log_of_sigmoid", "nan", True),
        ("clamped_logits", "saturated", True),
        ("float16_accumulator", "formula", True),
        ("running_sum", "drift", True),
        ("swapped_alpha", "formula", True),
        ("detached_factor", "gradient", True),
        ("dropped_last_block", "size", True),
        ("ignored_upstream", "grad_output", True),
        ("float16_gradient", "gradient", True),
        ("rounded_labels", "soft", True),
        ("swallowed_nan", "swallowed", False),
        ("slightly_wrong_gamma", "formula", True),
    ],
)
def test_injected_bug_is_detected(name, kind, is_fatal):
    records = check_faulty_loss(name)
    assert kind in get_finding_kinds(records)
    assert bool(select_failures(records, strict=False)) == is_fatal


@pytest.mark.parametrize(
    "name, kind, is_affected",
    [
        (
            "first_upstream_only",
            "grad_output",
            lambda r: (r.quantity, r.reduction) == ("gradient", "none") and r.upstream == "uneven",
        ),
        (
            "zero_gradient_under_a_large_mean",
            "size",
            lambda r: (
                (r.quantity, r.reduction) == ("gradient", "mean") and count_elements(r) > 50_000
            ),
        ),
        ("assumed_contiguous", "strided", lambda r: r.family == "strided"),
        (
            "mean_of_rows",
            "reduction",
            lambda r: r.reduction == "mean" and count_elements(r) > r.shape[0] > 0,
        ),
    ],
)
def test_bug_fails_only_the_affected_checks(name, kind, is_affected):
    records = [
        r
        for r in check_faulty_loss(name)
        if r.family in MODERATE_FAMILIES and r.direction != "labels"
    ]
    affected = [record for record in records if is_affected(record)]
    assert affected
    assert select_failures(records, strict=False) == affected
    assert get_finding_kinds(affected) == {kind}


@pytest.mark.parametrize("name", ["right_in_float64", "RightAsModule"])
def test_equivalent_loss_passes(name):
    records = check_faulty_loss(name)
    assert not select_failures(records, strict=False)
    assert select_failures(records, strict=True)  # NaN at infinite logits
    assert get_finding_kinds(records) <= {"infinite", "huge"}
    assert {r.grade for r in records if r.family in ("ordinary", "mixup", "saturated")} == {
        "within bound"
    }


@pytest.mark.parametrize("shape", [(40,), (2, 2, 4, 10)])
def test_unhandled_ignore_index_fails_on_data_of_any_rank(tmp_path, shape):
    labels = np.resize([0, 1, 0, -100], shape)
    np.savez(tmp_path / "a.npz", logits=np.ones(shape, "float32"), labels=labels)
    loss = make_faulty_implementation("right_in_float64")
    options = Options(losses=("focal",), impls=(loss,), data=tmp_path / "a.npz", preset="quick")
    failures = select_failures(check_implementation("torch", loss, options), strict=False)
    assert {(record.family, record.ignored) for record in failures} == {("data", "-100")}
