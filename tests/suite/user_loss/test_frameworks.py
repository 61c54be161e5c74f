"""JAX and Keras losses, and the table of differing defaults in docs/ports.md."""

import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from lossbench.errors import UsageError
from lossbench.spec.calls import Call
from lossbench.testing import compare_losses
from lossbench.user_loss.execution import Invocation, LossExecutor
from suite import loss_variants
from suite.helpers import grade_user_loss
from support import run_lossbench, run_python

os.environ.setdefault("KERAS_BACKEND", "jax")

LOGITS = np.array([[2.0, -1.0, 0.5], [-0.25, 1.5, -3.0]])
LABELS = np.array([[1.0, 0.0, 0.0], [1.0, 1.0, 0.0]])
PROBABILITIES = 1 / (1 + np.exp(-LOGITS))
BCE = np.logaddexp(0, LOGITS) - LABELS * LOGITS
FOCAL = abs(LABELS - PROBABILITIES) ** 2 * BCE
ALPHA = 0.75 - 0.5 * LABELS
PADDLE = {"marks": pytest.mark.paddle}

get_executor = cache(LossExecutor)


def evaluate(framework, spec, first, second, **arguments):
    pytest.importorskip(framework)
    invocation = Invocation(Call(arguments=arguments), {"x": first, "y": second}, "float32", "cpu")
    return get_executor(framework, spec).evaluate(invocation).value


@pytest.mark.parametrize(
    "framework, spec, inputs, expected",
    [
        ("torch", "torch.nn:BCEWithLogitsLoss", (LOGITS, LABELS), BCE.mean()),
        pytest.param(
            "paddle", "paddle.nn:BCEWithLogitsLoss", (LOGITS, LABELS), BCE.mean(), **PADDLE
        ),
        pytest.param(
            "paddle",
            "paddle.nn.functional:sigmoid_focal_loss",
            (LOGITS, LABELS),
            (ALPHA * FOCAL).sum(),
            **PADDLE,
        ),
        ("jax", "optax:sigmoid_binary_cross_entropy", (LOGITS, LABELS), BCE),
        ("jax", "optax:sigmoid_focal_loss", (LOGITS, LABELS), FOCAL),
        ("keras", "keras.losses:BinaryCrossentropy", (LABELS, PROBABILITIES), BCE.mean()),
        ("keras", "keras.losses:BinaryFocalCrossentropy", (LABELS, PROBABILITIES), FOCAL.mean()),
        ("keras", "keras.losses:binary_crossentropy", (LABELS, PROBABILITIES), BCE.mean(-1)),
    ],
)
def test_the_default_order_domain_alpha_and_reduction(framework, spec, inputs, expected):
    np.testing.assert_allclose(
        evaluate(framework, spec, *inputs), expected, rtol=1e-4, strict=np.ndim(expected) > 0
    )


@pytest.mark.parametrize(
    "framework, spec, expected",
    [
        ("torch", "torch.nn:BCEWithLogitsLoss", BCE.sum()),
        pytest.param("paddle", "paddle.nn:BCEWithLogitsLoss", BCE.sum(), **PADDLE),
        ("keras", "keras.losses:BinaryCrossentropy", BCE.mean(-1).sum()),
    ],
)
def test_what_sum_adds_up(framework, spec, expected):
    inputs = (LABELS, PROBABILITIES) if framework == "keras" else (LOGITS, LABELS)
    assert evaluate(framework, spec, *inputs, reduction="sum") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "framework, spec, expected",
    [
        ("torch", "torch.nn:BCEWithLogitsLoss", 30),
        pytest.param("paddle", "paddle.nn:BCEWithLogitsLoss", 30, **PADDLE),
        ("jax", "optax:sigmoid_focal_loss", 30),
        ("keras", "keras.losses:BinaryCrossentropy", 30),
        ("keras", "keras.losses:BinaryFocalCrossentropy", -np.log(1e-7)),
    ],
)
def test_the_loss_of_a_positive_at_a_logit_of_minus_30(framework, spec, expected):
    inputs, arguments = (np.full((1, 1), -30.0), np.ones((1, 1))), {}
    if framework == "keras":
        inputs, arguments = inputs[::-1], {"from_logits": True}
    assert evaluate(framework, spec, *inputs, **arguments).item() == pytest.approx(
        expected, rel=1e-4
    )


def test_a_jitted_function_is_localized_against_torch():
    jax, optax, _ = map(pytest.importorskip, ("jax", "optax", "torch"))

    @jax.jit
    def compute_focal(logits, labels):
        return optax.sigmoid_focal_loss(logits, labels, alpha=0.25, gamma=3.0).mean()

    (cause,) = compare_losses(loss_variants.spelled_out, compute_focal, (LOGITS, LABELS)).causes
    assert (cause.new_location.expression, cause.divergence.scalars) == ("3.0", (2, 3))
    assert not jax.config.jax_enable_x64


def test_keras_on_torch_differs_by_its_domain_and_its_clip():
    pytest.importorskip("keras")
    program = """
        import keras, torch.nn.functional as F
        from lossbench.testing import compare_losses
        losses = F.binary_cross_entropy_with_logits, keras.losses.BinaryCrossentropy()
        result = compare_losses(*losses)
        print(result.new_call.labels_first, *(cause.kind for cause in result.causes))
        print(result.causes[1].new_location.expression)
    """
    summary, expression = run_python(program, KERAS_BACKEND="torch").splitlines()
    assert summary.split() == ["True", "probabilities", "clamp"]
    assert "epsilon" in expression


def test_parity_grades_a_jax_loss():
    pytest.importorskip("optax")
    options = {"preset": "quick", "impl_arguments": {"alpha": 0.25}}
    grading = grade_user_loss("optax:sigmoid_focal_loss", "jax", **options)
    assert grading.passes
    assert (grading.analysis.formula.name, grading.analysis.formula.positives) == ("focal", 0.25)


def test_an_unsupported_framework_is_named(tmp_path):
    (path := tmp_path / "loss.py").write_text("import tensorflow as tf\nf = lambda x, y: tf.abs(x)")
    with pytest.raises(UsageError, match="TensorFlow"):
        compare_losses(f"{path}:f", f"{path}:f")


@pytest.mark.paddle
def test_a_missing_framework_is_named_with_its_install_command(tmp_path):
    """Paddle's environment has no JAX."""
    if list(Path(sys.prefix).glob("lib/*/site-packages/jax")):
        pytest.skip("JAX is installed")
    losses = ["optax:sigmoid_focal_loss"] * 2
    assert "-m pip install jax" in run_lossbench("port", *losses, cwd=tmp_path, status=2)
