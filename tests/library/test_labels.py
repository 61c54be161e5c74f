"""Ignored, smoothed, bad and compact labels, in both frameworks and on both back ends."""

import math

import numpy as np
import pytest

from lossbench.spec.catalog import LOSSES, REDUCTIONS
from sigmoid_losses import Indices
from support import assert_in_bounds, make_case

LABELLED = [name for name, loss in LOSSES.items() if loss.has_labels]
X = [[1, -2, 3], [0, -1, 2]]


def assert_same(a, b):
    for actual, expected in zip(a, b, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.parametrize("loss", LABELLED)
@pytest.mark.parametrize("marker", [-100, 255, 0.5, math.nan])
def test_an_ignored_label_gives_nothing_whatever_the_logit_and_is_not_counted(call, loss, marker):
    keywords = {"reduction": "mean"} | ({} if marker == -100 else {"ignore_index": marker})
    value, gradient = call(loss, [1, 2, math.nan, math.inf], [0, *[marker] * 3], **keywords)
    alone = call(loss, [1], [0], reduction="mean")
    assert_same((value, gradient), (alone[0], [alone[1][0], 0, 0, 0]))
    assert_same(call(loss, [1, 2], [marker] * 2, **keywords), (0, [0, 0]))


def test_soft_margin_s_rows_are_still_divided_by_every_class(call):
    value = call("soft-margin", [[0, 0, 0, 0]], [[1, 0, -100, -100]], reduction="none")[0]
    assert value == pytest.approx([math.log(2) / 2])


def test_ignore_index_is_compared_in_the_labels_dtype(call):
    assert call("bce", [0, 5], [0, 999], "bfloat16", ignore_index=999)[0] == pytest.approx(
        math.log(2)
    )
    with pytest.raises(ValueError, match="156"):  # −100 as a uint8
        call("bce", [0, 5], np.array([0, 156], "uint8"))


@pytest.mark.parametrize("loss", LABELLED)
def test_smoothing_comes_after_the_test_for_ignore_index(call, loss):
    smoothed = call(loss, X, [[0, 1, -100], [1, 0.5, 0]], label_smoothing=0.2)
    assert_same(smoothed, call(loss, X, [[0.1, 0.9, -100], [0.9, 0.5, 0.1]]))


@pytest.mark.parametrize("loss", ["bce", "focal", "asymmetric"])
def test_smoothing_and_a_per_class_alpha_are_inside_the_bounds(runner, backend, loss):
    axes = {"per_class": "alpha"} if loss == "focal" else {}
    case = make_case(runner, backend, loss, family="saturated", label_smoothing=1e-4, **axes)
    assert_in_bounds(runner, case.to_case(reduction="none"))


@pytest.mark.parametrize("loss", LABELLED)
@pytest.mark.parametrize(
    "label, hint",
    [(255, "ignore_index=255"), (-1, r"\(y \+ 1\) / 2"), (7, "Indices"), (math.nan, "nan")],
)
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_bad_label_is_named_with_a_hint(call, loss, label, hint, reduction):
    with pytest.raises(ValueError, match=f"a label is {label}.*{hint}"):
        call(loss, X, [[0, 1, 0], [1, label, 0]], reduction=reduction)


@pytest.mark.parametrize("index", [0, 2047, 2048, 39_999])
def test_one_bad_label_among_many_is_found_even_without_a_reduction(call, index):
    labels = np.zeros(40_000, "uint8")
    labels[index] = 255
    with pytest.raises(ValueError, match="255"):
        call("bce", np.zeros(40_000, "float32"), labels, reduction="none")


def test_labels_that_the_caller_masks_are_not_refused(call):
    masked = call("focal", X, [[0, 255, 1], [1, math.nan, 0]], weight=[1, 0, 1], reduction="mean")
    assert_same(
        masked, call("focal", X, [[0, 0, 1], [1, 0, 0]], weight=[1, 0, 1], reduction="mean")
    )


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_label_a_rounding_step_outside_counts_as_the_end(call, reduction):
    keywords = {"dtype": "float32", "gamma": 1.5, "reduction": reduction}
    assert_same(
        call("focal", [17, -17], [1.0000001, -1e-7], **keywords),
        call("focal", [17, -17], [1, 0], **keywords),
    )


@pytest.mark.parametrize("loss", LABELLED)
@pytest.mark.parametrize(
    "labels, dense",
    [
        (Indices([2, 0]), [[0, 0, 1], [1, 0, 0]]),
        (Indices([3, -1]), [[0, 0, 0], [0, 0, 0]]),
        (Indices([-100, 1]), [[-100] * 3, [0, 1, 0]]),
        (Indices([[0, 0, 2], [-1, 3, -100]]), [[1, 0, 1], [-100] * 3]),
        (
            Indices([[1, 1, 0], [2, -1, 3]], [[0.7, 0.2, 0.1], [0.5, 9, 9]]),
            [[0.1, 0.7, 0], [0, 0, 0.5]],
        ),
        (Indices(np.zeros((2, 0), "int64")), [[0, 0, 0], [0, 0, 0]]),
    ],
)
def test_indices_are_their_dense_labels(call, loss, labels, dense):
    assert_same(call(loss, X, labels, reduction="mean"), call(loss, X, dense, reduction="mean"))


def test_ignore_index_may_be_a_class(call):
    assert_same(
        call("bce", X, Indices([0, 1]), ignore_index=0), call("bce", X, [[-100] * 3, [0, 1, 0]])
    )


@pytest.mark.parametrize(
    "labels, message",
    [
        (Indices([0, 4]), "class index is 4; expected 0 to 2"),
        (Indices([-2, 0]), "class index is -2"),
        (Indices([2**32, 0]), "class index is 4294967296"),
        (Indices([0, 1], [0.5, -0.5]), "value of the class indices is -0.5"),
        (Indices([0, 1], [0.5, 2]), "value of the class indices is 2"),
        (Indices([0, 1, 2]), r"indices have shape \(3,\)"),
        (Indices([[0, 1], [2, -100]]), "pad rows with -1"),
        (Indices([[0, 1], [-100, 2]], [[1, 1], [1, 1]]), "pad rows with -1"),
        (Indices([[0, 1], [77, -100]]), "class index is 77"),
        (Indices([[0, 1, 1], [0, 0, 1]]), "multi-hot"),
        (Indices([0, 2, 5], dim=0), "class index is 5; expected 0 to 1"),
        (Indices([0, 1], dim=2), "`dim` is 2, but the logits have 2 axes"),
        (Indices([0, 1], [1]), r"values have shape \(1,\)"),
    ],
)
def test_bad_indices_name_their_cause(call, labels, message):
    with pytest.raises(ValueError, match=message):
        call("focal", X, labels, reduction="none")


@pytest.mark.parametrize("form", ["index", "indices", "soft-indices", "coo", "csr"])
@pytest.mark.parametrize("shape", [(700, 3), (53, 80), (3, 5003), (2, 9, 130)])
def test_compact_labels_are_inside_the_bounds(runner, backend, form, shape):
    shape = shape[-2:] if form == "csr" else shape
    for reduction, ignored in zip(
        REDUCTIONS, (None, "255" if shape[-1] < 255 else "-100", None), strict=True
    ):
        axes = {"label_form": form, "shape": shape, "reduction": reduction, "ignored": ignored}
        assert_in_bounds(runner, make_case(runner, backend, "soft-margin", weights="class", **axes))


def test_thousands_of_positives_in_a_row(call):
    rng = np.random.default_rng(0)
    x, indices, dense = (
        rng.normal(size=(2, 5000)),
        rng.integers(0, 5000, (2, 3000)),
        np.zeros((2, 5000)),
    )
    np.put_along_axis(dense, indices, 1, -1)
    assert_same(call("bce", x, Indices(indices)), call("bce", x, dense))


def test_swapped_arguments_are_diagnosed(call):
    with pytest.raises(ValueError, match="swapped"):
        call("focal", [0, 1, 0, 0], [-1.6, 0.51, 2.94, -1.8])


def test_two_classes_are_multi_hot_only_if_a_row_repeats_an_index(call):
    assert_same(call("bce", [[1, 2]], Indices([[1, 0]])), call("bce", [[1, 2]], [[1, 1]]))
    with pytest.raises(ValueError, match="multi-hot"):
        call("bce", [[1, 2], [3, 4]], Indices([[1, 0], [0, 0]]))


@pytest.mark.parametrize("loss", LABELLED)
@pytest.mark.parametrize("shape, dim", [((2, 3, 5, 7), 1), ((3, 2, 2500), -2), ((4, 9), 0)])
def test_a_class_map_equals_its_one_hot_labels(call, loss, shape, dim):
    rng = np.random.default_rng(0)
    x, class_count = rng.normal(0, 3, shape), shape[dim]
    class_map = rng.choice([*range(-1, class_count + 1), 255], np.delete(shape, dim))
    one_hot = np.where(
        class_map[..., None] == 255, 255, class_map[..., None] == np.arange(class_count)
    )
    dense = np.moveaxis(one_hot, -1, dim).astype("float64")
    keywords = {"ignore_index": 255, "reduction": "none" if dim == 1 else "mean"}
    assert_same(
        call(loss, x, Indices(class_map, dim=dim), **keywords), call(loss, x, dense, **keywords)
    )


def test_several_soft_positives_on_another_axis(call):
    labels = Indices([[0, 1, -1], [1, 1, 0]], [[0.2, 0.9, 7], [0.4, 0.3, 0.6]], dim=0)
    assert_same(call("bce", X, labels), call("bce", X, [[0.2, 0, 0.6], [0.4, 0.9, 0]]))
