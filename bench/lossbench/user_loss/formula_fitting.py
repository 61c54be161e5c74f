"""Find which known formula a user's loss has, from its values and gradients on a few batches.

Hard labels give the class weights, the exponents, the clip and the reduction, by least squares.
Soft labels then tell the forms apart, and the gradient tells whether a weight is detached.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from ..oracle.forms import FORMULAS, evaluate_elements
from ..results.user import Family
from ..spec.arrays import Array
from ..spec.calls import to_representable_labels
from ..spec.form_parameters import get_constant_factor, shorten_decimal
from ..spec.forms import DEFAULT_REDUCTION, DIVISORS, Form, compute_divisor
from .batches import Batch, SyntheticSampler, sigmoid
from .execution import Result
from .proxy import LossProxy

PROBE_LOGITS = (-3, -1.75, -0.5, 0.25, 1, 2.5)
EASY_LOGIT, FAR_LOGIT = 8.0, 80.0  # with almost no loss, and far beyond any clamp
COARSE_TOLERANCE = 2e-2  # relative; before an epsilon is taken into account
FIT_TOLERANCES = {"float64": 3e-6, "float32": 3e-5}
# How far a parameter may move to become a short decimal.
DECIMAL_TOLERANCES = {"float64": 3e-7, "float32": 5e-6}
FITTED_FIELDS = ("positives", "negatives", "gamma_pos", "gamma_neg", "clip")


class Probe(NamedTuple):
    batch: Batch
    total: float
    gradient: Array


def sample_matrix(proxy: LossProxy, rows: int = 5, class_count: int = 7) -> Batch:
    """Return an ordinary batch of rows and classes, with every other input neutral."""
    sampler = SyntheticSampler(proxy.call)
    return sampler.sample_batch(sampler.make_shape(rows, class_count), seed=0)


def with_finest_dtype(proxy: LossProxy) -> LossProxy:
    is_precise = proxy.supports_float64(sample_matrix(proxy))
    return replace(proxy, dtype="float64" if is_precise else "float32", wrt=("x",))


def _make_batch(x: Array, y: Array) -> Batch:
    return Batch(Family.ORDINARY, {"x": x, "y": y})


def _run_probes(proxy: LossProxy, batches: Sequence[Batch]) -> list[Probe]:
    outcomes = [(batch, proxy.evaluate(batch)) for batch in batches]
    probes = [
        Probe(b, r.value.sum(), r.gradients["x"]) for b, r in outcomes if isinstance(r, Result)
    ]
    return [probe for probe in probes if math.isfinite(probe.total)]


def _make_two_valued(
    proxy: LossProxy, positive: float, negative: float, rows: int = 3, class_count: int = 7
) -> Batch:
    y = sample_matrix(proxy, rows, class_count).y
    return _make_batch(np.where(y > 0, float(positive), float(negative)), y)


def _list_hard_batches(proxy: LossProxy) -> list[Batch]:
    pairs = [pair for x in PROBE_LOGITS for pair in ((x, -EASY_LOGIT), (EASY_LOGIT, x))]
    batches = [_make_two_valued(proxy, *pair) for pair in pairs]
    batches += [_make_two_valued(proxy, -0.5, 1, *shape) for shape in ((2, 9), (5, 8), (11, 13))]
    dense = np.ones_like(batches[0].y)
    dense[0] = 0
    return [*batches, _make_batch(1 - 1.5 * dense, to_representable_labels(proxy.call, dense))]


def _list_soft_batches(proxy: LossProxy) -> list[Batch]:
    y = sample_matrix(proxy, 3).y
    points = [(x, label) for x in (-1.75, 0.25, 2.5) for label in (0.25, 0.625)]
    return [_make_batch(np.full(y.shape, x), y * label) for x, label in points]


def compute_total(form: Form, batch: Batch) -> float:
    """Return the sum of what a loss of this `form` returns for `batch`."""
    divisor = compute_divisor(form.divisors[DEFAULT_REDUCTION], batch.y)
    return float(evaluate_elements(form, batch.x, batch.y).value.sum()) / divisor


def _get_scales(probes: Sequence[Probe]) -> Array:
    totals = np.array([abs(probe.total) for probe in probes])
    return np.asarray(np.maximum(totals, 1e-2 * np.median(totals)))


def _compute_residuals(form: Form, probes: Sequence[Probe]) -> Array:
    return np.asarray(
        [compute_total(form, p.batch) - p.total for p in probes] / _get_scales(probes)
    )


def _is_fit(form: Form, probes: Sequence[Probe], tolerance: float) -> bool:
    return bool(probes) and bool((abs(_compute_residuals(form, probes)) < tolerance).all())


def _measure_class_weights(proxy: LossProxy) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Return each class's relative weight as a positive and as a negative, if they differ."""
    count = proxy.call.class_count or 0
    if not 2 <= count <= 4096:
        return None
    y = np.eye(count)
    if not (probes := _run_probes(proxy, [_make_batch(1 - 2 * y, y)])):
        return None
    gradient = probes[0].gradient
    a, b = np.diag(gradient), np.diag(np.roll(gradient, 1, axis=0))
    if not (a.any() and b.any()) or all(np.allclose(w, w[0], 1e-5, 0) for w in (a, b)):
        return None
    a, b = (w / w[np.flatnonzero(w)[0]] for w in (a, b))
    return tuple(a.tolist()), tuple(b.tolist())


def _fit_parameters(start: Form, probes: Sequence[Probe]) -> Form:
    """The probes have few distinct elements, so the formula is evaluated at those alone."""
    x = np.unique(np.concatenate([probe.batch.x.ravel() for probe in probes]))
    factors = dict(zip((1, 0), start.by_class or (1.0, 1.0), strict=True))
    shares = np.array(
        [
            [np.sum((b.x == v) * (b.y == y) * np.asarray(factors[y])) for y in (1, 0) for v in x]
            for b, _, _ in probes
        ]
    ) / [[compute_divisor(start.divisors[DEFAULT_REDUCTION], probe.batch.y)] for probe in probes]
    logits, labels = np.tile(x, 2), np.repeat([1.0, 0.0], len(x))
    totals, scales = np.array([probe.total for probe in probes]), _get_scales(probes)

    def solve_weights(shape: Array) -> tuple[Array, Array]:
        """The two weights are linear, given the exponents and the clip."""
        exponents: dict[str, Any] = dict(zip(FITTED_FIELDS[2:], shape.tolist(), strict=True))
        unit = replace(start, positives=1.0, negatives=1.0, by_class=None, **exponents)
        values = evaluate_elements(unit, logits, labels).value
        basis = (shares * values / scales[:, None]).reshape(len(probes), 2, -1).sum(2)
        basis = np.nan_to_num(basis, posinf=0, neginf=0)  # the optimizer may leave the domain
        weights = np.linalg.lstsq(basis, totals / scales)[0]
        return weights, basis @ weights - totals / scales

    def optimize_shape(with_clip: bool) -> tuple[float, list[float]]:
        def complete_shape(free: Array) -> Array:
            return np.append(free[:2].clip(-1, 20), abs(free[2]) if with_clip else 0.0)

        initial = [start.gamma_pos, start.gamma_neg, start.clip or 0.05][: 2 + with_clip]
        fit = least_squares(
            lambda v: solve_weights(complete_shape(v))[1], initial, method="lm", max_nfev=150
        )
        return float(abs(fit.fun).max()), [
            *solve_weights(complete_shape(fit.x))[0],
            *complete_shape(fit.x),
        ]

    residual, values = optimize_shape(with_clip=False)
    if (
        residual > FIT_TOLERANCES["float64"]
        and (clipped := optimize_shape(True))[0] < residual / 10
    ):
        values = clipped[1]
    return replace(start, **dict(zip(FITTED_FIELDS, map(float, values), strict=True)))  # type: ignore[arg-type]


def _round_parameters(form: Form, dtype: str) -> Form:
    tolerance = DECIMAL_TOLERANCES[dtype]
    values: dict[str, Any] = {
        n: shorten_decimal(getattr(form, n), tolerance) for n in FITTED_FIELDS[:2]
    }
    for name in FITTED_FIELDS[2:]:
        value = getattr(form, name)
        values[name] = (
            0.0 if abs(value) < FIT_TOLERANCES[dtype] else shorten_decimal(value, 10 * tolerance)
        )
    return replace(form, **values)


def _list_guarded_forms(proxy: LossProxy, form: Form, probes: Sequence[Probe]) -> Iterator[Form]:
    """Yield `form` with a clamp and with an epsilon, if the loss levels off; then as it is."""
    far = _run_probes(proxy, [_make_two_valued(proxy, -FAR_LOGIT, -FAR_LOGIT)])

    def estimate_level(form: Form) -> float:
        unguarded = compute_total(replace(form, floor=0.0, epsilon=0.0), far[0].batch)
        share = far[0].total / unguarded if unguarded > 0 else 1.0
        return math.exp(-FAR_LOGIT * min(max(share, 0.02), 1))

    if far and form.positives > 0 and math.exp(1 - FAR_LOGIT) < estimate_level(form) < 1e-2:
        edge = _run_probes(
            proxy, [_make_two_valued(proxy, math.log(estimate_level(form)), -FAR_LOGIT)]
        )
        for name in ("floor", "epsilon"):
            guess = form
            for _ in range(3):
                guess = _fit_parameters(replace(guess, **{name: estimate_level(guess)}), probes)  # type: ignore[arg-type]
            guess = _round_parameters(guess, proxy.dtype)
            guess = replace(guess, **{name: shorten_decimal(estimate_level(guess), 2e-5)})  # type: ignore[arg-type]
            if _is_fit(guess, edge, 1e-3):
                yield guess
    yield _round_parameters(form, proxy.dtype)


def _fit_hard_labels(proxy: LossProxy, probes: Sequence[Probe]) -> Form | None:
    found, by_class = [], _measure_class_weights(proxy)
    for name in DIVISORS:
        start = Form(
            gamma_pos=1, gamma_neg=2, by_class=by_class, divisors={DEFAULT_REDUCTION: name}
        )
        if _is_fit(coarse := _fit_parameters(start, probes), probes, COARSE_TOLERANCE):
            candidates = _list_guarded_forms(proxy, coarse, probes)
            found += [f for f in candidates if _is_fit(f, probes, FIT_TOLERANCES[proxy.dtype])][:1]
            if found and get_constant_factor(found[-1]) == 1:
                return found[-1]
    return next((f for f in found if min(f.positives, f.negatives, f.gamma_pos) >= 0), None)


def _fit_pos_weight(form: Form, probes: Sequence[Probe]) -> Form:
    def with_weight(logarithm: Array) -> Form:
        return replace(form, pos_weight=math.exp(np.clip(logarithm[0], -9, 9)))

    def compute_residuals(logarithm: Array) -> Array:
        return np.nan_to_num(
            _compute_residuals(with_weight(logarithm), probes), nan=1, posinf=1, neginf=1
        )

    fits = [least_squares(compute_residuals, [initial], max_nfev=12) for initial in (-1, 2)]
    best = with_weight(min(fits, key=lambda fit: fit.cost).x)
    return replace(best, pos_weight=shorten_decimal(best.pos_weight, 1e-4))


def _fit_soft_labels(proxy: LossProxy, form: Form, hard: Sequence[Probe]) -> Form:
    batches = _list_soft_batches(proxy) if proxy.call.labels == "soft" else []
    soft, tolerance = _run_probes(proxy, batches), FIT_TOLERANCES[proxy.dtype]

    def list_candidates() -> Iterator[Form]:
        yield from (replace(form, name=name) for name in FORMULAS)
        for name in ("focal", "quality-focal", "bce-focal", "exp"):
            yield _fit_pos_weight(replace(form, name=name), soft)

    if soft and len(soft) == len(batches):
        for candidate in list_candidates():
            if _is_fit(candidate, soft, tolerance) and _is_fit(candidate, hard, tolerance):
                return candidate
    is_symmetric = form.gamma_pos == form.gamma_neg and not form.clip
    return replace(form, name="focal" if is_symmetric else "split", soft=False)


@np.errstate(all="ignore")
def fit_formula(proxy: LossProxy) -> Form | None:
    """Return the known formula that the loss computes, or None."""
    proxy = with_finest_dtype(proxy)
    probes = _run_probes(proxy, batches := _list_hard_batches(proxy))
    if len(probes) < len(batches) - 2 or not _get_scales(probes).all():
        return None
    if (form := _fit_hard_labels(proxy, probes)) is None:
        return None
    form = _fit_soft_labels(proxy, form, probes)
    for batch, _, gradient in _run_probes(proxy, [sample_matrix(proxy)]):
        scaled = gradient * compute_divisor(form.divisors[DEFAULT_REDUCTION], batch.y)
        for candidate in (form, replace(form, detached=True)):
            expected = evaluate_elements(candidate, batch.x, batch.y).derivative
            if np.allclose(scaled, expected, 1e-3, 1e-4 * abs(expected).max()):
                return candidate
    return form


@np.errstate(all="ignore")
def applies_sigmoid_twice(proxy: LossProxy) -> bool:
    proxy = with_finest_dtype(proxy)
    batches = _list_hard_batches(proxy)[: 2 * len(PROBE_LOGITS)]
    probes = _run_probes(proxy, batches)
    if len(probes) < len(batches) or not _get_scales(probes).all():
        return False
    probes = [p._replace(batch=p.batch.with_inputs(x=sigmoid(p.batch.x))) for p in probes]
    start = Form(gamma_pos=1, gamma_neg=2, divisors={DEFAULT_REDUCTION: "elements"})
    form = _fit_parameters(start, probes)
    is_plain = math.isclose(form.gamma_pos, form.gamma_neg, abs_tol=1e-2) and not form.clip
    return is_plain and _is_fit(form, probes, FIT_TOLERANCES[proxy.dtype])


def fit_divisor(proxy: LossProxy, form: Form) -> str | None:
    """Return what the sum is divided by, under another reduction than `form` was fitted with."""
    probes = _run_probes(proxy, _list_hard_batches(proxy)[-4:])
    forms = {name: replace(form, divisors={DEFAULT_REDUCTION: name}) for name in DIVISORS}
    return next((name for name, each in forms.items() if _is_fit(each, probes, 1e-4)), None)


@np.errstate(all="ignore")
def fit_nearest_formula(logits: Array, positives: Array, negatives: Array) -> Form | None:
    """Return the focal form that matches most of one element's losses at `logits`.

    `logits` is symmetric about 0 and sorted. A class whose losses are not c·m^γ·(−log(1 − m)), with
    m the probability of the wrong class, takes γ from the other class and c from the logit 0.
    """
    log_miss, entropy = -np.logaddexp(0, -logits), np.logaddexp(0, logits)
    fits = []
    for losses in (positives[::-1], negatives):  # both now grow with `logits`
        logarithms = np.log(losses / entropy)
        gamma = float(np.nanmedian(np.diff(logarithms) / np.diff(log_miss)))
        offsets = logarithms - gamma * log_miss
        matches = int((abs(offsets - np.nanmedian(offsets)) < 1e-3).sum())
        fits.append((gamma if 2 * matches > len(logits) and gamma > -1e-3 else None, losses))
    if not (gammas := [gamma for gamma, _ in fits if gamma is not None]):
        return None
    values = []
    for fitted_gamma, losses in fits:
        exponent = round(gammas[0] if fitted_gamma is None else fitted_gamma, 3) + 0.0
        weight = float(losses[len(logits) // 2]) / (0.5**exponent * math.log(2))
        values.append((shorten_decimal(weight, 1e-3), exponent))
    (a, gamma_pos), (b, gamma_neg) = values
    if not (math.isfinite(a + b) and a and b):
        return None
    name = "focal" if gamma_pos == gamma_neg else "split"
    return Form(
        name,
        abs(a),
        abs(b),
        gamma_pos,
        gamma_neg,
        soft=False,
        divisors={DEFAULT_REDUCTION: "nothing"},
    )
