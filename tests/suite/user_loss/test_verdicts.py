"""The verdict of `compare_losses` on inferred calls, with its causes and their locations."""

from functools import cache

import pytest

from lossbench.report.comparison_text import format_comparison
from lossbench.results.user import Count, Factor
from lossbench.testing import Untested, UntestedKind, UsageError, Verdict, compare_losses
from suite import loss_variants

pytest.importorskip("torch")


@cache
def compare(old, new):
    comparison = compare_losses(getattr(loss_variants, old), getattr(loss_variants, new))
    assert format_comparison(comparison).lower().startswith(comparison.verdict)
    return comparison


def get_only_cause(old, new):
    comparison = compare(old, new)
    assert comparison.verdict is Verdict.DIFFERENT
    (cause,) = comparison.causes
    return cause


@pytest.mark.parametrize(
    "old, new",
    [
        ("base", "naive_focus"),
        ("in_float32", "in_float64"),
        ("base", "summed_twice"),
        ("base", "clamped_at_100"),
        ("base", "on_indices"),
        ("base", "on_indices_by_comparison"),
        ("base", "on_integers"),
        ("on_images", "on_images"),
        ("on_images", "on_class_maps"),
        ("base", "on_masks"),
        ("labels_first", "base"),
        ("base", "labels_first_unnamed"),
        ("lovasz_in_float32", "lovasz_in_float64"),
        ("softmax_on_dense", "softmax_on_indices"),
        ("naive_logarithm", "naive_logarithm"),
        ("writes_to_labels", "writes_to_labels"),
        ("weighted", "weighted_if_given"),
        ("normalized", "normalized_if_given"),
        ("using_options", "using_options"),
        ("siglip", "siglip"),
    ],
)
def test_equivalent_losses_are_the_same(old, new):
    comparison = compare(old, new)
    assert (comparison.verdict, comparison.causes) == (Verdict.SAME, ())
    assert comparison.old_call.labels_first == old.startswith("labels_first")
    assert comparison.new_call.labels_first == new.startswith("labels_first")


@pytest.mark.parametrize(
    "old, new, kinds",
    [
        ("base", "clamped_at_100", ["extreme-logits"]),
        ("naive_logarithm", "naive_logarithm", ["not-finite"]),
        ("writes_to_labels", "writes_to_labels", ["mutation"]),
    ],
)
def test_what_does_not_change_the_verdict_is_an_observation(old, new, kinds):
    assert [each.kind for each in compare(old, new).observations] == kinds


def test_what_was_not_exercised_is_listed():
    assert compare("using_options", "using_options").tested_arguments == ("weight", "reduction")
    untested = compare("base", "default_mean").untested
    assert Untested(UntestedKind.ONE_SIDED_ARGUMENT, "gamma", "new") in untested
    assert (
        Untested(UntestedKind.OUTSIDE_DOMAIN, "soft-labels")
        in compare("base", "on_integers").untested
    )
    assert Untested(UntestedKind.DTYPE, "float64") in compare("in_float32", "in_float64").untested


# Each expression is the whole text of the location in new, or else in old.
@pytest.mark.parametrize(
    "old, new, kind, side, expression",
    [
        ("base", "other_alpha", "formula", None, "0.75"),
        ("base", "perturbed_gamma", "formula", None, "2.001"),
        ("weighted", "weighted_twice", "formula", None, "weight * weight"),
        ("focal_of_mean", "mean_of_focal", "formula", None, "compute_bce(x, y).mean()"),
        ("base", "detached", "gradient", None, "error.detach()"),
        ("siglip", "siglip_with_frozen_text", "gradient", None, "text_features.detach()"),
        ("base", "stable_split", "soft-labels", None, None),
        ("base", "clamped", "clamp", "new", "x.clip(-25, 25)"),
        ("in_float32", "clamped_in_float32", "clamp", "new", "x.float().clip(-18, 18)"),
        ("base", "with_epsilon", "clamp", "new", "p + 1e-6"),
        ("guarded_bce", "plain_bce", "clamp", "old", None),
        ("base", "naive_logarithm", "not-finite", "new", "(1 - p).log()"),
        ("nan_without_negatives", "base", "not-finite", "old", "(1 - y).sum() / (1 - y).sum()"),
        ("base", "zero_without_positives", "no-positive", None, "x.new_zeros(())"),
        ("base", "raises_on_soft_labels", "exception", "new", None),
        ("base", "raises_on_one_row", "exception", "new", None),
        ("writes_to_logits", "base", "mutation", "old", "x.sigmoid_()"),
        ("enables_gradients", "detaches_error", "grad-mode", "old", "torch.set_grad_enabled(True)"),
        ("base", "wrong_when_large", "large-batch", None, None),
        ("base", "drops_later_classes", "large-batch", None, None),
        ("base", "Stateful", "state", "new", None),
        ("base", "elementwise", "shape", "new", None),
        ("default_mean", "default_sum", "default", None, "reduction"),
        ("default_mean", "lower_gamma", "default", None, "gamma"),
    ],
)
def test_a_difference_has_one_cause(old, new, kind, side, expression):
    cause = get_only_cause(old, new)
    assert (cause.kind, cause.side) == (kind, side)
    locations = filter(None, (cause.new_location, cause.old_location))
    assert expression is None or expression in [each.expression for each in locations]


@pytest.mark.parametrize(
    "old, new, factor",
    [
        ("doubled", "base", Factor(0.5)),
        ("base", "scaled_slightly", Factor(1.0001)),
        ("base", "by_rows", Factor(1, Count.CLASSES)),
        ("base", "by_classes", Factor(1, Count.ROWS)),
        ("default_sum", "by_positives", Factor(1, None, Count.POSITIVES)),
        ("normalized", "not_normalized", Factor(3)),
        ("heatmap_mean", "heatmap_by_peaks", Factor(1, Count.ELEMENTS, Count.POSITIVES)),
        ("ignoring_255_over_all", "ignoring_255_over_valid", Factor(1, Count.ELEMENTS, Count.KEPT)),
    ],
)
def test_a_factor_is_identified(old, new, factor):
    cause = get_only_cause(old, new)
    assert cause.kind == ("ignored-labels" if old.startswith("ignoring") else "factor")
    assert vars(cause.factor) == pytest.approx(vars(factor))
    assert cause.divergence is not None


def test_two_nans_are_not_agreement():
    assert compare("heatmap_mean", "heatmap_by_peaks").old_call.probabilities

    def compute_nan(x, y):
        return (x * y).sum() * float("nan")

    assert compare_losses(compute_nan, compute_nan).verdict is Verdict.INCONCLUSIVE


def test_a_label_that_only_one_source_tests_for_is_exercised():
    cause = get_only_cause("ignoring_negatives", "plain_bce")
    assert (cause.kind, cause.inputs["y"]) == ("ignored-labels", [[-1]])


def test_each_ignored_argument_is_a_cause():
    causes = compare("using_options", "ignoring_options").causes
    assert [(c.kind, c.side, *c.arguments) for c in causes] == [
        ("argument", "new", "weight"),
        ("argument", "new", "reduction"),
    ]


def test_an_additional_input_is_varied_independently_of_the_labels():
    cause = get_only_cause("varifocal_by_flag", "varifocal_by_score")
    assert cause.kind == "independent-inputs"
    assert cause.inputs == {"x": [[2]], "iou": [[0]], "label": [[1]]}
    assert cause.results == pytest.approx((0, 1.238), abs=1e-3)


def test_a_wrong_sign_is_located_among_equal_expressions():
    location = compare("wrong_sign", "base").causes[0].old_location
    assert location.source_line.startswith("negatives =")
    assert location.expression == "-x"
    assert str(location).endswith(f"loss_variants.py:{location.line}")


def test_shifted_classes_are_shown_as_indices():
    cause = get_only_cause("background_first", "on_indices_by_comparison")
    assert (cause.kind, cause.index_offset, cause.inputs["y"]) == ("class-offset", -1, [0])


def test_a_side_that_takes_probabilities_is_a_cause():
    cause = compare("plain_bce", "on_probabilities").causes[0]
    assert (cause.kind, cause.side) == ("probabilities", "new")


@pytest.mark.parametrize(
    "old, new, expected",
    [
        (
            "spelled_out",
            "two_parallel_bugs",
            [("formula", "balance ="), ("formula", "modulator =")],
        ),
        ("spelled_out", "two_serial_bugs", [("formula", "modulator ="), ("formula", "return")]),
        (
            "spelled_out",
            "value_and_gradient_bugs",
            [("formula", "balance ="), ("gradient", "modulator =")],
        ),
        (
            "base",
            "detached_and_doubled",
            [("factor", "return 2 *"), ("gradient", "return compute")],
        ),
    ],
)
def test_two_differences_are_both_located(old, new, expected):
    causes = compare(old, new).causes
    assert [cause.kind for cause in causes] == [kind for kind, _ in expected]
    for cause, (_, start) in zip(causes, expected, strict=True):
        assert cause.new_location.source_line.startswith(start)


def test_a_gradient_that_ignores_grad_output_is_different():
    assert compare("base", "ignores_grad_output").causes[0].kind == "grad-output"


def test_two_random_losses_are_inconclusive():
    assert compare("Stateful", "Stateful").verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize(
    "new, kwargs, message",
    [
        ("requires_temperature", {}, "needs a value for temperature"),
        ("default_sum", {"gama": 1}, "has no argument gama"),
    ],
)
def test_a_loss_that_cannot_be_called_gets_no_verdict(new, kwargs, message):
    with pytest.raises(UsageError, match=message):
        compare_losses(loss_variants.base, getattr(loss_variants, new), kwargs=kwargs)
