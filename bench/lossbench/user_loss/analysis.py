"""Analyze one loss before it is graded: its invariants, its formula and its reductions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..oracle.forms import evaluate_elements
from ..results.user import Analysis, Defect, DefectKind, Family
from ..spec import form_parameters
from ..spec.calls import Call
from ..spec.catalog import LOSSES, REDUCTIONS
from ..spec.forms import DEFAULT_REDUCTION, Form, compute_divisor
from ..spec.options import Options
from ..spec.parameters import Parameters
from . import invariants
from .batches import DEFAULT_SHAPE, Batch, SyntheticSampler, generate_batches, select_per_family
from .call_inference import find_min_class_count, swap_inputs
from .corrections import HARD_FAMILIES
from .execution import Result
from .formula_fitting import (
    applies_sigmoid_twice,
    compute_total,
    fit_divisor,
    fit_formula,
    fit_nearest_formula,
    sample_matrix,
)
from .invariants import CURVE_LOGITS, Curve, make_defect
from .proxy import LossProxy, Outcome, is_finite
from .reproducers import summarize_call

# For each --loss: its class on hard labels, and the forms that go by its name, its own first.
NAMED_FORMS = {
    "bce": ("plain", ("split",)),
    "soft-margin": ("plain", ("split",)),
    "focal": ("symmetric", ("focal",)),
    "bce-focal": ("symmetric", ("bce-focal",)),
    "quality-focal": ("symmetric", ("quality-focal",)),
    "asymmetric": ("asymmetric", ("split", "focal", "mixed")),
    "varifocal": ("asymmetric", ("varifocal",)),
}
_SKIPPED_FAMILIES = (Family.EXTREME_LOGITS, Family.THREE_AXES)


class GradingPlan(NamedTuple):
    """How `parity`, `bench` and `train` call the loss, and what they grade it against."""

    call: Call
    form: Form | None  # None: the catalog's formula of `loss`
    loss: str | None  # None: there is nothing to grade it against
    parameters: Parameters
    reductions: tuple[str, ...]


def _classify_form(form: Form) -> str:
    if form.gamma_pos != form.gamma_neg or form.clip:
        return "asymmetric"
    return "symmetric" if form.gamma_neg else "plain"


def _is_intended_clamp(proxy: LossProxy, form: Form | None) -> bool:
    """Whether the level of the form's clamp or epsilon is an argument of the loss."""
    numbers = [value for value in proxy.argument_values.values() if isinstance(value, float)]
    level = form.floor + form.epsilon if form else 0
    return bool(level) and any(math.isclose(number, level, rel_tol=1e-2) for number in numbers)


def _match_requested_loss(
    loss: str, form: Form, proxy: LossProxy, stated: Parameters
) -> Form | None:
    """Return `loss` with the conventions of `form`, if `form` can be read as that loss."""
    form_class, names = NAMED_FORMS[loss]
    declared = LOSSES[loss].parameters
    is_stated = any(p.is_exponent and p.name in stated for p in declared)
    if _classify_form(form) != form_class and not is_stated:
        return None
    if loss == "varifocal" and (form.gamma_pos or form.clip):
        return None
    is_intended = _is_intended_clamp(proxy, form)
    matched = replace(
        form,
        name=form.name if form.name in names else names[0],
        soft=proxy.call.labels == "soft",
        detached=form.detached and any(p.name == "detach_focus" for p in declared),
        floor=form.floor * is_intended,
        epsilon=form.epsilon * is_intended,
    )
    found = form_parameters.get_parameters(matched, loss) | {"detach_focus": matched.detached}
    names_stated = [p.name for p in declared if p.name in stated]
    agrees = all(math.isclose(found[name], stated[name], abs_tol=1e-6) for name in names_stated)
    return matched if agrees else None


def _find_ineffective_arguments(proxy: LossProxy, form: Form) -> dict[str, tuple[float, float]]:
    values = proxy.argument_values
    return {
        name: (float(values[name]), fitted)
        for name, fitted in form_parameters.get_parameters(form).items()
        if isinstance(values.get(name), int | float)
        and values[name] >= 0
        and not math.isclose(values[name], fitted)
    }


def _check_own_formula(
    proxy: LossProxy, form: Form, outcomes: Mapping[Batch, Outcome]
) -> Iterator[Defect]:
    """Grading uses mixed batches of one size. This checks small ones, and those of one label."""
    slack, departures = 1e-5 * (form.positives + form.negatives), {}
    for batch, result in outcomes.items():
        if batch.family in HARD_FAMILIES and isinstance(result, Result) and is_finite(result):
            pairs = {"value": (float(result.value.sum()), compute_total(form, batch))}
            if proxy.call.probabilities:  # grading, which checks gradients, takes logits only
                divisor = compute_divisor(form.divisors[DEFAULT_REDUCTION], batch.y)
                expected = evaluate_elements(form, batch.x, batch.y).derivative / divisor
                index = np.argmax(abs(result.gradients["x"] - expected))
                pairs["gradient"] = result.gradients["x"].flat[index], expected.flat[index]
            for quantity, pair in reversed(pairs.items()):
                if not math.isclose(*pair, rel_tol=1e-3, abs_tol=slack):
                    departures[batch] = {
                        "quantity": quantity,
                        "actual": pair[0],
                        "expected": pair[1],
                    }
    for batch, *_ in select_per_family(list(departures)).values():
        yield make_defect(DefectKind.DEPARTURE, proxy, batch, **departures[batch])


def _describe_curve_point(
    kind: DefectKind, proxy: LossProxy, curve: Curve, index: int, form: Form | None
) -> Defect:
    batch = curve.batches[index]
    return make_defect(
        kind, proxy, batch, quantity="value", label=curve.label, logit=float(CURVE_LOGITS[index]),
        actual=float(curve.totals[index]), expected=compute_total(form, batch) if form else None,
        location=invariants.locate_term(proxy, curve, index),
    )  # fmt: skip


def _find_departure(proxy: LossProxy, curves: Sequence[Curve], nearest: Form) -> Defect | None:
    """Return the element at which the loss is farthest from `nearest`."""
    gaps = [
        (abs(total - expected), curve, index)
        for curve in curves
        for index, (batch, total) in enumerate(zip(curve.batches, curve.totals, strict=True))
        if not math.isclose(
            total, expected := compute_total(nearest, batch), rel_tol=1e-3, abs_tol=1e-4
        )
    ]
    if not gaps:
        return None
    _, curve, index = max(gaps, key=lambda gap: gap[0])
    return _describe_curve_point(DefectKind.DEPARTURE, proxy, curve, index, nearest)


def _plan_grading(
    proxy: LossProxy, form: Form | None, variants: Mapping[str, LossProxy],
    defects: Sequence[Defect], options: Options,
) -> GradingPlan:  # fmt: skip
    requested = options.losses[0] if options.losses else None
    if proxy.argument_values.get("reduction") not in REDUCTIONS:  # such as "batchmean"
        variants = {}
    divisors = {name: fit_divisor(each, form) if form else None for name, each in variants.items()}
    if not variants:
        divisor = form.divisors[DEFAULT_REDUCTION] if form else None
        scalar_name = "sum" if divisor == "nothing" else "mean"
        divisors = {"none" if _count_outputs(proxy) > 1 else scalar_name: divisor}
        if len(options.reductions) == 1 and "none" not in {*divisors, *options.reductions}:
            divisors = {options.reductions[0]: None}  # the user has said which it is meant to be
    divisors = {n: d for n, d in divisors.items() if n not in {each.reduction for each in defects}}
    loss = requested or (form_parameters.get_catalog_loss(form) if form else None)
    if requested and form:
        form = _match_requested_loss(requested, form, proxy, options.parameters)
    call = replace(proxy.call, any_reduction=bool(variants))
    if "none" in divisors and not is_elementwise(variants.get("none", proxy)):  # a value a row
        if requested == "soft-margin" or (loss, requested, divisors["none"]) == (
            "bce",
            None,
            "classes",
        ):
            loss = "soft-margin"
        elif len(divisors) > 1:
            del divisors["none"]
        else:
            call = replace(call, output_reduction="sum", any_reduction=False)
            divisors = {"sum": divisors["none"]}
    parameters = options.parameters
    if form and loss:
        values = form_parameters.get_parameters(form, loss) | {"detach_focus": form.detached}
        declared = LOSSES[loss].parameters
        parameters = Parameters(
            {p.name: values[p.name] for p in declared if p.accepts(values[p.name])}
        )
        form = replace(form, divisors={name: each for name, each in divisors.items() if each})
    return GradingPlan(call, form, loss, parameters, tuple(divisors))


def _count_outputs(proxy: LossProxy) -> int:
    outcome = proxy.evaluate(sample_matrix(proxy))
    return outcome.value.size if isinstance(outcome, Result) else 0


def is_elementwise(proxy: LossProxy) -> bool:
    return _count_outputs(proxy) == sample_matrix(proxy).size


@np.errstate(all="ignore")
def analyze_loss(proxy: LossProxy, options: Options) -> tuple[Analysis, GradingPlan]:
    requested = options.losses[0] if options.losses else None
    if requested and not LOSSES[requested].has_labels:
        analysis = Analysis(call_summary=summarize_call(proxy), strict=options.strict)
        return analysis, GradingPlan(proxy.call, None, requested, options.parameters, ("none",))
    has_labels = "y" in proxy.call.inputs.values()
    form = fit_formula(proxy) if has_labels else None
    if has_labels and form is None and (swapped_form := fit_formula(swap_inputs(proxy))):
        proxy, form = swap_inputs(proxy), swapped_form
    sampler = SyntheticSampler(
        replace(proxy.call, rank=2),
        find_min_class_count(proxy),
        (DEFAULT_SHAPE[0], proxy.call.class_count or DEFAULT_SHAPE[1]),
        domain="other" if "x2" in proxy.call.inputs.values() else "logits",
        rounds_probabilities=proxy.call.probabilities,
    )
    batches = [
        b for b in generate_batches(sampler, options.seed) if b.family not in _SKIPPED_FAMILIES
    ]
    outcomes = invariants.evaluate_batches(proxy, batches)
    variants = (
        {} if "reduction" in options.impl_arguments else invariants.list_reduction_variants(proxy)
    )
    variants = {n: each for n, each in variants.items() if n in (options.reductions or variants)}
    defects = [
        *invariants.check_finiteness(proxy, outcomes),
        *invariants.check_side_effects(proxy, outcomes),
        *(_check_own_formula(proxy, form, outcomes) if form else ()),
        *(invariants.check_reductions(variants) if has_labels else ()),
    ]
    observations, nearest = [], None
    probe = sampler.sample_batch(sampler.shapes[-2], options.seed)
    if not proxy.is_deterministic(probe, batches[0]):
        observations.append(make_defect(DefectKind.STATE, proxy, probe))
    elif has_labels:
        curves = invariants.measure_curves(proxy, sampler)
        if form is None and curves:
            nearest = fit_nearest_formula(CURVE_LOGITS, *(curve.totals for curve in curves))
        decreases = [
            _describe_curve_point(DefectKind.NOT_MONOTONIC, proxy, curve, index, form or nearest)
            for curve in curves
            if (index := invariants.find_decrease(curve)) is not None
        ]
        # A known formula is what it is: BCE focal, for one, weights by the correct class.
        defects += [] if form else decreases
        if nearest and not decreases:
            observations += filter(None, [_find_departure(proxy, curves, nearest)])
        if form is None and applies_sigmoid_twice(proxy):
            defects.append(make_defect(DefectKind.DOUBLE_SIGMOID, proxy, probe))
        elif clamp := invariants.check_clamp(proxy, sampler):
            is_defect = requested and not _is_intended_clamp(proxy, form)
            (defects if is_defect else observations).append(clamp)
    plan = _plan_grading(proxy, form, variants, defects, options)
    analysis = Analysis(
        call_summary=summarize_call(proxy),
        defects=tuple(defects),
        observations=tuple(observations),
        formula=form,
        nearest_formula=nearest,
        is_elementwise=is_elementwise(proxy),
        is_requested_loss=not (requested and form and plan.form is None),
        other_reductions=tuple(n for n in variants if n != proxy.argument_values.get("reduction")),
        ineffective_arguments=_find_ineffective_arguments(proxy, form) if form else {},
        strict=options.strict,
    )
    return analysis, plan
