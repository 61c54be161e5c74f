"""`lossbench.testing` on a user's own call."""

import functools
import sys

import numpy as np
import pytest

from lossbench.testing import (
    CauseKind,
    Untested,
    UntestedKind,
    UsageError,
    Verdict,
    assert_losses_close,
    compare_losses,
)
from lossbench.user_loss.batches import generate_batches
from lossbench.user_loss.examples import ExampleSampler
from suite import loss_variants as variants

torch = pytest.importorskip("torch")
F = torch.nn.functional

RNG = np.random.default_rng(0)
LOGITS = torch.tensor(RNG.normal(0, 2, (6, 4)), dtype=torch.float32)
LABELS = torch.tensor(RNG.random((6, 4)) < 0.3, dtype=torch.float32)


def list_kinds(comparison):
    return [cause.kind for cause in comparison.causes]


def test_the_example_itself_is_compared():
    def special_cased(x, y):
        return variants.base(x, y) + (x == LOGITS[0, 0]).sum()

    assert list_kinds(compare_losses(variants.base, special_cased, (LOGITS, LABELS))) == ["example"]


def test_ignored_labels_of_the_example_show_the_divisor():
    args = np.zeros(4, "float32"), np.array([1, 0, 255, 255], "float32")
    old, new = variants.ignoring_255_over_all, variants.ignoring_255_over_valid
    assert list_kinds(compare_losses(old, new, args)) == ["ignored-labels"]


def test_every_float_input_gets_its_gradient_compared():
    images, texts = (F.normalize(torch.tensor(RNG.normal(size=(5, 8))), dim=1) for _ in range(2))
    args = images, texts, torch.tensor(10.0), torch.tensor(-5.0)

    def frozen_bias(a, b, scale, bias):
        return variants.siglip(a, b, scale, bias.detach())

    assert_losses_close(variants.siglip, variants.siglip, args)
    (cause,) = compare_losses(variants.siglip, frozen_bias, args).causes
    assert (cause.kind, cause.wrt) == ("gradient", "logit_bias")
    assert cause.new_location.expression == "bias.detach()"


def test_named_arguments_reach_constructors_and_other_parameter_names():
    kwargs = {"labels": LABELS, "logits": LOGITS, "pos_weight": torch.tensor([1.0, 2, 3, 4])}

    def compute_weighted(y_true, y_pred, pos_weight):
        return (variants.compute_bce(y_pred, y_true) * (1 + (pos_weight - 1) * y_true)).mean()

    comparison = assert_losses_close(torch.nn.BCEWithLogitsLoss, compute_weighted, kwargs=kwargs)
    assert comparison.new_call.labels_first
    assert Untested(UntestedKind.OUTSIDE_DOMAIN, "soft-labels") in comparison.untested


def test_a_flag_of_the_example_is_varied_independently_of_its_labels():
    args = LOGITS, 0.6 * LABELS, LABELS
    comparison = compare_losses(variants.varifocal_by_flag, variants.varifocal_by_score, args)
    assert list_kinds(comparison) == ["independent-inputs"]


def test_a_loop_over_classes_and_another_layout_are_localized():
    def dice_by_loop(logits, mask):
        total = 0
        for index in range(logits.shape[1]):
            p, y = logits.softmax(1)[:, index], mask == index
            total += 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)
        return total

    def dice_squared(logits, mask):
        total = 0
        for index in range(logits.shape[1]):
            p, y = logits.softmax(1)[:, index], mask == index
            total += 1 - (2 * (p * y).sum() + 1) / (p.square().sum() + y.sum() + 1)
        return total

    args = RNG.normal(size=(2, 3, 40, 50)).astype("float16"), RNG.integers(0, 3, (2, 40, 50))
    (cause,) = compare_losses(dice_by_loop, dice_squared, args).causes
    assert (cause.new_location.expression, cause.divergence.replacement) == ("p.square()", "p")


@pytest.mark.parametrize(
    "name, array, is_valid",
    [
        ("x", RNG.random((6, 4)), lambda a: (a >= 0).all() and (a <= 1).all()),
        ("x", RNG.dirichlet(np.ones(4), 6), lambda a: np.allclose(a.sum(1), 1, atol=1e-5)),
        ("y", RNG.integers(0, 4, 6), lambda a: a.dtype.kind == "i" and {*a} <= {0, 1, 2, 3}),
        ("y", RNG.random((6, 4)) < 0.5, lambda a: a.dtype == bool),
        ("y", RNG.choice([-1.0, 1.0], (6, 4)), lambda a: (abs(a) == 1).all()),
        ("input boxes", RNG.random((6, 4)).cumsum(1), lambda a: (np.diff(a) > 0).all()),
    ],
)
def test_derived_batches_keep_each_domain(name, array, is_valid):
    batches = generate_batches(ExampleSampler({"x": LOGITS.numpy(), name: array}), seed=0)
    in_range = [batch for batch in batches if batch.family != "extreme-logits"]
    assert len({batch.inputs[name].tobytes() for batch in in_range}) > 5
    assert all(is_valid(batch.inputs[name]) for batch in in_range)


def test_allow_accepts_only_the_named_kind():
    pair = variants.base, variants.detached_and_doubled
    assert list_kinds(compare_losses(*pair, allow="factor")) == ["gradient"]
    comparison = assert_losses_close(*pair, allow=[CauseKind.FACTOR, "Gradient"])
    assert [cause.kind for cause in comparison.allowed_causes] == ["factor", "gradient"]


def test_rtol_widens_the_tolerance():
    assert_losses_close(variants.base, variants.scaled_slightly, (LOGITS, LABELS), rtol=1e-3)
    with pytest.raises(AssertionError, match=r"loss_variants\.py:\d+: 1\.0001 \*"):
        assert_losses_close(variants.base, variants.scaled_slightly, (LOGITS, LABELS), rtol=1e-5)


def test_a_comparison_leaves_the_process_as_it_was():
    code, labels = variants.enables_gradients.__code__, LABELS.clone()
    with torch.no_grad():
        comparison = compare_losses(
            variants.enables_gradients, variants.writes_to_labels, (LOGITS, labels)
        )
        assert not torch.is_grad_enabled()
    assert comparison.verdict is Verdict.DIFFERENT
    assert variants.enables_gradients.__code__ is code
    assert torch.equal(labels, LABELS)


def test_decorated_and_partial_functions_are_localized():
    def scale_result(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return 3 * function(*args, **kwargs)

        return wrapper

    partial = functools.partial(variants.default_mean, gamma=2.0)
    (cause,) = compare_losses(partial, scale_result(variants.base), (LOGITS, LABELS)).causes
    assert cause.new_location.expression == "3 * function(*args, **kwargs)"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_an_annotation_that_cannot_be_evaluated_is_ignored():
    def annotated(x: NotImported, y: NotImported):  # noqa: F821
        return variants.base(x, y)

    assert_losses_close(variants.base, annotated)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"args": LOGITS}, "expected a tuple"),
        ({"args": (LOGITS, [LABELS])}, "a list of tensors"),
        ({"args": (LOGITS, LABELS, LABELS)}, "takes 2 positional arguments"),
        ({"args": (LOGITS, LABELS[:2])}, "neither loss can be called"),
        ({"args": (LOGITS, LABELS), "kwargs": {"mask": LABELS}}, "no parameter for .* mask"),
        ({"allow": ["gradient-at-0"]}, "gradient-at-zero"),
        ({"rtol": -1}, "rtol is -1"),
    ],
)
def test_an_invalid_call_is_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        compare_losses(variants.base, variants.base, **options)
