"""Explain the differences that remain once `corrections` has removed what it can."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import Failure
from ..results.user import Cause, CauseKind, Family
from .batches import Batch, Sampler, SyntheticSampler, select_per_family, with_logits
from .comparison import BatchComparison, LossPair, SideName
from .corrections import HARD_FAMILIES
from .evidence import get_failing_side, make_cause, make_localizer
from .execution import LossFailure, Result
from .formula_fitting import fit_formula
from .localization import Finding
from .proxy import LossProxy
from .traces import locate_non_finite

MAX_EPSILON_GAP = 1e-3  # what an epsilon in a logarithm may change on moderate logits
# The families in which a second difference is sought behind one on ordinary batches.
SEARCHED_FAMILIES = (
    Family.SOFT_LABELS, Family.LARGE_LOGITS, Family.IGNORED_LABELS, Family.INDEPENDENT_INPUTS,
    Family.NO_POSITIVE,
)  # fmt: skip


def _group_by_family(differences: Sequence[BatchComparison]) -> dict[Family, list[BatchComparison]]:
    by_batch = {each.batch: each for each in differences}
    groups = select_per_family(list(by_batch))
    return {family: [by_batch[batch] for batch in batches] for family, batches in groups.items()}


def _explain_failures(pair: LossPair, differences: Sequence[BatchComparison]) -> Iterator[Cause]:
    """Yield a cause for each way in which only one side raises or gives no finite number."""
    groups: dict[tuple[Any, ...], list[BatchComparison]] = {}
    for each in differences:
        side = get_failing_side(each)
        outcome = getattr(each, side)
        location = outcome.location if isinstance(outcome, LossFailure) else None
        groups.setdefault((side, isinstance(outcome, Failure), location), []).append(each)
    for (side, raises, location), group in groups.items():
        families = list(_group_by_family(group).values())
        if raises:
            yield make_cause(
                CauseKind.EXCEPTION,
                pair,
                families[0][0],
                None,
                side=side,
                **{f"{side}_location": location},
            )
            continue
        for members in families:
            first, finding, fields = members[0], None, {}
            if np.isfinite(getattr(first, side).value).all():
                finding = make_localizer(pair, members).locate_gradient(target=side)
            else:
                location = locate_non_finite(pair.sides[side], first.batch, first.dtype)
                fields = {f"{side}_location": location}
            yield make_cause(CauseKind.NOT_FINITE, pair, first, finding, side=side, **fields)


def measure_plateau(proxy: LossProxy, sampler: Sampler, dtype: str) -> float | None:
    """Return the loss at which it stops growing as the positives' logits fall, if it does."""
    batch, totals = sampler.sample_batch(sampler.shapes[-2], seed=0), []
    is_positive = (
        batch.y > 0 if "y" in batch.inputs and batch.y.shape == batch.shape else batch.x < 0
    )
    for logit in (-4, -40, -80):
        logits = np.where(is_positive, float(logit), -0.5)
        outcome = proxy.evaluate(with_logits(sampler, batch, Family.EXTREME_LOGITS, logits), dtype)
        totals.append(float(outcome.value.sum()) if isinstance(outcome, Result) else math.nan)
    is_flat = math.isclose(totals[1], totals[2], rel_tol=1e-4)
    return totals[2] if is_flat and abs(totals[1]) > 1.1 * abs(totals[0]) else None


def _classify_difference(
    pair: LossPair, sampler: Sampler, members: Sequence[BatchComparison]
) -> tuple[CauseKind, Any]:
    """Return the kind of a difference in one family, and the side at fault if that shows."""
    family = members[0].batch.family
    if family is Family.ZERO_LOGIT and all(c.mismatches == {"gradient"} for c in members):
        jumps = [
            name for name, side in pair.sides.items() if side.has_gradient_jump(members[0].batch)
        ]
        return CauseKind.GRADIENT_AT_ZERO, "both" if len(jumps) == 2 else next(iter(jumps), None)
    if family is Family.LARGE_LOGITS:
        old, new = (measure_plateau(side, sampler, pair.dtypes[0]) for side in (pair.old, pair.new))
        if (old is None) != (new is None):
            return CauseKind.CLAMP, "old" if new is None else "new"
        if (
            old is not None
            and new is not None
            and not pair.factor
            and not math.isclose(old, new, rel_tol=1e-3)
        ):
            return CauseKind.CLAMP, "both"
    return CauseKind(family.value), None


def _fit_formulas(pair: LossPair, sampler: Sampler) -> dict[str, Any]:
    if not isinstance(sampler, SyntheticSampler) or sampler.domain != "logits" or pair.factor:
        return {}
    if not sampler.label_domain or sampler.call.rank > 2:
        return {}
    old, new = (fit_formula(side) for side in (pair.old, pair.new))
    return {} if old == new else {"old_formula": old, "new_formula": new}


def _select_values(members: Sequence[BatchComparison]) -> list[BatchComparison]:
    return [each for each in members if "value" in each.mismatches]


def _is_known(finding: Finding, known: Sequence[Finding]) -> bool:
    def get_lines(each: Finding) -> tuple[str, str]:
        return str(each.divergence.old), str(each.divergence.new)

    return get_lines(finding) in map(get_lines, known)


def _explain_family(
    pair: LossPair, sampler: Sampler, members: Sequence[BatchComparison],
    comparisons: Sequence[BatchComparison],
) -> Iterator[Cause]:  # fmt: skip
    """Yield the causes of a difference in one family that ordinary batches do not show."""
    kind, side = _classify_difference(pair, sampler, members)
    family, values = members[0].batch.family, _select_values(members)
    fields: dict[str, Any] = {"side": side}
    if values and family in (Family.IGNORED_LABELS, Family.SOFT_LABELS):
        same_family = [
            c for c in comparisons if c.batch.family is family and c.dtype == values[0].dtype
        ]
        fields["factor"] = pair.fit_factor(same_family)
    if values and family is Family.SOFT_LABELS:
        fields |= _fit_formulas(pair, sampler)
    localizer = make_localizer(pair, values or members)
    findings: Sequence[Finding | None]
    target = side if side != "both" else None
    if values:
        findings = localizer.locate_values(split=False, target=target)
    else:
        findings = [localizer.locate_gradient(target=target)]
    shown = values or members
    if family is Family.LARGE_LOGITS:  # the smallest batch on which the gap is plain to see
        shown = [each for each in shown if each.gap > 0.01] or shown
    yield make_cause(kind, pair, shown[0], next(iter(findings), None), **fields)


def _is_explained_example(comparison: BatchComparison, causes: Sequence[Cause]) -> bool:
    """Whether the user's own batch has the property on which one of `causes` depends."""
    batch: Batch = comparison.batch
    labels = batch.inputs.get("y", np.zeros(1)).astype("float64")
    properties = {
        Family.ZERO_LOGIT: (batch.x == 0).any(),
        Family.LARGE_LOGITS: abs(batch.x).max() > 3 or 0 <= batch.x.min() < 0.05,
        Family.SOFT_LABELS: ((labels > 0) & (labels < 1)).any(),
        Family.IGNORED_LABELS: ((labels < 0) | (labels == 255)).any(),
        Family.INDEPENDENT_INPUTS: True,
        Family.LARGE_BATCH: True,
    }
    return any(
        properties.get(cause.family)
        and (cause.quantity == "value" or "value" not in comparison.mismatches)
        for cause in causes
    )


def _explain_numbers(
    pair: LossPair, sampler: Sampler, differences: Sequence[BatchComparison],
    comparisons: Sequence[BatchComparison],
) -> list[Cause]:  # fmt: skip
    large = [each for each in differences if each.batch.family is Family.LARGE_LOGITS]
    # An epsilon shows slightly everywhere.
    if large and _classify_difference(pair, sampler, large)[0] is CauseKind.CLAMP:
        differences = [c for c in differences if c.gap > MAX_EPSILON_GAP or c in large]
    ordinary = [each for each in differences if each.batch.family is Family.ORDINARY]
    hard = [each for each in differences if each.batch.family in HARD_FAMILIES]
    causes: list[Cause] = []
    if values := _select_values(ordinary):
        localizer, shown = make_localizer(pair, values), _select_values(hard)[0]
        known = list(
            {each.divergence: each for each in localizer.locate_values(split=True)}.values()
        )
        fields = _fit_formulas(pair, sampler)
        if len(known) == 1 and known[0].is_output:
            fields["first_unshared"] = localizer.locate_first_unshared()
        findings: Sequence[Finding | None] = known or (None,)
        for divergent in findings:
            causes.append(make_cause(CauseKind.FORMULA, pair, shown, divergent, **fields))
            fields = {}
        gradient = localizer.locate_gradient(known) if known else None
        if gradient and gradient.divergence.old != gradient.divergence.new:
            by_gradient = shown._replace(mismatches=frozenset({"gradient"}), wrt=shown.wrt or "x")
            causes.append(make_cause(CauseKind.GRADIENT, pair, by_gradient, gradient))
        for family in SEARCHED_FAMILIES if known else ():
            if members := _select_values([c for c in differences if c.batch.family is family]):
                for finding in make_localizer(pair, members).locate_values(split=True, known=known):
                    if not (finding.is_output or _is_known(finding, known)):
                        kind, side = _classify_difference(pair, sampler, members)
                        shown = max(members, key=lambda each: (-each.batch.size, each.gap))
                        causes.append(make_cause(kind, pair, shown, finding, side=side))
                        known.append(finding)
        return causes
    if ordinary:
        gradient = make_localizer(pair, ordinary).locate_gradient()
        causes.append(make_cause(CauseKind.GRADIENT, pair, hard[0], gradient))
        differences = _select_values(differences)
    groups = _group_by_family(differences)
    examples = groups.pop(Family.EXAMPLE, [])
    for members in groups.values():
        causes += _explain_family(pair, sampler, members, comparisons)
    if examples and not _is_explained_example(examples[0], causes):
        causes += _explain_family(pair, sampler, examples, comparisons)
    return causes


def explain_differences(
    pair: LossPair, sampler: Sampler, comparisons: Sequence[BatchComparison]
) -> list[Cause]:
    """Return at least one cause if any of `comparisons` is a significant difference."""
    differences = [each for each in comparisons if each.is_significant]
    numeric = [each for each in differences if each.mismatches <= {"value", "gradient"}]
    shapes = [each for each in differences if "shape" in each.mismatches]
    return [
        *_explain_numbers(pair, sampler, numeric, comparisons),
        *(make_cause(CauseKind.SHAPE, pair, each) for each in shapes[:1]),
        *_explain_failures(pair, [each for each in differences if "failure" in each.mismatches]),
    ]


def explain_side_effects(
    pair: LossPair, comparisons: Sequence[BatchComparison], probe: Batch
) -> list[Cause]:
    """Return what each loss does to its inputs and to the gradient mode."""
    causes = []
    mutations: dict[SideName, tuple[BatchComparison, tuple[str, ...]]] = {}
    for name in pair.sides:
        for comparison in comparisons:
            outcome = getattr(comparison, name)
            if isinstance(outcome, Result) and outcome.modified_inputs:
                mutations.setdefault(name, (comparison, outcome.modified_inputs))
    modified = {
        frozenset(pair.sides[name].call.inputs[key] for key in keys)
        for name, (_, keys) in mutations.items()
    }
    is_shared = len(mutations) == 2 and len(modified) == 1
    for name, (comparison, keys) in list(mutations.items())[: 1 if is_shared else 2]:
        location = pair.sides[name].request("locate_mutation", comparison.batch)
        fields: dict[str, Any] = {
            "side": "both" if is_shared else name,
            f"{name}_location": None if isinstance(location, Failure) else location,
        }
        causes.append(
            make_cause(CauseKind.MUTATION, pair, comparison, modified_inputs=keys, **fields)
        )
    replies = {
        name: side.request("find_grad_mode_leak", probe) for name, side in pair.sides.items()
    }
    leaks = {
        n: reply[1] for n, reply in replies.items() if not isinstance(reply, Failure) and reply[0]
    }
    if leaks:
        fields = {f"{name}_location": location for name, location in leaks.items()}
        side = "both" if len(leaks) == 2 else next(iter(leaks))
        shown = pair.compare(probe, "float32")
        causes.append(make_cause(CauseKind.GRAD_MODE, pair, shown, side=side, **fields))
    return causes


def explain_inference_mode(pair: LossPair, probe: Batch) -> Iterator[Cause]:
    """Yield a cause if, under `no_grad`, only one side raises or changes its value."""
    changes = {}
    for name, side in pair.sides.items():
        tracked, untracked = side.evaluate(probe), side.request("evaluate_without_gradients", probe)
        if isinstance(tracked, Result) and isinstance(untracked, Failure):
            changes[name] = {"message": untracked.reason}
        elif isinstance(tracked, Result) and (
            tracked.value.shape != untracked.value.shape
            or not np.allclose(
                tracked.value, untracked.value, 1e-4, 1e-6 * abs(tracked.value).max(), True
            )
        ):
            changes[name] = {"quantity": "value"}
    if len(changes) == 1:
        ((name, fields),) = changes.items()
        yield make_cause(
            CauseKind.GRAD_MODE, pair, pair.compare(probe, "float32"), None, side=name, **fields
        )
