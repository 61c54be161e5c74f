"""The references for segmentation losses and heads, against mpmath, and the faults they detect."""

from dataclasses import replace

import mpmath
import numpy as np
import pytest

from lossbench.oracle.expected import compute_expected_outputs
from lossbench.oracle.grading import Output, grade_output
from lossbench.parity import head_cases
from lossbench.spec.cases import Case
from lossbench.spec.catalog import ALL_LOSSES, SEGMENTATION_LOSSES
from lossbench.spec.implementations import COMPOSED
from lossbench.spec.inputs import generate_inputs
from lossbench.spec.options import Options
from lossbench.spec.parameters import Parameters

PARAMETERS = Parameters(
    smooth=0.5, alpha=0.375, beta=0.75, gamma=1.5, lambda_dice=0.25, lambda_bce=3, lambda_focal=20
)


def make_case(loss, **axes):
    return Case(loss=loss, parameters=ALL_LOSSES[loss].fill_defaults(PARAMETERS), **axes)


def compute_reference(case):
    inputs = generate_inputs(case, Options())
    return inputs, compute_expected_outputs(case, inputs)


def compute_bce(p, y):
    return -y * mpmath.log(p) - (1 - y) * mpmath.log(1 - p)


def compute_focal(p, y):
    return (0.375 * y + 0.625 * (1 - y)) * (y * (1 - p) + (1 - y) * p) ** 1.5 * compute_bce(p, y)


def evaluate_segmentation(loss, logits, labels):
    """The published formulas, for masks in rows. They subtract from 1, unlike the reference."""
    rows = [
        [(mpmath.sigmoid(x), mpmath.mpf(y)) for x, y in zip(*row, strict=True) if y != 255]
        for row in zip(logits, labels, strict=True)
    ]
    ratios = []
    for row in rows:
        overlap, predicted, actual = map(sum, zip(*((p * y, p, y) for p, y in row), strict=True))
        errors = 0.375 * (predicted - overlap) + 0.75 * (actual - overlap)
        tversky = 1 - (overlap + 0.5) / (overlap + errors + 0.5)
        dice = 1 - (2 * overlap + 0.5) / (predicted + actual + 0.5)
        ratios.append(tversky if loss == "tversky" else dice)
    if loss in ("dice", "tversky"):
        return np.mean(ratios)
    weight, term = (3, compute_bce) if loss == "dice-bce" else (20, compute_focal)
    return np.mean(ratios) / 4 + weight * np.mean([term(*pair) for row in rows for pair in row])


def assert_matches_mpmath(expected, function, arrays):
    """Check the value of `function(**arrays)`, and its gradient to each array by quantity."""
    with mpmath.workdps(40):
        arrays = {name: np.vectorize(mpmath.mpf, "O")(array) for name, array in arrays.items()}
        value, step = function(*arrays.values()), mpmath.mpf("1e-20")
        assert float(expected["value"].exact) == pytest.approx(float(value), rel=1e-13)
        for quantity, array in arrays.items():
            gradient = np.zeros(array.shape)
            for index in np.ndindex(array.shape):
                array[index] += step
                gradient[index] = (function(*arrays.values()) - value) / step
                array[index] -= step
            np.testing.assert_allclose(expected[quantity].exact, gradient, rtol=1e-11, atol=1e-17)


@pytest.mark.parametrize("loss", SEGMENTATION_LOSSES)
def test_segmentation_reference_matches_mpmath(loss):
    inputs, expected = compute_reference(
        make_case(loss, shape=(2, 2, 2, 4), family="mixup", ignored="255")
    )
    assert (inputs.labels == 255).any()
    labels = inputs.labels.reshape(4, -1)
    assert_matches_mpmath(
        expected,
        lambda logits: evaluate_segmentation(loss, logits.reshape(4, -1), labels),
        {"gradient": inputs.logits},
    )


def test_dice_of_an_empty_prediction_of_an_empty_mask_is_zero():
    case = Case(loss="dice", shape=(2, 3), parameters=Parameters(smooth=0.0))
    inputs = generate_inputs(case, Options())
    empty = replace(inputs, logits=np.full((2, 3), -np.inf), labels=np.zeros((2, 3)))
    assert not any(each.exact.any() for each in compute_expected_outputs(case, empty).values())


def test_linear_head_reference_matches_mpmath():
    inputs, expected = compute_reference(
        make_case("focal", shape=(3, 4), feature_count=2, family="mixup")
    )

    def evaluate_head(features, weight, bias):
        pairs = zip((features @ weight.T + bias).flat, inputs.labels.flat, strict=True)
        return np.mean([compute_focal(mpmath.sigmoid(x), mpmath.mpf(y)) for x, y in pairs])

    quantities = ("gradient", "linear weight gradient", "bias gradient")
    assert_matches_mpmath(expected, evaluate_head, dict(zip(quantities, inputs.head, strict=False)))


def test_siglip_reference_matches_mpmath():
    inputs, expected = compute_reference(make_case("siglip", shape=(3, 3), feature_count=2))

    def evaluate_siglip(images, texts, bias, scale):
        margins = (2 * np.eye(3) - 1) * (scale * (images @ texts.T) + bias)
        return -sum(mpmath.log(mpmath.sigmoid(margin)) for margin in margins.flat) / 3

    quantities = ("gradient", "text gradient", "bias gradient", "scale gradient")
    assert_matches_mpmath(
        expected, evaluate_siglip, dict(zip(quantities, inputs.head, strict=True))
    )


def get_grades(case, actual, expected):
    case = case.to_case(implementation=COMPOSED)  # which has the wider bound
    return {
        quantity: grade_output(case, Output(actual[quantity].exact, case.dtype), each).grade
        for quantity, each in expected.items()
    }


@pytest.mark.parametrize("loss", SEGMENTATION_LOSSES)
def test_one_omitted_pixel_is_wrong(loss):
    case = make_case(loss, shape=(1, 1, 37, 61))
    inputs, expected = compute_reference(case)
    labels = inputs.labels.copy()
    labels[..., -1, -1] = -100
    actual = compute_expected_outputs(case, replace(inputs, labels=labels))
    assert set(get_grades(case, actual, expected).values()) == {"wrong"}


@pytest.mark.parametrize("loss", ["bce", "siglip"])
def test_labels_from_the_wrong_tile_are_wrong(loss):
    shape = head_cases.SHAPE[:1] * 2
    case = make_case(loss, shape=shape, feature_count=head_cases.FEATURE_COUNT)
    inputs, expected = compute_reference(case)
    shifted = replace(inputs, labels=np.roll(inputs.labels, 512, axis=1))
    grades = get_grades(case, compute_expected_outputs(case, shifted), expected)
    assert grades["value"] == grades["gradient"] == "wrong"


@pytest.mark.parametrize("loss", ["bce", "siglip"])
def test_float32_head_with_half_precision_inputs_is_out_of_bounds(loss):
    case = make_case(loss, shape=(61, 61), feature_count=head_cases.FEATURE_COUNT)
    inputs, expected = compute_reference(case)
    head = inputs.head._replace(weight=inputs.head.weight.astype("float16").astype("float64"))
    actual = compute_expected_outputs(case, replace(inputs, head=head))
    assert get_grades(case, actual, expected)["gradient"] != "within bound"
