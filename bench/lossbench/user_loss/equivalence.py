"""Run every check on a pair of losses, and assemble the verdict."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import Failure, UsageError
from ..results.records import Record
from ..results.user import (
    Cause,
    CauseKind,
    Comparison,
    ComparisonRecord,
    Family,
    PortRecord,
    Untested,
    UntestedKind,
    Verdict,
)
from ..spec.bounds import PAIR_TOLERANCES
from ..spec.cases import Case
from ..spec.implementations import Implementation, Kind
from .batches import Batch, Sampler, generate_batches
from .causes import explain_differences, explain_inference_mode, explain_side_effects
from .comparison import BatchComparison, LossPair, compute_relative_gap
from .corrections import EXPERIMENTS, select_ordinary
from .evidence import make_cause
from .examples import ExampleSampler
from .optional_arguments import exercise_arguments, find_ignore_values
from .proxy import is_finite
from .reproducers import summarize_call

MIN_REPORTED_ROUNDING = 0.01


class PairResult(NamedTuple):
    comparison: Comparison
    batch_comparisons: Sequence[BatchComparison]  # before any correction


def _list_observations(pair: LossPair, comparisons: Sequence[BatchComparison]) -> Iterator[Cause]:
    """Yield what is worth knowing about two losses, but does not make them different."""
    in_range = [each for each in comparisons if each.batch.family is not Family.EXTREME_LOGITS]
    shared = [c for c in in_range if not (is_finite(c.old) or is_finite(c.new) or c.mismatches)]
    for each in list({c.batch.family: c for c in reversed(shared)}.values())[::-1][:3]:
        raises = isinstance(each.old, Failure) or isinstance(each.new, Failure)
        if each.batch.family is not Family.THREE_AXES:
            yield make_cause(
                CauseKind.EXCEPTION if raises else CauseKind.NOT_FINITE, pair, each, side="both"
            )
    for each in [c for c in comparisons if c.batch.family is Family.ZERO_LOGIT and c.agrees][:1]:
        if all(side.has_gradient_jump(each.batch) for side in pair.sides.values()):
            yield make_cause(CauseKind.GRADIENT_AT_ZERO, pair, each, side="both")
    if any(each.is_significant for each in comparisons):
        return
    for each in [c for c in comparisons if c.rounding_gap > MIN_REPORTED_ROUNDING][:1]:
        yield make_cause(CauseKind.ROUNDING, pair, each)
    for family, kind in (
        (Family.EXTREME_LOGITS, CauseKind.EXTREME_LOGITS),
        (Family.THREE_AXES, CauseKind.THREE_AXES),
    ):
        for each in [c for c in comparisons if c.batch.family is family and c.mismatches][:1]:
            yield make_cause(kind, pair, each)


def _list_untested(
    pair: LossPair, sampler: Sampler, comparisons: Sequence[BatchComparison]
) -> Iterator[Untested]:
    families = {each.batch.family for each in comparisons}
    tested = {each.batch.family for each in comparisons if each.is_compared or each.is_significant}
    for family in Family:
        if family in families - tested - {Family.EXTREME_LOGITS}:
            yield Untested(UntestedKind.NO_FINITE_RESULT, family)
    if sampler.label_domain == "binary":
        yield Untested(UntestedKind.OUTSIDE_DOMAIN, Family.SOFT_LABELS)
    if sampler.domain == "other":
        yield Untested(UntestedKind.OUTSIDE_DOMAIN, Family.LARGE_LOGITS)
    if Family.LARGE_BATCH not in families:
        yield Untested(UntestedKind.OUTSIDE_DOMAIN, Family.LARGE_BATCH)
    if "float64" not in pair.dtypes:
        yield Untested(UntestedKind.DTYPE, "float64")
    inputs = pair.old.make_invocation(comparisons[0].batch).inputs
    for parameter, name in pair.old.call.inputs.items():
        value = inputs[parameter]
        if name not in pair.old.wrt and isinstance(value, np.ndarray) and value.dtype.kind == "f":
            yield Untested(UntestedKind.GRADIENT, parameter)


def _compare_half_precision(pair: LossPair, sampler: Sampler) -> Cause | Untested | None:
    """Compare in the example's own dtype, if that is float16 or bfloat16."""
    if not isinstance(sampler, ExampleSampler):
        return None
    dtype = sampler.example["x"].dtype.name
    if dtype not in PAIR_TOLERANCES.keys() - {"float32", "float64"}:
        return None
    comparison = pair.compare(sampler.batch, dtype)
    if isinstance(comparison.old, Failure) or isinstance(comparison.new, Failure):
        return Untested(UntestedKind.DTYPE, dtype)  # a framework may have no kernel for it
    # Half precision has no digits to spare, so a gap in the numbers is taken to be rounding.
    if "failure" in comparison.mismatches:
        side = "new" if is_finite(comparison.old) else "old"
        return make_cause(CauseKind.NOT_FINITE, pair, comparison, side=side)
    return make_cause(CauseKind.ROUNDING, pair, comparison) if comparison.mismatches else None


def parse_cause_kinds(names: Collection[str] | str) -> tuple[CauseKind, ...]:
    """Return the kinds in `names`, each of which may list several with commas."""
    tokens = ",".join([names] if isinstance(names, str) else names).split(",")
    tokens = [re.sub(r"[\s_]+", "-", token.strip().lower()) for token in tokens if token.strip()]
    if unknown := [token for token in tokens if token not in CauseKind]:
        raise UsageError(
            f"{unknown[0]!r} is not a kind of cause; expected one of {', '.join(CauseKind)}"
        )
    return tuple(map(CauseKind, tokens))


@np.errstate(all="ignore")
def compare_pair(
    pair: LossPair, sampler: Sampler, seed: int = 0, allow: Collection[CauseKind] = ()
) -> PairResult:
    probe, other_probe = (sampler.sample_batch(sampler.shapes[-2], seed + n) for n in range(2))
    ignore_values = {*getattr(sampler, "ignore_values", ())}
    ignore_values |= {v for side in pair.sides.values() for v in find_ignore_values(side, probe)}
    batches: list[Batch] = generate_batches(sampler, seed, sorted(ignore_values))
    takes_probabilities = sampler.domain == "probabilities"
    fields: dict[str, Any] = {
        "old_call": summarize_call(pair.old, takes_probabilities),
        "new_call": summarize_call(pair.new, takes_probabilities),
        "dtypes": pair.dtypes,
        "rtol": pair.rtol or None,
    }
    stateful = [
        n for n, side in pair.sides.items() if not side.is_deterministic(probe, other_probe)
    ]
    if stateful:
        side = "both" if len(stateful) == 2 else stateful[0]
        cause = make_cause(CauseKind.STATE, pair, pair.compare(probe, "float32", 0), side=side)
        # No batch can be compared, so allowing this cause cannot make the two the same.
        verdict = (
            Verdict.INCONCLUSIVE if side == "both" or cause.kind in allow else Verdict.DIFFERENT
        )
        return PairResult(
            Comparison(verdict=verdict, causes=(cause,), untested=(), batch_count=0, **fields), []
        )

    uncorrected = comparisons = pair.compare_all(batches)
    causes: list[Cause] = []
    for experiment in EXPERIMENTS:
        if correction := experiment(pair, comparisons, sampler):
            cause, pair = correction
            comparisons = pair.compare_all(batches)
            causes.append(cause)
    causes += explain_differences(pair, sampler, comparisons)
    arguments = exercise_arguments(pair, sampler, batches)
    untested = [*arguments.untested, *_list_untested(pair, sampler, comparisons)]
    observations = list(_list_observations(pair, comparisons))
    side_effects = explain_side_effects(pair, comparisons, probe) or explain_inference_mode(
        pair, probe
    )
    for found in (*arguments.causes, *side_effects, _compare_half_precision(pair, sampler)):
        if isinstance(found, Untested):
            untested.append(found)
        elif found:
            is_shared = found.side == "both" or found.kind is CauseKind.ROUNDING
            (observations if is_shared else causes).append(found)

    blocking = tuple(cause for cause in causes if cause.kind not in allow)
    is_compared = any(each.is_compared for each in select_ordinary(comparisons))
    is_complete = len({each.batch for each in comparisons}) >= sum(
        batch.family is not Family.EXTREME_LOGITS for batch in batches
    )
    verdict = Verdict.SAME if is_compared and is_complete else Verdict.INCONCLUSIVE
    comparison = Comparison(
        verdict=Verdict.DIFFERENT if blocking else verdict,
        causes=blocking,
        allowed_causes=tuple(cause for cause in causes if cause.kind in allow),
        observations=tuple(observations),
        untested=tuple(untested),
        batch_count=len({each.batch for each in comparisons}),
        tested_arguments=tuple(arguments.tested),
        **fields,
    )
    return PairResult(comparison, uncorrected)


def _summarize_families(comparisons: Sequence[BatchComparison]) -> Iterator[dict[str, Any]]:
    """Yield the fields of a `PortRecord` for the value and the gradient of each family."""
    for family in Family:
        members = [each for each in comparisons if each.batch.family is family]
        for quantity in ("value", "gradient") if members else ():
            differing = [c for c in members if c.mismatches & {quantity, "failure", "shape"}]
            compared = [each for each in members if each.is_compared]
            shown = max(
                differing or compared or members, key=lambda c: (c.is_compared, c.gap, c.batch.size)
            )
            fields: dict[str, Any] = {
                "family": family.value,
                "quantity": quantity,
                "status": "fail" if any(each.is_significant for each in differing) else "pass",
                "agreement": "differ" if differing else "agree" if compared else "not compared",
                "elements": len({each.batch for each in members}),
                "differing": len(differing),
            }
            if shown.is_compared:
                old, new = (
                    r.value if quantity == "value" else r.gradients[shown.wrt or "x"]
                    for r in shown.results
                )
                total = float(abs(old).sum())
                fields["ratio"] = float(abs(new).sum()) / total if total else None
                fields["difference"] = compute_relative_gap(old, new)
            yield fields


def make_records(pair: LossPair, result: PairResult, threads: int) -> list[Record]:
    """Return the record of the verdict, followed by one for each family and quantity."""
    case = Case(
        loss="", framework=pair.new.framework, device=pair.new.device, shape=(), threads=threads,
        implementation=Implementation(pair.new.name, Kind.USER),
    )  # fmt: skip
    axes: dict[str, Any] = {**case.get_axes(), "against": pair.old.name}
    is_same = result.comparison.verdict is Verdict.SAME
    rows = list(_summarize_families(result.batch_comparisons))
    for row in rows if is_same else ():  # any difference there is allowed
        row["status"] = "pass"
    return [
        ComparisonRecord(
            **axes, status="pass" if is_same else "fail", comparison=result.comparison
        ),
        *(PortRecord(**axes | row) for row in rows),
    ]
