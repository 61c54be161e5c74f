from dataclasses import replace

import numpy as np
import pytest

from lossbench.oracle import grading
from lossbench.oracle.grading import Output
from lossbench.results.records import get_grade_status
from lossbench.spec import inputs
from lossbench.spec.cases import Case
from lossbench.spec.implementations import BUILT_IN, FUSED
from lossbench.spec.options import Options
from support import make_inputs


@pytest.mark.parametrize(
    "implementation, x, change, grade",
    [
        ("fused", 1, lambda v: v * (1 + 7 * 2.0**-23), "within bound"),
        ("fused", 1, lambda v: v * (1 + 9 * 2.0**-23), "close"),
        ("stock", 1, lambda v: v * (1 + 15 * 2.0**-23), "within bound"),
        ("stock", 1, lambda v: v * (1 + 1e-4), "wrong"),
        ("stock", -20, lambda v: 0 * v, "close"),
        ("stock", -100, lambda v: 0 * v, "within bound"),
        ("stock", 1, lambda v: v * np.inf, "wrong"),
        ("stock", np.nan, lambda v: v, "within bound"),
        ("stock", np.nan, np.nan_to_num, "wrong"),
    ],
)
def test_grades(implementation, x, change, grade):
    case = Case(loss="bce", implementation=BUILT_IN[implementation], shape=(1,), reduction="none")
    expected = grading.compute_expected(case, make_inputs(case, x, 0))["value"]
    assert (
        grading.grade_output(case, Output(change(expected.exact), "float32"), expected).grade
        == grade
    )


def test_one_wrong_element_in_a_tiled_output_is_detected():
    case = Case(loss="bce", shape=(512, 1000))
    case_inputs = inputs.generate_inputs(case, Options())
    expected = grading.compute_expected(case, case_inputs)["gradient"]
    gradient = np.tile(expected.exact, case_inputs.tiles)
    assert grading.grade_output(case, Output(gradient, "float32"), expected).grade == "within bound"
    gradient[300, 700] = 0
    assert grading.grade_output(case, Output(gradient, "float32"), expected).grade == "wrong"


def test_control_has_the_bound_of_its_original():
    case = Case(
        loss="bce", implementation=replace(FUSED, control=True), shape=(1,), reduction="none"
    )
    expected = grading.compute_expected(case, make_inputs(case, 1, 0))["value"]
    output = Output(expected.exact * (1 + 9 * 2.0**-23), "float32")
    assert (
        get_grade_status(case.implementation, grading.grade_output(case, output, expected).grade)
        == "fail"
    )


LOG_2 = np.log(2)


@pytest.mark.parametrize(
    "loss, reduction, labels, axes, value",
    [
        ("bce", "mean", [[1, -100], [0, 1]], {}, LOG_2),
        ("bce", "mean", [[1, 255], [255, 255]], {"ignored": "255"}, LOG_2),
        ("bce", "mean", [[np.nan] * 2] * 2, {"ignored": "nan"}, 0),
        ("soft-margin", "mean", [[1, -100], [0, 1]], {}, LOG_2),
        ("soft-margin", "sum", [[1, -100], [0, 1]], {}, 1.5 * LOG_2),
    ],
)
def test_mean_excludes_ignored_elements(loss, reduction, labels, axes, value):
    case = Case(loss=loss, shape=(2, 2), reduction=reduction, **axes)
    assert grading.compute_expected(case, make_inputs(case, 0, labels))[
        "value"
    ].exact == pytest.approx(value)


def test_ignored_label_is_not_smoothed():
    case = Case(loss="bce", shape=(3,), reduction="none", label_smoothing=0.2)
    expected = grading.compute_expected(case, make_inputs(case, 0, [1, 0, -100]))
    assert expected["gradient"].exact.tolist() == pytest.approx([0.5 - 0.9, 0.5 - 0.1, 0])


def test_weight_gradient_sums_over_broadcast_axes():
    case = Case(loss="bce", shape=(8, 2), reduction="sum", direction="weights")
    block = make_inputs(case.to_case(shape=(2, 2)), 0, [[1, -100], [0, 1]], weight=[5, 7])
    expected = grading.compute_expected(case, replace(block, tiles=(4, 1)))["weight gradient"]
    assert expected.exact.tolist() == pytest.approx([8 * LOG_2, 4 * LOG_2])


@pytest.mark.parametrize("factor, grade", [(1 + 1e-3, "within bound"), (1.1, "close")])
def test_cancellation_slack_covers_only_rounding(factor, grade):
    (case,) = Options().resolve_cases([Case(loss="quality-focal", shape=(1,), reduction="none")])
    expected = grading.compute_expected(case, make_inputs(case, 0, 0.5001))["value"]
    assert (
        grading.grade_output(case, Output(factor * expected.exact, "float32"), expected).grade
        == grade
    )
