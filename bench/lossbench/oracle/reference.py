"""The reference losses, in NumPy. They share no code with the library that they grade.

Most losses are M·B: a modulating factor times the cross-entropy. Derivatives are kept as lists of
terms, because an error is measured against the magnitude of the terms and not of their sum, which
may cancel. docs/accuracy.md has the analysis.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..spec.arrays import Array, get_finfo
from ..spec.bounds import CANCELLATION_BOUND
from ..spec.catalog import DEFAULT_IGNORE_INDEX
from ..spec.labels import is_ignored
from ..spec.parameters import Value


class Sigmoid(NamedTuple):
    p: Array  # σ(x)
    q: Array  # σ(−x)
    P: Array  # −log p
    Q: Array  # −log q


class Modulator(NamedTuple):
    value: Array
    by_logit: Sequence[Array] = ()  # the terms of ∂M/∂x
    by_label: Sequence[Array] = ()  # and of ∂M/∂y


class ReferenceValue(NamedTuple):
    value: Array
    scale: Array  # the sum of its terms' magnitudes
    slack: Array = np.zeros(())  # the change that rounding a cancelling difference can cause


class ElementwiseReference(NamedTuple):
    value: ReferenceValue
    gradient: ReferenceValue
    label_gradient: ReferenceValue
    cross_entropy: Array


class CancellingLoss(NamedTuple):
    """A loss as a function of the difference a − b, with its kink where that is 0."""

    a: Array
    b: Array
    evaluate_at: Callable[[Array], ElementwiseReference]


# Takes x, y, pos_weight and the loss's parameters by keyword; returns the unweighted loss.
type Formula = Callable[..., ElementwiseReference | CancellingLoss]


def sigmoid(x: Array) -> Sigmoid:
    return Sigmoid(
        1 / (1 + np.exp(-x)), 1 / (1 + np.exp(x)), np.logaddexp(0, -x), np.logaddexp(0, x)
    )


def multiply_zero_safe(a: Array, b: Array) -> Array:
    """Return a·b, where 0·∞ is 0."""
    return np.where(((a == 0) & np.isinf(b)) | (np.isinf(a) & (b == 0)), 0, a * b)


def power_from_negative_log(minus_log: Array, exponent: float) -> Array:
    """Return p ** exponent, given `minus_log` = −log p."""
    return np.exp(-multiply_zero_safe(np.asarray(exponent, minus_log.dtype), minus_log))


def _sum_terms(terms: Sequence[Array]) -> ReferenceValue:
    return ReferenceValue(np.sum(terms, axis=0), np.sum(np.abs(terms), axis=0))


def _modulate_cross_entropy(s: Sigmoid, y: Array, v: Array, M: Modulator) -> ElementwiseReference:
    B = multiply_zero_safe(v * y, s.P) + multiply_zero_safe(1 - y, s.Q)
    by_logit = [M.value * (1 - y) * s.p, -M.value * v * y * s.q]
    by_label = [multiply_zero_safe(M.value * v, s.P), -multiply_zero_safe(M.value, s.Q)]
    return ElementwiseReference(
        _sum_terms([multiply_zero_safe(M.value, B)]),
        _sum_terms(by_logit + [multiply_zero_safe(term, B) for term in M.by_logit]),
        _sum_terms(by_label + [multiply_zero_safe(term, B) for term in M.by_label]),
        B,
    )


def log_sigmoid(x: Array, y: Array, v: Array) -> ElementwiseReference:
    s = sigmoid(x)
    return ElementwiseReference(_sum_terms([-s.P]), _sum_terms([s.q]), _sum_terms([0 * y]), s.P)


def bce(x: Array, y: Array, v: Array) -> ElementwiseReference:
    return _modulate_cross_entropy(sigmoid(x), y, v, Modulator(np.ones_like(x)))


def focal(x: Array, y: Array, v: Array, alpha: float | Array, gamma: float) -> ElementwiseReference:
    s, one = sigmoid(x), x.dtype.type(1)
    a, b = (one, one) if np.all(alpha == -1) else (one * alpha, one - alpha)
    m = y * s.q + (1 - y) * s.p
    power = m**gamma
    M = (a * y + b * (1 - y)) * power
    by_m = np.where(m == 0, 0, gamma * M / m)
    by_logit = [by_m * s.p * s.q * (1 - y), -by_m * s.p * s.q * y]
    by_label = [a * power, -b * power, by_m * s.q, -by_m * s.p]
    return _modulate_cross_entropy(s, y, v, Modulator(M, by_logit, by_label))


def bce_focal(
    x: Array, y: Array, v: Array, alpha: float | Array, gamma: float
) -> ElementwiseReference:
    s = sigmoid(x)
    positive, negative = (
        alpha * power_from_negative_log(s.Q, gamma),
        power_from_negative_log(s.P, gamma),
    )
    by_logit = [-gamma * y * positive * s.p, gamma * (1 - y) * negative * s.q]
    M = Modulator(y * positive + (1 - y) * negative, by_logit, [positive, -negative])
    return _modulate_cross_entropy(s, y, v, M)


def asymmetric(
    x: Array, y: Array, v: Array,
    gamma_pos: float, gamma_neg: float, clip: float, detach_focus: bool,
) -> CancellingLoss:  # fmt: skip
    s, attached = sigmoid(x), float(not detach_focus)
    modulator = power_from_negative_log(s.Q, gamma_pos)
    positive = multiply_zero_safe(modulator, s.P)
    by_positive = [-modulator * s.q, multiply_zero_safe(-attached * gamma_pos * s.p, positive)]

    def evaluate_at(difference: Array) -> ElementwiseReference:
        if clip == 0:
            power, minus_log = power_from_negative_log(s.P, gamma_neg), s.Q
            log_by_logit, relative_change = s.p, s.q
        else:
            shifted, change = np.maximum(difference, 0), (difference > 0) * s.p * s.q
            power, minus_log = shifted**gamma_neg, np.log1p(shifted / (s.q + clip))
            log_by_logit = change / (s.q + clip)
            relative_change = np.where(shifted == 0, 0, change / shifted)
        negative = multiply_zero_safe(power, minus_log)
        by_negative = [
            power * log_by_logit,
            multiply_zero_safe(attached * gamma_neg * relative_change, negative),
        ]
        return ElementwiseReference(
            _sum_terms([multiply_zero_safe(v * y, positive), multiply_zero_safe(1 - y, negative)]),
            _sum_terms(
                [multiply_zero_safe(v * y, term) for term in by_positive]
                + [multiply_zero_safe(1 - y, term) for term in by_negative]
            ),
            _sum_terms([multiply_zero_safe(v, positive), -negative]),
            multiply_zero_safe(v * y, s.P) + multiply_zero_safe(1 - y, s.Q),
        )

    return CancellingLoss(s.p, np.full_like(x, clip), evaluate_at)


def varifocal(
    x: Array, y: Array, v: Array, alpha: float | Array, gamma: float, detach_focus: bool
) -> ElementwiseReference:
    s = sigmoid(x)
    M = np.where(y > 0, y, alpha * power_from_negative_log(s.P, gamma))
    if detach_focus:
        return _modulate_cross_entropy(s, y, v, Modulator(M))
    by_logit = np.where(y > 0, 0, gamma * M * s.q)
    return _modulate_cross_entropy(s, y, v, Modulator(M, [by_logit], [(y > 0).astype(x.dtype)]))


def quality_focal(x: Array, y: Array, v: Array, gamma: float) -> CancellingLoss:
    s = sigmoid(x)

    def evaluate_at(difference: Array) -> ElementwiseReference:
        M = abs(difference) ** gamma
        by_difference = np.where(difference == 0, 0, gamma * M / difference)
        return _modulate_cross_entropy(
            s, y, v, Modulator(M, [-by_difference * s.p * s.q], [by_difference])
        )

    return CancellingLoss(y * s.q, (1 - y) * s.p, evaluate_at)


def _with_slack(loss: CancellingLoss, eps: float) -> ElementwiseReference:
    """Each quantity is monotonic on either side of the kink, so three points give its range."""
    difference = loss.a - loss.b
    radius = CANCELLATION_BOUND * eps * 2 * np.minimum(abs(loss.a), abs(loss.b))
    near_kink = np.where(abs(difference) < radius, np.finfo(radius.dtype).tiny, difference)
    exact = loss.evaluate_at(difference)
    others = [
        loss.evaluate_at(shifted_difference)
        for shifted_difference in (difference - radius, difference + radius, near_kink)
    ]

    def add_slack(index: int, part: ReferenceValue) -> ReferenceValue:
        deviations = [abs(other[:3][index].value - part.value) for other in others]
        return part._replace(slack=np.fmax.reduce(deviations, initial=0))

    value, gradient, label_gradient = (add_slack(*each) for each in enumerate(exact[:3]))
    return ElementwiseReference(value, gradient, label_gradient, exact.cross_entropy)


FORMULAS: dict[str, Formula] = {
    "log-sigmoid": log_sigmoid,
    "bce": bce,
    "soft-margin": bce,
    "focal": focal,
    "bce-focal": bce_focal,
    "asymmetric": asymmetric,
    "varifocal": varifocal,
    "quality-focal": quality_focal,
}


def evaluate_loss(
    loss: str, x: Array, y: Array, weight: Array, pos_weight: Array,
    parameters: Mapping[str, Value | Array], extended: bool,
    ignore_index: float = DEFAULT_IGNORE_INDEX, label_smoothing: float = 0.0,
) -> ElementwiseReference:  # fmt: skip
    """Return weighted losses and derivatives: in long double if `extended`, otherwise float64."""
    real = np.longdouble if extended else np.float64
    x, y, w, v = np.broadcast_arrays(*(np.asarray(a, real) for a in (x, y, weight, pos_weight)))
    ignored, smoothing = is_ignored(y, ignore_index), real(label_smoothing)
    y = np.where(ignored, 0, y) * (1 - smoothing) + smoothing / 2
    with np.errstate(all="ignore"):
        unweighted = FORMULAS[loss](x, y, v, **parameters)
        if isinstance(unweighted, CancellingLoss):
            unweighted = _with_slack(
                unweighted, float(get_finfo("float64" if extended else "float32").eps)
            )

        def apply_weight(part: ReferenceValue, w: Array = w) -> ReferenceValue:
            parts = (
                multiply_zero_safe(w, part.value),
                multiply_zero_safe(abs(w), part.scale),
                multiply_zero_safe(abs(w), part.slack),
            )
            return ReferenceValue(*(np.where(ignored, 0, each) for each in parts))

        return ElementwiseReference(
            apply_weight(unweighted.value),
            apply_weight(unweighted.gradient),
            apply_weight(unweighted.label_gradient, w * (1 - smoothing)),
            unweighted.cross_entropy,
        )
