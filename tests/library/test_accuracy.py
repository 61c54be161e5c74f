"""The error bounds, in both frameworks and on both back ends."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import support
from lossbench.spec.arrays import get_numpy_dtype
from lossbench.spec.catalog import DTYPES, LOSSES, REDUCTIONS
from lossbench.spec.inputs import FAMILIES
from support import assert_in_bounds, make_case

FOCAL = [name for name, loss in LOSSES.items() if loss.parameters]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_family_of_inputs_is_inside_the_bounds(runner, backend, loss, dtype):
    for family in FAMILIES:
        for reduction in ("none", "mean"):
            axes = {"dtype": dtype, "family": family, "reduction": reduction, "upstream": "uneven"}
            assert_in_bounds(runner, make_case(runner, backend, loss, **axes))


@pytest.mark.parametrize("loss", ["log-sigmoid", "bce", *FOCAL])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_all_65536_half_precision_logits(runner, backend, loss, dtype):
    with np.errstate(invalid="ignore"):
        logits = np.arange(2**16, dtype="uint16").view(get_numpy_dtype(dtype)).astype("float64")
    case = make_case(runner, backend, loss, dtype=dtype, reduction="none", shape=(3, 2**16))
    assert_in_bounds(runner, case, support.make_inputs(case, logits, np.array([[0], [1], [0.3]])))


@pytest.mark.parametrize("loss", FOCAL)
@pytest.mark.parametrize("gamma", [0.0, 0.01, 0.5, 1.0, 1.7, 5.0, 300.0])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_gamma(runner, backend, loss, gamma, dtype):
    for family in ("mixup", "saturated", "sweep", "non-finite"):
        axes = {"gamma": gamma, "dtype": dtype, "family": family, "weights": "positive"}
        assert_in_bounds(runner, make_case(runner, backend, loss, reduction="none", **axes))


@pytest.mark.parametrize("loss", FOCAL)
@pytest.mark.parametrize("alpha", [0.0, 1.0, 1 - 1e-9])
def test_soft_labels_on_saturated_logits_at_the_ends_of_alpha(runner, backend, loss, alpha):
    case = make_case(runner, backend, loss, reduction="none", alpha=alpha, shape=(5, 2400))
    labels = np.array([[0], [1e-3], [0.5], [0.999], [1]])
    assert_in_bounds(runner, case, support.make_inputs(case, np.arange(-120, 120, 0.1), labels))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_long_reduction_does_not_drift(runner, backend, dtype, reduction):
    axes = {"dtype": dtype, "reduction": reduction, "direction": "forward"}
    case = make_case(runner, backend, "soft-margin", shape=(1, 10**6 + 1), **axes)
    value = runner.run_case(case, support.make_inputs(case, 1.0, 0.0))["value"].values
    assert value == pytest.approx(1.3132616875182228, rel=16 * float(np.finfo(dtype).eps), abs=0)


@st.composite
def sample_calls(draw):
    sizes = st.sampled_from([1, 2, 3, 7, 33, 64, 130])
    shape = (*draw(st.lists(sizes, max_size=2)), draw(sizes | st.sampled_from([2048, 2049, 4100])))
    if np.prod(shape) > 300_000:
        shape = shape[1:]

    def sample_weight_shape():
        kept = [size if draw(st.booleans()) else 1 for size in shape]
        return draw(st.sampled_from([None, tuple(kept[draw(st.integers(0, len(shape))) :])]))

    return {
        "loss": draw(st.sampled_from(["bce", "soft-margin", *FOCAL])),
        "shape": shape,
        "dtype": draw(st.sampled_from(DTYPES)),
        "label_dtype": draw(st.sampled_from([None, "bool", "uint8", "int64", "float32"])),
        "reduction": draw(st.sampled_from(REDUCTIONS)),
        "family": draw(st.sampled_from(["ordinary", "strided"])),
        "direction": draw(st.sampled_from(["forward", "backward"])),
    }, (sample_weight_shape(), sample_weight_shape())


@settings(
    max_examples=150, derandomize=True, deadline=None, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
@given(sample_calls())
def test_any_shape_stride_dtype_and_weight(runner, backend, call):
    axes, weight_shapes = call
    case, rng = make_case(runner, backend, **axes), np.random.default_rng(0)
    weights = [None if s is None else rng.uniform(0.1, 2, s) for s in weight_shapes]
    upstream = rng.uniform(-2, 2, support.get_output_shape(case, case.shape))
    logits, labels = rng.normal(0, 3, case.shape), rng.random(case.shape) < 0.4
    assert_in_bounds(runner, case, support.make_inputs(case, logits, labels, *weights, upstream))


@pytest.mark.parametrize("loss", ["bce", *FOCAL])
def test_gradients_to_labels_and_weights(runner, backend, loss):
    for weights in ("class", "row", "element"):
        axes = {"family": "mixup", "direction": "weights", "weights": weights, "ignored": "255"}
        assert_in_bounds(runner, make_case(runner, backend, loss, **axes))
    axes = {"family": "mixup", "direction": "labels", "reduction": "none", "weights": "positive"}
    for dtype in ("float32", "float64"):
        assert_in_bounds(runner, make_case(runner, backend, loss, dtype=dtype, **axes))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "loss, parameters",
    [
        ("asymmetric", {"gamma_pos": 0.5, "gamma_neg": 2.0, "clip": 0.0}),
        ("asymmetric", {"gamma_pos": 2.0, "gamma_neg": 0.7, "clip": 0.2}),
        ("asymmetric", {"gamma_pos": 0.0, "gamma_neg": 0.0, "clip": 1e-6}),
        ("asymmetric", {"gamma_pos": 1.3, "gamma_neg": 2.5, "detach_focus": True}),
        ("varifocal", {"gamma": 1.5, "detach_focus": True}),
    ],
)
def test_each_exponent_is_honoured(runner, backend, loss, parameters, dtype):
    for family in ("mixup", "saturated", "sweep", "non-finite"):
        axes = {"dtype": dtype, "family": family, "reduction": "none", **parameters}
        assert_in_bounds(runner, make_case(runner, backend, loss, **axes))
