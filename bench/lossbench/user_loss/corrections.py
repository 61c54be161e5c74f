"""Differences that can be undone from outside the losses, such as a default or a constant factor.

Each experiment returns the cause and the pair with that cause removed, or None. The search then
continues on the corrected pair, so one difference does not hide the next.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from ..results.user import Cause, CauseKind, Family
from ..spec.calls import OutputReduction
from .batches import Batch, Sampler
from .comparison import BatchComparison, LossPair, SideName, list_quantities
from .evidence import MIN_LOCALIZATION_SIZE, locate_output, make_cause, make_localizer
from .execution import Result
from .proxy import LossProxy

HARD_FAMILIES = (Family.ORDINARY, Family.NO_POSITIVE, Family.NO_NEGATIVE)

type Correction = tuple[Cause, LossPair]
type Experiment = Callable[[LossPair, Sequence[BatchComparison], Sampler], Correction | None]


def select_ordinary(comparisons: Sequence[BatchComparison]) -> list[BatchComparison]:
    return [each for each in comparisons if each.batch.family is Family.ORDINARY]


def select_smallest(differences: Sequence[BatchComparison]) -> BatchComparison:
    """Return the smallest difference on plain inputs, or else the smallest of all."""
    return next((c for c in differences if c.batch.family in HARD_FAMILIES), differences[0])


def _select_probes(comparisons: Sequence[BatchComparison]) -> list[Batch]:
    """Return two ordinary batches on which to try a correction."""
    batches = dict.fromkeys(each.batch for each in select_ordinary(comparisons))
    return sorted(batches, key=lambda batch: batch.size < MIN_LOCALIZATION_SIZE)[:2]


def _has_equal_values(pair: LossPair, batches: Sequence[Batch]) -> bool:
    comparisons = (pair.compare(batch, pair.dtypes[0]) for batch in batches)
    return all(each.is_compared and "value" not in each.mismatches for each in comparisons)


def _list_value_differences(comparisons: Sequence[BatchComparison]) -> list[BatchComparison]:
    """Return the differences, provided that an ordinary batch differs in more than its gradient."""
    differences = [c for c in comparisons if c.is_significant and c.mismatches != {"gradient"}]
    return differences if select_ordinary(differences) else []


def correct_domain(
    pair: LossPair, comparisons: Sequence[BatchComparison], sampler: Sampler
) -> Correction | None:
    """One side takes probabilities and the other logits."""
    corrected, probes = pair, _select_probes(comparisons)
    if pair.old.call.probabilities == pair.new.call.probabilities:
        if sampler.domain != "logits" or not _list_value_differences(comparisons):
            return None
        candidates = [
            pair.with_sides({name: side.with_call(probabilities=True)})
            for name, side in pair.sides.items()
        ]
        corrected = next((each for each in candidates if _has_equal_values(each, probes)), pair)
        if corrected is pair:
            return None
    side: SideName = "old" if corrected.old.call.probabilities else "new"
    raw = pair.with_sides({side: pair.sides[side].with_call(probabilities=False)})
    differences = (raw.compare(each.batch, "float32") for each in comparisons)
    shown = next((c for c in differences if c.mismatches and c.batch.family in HARD_FAMILIES), None)
    if shown is None:
        return None
    locations = {}
    for name, proxy in pair.sides.items():
        parameter = next(key for key, each in proxy.call.inputs.items() if each == "x")
        known = proxy.description.parameter_locations
        locations[f"{name}_location"] = known.get("from_logits") or known.get(parameter)
    return make_cause(CauseKind.PROBABILITIES, raw, shown, None, side=side, **locations), corrected


def is_same_value(a: Any, b: Any) -> bool:
    return repr(a) == repr(b) or (
        isinstance(a, int | float) and isinstance(b, int | float) and a == b
    )


def correct_arguments(
    pair: LossPair, comparisons: Sequence[BatchComparison], sampler: Sampler
) -> Correction | None:
    """A parameter that both sides have has another value in each."""
    values = {name: side.argument_values for name, side in pair.sides.items()}
    names = [
        k
        for k, v in values["old"].items()
        if k in values["new"] and not is_same_value(v, values["new"][k])
    ]
    differences = [each for each in comparisons if each.is_significant]
    if not (names and differences):
        return None
    # The smallest and the largest difference of each family, and two ordinary batches.
    small = [each for each in differences if each.batch.family is not Family.LARGE_BATCH]
    by_family = [{c.batch.family: c.batch for c in order} for order in (small, small[::-1])]
    probes = [*_select_probes(comparisons), *(b for each in by_family for b in each.values())]
    probes = list(dict.fromkeys(probes))

    def align(chosen: Mapping[str, str]) -> LossPair:
        """`chosen` gives, for each argument, the side that receives the other's value."""
        sides: dict[SideName, LossProxy] = {
            name: side.with_arguments(
                {
                    k: values["old" if name == "new" else "new"][k]
                    for k in chosen
                    if chosen[k] == name
                }
            )
            for name, side in pair.sides.items()
        }
        return pair.with_sides(sides)

    def compare_aligned(chosen: Mapping[str, str]) -> list[BatchComparison]:
        aligned = align(chosen) if chosen else pair
        return [aligned.compare(batch, pair.dtypes[0], max_rounding=1e-2) for batch in probes]

    def count_differences(chosen: Mapping[str, str]) -> int:
        return sum(bool(each.mismatches) for each in compare_aligned(chosen))

    def serialize_results(chosen: Mapping[str, str]) -> list[bytes]:
        outcomes = (outcome for each in compare_aligned(chosen) for outcome in (each.old, each.new))
        results = (outcome for outcome in outcomes if isinstance(outcome, Result))
        return [array.tobytes() for each in results for _, array in list_quantities(each)]

    chosen: dict[str, str] = {}
    for name in names:
        for side in ("new", "old"):
            aligned = align({name: side})
            if not aligned.compare(probes[0], pair.dtypes[0], 0).mismatches & {"failure"}:
                chosen[name] = side
                break
    # Keep those that have an effect, unless the losses agree more often without them.
    for name in list(chosen):
        rest = {key: side for key, side in chosen.items() if key != name}
        if serialize_results(rest) == serialize_results(chosen) or count_differences(
            rest
        ) < count_differences(chosen):
            chosen = rest
    if not chosen or count_differences(chosen) > count_differences({}):
        return None
    first = next(iter(chosen))
    is_given = any(chosen.keys() & side.call.arguments.keys() for side in pair.sides.values())
    cause = make_cause(
        CauseKind.ARGUMENT if is_given else CauseKind.DEFAULT,
        pair,
        select_smallest(differences),
        arguments={name: (repr(values["old"][name]), repr(values["new"][name])) for name in chosen},
        old_location=pair.old.description.parameter_locations.get(first),
        new_location=pair.new.description.parameter_locations.get(first),
        is_sufficient=not count_differences(chosen),
    )
    return cause, align(chosen)


def correct_shape(
    pair: LossPair, comparisons: Sequence[BatchComparison], sampler: Sampler
) -> Correction | None:
    """One side returns more elements than the other."""
    differences = [c for c in comparisons if c.is_significant and "shape" in c.mismatches]
    if not select_ordinary(differences):
        return None
    largest, probes = select_ordinary(differences)[-1], _select_probes(comparisons)
    old, new = largest.results
    name: SideName = "old" if old.value.size > new.value.size else "new"
    candidates = {
        reduction: pair.with_sides({name: pair.sides[name].with_call(output_reduction=reduction)})
        for reduction in get_args(OutputReduction.__value__)
    }
    fitting = [
        r
        for r, each in candidates.items()
        if each.compare(largest.batch, largest.dtype, 0).is_compared
    ]
    exact = next((r for r in fitting if _has_equal_values(candidates[r], probes)), None)
    cause = make_cause(
        CauseKind.SHAPE, pair, differences[0], side=name, output_reduction=exact,
        old_location=locate_output(pair.old, largest),
        new_location=locate_output(pair.new, largest),
    )  # fmt: skip
    if fitting:
        return cause, candidates[exact or fitting[0]]
    totals = {name: side.with_call(output_reduction="mean") for name, side in pair.sides.items()}
    return cause, pair.with_sides(totals)


def correct_class_offset(
    pair: LossPair, comparisons: Sequence[BatchComparison], sampler: Sampler
) -> Correction | None:
    """The two number their classes from different origins."""
    differences, probes = _list_value_differences(comparisons), _select_probes(comparisons)
    for name, side in reversed(pair.sides.items()) if differences else ():
        if side.call.labels != "indices" and sampler.label_domain != "categorical":
            continue
        for offset in (-1, 1):
            corrected = pair.with_sides({name: side.with_call(index_offset=offset)})
            if _has_equal_values(corrected, probes):
                localizer = make_localizer(pair, select_ordinary(differences))
                cause = make_cause(
                    CauseKind.CLASS_OFFSET, pair, select_smallest(differences),
                    next(iter(localizer.locate_values(split=False)), None),
                    index_offset=offset if name == "new" else -offset,
                )  # fmt: skip
                return cause, corrected
    return None


def correct_factor(
    pair: LossPair, comparisons: Sequence[BatchComparison], sampler: Sampler
) -> Correction | None:
    """The values differ by a constant, or by a count such as the number of positives."""
    differences = [each for each in _list_value_differences(comparisons) if each.is_compared]
    ordinary = [each for each in select_ordinary(comparisons) if each.dtype == pair.dtypes[0]]
    if not differences or (factor := pair.fit_factor(ordinary)) is None:
        return None
    findings = make_localizer(pair, select_ordinary(differences)).locate_values(split=False)
    shown = select_smallest(differences)
    outputs = {
        f"{name}_location": locate_output(side, ordinary[-1])
        for name, side in pair.sides.items()
        if not findings
    }
    cause = make_cause(
        CauseKind.FACTOR, pair, shown, next(iter(findings), None), factor=factor, **outputs
    )
    return cause, replace(pair, factor=factor)


EXPERIMENTS: Sequence[Experiment] = (
    correct_domain, correct_arguments, correct_shape, correct_class_offset, correct_factor,
)  # fmt: skip
