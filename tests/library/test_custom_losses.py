"""`define_loss`, in both frameworks and on both back ends."""

import math
import pickle

import numpy as np
import pytest

from library import formulas
from library.formulas import DEVICE
from sigmoid_losses import Indices, define_loss, ops
from sigmoid_losses.definitions.loss import DEFINITIONS

TEMPERATURE = 1.0


@define_loss
def poly1_focal_loss(x, y, gamma=2.0, epsilon=1.0):
    p = ops.sigmoid(x)
    one_minus_pt = y * (1 - p) + (1 - y) * p
    return one_minus_pt**gamma * (ops.bce_with_logits(x, y) + epsilon * one_minus_pt)


@pytest.fixture
def adapter(runner):
    return runner.adapter


@pytest.fixture
def batch(adapter):
    rng = np.random.default_rng(0)
    return (
        adapter.make_tensor(rng.normal(0, 2, (6, 5)), "float64", DEVICE, True),
        adapter.make_tensor(rng.random((6, 5)), "float64", DEVICE),
    )


def assert_same_with_gradients(adapter, actual, expected, *inputs):
    grad_output = adapter.make_tensor(np.full(tuple(expected.shape), 0.7), "float64", DEVICE)
    results = [
        [each, *adapter.compute_gradients(each, inputs, grad_output)] for each in (actual, expected)
    ]
    for a, b in zip(*results, strict=True):
        np.testing.assert_allclose(
            adapter.to_output(a).values, adapter.to_output(b).values, 1e-7, 1e-12
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("formula", formulas.PUBLISHED_FORMULAS)
def test_published_formulas_against_mpmath(adapter, backend, formula, dtype):
    formulas.check_formula(adapter, formula, backend, dtype)


@pytest.mark.parametrize("seed", range(24))
def test_random_formulas_against_mpmath(adapter, backend, seed):
    formulas.check_formula(
        adapter, formulas.generate_formula(seed), backend, "float64" if seed % 3 == 0 else "float32"
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", formulas.FUNCTIONS)
def test_each_function_on_its_whole_domain(adapter, backend, name, dtype):
    formulas.check_function(adapter, name, backend, dtype)


@pytest.mark.parametrize(
    "formula, limits",
    [
        (lambda x, y: poly1_focal_loss.formula(x, y), [0, math.inf]),
        (lambda x, y: x * x, [math.inf, math.inf]),
        (lambda x, y: -ops.log1p(abs(x)), [-math.inf, -math.inf]),
        (lambda x, y: ops.exp(x), [0, math.inf]),
        (lambda x, y: ops.sigmoid(x) + 1 / (1 + x * x), [0, 1]),
    ],
)
def test_the_limit_at_an_infinite_logit(adapter, backend, formula, limits):
    arrays = [[-math.inf, math.inf], [0, 0]]
    value, _ = formulas.compute_elementwise(
        adapter, define_loss(formula), arrays, backend, "float32"
    )
    np.testing.assert_allclose(value, limits, atol=1e-15)


def test_a_huge_finite_logit_is_not_extrapolated(adapter, backend):
    loss = define_loss(lambda x, y: ops.sqrt(abs(x)) + ops.softplus(-x))
    value, gradient = formulas.compute_elementwise(adapter, loss, [[1e30], [0]], backend, "float32")
    np.testing.assert_allclose([value, gradient], [[1e15], [0.5e-15]], 1e-6)


def test_the_textbook_stable_bce_has_the_correct_gradient_at_0(adapter, backend):
    loss = define_loss(
        lambda x, y: ops.clamp(x / 2, min=0) - x / 2 * y + ops.log1p(ops.exp(-abs(x / 2)))
    )
    _, gradient = formulas.compute_elementwise(adapter, loss, [[0, 0], [0, 1]], backend, "float32")
    assert gradient.tolist() == [0.25, -0.25]


def test_it_takes_what_a_builtin_takes(adapter, backend, batch):
    x, y = batch
    weight = adapter.make_tensor(np.linspace(0.5, 2, 5), "float64", DEVICE)
    indices = Indices(adapter.make_tensor(np.array([0, 4, -1, 255, 2, 5]), "int64", DEVICE))
    keywords = {"weight": weight, "ignore_index": 255, "label_smoothing": 0.1, "backend": backend}
    for labels, reduction in ((y, "none"), (indices, "mean"), (indices, "sum")):
        actual = poly1_focal_loss(x, labels, 1.5, epsilon=0, reduction=reduction, **keywords)
        expected = adapter.import_library().sigmoid_focal_loss(
            x, labels, alpha=-1, gamma=1.5, reduction=reduction, **keywords
        )
        assert_same_with_gradients(adapter, actual, expected, x)


def test_tensor_parameters_broadcast_and_get_gradients(adapter, backend, batch):
    @define_loss
    def loss(x, y, matched, iou, gamma):
        return ops.where(matched, iou**gamma, ops.sigmoid(x) ** gamma) * ops.bce_with_logits(x, y)

    x, y = batch
    iou = adapter.make_tensor(np.linspace(0.1, 1, 30).reshape(6, 5), "float64", DEVICE, True)
    gamma = adapter.make_tensor(np.linspace(0.5, 2, 5), "float64", DEVICE, True)
    actual, expected = (
        loss(x, y, y > 0.5, iou, gamma, backend=backend),
        loss.formula(x, y, y > 0.5, iou, gamma).mean(),
    )
    assert_same_with_gradients(adapter, actual, expected, x, iou, gamma)


def test_a_tensor_exponent_of_1_at_a_base_of_0(adapter, backend):
    loss = define_loss(lambda x, y, gamma: (x - y) ** gamma)
    _, gradient = formulas.compute_elementwise(
        adapter, loss, [[0, 0], [0, 0], [1, 2]], backend, "float32"
    )
    assert gradient.tolist() == [1, 0]


def test_a_trace_that_differs_from_the_eager_function_raises(adapter, batch):
    tensor_type = type(batch[0])

    def scale_logits(x, y, alpha):
        return x * (alpha if isinstance(alpha, tensor_type) else 1 - alpha)

    def normalize_by_rows(x, y, reduction="mean"):
        return (x * y).sum() / len(x) if reduction == "mean" else x * y

    with pytest.raises(TypeError, match="different result when traced"):
        define_loss(scale_logits)(*batch, batch[1])
    with pytest.raises(TypeError, match="not the plain mean"):
        define_loss(normalize_by_rows)(*batch)
    assert tuple(define_loss(normalize_by_rows)(*batch, "none").shape) == (6, 5)


def test_a_formula_that_ignores_its_inputs(adapter, backend):
    for formula, expected in ((lambda x, y: 2.0, [2, 2]), (lambda x, y: y == 1, [0, 1])):
        results = formulas.compute_elementwise(
            adapter, define_loss(formula), [[3, 4], [0, 1]], backend, "float32"
        )
        assert np.array(results).tolist() == [expected, [0, 0]]


def test_an_invalid_label_raises_even_if_the_formula_only_compares_it(adapter, backend, batch):
    loss = define_loss(lambda x, y: ops.where(y == 1, x, -x))
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="ignore_index=255"):
            loss(batch[0], batch[1] * 0 + 255, backend=backend)
    else:
        assert math.isnan(loss(batch[0], batch[1] * 0 + 255, backend=backend).item())


def test_a_changing_scalar_compiles_nothing_unless_python_inspects_it(adapter, batch):
    @define_loss
    def loss(x, y, scale, alpha, beta):
        if alpha >= 0:
            x = alpha * x
        return scale * x * (beta if isinstance(beta, float) else 1)

    x, y = batch
    loss(x, y, 0.1, 2.0, 3.0)
    count = len(DEFINITIONS)
    assert loss(x, y, 0.7, 2.0, 3.0).item() == pytest.approx(4.2 * x.mean().item())
    assert len(DEFINITIONS) == count
    assert loss(x, y, 0.7, -1.0, 5.0).item() == pytest.approx(3.5 * x.mean().item())


def test_a_changed_global_or_closure_variable_takes_effect(batch, monkeypatch):
    factor = 1.0
    loss = define_loss(lambda x, y: factor * x / TEMPERATURE)
    before = loss(*batch).item()
    factor = 6.0
    monkeypatch.setitem(globals(), "TEMPERATURE", 2.0)
    assert loss(*batch).item() == pytest.approx(3 * before)


def test_two_losses_may_have_one_name(batch):
    first, second = define_loss(lambda x, y: x), define_loss(lambda x, y: 2 * x)
    assert second(*batch).item() == pytest.approx(2 * first(*batch).item())


def test_in_place_operations_affect_aliases(batch):
    @define_loss
    def loss(x, y):
        value = alias = x + 0
        value *= 2
        value.add_(1)
        return alias

    assert loss(*batch).item() == pytest.approx(2 * batch[0].mean().item() + 1)


@pytest.mark.parametrize(
    "formula, message",
    [
        (lambda x, y: x if x > 0 else y, "ops.where"),
        (lambda x, y: max(x, 0.0), "ops.where"),
        (lambda x, y: (y == 1) and x, "ops.where"),
        (lambda x, y: x[y > 0], "ops.where"),
        (lambda x, y: math.exp(x), "sigmoid_losses.ops"),
        (lambda x, y: x.mean(), "reduces over elements"),
        (lambda x, y: x.max(1), "reduces over elements"),
        (lambda x, y: x / x.shape[0], "shape"),
        (lambda x, y: x.erf(), r"erf\(\) is not supported"),
        (lambda x, y: x * np.ones(5), "cannot capture"),
        (lambda x, y: None, "expected a traced value"),
    ],
)
def test_what_cannot_be_traced_raises(batch, formula, message):
    with pytest.raises(TypeError, match=message):
        define_loss(formula)(*batch)


def test_bad_definitions_and_calls_raise(batch):
    x, y = batch
    with pytest.raises(TypeError, match=r"without \*args"):
        define_loss(lambda x, y, **options: x)
    with pytest.raises(TypeError, match="cannot capture"):
        define_loss(lambda logit, label: y * logit + logit * y)(x, y)
    with pytest.raises(TypeError, match="at most 8"):
        define_loss(lambda x, y, a, b, c, d, e, f, g, h, i: x)(x, y, *[y] * 9)
    with pytest.raises(TypeError, match="unexpected keyword argument 'gama'"):
        poly1_focal_loss(x, y, gama=1)
    with pytest.raises(TypeError, match="multiple values for argument 'gamma'"):
        poly1_focal_loss(x, y, 1, gamma=1)
    with pytest.raises(TypeError, match="expected a Torch or Paddle tensor"):
        poly1_focal_loss(np.zeros(3), np.zeros(3))


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(poly1_focal_loss)) is poly1_focal_loss


@pytest.mark.paddle
@pytest.mark.parametrize("runner", ["paddle"], indirect=True)
@pytest.mark.parametrize("full_graph", [False, True])
def test_paddle_to_static(adapter, batch, full_graph):
    import paddle

    def compute_loss(x, y):
        return 2 * poly1_focal_loss(x + 1, y, gamma=1.7)

    static = paddle.jit.to_static(compute_loss, full_graph=full_graph)
    assert_same_with_gradients(adapter, static(*batch), compute_loss(*batch), batch[0])
