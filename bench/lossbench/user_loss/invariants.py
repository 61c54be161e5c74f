"""The properties that any loss must have, whatever its formula."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import Cause, Failure
from ..results.user import Defect, DefectKind, Family, SourceLocation
from ..spec.arrays import Array
from ..spec.catalog import REDUCTIONS
from .batches import Batch, SyntheticSampler, select_per_family
from .call_inference import is_zero_at_labels
from .execution import LossFailure, Result
from .formula_fitting import sample_matrix
from .proxy import LossProxy, Outcome, is_finite
from .reproducers import list_inputs, write_script
from .traces import is_close, locate_non_finite, record_trace

CURVE_LOGITS = np.array([-5, -4, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5], "float64")
_REJECTIONS = ("ValueError", "AssertionError", "NotImplementedError")


class Curve(NamedTuple):
    """The loss as one element's logit goes through `CURVE_LOGITS`."""

    label: float
    batches: list[Batch]
    totals: Array


def make_defect(kind: DefectKind, proxy: LossProxy, batch: Batch, **fields: Any) -> Defect:
    has_script = kind not in (DefectKind.GRAD_MODE, DefectKind.STATE)
    script = write_script({"show": proxy}, batch, proxy.dtype, kind is DefectKind.MUTATION)
    return Defect(
        kind=kind, family=batch.family, shape=batch.shape, dtype=proxy.dtype,
        inputs=list_inputs(proxy, batch), reproducer=script if has_script else None, **fields,
    )  # fmt: skip


def evaluate_batches(proxy: LossProxy, batches: Sequence[Batch]) -> dict[Batch, Outcome]:
    """Evaluate up to the first crash or hang, since each costs a new worker."""
    outcomes: dict[Batch, Outcome] = {}
    for batch in batches:
        outcome = outcomes[batch] = proxy.evaluate(batch)
        if isinstance(outcome, Failure) and outcome.cause is not Cause.EXCEPTION:
            break
    return outcomes


def check_finiteness(proxy: LossProxy, outcomes: Mapping[Batch, Outcome]) -> Iterator[Defect]:
    """Yield, for each family, the smallest batch that raises and the smallest that gives NaN."""
    raising = [batch for batch, outcome in outcomes.items() if isinstance(outcome, Failure)]
    for batch, *_ in select_per_family(raising).values():
        failure = outcomes[batch]
        assert isinstance(failure, Failure)
        location = failure.location if isinstance(failure, LossFailure) else None
        yield make_defect(
            DefectKind.EXCEPTION, proxy, batch, message=failure.reason, location=location
        )
    results = {b: r for b, r in outcomes.items() if isinstance(r, Result) and not is_finite(r)}
    for batch, *_ in select_per_family(list(results)).values():
        result = results[batch]
        is_value = not np.isfinite(result.value).all()
        array = result.value if is_value else result.gradients["x"]
        yield make_defect(
            DefectKind.NOT_FINITE, proxy, batch,
            quantity="value" if is_value else "gradient",
            actual=float(array[~np.isfinite(array)][0]),
            location=locate_non_finite(proxy, batch, proxy.dtype) if is_value else None,
        )  # fmt: skip


def check_side_effects(proxy: LossProxy, outcomes: Mapping[Batch, Outcome]) -> Iterator[Defect]:
    """Yield a defect if the loss writes to an input, and one if it changes the gradient mode."""
    for batch, outcome in outcomes.items():
        if isinstance(outcome, Result) and outcome.modified_inputs:
            location = proxy.request("locate_mutation", batch)
            yield make_defect(
                DefectKind.MUTATION, proxy, batch, modified_inputs=outcome.modified_inputs,
                location=None if isinstance(location, Failure) else location,
            )  # fmt: skip
            break
    reply = proxy.request("find_grad_mode_leak", batch := sample_matrix(proxy))
    if not isinstance(reply, Failure) and reply[0]:
        yield make_defect(DefectKind.GRAD_MODE, proxy, batch, location=reply[1])


def list_reduction_variants(proxy: LossProxy) -> dict[str, LossProxy]:
    """Return the loss under each of the usual reductions that it does not reject."""
    if not isinstance(proxy.argument_values.get("reduction"), str):
        return {}
    variants, batch = {}, sample_matrix(proxy)
    for name in REDUCTIONS:
        outcome = (variant := proxy.with_arguments({"reduction": name})).evaluate(batch)
        if not (isinstance(outcome, Failure) and outcome.exception in _REJECTIONS):
            variants[name] = variant
    return variants


def check_reductions(variants: Mapping[str, LossProxy]) -> Iterator[Defect]:
    """Each `reduction` must do what its name says. A mean may be over rows or over positives."""
    values: dict[str, Array] = {}

    def make_reduction_defect(name: str, acts_as: str | None, **fields: Any) -> Defect:
        batch = sample_matrix(variants[name])
        return make_defect(
            DefectKind.REDUCTION, variants[name], batch, reduction=name, acts_as=acts_as, **fields
        )

    def is_near(name: str, number: float) -> bool:
        return name in values and math.isclose(values[name].item(), number, rel_tol=1e-3)

    for name, variant in variants.items():
        outcome = variant.evaluate(sample_matrix(variant))
        if isinstance(outcome, Failure):
            yield make_reduction_defect(name, None, message=outcome.reason)
        elif (outcome.value.size > 1) != (name == "none"):
            yield make_reduction_defect(name, "scalar" if name == "none" else "none")
        else:
            values[name] = outcome.value
    if "none" in values and np.isfinite(values["none"]).all():
        total, mean = values["none"].sum(), values["none"].mean()
        if "sum" in values and not is_near("sum", total):
            yield make_reduction_defect("sum", "mean" if is_near("sum", mean) else None)
        if is_near("mean", total):
            yield make_reduction_defect("mean", "sum")
    elif "sum" in values and is_near("mean", values["sum"].item()):
        yield make_reduction_defect("sum", "mean")


def make_element_batch(sampler: SyntheticSampler, label: float, logit: float) -> Batch:
    """Return the smallest batch whose first element has `label` and `logit`.

    Any other element is predicted with confidence, so that it adds almost nothing to the loss.
    """
    y = np.zeros(sampler.shapes[0])
    y.flat[0] = label
    if not label and sampler.call.labels == "indices" and not sampler.call.background:
        y.flat[-1] = 1
    x = 24 * y - 12
    x.flat[0] = logit
    return Batch(Family.ORDINARY, {"x": x, "y": y})


def measure_curves(proxy: LossProxy, sampler: SyntheticSampler) -> list[Curve]:
    """Return the curves of a positive and of a negative, or none if the loss raises on them."""
    if not proxy.call.probabilities and is_zero_at_labels(proxy):  # such as a squared error
        proxy = proxy.with_call(probabilities=True)
    curves = []
    for label in (1.0, 0.0):
        batches = [make_element_batch(sampler, label, logit) for logit in CURVE_LOGITS]
        results = [r for r in map(proxy.evaluate, batches) if isinstance(r, Result)]
        if len(results) < len(batches):
            return []
        curves.append(Curve(label, batches, np.array([result.value.sum() for result in results])))
    return curves


def find_decrease(curve: Curve) -> int | None:
    """Return the index of the worst prediction whose loss is below that of a better one."""
    order = np.arange(len(CURVE_LOGITS))[:: -1 if curve.label else 1]  # from best to worst
    totals = curve.totals[order]
    drops = np.maximum.accumulate(totals) - totals
    if not np.isfinite(totals).all() or drops.max() <= 1e-3 * abs(totals).max():
        return None
    return int(order[np.argmax(drops)])


def locate_term(proxy: LossProxy, curve: Curve, index: int) -> SourceLocation | None:
    """Return the first expression whose magnitude is the loss along `curve`: its label's term."""
    middle = len(CURVE_LOGITS) // 2
    better, worse = (record_trace(proxy, curve.batches[n], proxy.dtype) for n in (middle, index))
    if not (better and worse):
        return None
    for site in filter(better.is_float_tensor, [s for s in worse.values if s in better.values]):
        pairs = ((better, curve.totals[middle]), (worse, curve.totals[index]))
        if all(
            is_close(abs(np.sum(trace.values[site][0])), abs(total), 1e-3) for trace, total in pairs
        ):
            return worse.sites[site].location
    return None


def check_clamp(proxy: LossProxy, sampler: SyntheticSampler) -> Defect | None:
    """Return a defect if a positive's loss stops growing at a logit above −30."""

    def evaluate_logit(logit: float) -> float:
        outcome = proxy.evaluate(make_element_batch(sampler, 1, logit))
        return float(outcome.value.sum()) if isinstance(outcome, Result) else math.nan

    plateau = evaluate_logit(-80)
    if not (
        math.isclose(evaluate_logit(-30), plateau, rel_tol=1e-4)
        and abs(plateau) > 1.1 * abs(evaluate_logit(-4))
    ):
        return None
    low, high = -30.0, -4.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (
            (middle, high)
            if math.isclose(evaluate_logit(middle), plateau, rel_tol=1e-4)
            else (low, middle)
        )
    # The clamp is the first operation whose result is the same for two logits beyond it.
    batches = [make_element_batch(sampler, 1, logit) for logit in (-2, -40, -60)]
    near, far, farther = (record_trace(proxy, batch, proxy.dtype) for batch in batches)
    location = None
    if near and far and farther:
        sites = [s for s in far.values if s in near.values and s in farther.values]

        def is_varying(site: int) -> bool:
            return not is_close(far.values[site][0], farther.values[site][0], 1e-4)

        def is_clamp(site: int) -> bool:
            value = np.ravel(far.values[site][0])[:1]
            is_saturated = np.isin(value, (0, 1)).any() or is_close(
                value, near.values[site][0], 1e-4
            )
            return not (is_varying(site) or is_saturated) and any(
                map(is_varying, {*far.get_operands(site)} & {*sites})
            )

        location = next((far.sites[site].location for site in sites if is_clamp(site)), None)
    batch = make_element_batch(sampler, 1, -30)
    batch = Batch(Family.LARGE_LOGITS, batch.inputs)
    return make_defect(
        DefectKind.CLAMP,
        proxy,
        batch,
        logit=round(low, 1),
        label=1.0,
        actual=plateau,
        location=location,
    )
