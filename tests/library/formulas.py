"""Custom loss formulas, and their exact values and gradients in mpmath.

A formula takes the namespace `F` of its functions, so one text runs as a defined loss and exactly.
"""

import functools
import math
import os
import random
from types import SimpleNamespace

import mpmath
import numpy as np

from lossbench.spec.arrays import round_to_dtype
from sigmoid_losses import define_loss, ops

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
# σ(−40)² is still a normal float32, so no operand of a root in a random formula underflows.
LOGITS = [-40, -30, -17, -4.5, -1, -0.01, 0, 0.3, 2, 9, 17, 30, 40]
LABELS = [0, 0.3, 1]


class Exact:
    """A value, its derivative, and the sum of the magnitudes of that derivative's terms."""

    def __init__(self, value, derivative=0, scale=0):
        self.value, self.derivative, self.scale = mpmath.mpf(value), derivative, scale

    def apply_function(self, value, slope):
        return Exact(value, slope * self.derivative, abs(slope) * self.scale)

    def __add__(self, other):
        other = as_exact(other)
        return Exact(
            self.value + other.value, self.derivative + other.derivative, self.scale + other.scale
        )

    def __mul__(self, other):
        other = as_exact(other)
        return self.apply_function(self.value * other.value, other.value) + other.apply_function(
            0, self.value
        )

    def __pow__(self, exponent):
        slope = exponent * self.value ** (exponent - 1) if self.value else 0
        return self.apply_function(self.value**exponent, slope)

    def __neg__(self):
        return self * -1

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __truediv__(self, other):
        return self * as_exact(other) ** -1

    def __rtruediv__(self, other):
        return self**-1 * other

    def __eq__(self, other):
        return self.value == other

    def __gt__(self, other):
        return self.value > other

    __radd__, __rmul__, __hash__ = __add__, __mul__, None


def as_exact(value):
    return value if isinstance(value, Exact) else Exact(value)


EXACT = SimpleNamespace(
    exp=lambda z: z.apply_function(mpmath.exp(z.value), mpmath.exp(z.value)),
    log=lambda z: z.apply_function(mpmath.log(z.value), 1 / z.value),
    log1p=lambda z: EXACT.log(1 + z),
    sqrt=lambda z: z**0.5,
    sigmoid=lambda z: 1 / (1 + EXACT.exp(-z)),
    softplus=lambda z: EXACT.log1p(EXACT.exp(z)),
    logsigmoid=lambda z: -EXACT.softplus(-z),
    bce_with_logits=lambda z, y: y * EXACT.softplus(-z) + (1 - y) * EXACT.softplus(z),
    where=lambda condition, a, b: as_exact(a if condition else b),
    clamp=lambda z, min: z if z > min else Exact(min),
    detach=lambda z: Exact(z.value),
)


def poly1_focal(F, x, y):
    p = F.sigmoid(x)
    one_minus_pt = 1 - (y * p + (1 - y) * (1 - p))
    return one_minus_pt**1.7 * (F.bce_with_logits(x, y) + one_minus_pt)


def gaussian_focal(F, x, y):
    p = F.sigmoid(x)
    return -F.where(y == 1, (1 - p) ** 2 * F.log(p), (1 - y) ** 4 * p**2 * F.log(1 - p))


def matchability_aware(F, x, y):
    return F.where(y > 0, 1.0, F.detach(F.sigmoid(x) ** 1.5)) * F.bce_with_logits(x, y**1.5)


def iou_aware_bce(F, x, y):
    p = F.sigmoid(x)
    target = F.detach(F.clamp(p**0.25 * y**0.75, min=0.01))
    return F.where(y > 0, F.bce_with_logits(x, target), -(p**2) * F.log(1 - p))


def rtdetr_varifocal(F, x, y):
    return F.where(y > 0, y, 0.75 * F.detach(F.sigmoid(x)) ** 2) * F.bce_with_logits(x, y)


def exponential_focal(F, x, y):
    entropy = F.bce_with_logits(x, y)
    return (1 - F.exp(-entropy)) ** 2 * entropy


def handwritten_bce(F, x, y):
    p = 1 / (1 + F.exp(-x))
    return -y * F.log(p) - (1 - y) * F.log1p(-p)


PUBLISHED_FORMULAS = [
    poly1_focal, gaussian_focal, matchability_aware, iou_aware_bce, rtdetr_varifocal,
    exponential_focal, handwritten_bce,
]  # fmt: skip


def generate_formula(seed):
    """Return a random, naively written formula. Its terms are positive, so none cancels."""

    def compute_loss(F, x, y):
        rng = random.Random(seed)

        def generate_term(depth):
            z = rng.choice([x, -x, 0.5 * x, 0.25 * -x])
            p = F.sigmoid(z)
            if depth == 0:
                return rng.choice([
                    p, 1 - p, -F.log(p), -F.log(1 - p), F.softplus(z), F.log(1 + F.exp(z)),
                    F.bce_with_logits(z, y), 1 - (y * p + (1 - y) * (1 - p)), y + 0.5,
                ])  # fmt: skip
            a, b = generate_term(depth - 1), generate_term(depth - 1)
            return rng.choice([
                a + b, a * b, a / (1 + b), F.sqrt(a) * b, a ** rng.choice([0.3, 1.5, 2]) + b,
                F.log1p(a) * b, (1 - F.exp(-a)) * b, F.where(y > 0.5, a, b), F.detach(a) * b,
            ])  # fmt: skip

        return generate_term(2) * (1 + F.sigmoid(x))

    return compute_loss


def define_formula(formula):
    return define_loss(functools.partial(formula, ops))


def compute_elementwise(adapter, loss, arrays, backend, dtype):
    """Return the unreduced value of `loss`, and its gradient for the first of `arrays`."""
    x, *others = (
        adapter.make_tensor(np.array(a), dtype, DEVICE, i == 0) for i, a in enumerate(arrays)
    )
    value = loss(x, *others, reduction="none", backend=backend)
    grad_output = adapter.make_tensor(np.ones(np.shape(arrays[0])), dtype, DEVICE)
    return [
        adapter.to_output(each).values
        for each in (value, *adapter.compute_gradients(value, [x], grad_output))
    ]


def check_formula(adapter, formula, backend, dtype):
    """The bound is that of a built-in loss with γ = 3, plus that of a fractional power of eˣ."""
    x, y = (round_to_dtype(each.ravel(), dtype) for each in np.meshgrid(LOGITS, LABELS))
    values, gradients = compute_elementwise(
        adapter, define_formula(formula), [x, y], backend, dtype
    )
    limits = np.finfo(dtype)
    with mpmath.workdps(150):
        for logit, label, value, gradient in zip(x, y, values, gradients, strict=True):
            exact = formula(EXACT, Exact(float(logit), 1, 1), Exact(float(label)))
            bound = (32 + 4 * abs(float(logit))) * float(limits.eps)
            absolute = math.sqrt(limits.tiny) * 1e-10  # a root or a quotient of what underflowed
            if formula is iou_aware_bce and label:
                # Its 1 − target is not rewritten. The target's rounding multiplies −log σ(−x).
                absolute += 8 * float(limits.eps) * float(np.logaddexp(0, logit))
            assert abs(float(value) - exact.value) <= bound * abs(exact.value) + absolute, (
                logit,
                label,
            )
            assert abs(float(gradient) - exact.derivative) <= bound * exact.scale + absolute, (
                logit,
                label,
            )


# Each function in `ops` and in NumPy, and its derivative.
FUNCTIONS = {
    "exp": (ops.exp, np.exp, np.exp),
    "expm1": (ops.expm1, np.expm1, np.exp),
    "log": (ops.log, np.log, np.reciprocal),
    "log1p": (ops.log1p, np.log1p, lambda x: 1 / (1 + x)),
    "sqrt": (ops.sqrt, np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "tanh": (ops.tanh, np.tanh, lambda x: np.cosh(x) ** -2),
    "reciprocal": (lambda x: 1 / x, np.reciprocal, lambda x: -(x**-2)),
    "odd power": (lambda x: x**301, lambda x: x**301, None),
    "fractional power": (lambda x: x**-0.375, lambda x: x**-0.375, None),
    "power of two": (lambda x: 2**x, np.exp2, None),
    "maximum": (lambda x: ops.maximum(2 * x, 3.0), lambda x: np.maximum(2 * x, 3), None),
    "clamp": (lambda x: ops.clamp(x, -2, 3), lambda x: np.clip(x, -2, 3), None),
}


def check_function(adapter, name, backend, dtype):
    """Check one function on its whole domain, and on the NaN and the negatives outside it."""
    function, reference, derivative = FUNCTIONS[name]
    magnitudes = [
        1e-30,
        1e-9,
        0.01,
        0.34,
        0.35,
        0.7,
        0.999,
        1,
        1.001,
        1.2,
        5,
        80,
        88.5,
        700,
        1e10,
        1e30,
    ]
    x = round_to_dtype(np.array([*magnitudes, *np.negative(magnitudes), math.nan]), dtype)
    loss = define_loss(lambda x, y: function(x))
    value, gradient = compute_elementwise(adapter, loss, [x, np.zeros(len(x))], backend, dtype)
    limits, exact_x = np.finfo(dtype), x.astype("longdouble")
    with np.errstate(all="ignore"):
        expected = reference(exact_x)
        bound = 8  # in eps
        if name == "expm1":  # just past its series, subtracting 1 magnifies exp's error 3.4 times
            bound = 16
        elif "power" in name:
            # exp(exponent·log base) magnifies the logarithm's relative and absolute errors.
            exponent = {"odd power": 301, "fractional power": 0.375}.get(name, abs(exact_x))
            bound += 2 * np.nan_to_num(abs(np.log(abs(expected))), posinf=0) + 2 * exponent
        tolerance = bound * limits.eps * abs(expected) + limits.tiny
        is_close = (abs(value - expected) <= tolerance) | (value == expected.astype(dtype))
        assert (is_close | (np.isnan(value) & np.isnan(expected))).all(), (
            x[~is_close],
            value[~is_close],
        )
        if derivative is not None:
            is_finite = np.isfinite(expected.astype(dtype))
            expected_gradient = derivative(exact_x).astype(dtype)[is_finite]
            np.testing.assert_allclose(
                gradient[is_finite], expected_gradient, 16 * limits.eps, 4 * limits.tiny
            )
