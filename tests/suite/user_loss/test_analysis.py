"""`parity --impl`: a convention is identified and passes, and a defect is identified and fails."""

import numpy as np
import pytest

from lossbench.oracle import forms, reference
from lossbench.results.user import DefectKind, Family
from lossbench.spec.forms import DEFAULT_REDUCTION, Form
from lossbench.spec.options import Options
from lossbench.spec.parameters import Parameters
from lossbench.user_loss.analysis import analyze_loss
from lossbench.user_loss.formula_fitting import applies_sigmoid_twice, fit_formula
from suite.helpers import FAULTY_LOSSES, LOSS_VARIANTS, grade_user_loss, load_user_loss

FOCAL = {"name": "focal", "positives": 0.25, "negatives": 0.75, "gamma_pos": 2, "gamma_neg": 2}


def get_spec(name):
    is_variant = f"def {name}(" in LOSS_VARIANTS.read_text()
    return f"{LOSS_VARIANTS if is_variant else FAULTY_LOSSES}:{name}"


def analyze(name, **options):
    return analyze_loss(load_user_loss(get_spec(name)), Options(**options))[0]


def assert_form(form, expected):
    fields = vars(form) | {"divisor": form.divisors[DEFAULT_REDUCTION]}
    assert {name: fields[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("RightAsModule", FOCAL | {"divisor": "elements", "soft": True, "detached": False}),
        ("swapped_alpha", {"positives": 0.75, "negatives": 0.25}),
        ("alpha_on_both", {"positives": 0.25, "negatives": 0.25}),
        ("other_alpha_and_gamma", {"positives": 0.4, "gamma_neg": 1.7}),
        ("mean_of_rows", FOCAL | {"divisor": "rows"}),
        ("tripled", {"positives": 0.825, "negatives": 2.475}),
        ("birdclef", {"name": "bce-focal"}),
        ("threshold", {"name": "threshold"}),
        ("exp_of_bce", {"name": "exp"}),
        ("plain_bce", {"positives": 1, "gamma_pos": 0, "gamma_neg": 0}),
        ("rounded_labels", {"soft": False}),
        ("with_epsilon", FOCAL | {"epsilon": 1e-6}),
        ("in_float32", FOCAL),
    ],
)
def test_a_formula_is_fitted(name, expected):
    assert_form(fit_formula(load_user_loss(get_spec(name))), expected)


@pytest.mark.parametrize("name", ["squared_error", "unknown_formula", "sigmoid_twice"])
def test_no_formula_is_returned_that_does_not_fit(name):
    loss = load_user_loss(get_spec(name))
    assert fit_formula(loss) is None
    assert applies_sigmoid_twice(loss) == (name == "sigmoid_twice")


@pytest.mark.parametrize(
    "name, expected",
    [
        ("by_classes", FOCAL | {"divisor": "classes"}),
        ("by_positives", FOCAL | {"divisor": "positives"}),
        ("summed_and_detached", {"divisor": "nothing", "detached": True}),
        ("stable_split", {"name": "split"}),
        ("on_indices", FOCAL | {"soft": False}),
        ("on_class_maps", FOCAL),
        ("on_probabilities", {"gamma_neg": 0}),
        ("normalized", FOCAL),
        ("labels_first", FOCAL),
        ("labels_first_unnamed", FOCAL),
        ("varifocal", {"name": "varifocal", "gamma_neg": 1.5, "negatives": 0.6, "detached": True}),
        ("quality_focal", {"name": "quality-focal"}),
        ("asymmetric", {"gamma_pos": 1, "gamma_neg": 4, "clip": 0.05, "floor": 1e-8}),
        ("focal_with_pos_weight", {"pos_weight": 3}),
    ],
)
def test_a_convention_passes(name, expected):
    grading = grade_user_loss(get_spec(name), preset="quick")
    assert grading.passes, grading
    assert_form(grading.analysis.formula, expected)
    assert grading.analysis.call_summary.labels_first == name.startswith("labels_first")


@pytest.mark.paddle
def test_a_correct_loss_in_paddle_is_not_failed_for_the_drift_of_its_sum():
    assert grade_user_loss(get_spec("default_sum"), "paddle", reductions=("sum",)).passes


def test_a_pos_weight_for_each_class_is_a_known_formula():
    weights = {"pos_weight": [1.0, 2.5, 0.3, 7.0]}
    grading = grade_user_loss("torch.nn:BCEWithLogitsLoss", impl_arguments=weights)
    assert grading.passes
    assert grading.analysis.formula.by_class[0] == pytest.approx(weights["pos_weight"])


@pytest.mark.parametrize(
    "name, kind, family, expression",
    [
        ("mean_for_sum", "reduction", "ordinary", None),
        ("nan_without_positives", "not-finite", "no-positive", "y.sum() / y.sum()"),
        ("nan_without_negatives", "not-finite", "no-negative", "(1 - y).sum() / (1 - y).sum()"),
        ("zero_without_positives", "departure", "no-positive", None),
        ("raises_on_soft_labels", "exception", "soft-labels", "raise NotImplementedError"),
        ("writes_to_labels", "mutation", "no-negative", "y.clamp_(0.05, 0.95)"),
        ("enables_gradients", "grad-mode", "ordinary", "torch.set_grad_enabled(True)"),
        ("sigmoid_twice", "double-sigmoid", "ordinary", None),
    ],
)
def test_a_defect_is_found_and_located(name, kind, family, expression):
    (defect,) = analyze(name).defects
    assert (defect.kind, defect.family) == (DefectKind(kind), Family(family))
    assert expression is None or defect.location.expression.startswith(expression)


def test_a_loss_that_falls_as_the_prediction_worsens_fails():
    analysis = analyze("wrong_sign")
    (defect,) = analysis.defects
    assert (defect.kind, defect.label, defect.logit) == (DefectKind.NOT_MONOTONIC, 0, 5)
    assert (defect.actual, defect.expected) == pytest.approx((0.000168, 3.705), rel=2e-3)
    assert defect.location.source_line.startswith("negatives =")
    assert_form(analysis.nearest_formula, FOCAL)


@pytest.mark.parametrize("name", ["squared_error", "unknown_formula", "lovasz_in_float32"])
def test_a_monotonic_loss_with_no_known_formula_has_no_defect(name):
    analysis = analyze(name)
    assert (analysis.formula, analysis.defects) == (None, ())


def test_a_clamp_fails_a_named_loss_and_is_located():
    (defect,) = analyze("clamped_bce", losses=("soft-margin",)).defects
    assert (defect.kind, defect.logit) == (DefectKind.CLAMP, -12)
    assert defect.location.expression == "x.clip(-12, 12)"
    assert [each.kind for each in analyze("clamped_bce").observations] == [DefectKind.CLAMP]


@pytest.mark.parametrize(
    "name, kind",
    [
        ("wrong_at_zero", "zero"),
        ("float16_gradient", "gradient"),
        ("assumed_contiguous", "strided"),
        ("first_upstream_only", "grad_output"),
    ],
)
def test_an_inaccuracy_fails_in_grading(name, kind):
    grading = grade_user_loss(get_spec(name), preset="default" if kind == "strided" else "quick")
    assert not grading.passes and kind in grading.finding_kinds
    assert "size" not in grading.finding_kinds


@pytest.mark.parametrize(
    "name, loss, parameters, passes, is_requested_loss",
    [
        ("by_classes", "focal", {}, True, True),
        ("asymmetric", "asymmetric", {}, True, True),
        ("stable_split", "focal", {}, False, True),
        ("detached", "focal", {}, False, True),
        ("clamped_logits", "focal", {}, False, True),
        ("plain_bce", "focal", {}, False, False),
        ("base", "focal", {"gamma": 1.5}, False, False),
    ],
)
def test_a_named_loss_allows_conventions_and_no_other_formula(
    name, loss, parameters, passes, is_requested_loss
):
    options = {"losses": (loss,), "preset": "quick", "parameters": Parameters(parameters)}
    grading = grade_user_loss(get_spec(name), **options)
    assert (grading.passes, grading.analysis.is_requested_loss) == (passes, is_requested_loss)


def test_the_verdict_follows_strict():
    grading = grade_user_loss(get_spec("base"), preset="quick", strict=True)
    assert not grading.passes and grading.finding_kinds


def test_a_loss_for_hard_labels_is_given_no_others():
    assert grade_user_loss(get_spec("raises_on_soft_labels"), labels="hard", preset="quick").passes


@pytest.mark.parametrize(
    "form, loss, parameters",
    [
        (Form("focal", 0.25, 0.75, 2, 2), "focal", {"alpha": 0.25, "gamma": 2}),
        (Form("bce-focal", 0.25, 1, 2, 2), "bce-focal", {"alpha": 0.25, "gamma": 2}),
        (Form("quality-focal", 1, 1, 2, 2), "quality-focal", {"gamma": 2}),
        (
            Form("varifocal", 1, 0.75, 0, 2, detached=True),
            "varifocal",
            {"alpha": 0.75, "gamma": 2, "detach_focus": True},
        ),
        (
            Form("split", 1, 1, 1, 4, 0.05),
            "asymmetric",
            {"gamma_pos": 1, "gamma_neg": 4, "clip": 0.05, "detach_focus": False},
        ),
    ],
)
def test_a_form_agrees_with_the_reference(form, loss, parameters):
    x, y = np.meshgrid(np.linspace(-20, 20, 40), [0, 0.3, 1])
    one = np.ones(())
    exact = reference.evaluate_loss(loss, x, y, one, one, Parameters(parameters), extended=False)
    found = forms.evaluate_general_form(form, x, y)
    np.testing.assert_allclose(found.value, exact.value.value, rtol=1e-7)
    np.testing.assert_allclose(found.derivative, exact.gradient.value, rtol=1e-7)
