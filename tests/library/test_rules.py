"""Known values, the rules at the edges and the identities, in both frameworks and back ends."""

import math

import numpy as np
import pytest

from lossbench.spec.catalog import LOSSES
from support import assert_in_bounds, make_case, make_inputs

LABELLED = [name for name, loss in LOSSES.items() if loss.has_labels]
X, Y = [[1, -2, 3], [0, -1, 2]], [[0, 1, 0.3], [1, 0.7, 0]]


def test_published_values(call):
    # The example in Paddle's manual. Its other two rows have labels of −1, which are an error.
    row = call("soft-margin", [[0, -1, 2]], [[1, 1, 1]], reduction="none")[0]
    assert row == pytest.approx([0.71111226], rel=2e-7)
    for loss, keywords, value in (
        ("soft-margin", {}, 1.5703523215426797),
        ("focal", {}, 0.4933266244242951),
        ("bce-focal", {}, 0.7149401987106627),
        ("bce-focal", {"pos_weight": [2, 0.5, 3]}, 0.6820436478650604),
    ):
        assert call(loss, X, Y, reduction="mean", **keywords)[0] == pytest.approx(value, rel=1e-14)


@pytest.mark.parametrize(
    "loss, x, y, value, gradient",
    [  # from mpmath, by numerical differentiation
        ("asymmetric", 1, 0, 0.2458602247, 0.4165339001),
        ("asymmetric", -4, 0, 0, 0),
        ("asymmetric", 20, 1, 4.248354242e-18, -8.496708471e-18),
        ("varifocal", 1, 0, 0.5264012276, 0.5761760424),
        ("varifocal", 0, 0.7, 0.4852030264, -0.14),
        ("quality-focal", -1, 0.7, 0.1882756722, -0.2518460507),
        ("quality-focal", 20, 1, 8.756510718e-27, -2.626953211e-26),
    ],
)
def test_known_values(call, loss, x, y, value, gradient):
    np.testing.assert_allclose(np.hstack(call(loss, [x], [y])), [value, gradient], rtol=1e-9)


# The correct results where a stock function has a bug: loss, x, y, keywords, value, gradient.
STOCK_BUGS = [
    ("focal", 0, 0, {}, None, 0.223715),
    ("bce", 0, 0, {}, None, 0.5),
    ("focal", 17, 1, {"gamma": 0.5}, None, -3.1588e-12),
    ("log-sigmoid", 17, None, {}, -4.13994e-8, None),
    ("focal", -4.59375, 0, {"dtype": "bfloat16", "reduction": "sum"}, 7.56853e-7, None),
    ("focal", 10, 0, {"dtype": "float16", "upstream": 16384}, None, 12296),  # 12297.5, rounded
    ("focal", 3.4028234663852886e38, 0, {}, None, 0.75),
    ("focal", 1, 1, {"alpha": -1}, 0.02265806, None),
    ("focal", 1, 1, {"alpha": None}, 0.02265806, None),
    *((loss, -math.inf, 0, {}, 0, 0) for loss in LABELLED),
]


@pytest.mark.parametrize("loss, x, y, keywords, value, gradient", STOCK_BUGS)
def test_bugs_of_the_stock_functions(call, loss, x, y, keywords, value, gradient):
    results = call(loss, [x], None if y is None else [y], **{"dtype": "float32"} | keywords)
    for actual, expected in zip(results, (value, gradient), strict=True):
        assert expected is None or actual.item() == pytest.approx(expected, rel=1e-5, abs=0)


def test_bugs_of_the_stock_reductions(call):
    assert call("focal", [1] * 4, [1] * 4, reduction="sum")[0] == pytest.approx(
        0.02265806, rel=1e-6
    )
    overflowing = call("soft-margin", [[10] * 8192], [[0] * 8192], dtype="float16")[0]
    assert overflowing == pytest.approx(10.00005, rel=1e-6)
    assert call("bce", [3e38] * 64, [0] * 64, dtype="float32")[0] == pytest.approx(3e38, rel=1e-6)


def test_ten_million_equal_elements_have_their_own_mean(runner):
    case = make_case(runner, "fused", "soft-margin", shape=(1, 10**7), direction="forward")
    assert runner.run_case(case, make_inputs(case, 1, 0))["value"].values == pytest.approx(
        1.313262, rel=1e-6
    )


def test_the_gradient_to_a_soft_label(runner):
    case = make_case(runner, "composed", "focal", shape=(1,), dtype="float64", direction="labels")
    gradient = runner.run_case(case, make_inputs(case, 1, 0.3))["label gradient"].values
    assert gradient == pytest.approx(-0.721269, rel=1e-6)


@pytest.mark.parametrize("loss", LABELLED)
def test_a_zero_weight_cancels_infinity_but_not_nan(call, loss):
    # With its clip, the asymmetric loss of a negative levels off at −0.95⁴·log 0.05.
    limit, slope = {"asymmetric": (-2 * 0.95**4 * math.log(0.05), 0)}.get(loss, (math.inf, 2))
    slope *= 0.75 if loss in ("focal", "varifocal") else 1
    x, y = [[math.inf], [math.nan], [math.inf]], [[0]] * 3
    value, gradient = call(loss, x, y, reduction="none", weight=[[0], [0], [2]])
    np.testing.assert_allclose(value.ravel(), [0, math.nan, limit], rtol=1e-14)
    np.testing.assert_equal(gradient.ravel(), [0, math.nan, slope])


@pytest.mark.parametrize("loss", LABELLED)
def test_empty_inputs(call, loss):
    empty = np.zeros((0, 3))
    assert call(loss, empty, empty, reduction="none")[0].size == 0
    assert call(loss, empty, empty, reduction="sum")[0] == 0
    value, gradient = call(loss, empty, empty, reduction="mean")
    assert math.isnan(value) and gradient.shape == (0, 3)


def test_a_logit_with_no_axis(call):
    value, gradient = call("bce", 0.0, 1.0, reduction="none")
    assert (value.shape, value, gradient) == ((), pytest.approx(math.log(2)), -0.5)


def test_identities(call):
    hard, none = [[0, 1, 0], [1, 1, 0]], {"reduction": "none"}
    bce = call("bce", X, Y, **none)
    np.testing.assert_allclose(call("focal", X, Y, alpha=-1, gamma=0, **none), bce, rtol=1e-14)
    np.testing.assert_allclose(call("bce-focal", X, Y, alpha=1, gamma=0, **none), bce, rtol=1e-14)
    np.testing.assert_allclose(call("soft-margin", X, Y, **none)[0], bce[0].mean(-1), rtol=1e-14)
    np.testing.assert_allclose(
        call("log-sigmoid", X), np.negative(call("bce", X, [[1] * 3] * 2, **none))
    )
    focal = np.multiply(1.25, call("focal", X, hard, alpha=0.2, **none))
    np.testing.assert_allclose(call("bce-focal", X, hard, alpha=0.25, **none), focal, rtol=1e-14)


def test_numbers_serve_as_weights_and_options_take_any_case(call):
    by_number = call("bce", X, Y, weight=0.1, pos_weight=np.float64(3), reduction="None")
    by_tensor = call("bce", X, Y, weight=[0.1], pos_weight=[3], reduction="none")
    np.testing.assert_allclose(by_number, by_tensor, rtol=1e-15)


def test_parameters_as_tensors(call):
    by_class = call("focal", X, Y, alpha=[0.1, 0.5, 0.9], gamma=[0, 1.7, 2], reduction="none")
    for k, (alpha, gamma) in enumerate([(0.1, 0), (0.5, 1.7), (0.9, 2)]):
        alone = call("focal", X, Y, alpha=np.array(alpha), gamma=[gamma], reduction="none")
        np.testing.assert_allclose(np.array(by_class)[..., k], np.array(alone)[..., k], rtol=1e-13)


def test_an_enormous_gamma_stays_finite(call):
    assert np.isfinite(
        call("focal", [[-50, 50]], [[0, 0]], "float32", gamma=1e300, reduction="none")
    ).all()


@pytest.mark.parametrize(
    "logits, labels, reduction, result",
    [
        ("float16", "float16", "none", "float16"),
        ("bfloat16", "int64", "none", "bfloat16"),
        ("bfloat16", "float16", "none", "float32"),
        ("float16", "bool", "mean", "float32"),
        ("float32", "float64", "sum", "float64"),
    ],
)
def test_result_dtypes(call, logits, labels, reduction, result):
    call("focal", X, np.ones((2, 3), labels), logits, reduction=reduction)
    assert call.dtypes == (result, logits)


@pytest.mark.parametrize(
    "x, y, keywords, error, message",
    [
        (np.ones((3, 1)), np.ones(3), {}, ValueError, r"\(3,\) and the logits \(3, 1\)"),
        (np.ones(3, "int64"), np.ones(3), {}, TypeError, "logits are int64"),
        (X, np.ones((2, 3), "complex64"), {}, TypeError, "complex64 for the labels"),
        (X, Y, {"weight": [1, 2]}, ValueError, r"weight has shape \(2,\)"),
        (X, Y, {"pos_weight": np.ones((4, 2, 3))}, ValueError, "pos_weight has shape"),
        (X, Y, {"weight": (1, 2, 3)}, TypeError, "weight is a tuple"),
        (X, Y, {"reduction": "average"}, ValueError, "reduction is 'average'"),
        (X, Y, {"reduction": None}, ValueError, "reduction is None"),
        (X, Y, {"alpha": 1.5}, ValueError, "alpha is 1.5"),
        (X, Y, {"alpha": {1}}, TypeError, "alpha is a set"),
        (X, Y, {"gamma": -1}, ValueError, "gamma is -1"),
        (X, Y, {"gamma": math.nan}, ValueError, "gamma is nan"),
        (X, Y, {"label_smoothing": 2}, ValueError, "label_smoothing is 2"),
        (X, Y, {"ignore_index": "x"}, TypeError, "ignore_index is a str"),
        (X, Y, {"alpha": [0.2, 1.5, 0.2]}, ValueError, "alpha contains 1.5"),
        (X, np.ones(2, "int64"), {}, ValueError, r"pass Indices\(labels\)"),
        (
            np.ones((2, 3, 4, 4)),
            np.ones((2, 3, 4, 4)),
            {"weight": [1, 2, 3]},
            ValueError,
            r"\(3, 1, 1\)",
        ),
        (0.5, 1.0, {"weight": [2]}, ValueError, r"weight has shape \(1,\)"),
        (X, Y, {"backend": "fast"}, ValueError, "backend is 'fast'"),
    ],
)
def test_bad_arguments_name_their_cause(call, x, y, keywords, error, message):
    with pytest.raises(error, match=message):
        call("focal", x, y, **keywords)


@pytest.mark.parametrize("loss", LOSSES)
def test_modules_are_their_functions(runner, backend, loss):
    for weights in ("class", "positive"):
        assert_in_bounds(runner, make_case(runner, backend, loss, mode="module", weights=weights))
    with pytest.raises(ValueError, match="backend is 'x'"):
        getattr(runner.adapter.import_library(), LOSSES[loss].module)(backend="x")


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_same_bits_for_every_thread_count(runner, reduction):
    results = []
    for threads in (1, 2, 3):
        case = make_case(
            runner, "fused", "soft-margin", shape=(19, 3001), threads=threads, reduction=reduction
        )
        results.append(
            [output.values.tobytes() for output in assert_in_bounds(runner, case).values()]
        )
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_same_bits_whatever_upstream_gradients_came_before(call, dtype):
    """They decide whether the gradient is predicted, rescaled or computed again."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 3, (9, 301)).tolist(), rng.choice([0, 1, -100], (9, 301)).tolist()
    seen = {}
    for upstream in (3.3, 3.3, 3.3, 0.7, 1, 3.3, 1, 1, 1, 0.7):
        gradient = call("focal", x, y, dtype, upstream, reduction="mean")[1]
        np.testing.assert_array_equal(gradient, seen.setdefault(upstream, gradient))
    np.testing.assert_allclose(seen[3.3], 3.3 * seen[1], rtol=0.02, atol=3e-7)
