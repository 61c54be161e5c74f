"""The exact value and derivatives of each known form of a user's loss.

A form that is a multiple of a catalog loss is evaluated by reference.py. `FORMULAS`, on dual
numbers, covers the others: formulas that the catalog lacks, and its losses with a guarded
logarithm or with a clip, second exponent, class weight or detached factor that they do not take.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..spec.arrays import Array
from ..spec.calls import to_representable_labels
from ..spec.cases import Case
from ..spec.catalog import DEFAULT_IGNORE_INDEX, LOSSES
from ..spec.forms import DIVISORS, Form
from ..spec.inputs import Inputs
from . import reference
from .reference import ElementwiseReference, ReferenceValue, multiply_zero_safe, sigmoid


@dataclass(frozen=True)
class Dual:
    """Each scale is the sum of the terms' magnitudes, which is what an error is measured by."""

    value: Any
    scale: Any
    derivative: Any = 0.0
    derivative_scale: Any = 0.0

    @classmethod
    def from_value(cls, value: Any, derivative: Any = 0.0) -> "Dual":
        return cls(value, abs(value), derivative, abs(derivative))

    def get_fields(self) -> tuple[Any, ...]:
        return self.value, self.scale, self.derivative, self.derivative_scale

    def __add__(self, other: "Dual") -> "Dual":
        return Dual(*(a + b for a, b in zip(self.get_fields(), other.get_fields(), strict=True)))

    def __sub__(self, other: "Dual") -> "Dual":
        return self + Dual.from_value(-1.0) * other

    def __mul__(self, other: "Dual") -> "Dual":
        return Dual(
            multiply_zero_safe(self.value, other.value),
            multiply_zero_safe(self.scale, other.scale),
            multiply_zero_safe(self.derivative, other.value)
            + multiply_zero_safe(self.value, other.derivative),
            multiply_zero_safe(self.derivative_scale, other.scale)
            + multiply_zero_safe(self.scale, other.derivative_scale),
        )

    def __pow__(self, exponent: Any) -> "Dual":
        """Of the magnitude. The exponent is a constant."""
        size = abs(self.value)
        rate = np.where(size == 0, 0, exponent * size**exponent / self.value)
        scale_rate = np.where(self.scale == 0, 0, exponent * self.scale**exponent / self.scale)
        derivative_scale = multiply_zero_safe(
            np.maximum(abs(rate), scale_rate), self.derivative_scale
        )
        return Dual(
            size**exponent,
            self.scale**exponent,
            multiply_zero_safe(rate, self.derivative),
            derivative_scale,
        )

    def apply_function(self, value: Any, rate: Any) -> "Dual":
        """A function of this one, given its value and its derivative here."""
        derivative_scale = multiply_zero_safe(abs(rate), self.derivative_scale)
        return Dual(value, abs(value), multiply_zero_safe(rate, self.derivative), derivative_scale)


def where(condition: Any, a: Dual, b: Dual) -> Dual:
    return Dual(
        *(np.where(condition, u, v) for u, v in zip(a.get_fields(), b.get_fields(), strict=True))
    )


ZERO = Dual.from_value(0.0)


class Terms(NamedTuple):
    x: Dual
    y: Dual
    n: Dual  # 1 − y
    p: Dual
    q: Dual
    s: Dual  # max(p − clip, 0)
    P: Dual  # −log p, times pos_weight
    S: Dual  # −log(1 − s)
    a: Dual
    b: Dual
    gamma_pos: float
    gamma_neg: float
    focus: Callable[[Dual], Dual]  # detaches, if the form does

    @property
    def B(self) -> Dual:
        return self.y * self.P + self.n * self.S

    @property
    def balance(self) -> Dual:
        return self.a * self.y + self.b * self.n

    @property
    def positive(self) -> Dual:
        return self.a * self.focus(self.q**self.gamma_pos)

    @property
    def negative(self) -> Dual:
        return self.b * self.focus(self.s**self.gamma_neg)


def _compute_modulator(t: Terms) -> Dual:
    """With two exponents it is that of the asymmetric loss, as its authors' code has it."""
    exponent = t.gamma_pos * t.y.value + t.gamma_neg * t.n.value
    return t.balance * t.focus((t.y * t.q + t.n * t.s) ** exponent)


def _evaluate_exp(t: Terms) -> Dual:
    error = t.B.apply_function(-np.expm1(-t.B.value), np.exp(-t.B.value))
    return t.balance * t.focus(error**t.gamma_neg) * t.B


def _evaluate_mixed(t: Terms) -> Dual:
    """The logarithm of the mixed probability, where the others mix the logarithms."""
    p_t = t.y * t.P.apply_function(np.exp(-t.P.value), -np.exp(-t.P.value))
    p_t += t.n * t.S.apply_function(np.exp(-t.S.value), -np.exp(-t.S.value))
    is_hard = (t.y.value == 0) | (t.y.value == 1)
    return _compute_modulator(t) * where(
        is_hard, t.B, p_t.apply_function(-np.log(p_t.value), -1 / p_t.value)
    )


def _evaluate_signed(t: Terms) -> Dual:
    margin = t.x * (t.n - t.y)
    s = sigmoid(margin.value)
    return t.balance * t.focus(margin.apply_function(s.p, s.p * s.q) ** t.gamma_neg) * t.B


# Where two coincide, the earlier name is the one given.
FORMULAS: dict[str, Callable[[Terms], Dual]] = {
    "split": lambda t: t.y * t.positive * t.P + t.n * t.negative * t.S,
    "focal": lambda t: _compute_modulator(t) * t.B,
    "bce-focal": lambda t: (t.y * t.positive + t.n * t.negative) * t.B,
    "quality-focal": lambda t: t.balance * t.focus((t.y * t.q - t.n * t.p) ** t.gamma_neg) * t.B,
    "varifocal": lambda t: where(t.y.value > 0, t.focus(t.y) * t.positive, t.negative) * t.B,
    "unweighted varifocal": lambda t: where(t.y.value > 0, t.positive, t.negative) * t.B,
    "threshold": lambda t: where(t.y.value >= 0.5, t.positive, t.negative) * t.B,
    "exp": _evaluate_exp,
    "signed": _evaluate_signed,
    "mixed": _evaluate_mixed,
}


def _apply_guard(form: Form, minus_log: Dual) -> Dual:
    if form.epsilon:
        probability = np.exp(-minus_log.value)
        value = -np.logaddexp(-minus_log.value, math.log(form.epsilon))
        return minus_log.apply_function(value, probability / (probability + form.epsilon))
    if form.floor:
        limit = -math.log(form.floor)
        return where(minus_log.value > limit, Dual.from_value(limit), minus_log)
    return minus_log


def _get_class_weights(form: Form, x: Array) -> tuple[Array, Array]:
    """Return each class's weight as a positive, without `pos_weight`, and as a negative."""
    a, b = (np.resize(factors, x.shape[-1]) for factors in form.by_class or (1.0, 1.0))
    return a * form.positives / form.pos_weight, b * form.negatives


def evaluate_catalog_loss(
    form: Form, x: Array, y: Array
) -> tuple[Array, ElementwiseReference | reference.CancellingLoss] | None:
    """Return a factor and the reference loss whose product is `form`, or None if there is none."""
    a, b = (weights.astype(x.dtype) for weights in _get_class_weights(form, x))
    if form.floor or form.epsilon or not (np.minimum(a, b) > 0).all():
        return None
    v, gamma = np.asarray(form.pos_weight, x.dtype), form.gamma_neg
    is_symmetric = form.gamma_pos == gamma and not (form.clip or form.detached)
    match form.name:
        case "split":
            parameters = form.gamma_pos, gamma, form.clip, form.detached
            return b, reference.asymmetric(x, y, v * a / b, *parameters)
        case "focal" if is_symmetric:
            return a + b, reference.focal(x, y, v, a / (a + b), gamma)
        case "bce-focal" if is_symmetric:
            return b, reference.bce_focal(x, y, v, a / b, gamma)
        case "quality-focal" if is_symmetric and (a == b).all():
            return b, reference.quality_focal(x, y, v, gamma)
        case "varifocal" if not (form.gamma_pos or form.clip):
            return a, reference.varifocal(x, y, v, b / a, gamma, form.detached)
    return None


@np.errstate(all="ignore")
def evaluate_elements(form: Form, x: Array, y: Array, by_label: bool = False) -> Dual:
    """Return each element's loss, with its derivative by the logit or by the label."""
    if (catalog_loss := evaluate_catalog_loss(form, x, y)) is None:
        return evaluate_general_form(form, x, y, by_label)
    factor, loss = catalog_loss
    if isinstance(loss, reference.CancellingLoss):
        loss = loss.evaluate_at(loss.a - loss.b)
    derivative = loss.label_gradient if by_label else loss.gradient
    result = Dual(*(factor * field for field in (*loss.value[:2], *derivative[:2])))
    if form.clip or form.name == "quality-focal":
        # A user's error in p − clip or y − p is measured against the operands' magnitudes.
        general = evaluate_general_form(form, x, y, by_label)
        return replace(result, scale=general.scale, derivative_scale=general.derivative_scale)
    return result


def evaluate_general_form(form: Form, x: Array, y: Array, by_label: bool = False) -> Dual:
    """Evaluate `form` on dual numbers, for any combination of its fields."""
    dx, dy = (0.0, 1.0) if by_label else (1.0, 0.0)
    with np.errstate(all="ignore"):
        z = sigmoid(x)
        p, q = Dual.from_value(z.p, dx * z.p * z.q), Dual.from_value(z.q, -dx * z.p * z.q)
        s, S = p, Dual.from_value(z.Q, dx * z.p)
        if form.clip:
            above, rest = z.p > form.clip, z.q + form.clip
            s = where(above, p - Dual.from_value(form.clip), ZERO)
            S = where(above, q.apply_function(-np.log(rest), -1 / rest), ZERO)
        a, b = _get_class_weights(form, x)
        terms = Terms(
            Dual.from_value(x, dx), Dual.from_value(y, dy), Dual.from_value(1 - y, -dy), p, q, s,
            Dual.from_value(form.pos_weight) * _apply_guard(form, Dual.from_value(z.P, -dx * z.q)),
            _apply_guard(form, S),
            Dual.from_value(a), Dual.from_value(b),
            form.gamma_pos, form.gamma_neg,
            lambda factor: Dual(factor.value, factor.scale) if form.detached else factor,
        )  # fmt: skip
        return FORMULAS[form.name](terms)


def compute_scale(case: Case, inputs: Inputs) -> float:
    """The form as a multiple of one whose larger class weight is 1, under the usual reduction."""
    form, call = case.implementation.form, case.implementation.call
    assert form is not None and call is not None
    divisor = form.divisors.get(case.reduction)
    if divisor is None or not inputs.logits.size:
        return _get_max_weight(form)
    by_row = "classes" if LOSSES[case.loss].reduces_rows else "nothing"
    usual = "elements" if case.reduction == "mean" else by_row
    positives = float(to_representable_labels(call, inputs.labels).clip(0).sum()) * math.prod(
        inputs.tiles
    )
    share = DIVISORS[usual](case.shape, positives) / DIVISORS[divisor](case.shape, positives)
    return _get_max_weight(form) * share


def _get_max_weight(form: Form) -> float:
    a, b = form.by_class or ((1.0,), (1.0,))
    return max(form.positives * max(a), form.negatives * max(b))


def evaluate_case(case: Case, inputs: Inputs, extended: bool) -> ElementwiseReference:
    """In the reference's place: scaled so that the case's usual reduction gives the form's own."""
    form, call = case.implementation.form, case.implementation.call
    assert form is not None and call is not None
    real = np.longdouble if extended else np.float64
    x, y = (
        np.asarray(inputs.logits, real),
        np.asarray(to_representable_labels(call, inputs.labels), real),
    )
    kept, factor = y != DEFAULT_IGNORE_INDEX, compute_scale(case, inputs) / _get_max_weight(form)

    def make_reference(value: Array, scale: Array) -> ReferenceValue:
        return ReferenceValue(np.where(kept, factor * value, 0), np.where(kept, factor * scale, 0))

    by_logit, by_label = evaluate_elements(form, x, y), evaluate_elements(form, x, y, by_label=True)
    return ElementwiseReference(
        make_reference(by_logit.value, by_logit.scale),
        make_reference(by_logit.derivative, by_logit.derivative_scale),
        make_reference(by_label.derivative, by_label.derivative_scale),
        evaluate_elements(Form(), x, y).value,
    )
