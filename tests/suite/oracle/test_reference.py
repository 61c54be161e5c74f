"""The reference against mpmath and published values."""

import itertools

import mpmath
import numpy as np
import pytest

from lossbench.oracle import grading, reference
from lossbench.spec.cases import Case
from lossbench.spec.catalog import LOSSES
from lossbench.spec.options import Options
from lossbench.spec.parameters import Parameters
from support import make_inputs


def evaluate_definition(loss, x, y, modulator_inputs, v, alpha, gamma, clip):
    """Return the loss in mpmath. `modulator_inputs` is the modulating factor's (logit, label)."""
    p, (r, z) = mpmath.sigmoid(x), (mpmath.sigmoid(modulator_inputs[0]), modulator_inputs[1])
    B = -v * y * mpmath.log(p) - (1 - y) * mpmath.log(1 - p)
    return {
        "log-sigmoid": mpmath.log(p),
        "focal": (alpha * y + (1 - alpha) * (1 - y)) * (y * (1 - p) + (1 - y) * p) ** gamma * B,
        "bce-focal": (alpha * y * (1 - p) ** gamma + (1 - y) * p**gamma) * B,
        "asymmetric": -v * y * (1 - r) ** (gamma + 1) * mpmath.log(p)
        - (1 - y) * max(r - clip, 0) ** gamma * mpmath.log(1 - max(p - clip, 0)),
        "varifocal": (z if z > 1e-30 else alpha * r**gamma) * B,
        "quality-focal": abs(y - p) ** gamma * B,
    }.get(loss, B)


def to_mpf(number):
    numerator, denominator = np.longdouble(number).as_integer_ratio()
    return mpmath.mpf(numerator) / denominator


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is float64 here")
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "gamma, clip, detach", [(0.5, 0.05, False), (2.0, 0.0, False), (2.0, 0.05, True)]
)
def test_values_and_derivatives_against_mpmath(loss, gamma, clip, detach):
    values = Parameters(
        alpha=0.3, gamma=gamma, gamma_pos=gamma + 1, gamma_neg=gamma, clip=clip, detach_focus=detach
    )
    for x, y in itertools.product((-90, -17, -1.5, 0, 1e-9, 4, 40), (0, 0.3, 1)):
        parameters = LOSSES[loss].fill_defaults(values)
        actual = reference.evaluate_loss(loss, x, y, 1.0, 3.0, parameters, extended=True)
        with mpmath.workdps(120):
            point = mpmath.mpf(x), mpmath.mpf(y)

            def evaluate_at(x, y, point=point):
                modulator_inputs = point if detach else (x, y)
                return evaluate_definition(
                    loss, x, y, modulator_inputs, 3, *map(mpmath.mpf, (0.3, gamma, clip))
                )

            expected = (
                evaluate_at(*point),
                mpmath.diff(evaluate_at, point, (1, 0)),
                mpmath.diff(evaluate_at, point, (0, 1)),
            )
            for (value, scale, _), exact in zip(actual[:3], expected, strict=True):
                assert abs(to_mpf(value) - exact) <= 2e-17 * to_mpf(scale), (x, y)


@pytest.mark.parametrize(
    "loss, pos_weight, value",
    [
        ("soft-margin", None, 1.5703523215426797),
        ("focal", None, 0.4933266244242951),
        ("bce-focal", None, 0.7149401987106627),
        ("bce-focal", [2, 0.5, 3], 0.6820436478650604),
    ],
)
def test_published_values(loss, pos_weight, value):
    (case,) = Options().resolve_cases([Case(loss=loss, shape=(2, 3), dtype="float64")])
    case_inputs = make_inputs(
        case, [[1, -2, 3], [0, -1, 2]], [[0, 1, 0.3], [1, 0.7, 0]], pos_weight=pos_weight
    )
    assert grading.compute_expected(case, case_inputs)["value"].exact == pytest.approx(
        value, rel=1e-15
    )


@pytest.mark.parametrize(
    "loss, x, y, value, derivative",
    [
        ("asymmetric", 1, 0, 0.2458602247, 0.4165339001),
        ("asymmetric", -4, 0, 0, 0),
        ("asymmetric", 20, 1, 4.248354242e-18, -8.496708471e-18),
        ("varifocal", 1, 0, 0.5264012276, 0.5761760424),
        ("varifocal", 0, 0.7, 0.4852030264, -0.14),
        ("quality-focal", -1, 0.7, 0.1882756722, -0.2518460507),
        ("quality-focal", 20, 1, 8.756510718e-27, -2.626953211e-26),
    ],
)
def test_known_values_at_the_default_parameters(loss, x, y, value, derivative):
    actual = reference.evaluate_loss(
        loss, x, y, 1.0, 1.0, LOSSES[loss].fill_defaults(Parameters()), False
    )
    assert (actual.value.value, actual.gradient.value) == pytest.approx(
        (value, derivative), 1e-9, 0
    )


@pytest.mark.parametrize(
    "loss, x, y, parameters",
    [
        ("quality-focal", 1.5, 1, {}),
        ("quality-focal", -20, 0, {"gamma": 0.5}),
        ("asymmetric", 1.5, 0, {"clip": 0.0}),
        ("asymmetric", -4, 0, {}),
        ("asymmetric", -2.9, 1, {}),
    ],
)
def test_slack_is_zero_without_cancellation(loss, x, y, parameters):
    parameters = LOSSES[loss].fill_defaults(Parameters(parameters))
    actual = reference.evaluate_loss(loss, x, y, 1.0, 1.0, parameters, False)
    assert actual.value.slack == actual.gradient.slack == 0


def test_slack_at_a_kink_spans_the_one_sided_derivatives():
    actual = reference.evaluate_loss(
        "quality-focal", 0, 0.5, 1.0, 1.0, Parameters(gamma=1.0), False
    )
    assert (actual.gradient.value, actual.gradient.slack) == pytest.approx((0, np.log(2) / 4))
