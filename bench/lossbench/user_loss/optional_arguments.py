"""Exercise what a default call leaves out: optional arguments, and labels that the source tests."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import Failure
from ..results.user import Cause, CauseKind, Family, Untested, UntestedKind
from ..spec.calls import get_class_axis
from ..spec.catalog import REDUCTIONS
from .batches import WEIGHTS, Batch, Sampler, sigmoid
from .call_inference import CLASS_COUNT_NAMES, get_role
from .comparison import BatchComparison, LossPair
from .corrections import is_same_value
from .evidence import make_cause, make_localizer
from .execution import Result
from .proxy import LossProxy, is_finite
from .traces import record_trace

_COMPARISONS = re.compile(
    r"(Not)?Eq|LtE?|GtE?|eq|ne|[lg][te]|(not_|greater_|less_)?equal|less_than"
)
_COSMETIC_NAMES = re.compile(r"(\w+_)?name|dtype|device|size_average|reduce")
_DOMAIN_NAMES = re.compile(r"logit|sigmoid|softmax|activat|prob")
OTHER_IGNORE_VALUE = 77


class ArgumentResults(NamedTuple):
    causes: list[Cause]
    untested: list[Untested]
    tested: list[str]


def find_ignore_values(proxy: LossProxy, batch: Batch) -> set[float]:
    """Return the label values outside the labels' domain that the loss tests for."""
    found: set[Any] = {
        v for k, v in proxy.argument_values.items() if "ignore" in k and type(v) is int
    }
    if "y" not in proxy.call.inputs.values() or not (
        trace := record_trace(proxy, batch, proxy.dtype)
    ):
        return found
    parameter = next(key for key, name in proxy.call.inputs.items() if name == "y")
    labels = np.asarray(proxy.make_invocation(batch).inputs[parameter])

    def is_labels(site: int) -> bool:
        value = trace.values[site][0]
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind != "b"
        return is_numeric and np.size(value) > 1 and bool(np.isin(value, labels).all())

    for index, site in trace.sites.items():
        if trace.is_scalar(index):
            value = trace.values[index][0]
            if value == 255 or "ignore" in f"{site.keyword} {site.location.expression}".lower():
                found.add(value)
        operands = trace.get_operands(index)
        if _COMPARISONS.fullmatch(site.operator) and any(map(is_labels, operands)):
            for value in (trace.values[each][0] for each in filter(trace.is_scalar, operands)):
                excludes_negatives = value == 0 and site.operator.lower() in ("gte", "ge", "lt")
                found.add(-1 if excludes_negatives else value)
    is_indices = labels.dtype.kind in "iu" and labels.size < batch.size
    highest = batch.shape[get_class_axis(len(batch.shape))] if is_indices else 1
    return {float(v) for v in found if float(v).is_integer() and not 0 <= v <= highest}


def _list_weights(batch: Batch, name: str) -> Iterator[Any]:
    """Yield a weight in each shape that losses use: by element, class, position and sample."""
    shape, axis = batch.shape, get_class_axis(len(batch.shape))
    by_class = (shape[axis],)
    shapes = [shape, by_class, shape[:axis] + shape[axis + 1 :], shape[:1], (shape[0], 1)]
    if re.search("pos|class", name):
        shapes = [by_class, by_class + (1,) * (len(shape) - axis - 1), (1,)]
    for each in dict.fromkeys(shapes):
        weights = np.resize(WEIGHTS, each)
        yield (weights > 0.6).astype("float64") if "mask" in name else weights


def _list_values(name: str, current: Any, batch: Batch) -> list[Any]:
    """Return values for the parameter `name`, other than `current`, to try until one works."""
    if isinstance(current, bool):
        return [not current]
    if "ignore" in name:
        return [OTHER_IGNORE_VALUE]
    if name in ("axis", "dim", "dims"):
        return [0 if current != 0 else -1]
    if isinstance(current, int | float):
        if current <= 0 or abs(current) < 1e-2:
            return [0.125, 2]
        return [0.75 * current, current + 1]
    if current is None:
        if get_role(name) == "normalizer":
            return [3.0]
        if re.search("weight|mask", name) and batch.shape:
            return [*_list_weights(batch, name), 2.0]
        if re.search("alpha|beta|gamma|smooth|thresh|eps|margin|scale|bias|temperature", name):
            return [0.375]
    return []


def _pass_value(side: LossProxy, name: str, value: Any, batch: Batch) -> LossProxy | None:
    """Return `side` with `value` as a tensor, a list or a number, whichever it accepts."""
    forms = [value]
    if isinstance(value, np.ndarray):
        forms += [value.tolist(), value.astype(bool)] if "mask" in name else [value.tolist()]
    elif isinstance(value, float):
        forms.append(np.array([value]))
    candidates = (side.with_arguments({name: form}) for form in forms)
    return next((each for each in candidates if isinstance(each.evaluate(batch), Result)), None)


def _has_effect(before: LossProxy, after: LossProxy, batch: Batch) -> bool:
    a, b = before.evaluate(batch), after.evaluate(batch)
    if isinstance(a, Failure) or isinstance(b, Failure) or a.value.shape != b.value.shape:
        return True
    arrays = (a.value, b.value), (a.gradients["x"], b.gradients["x"])
    return not all(np.array_equal(x, y, equal_nan=True) for x, y in arrays)


def _select_batches(name: str, sampler: Sampler, batches: Sequence[Batch]) -> list[Batch]:
    """Return batches of one shape on which to exercise `name`; the first two are ordinary."""
    medium = [batch for batch in batches if batch.shape == sampler.shapes[-2]]
    chosen = [batch for batch in medium if batch.family is Family.ORDINARY][:2]
    chosen = chosen or [sampler.sample_batch(sampler.shapes[-2], seed=0)]
    if _DOMAIN_NAMES.search(name) and sampler.domain == "logits":  # valid in either domain
        return [batch.with_inputs(x=np.round(sigmoid(batch.x), 4)) for batch in chosen]
    if "ignore" in name and sampler.label_domain and chosen[0].y.dtype.kind != "b":
        is_ignored = np.arange(chosen[0].y.size).reshape(chosen[0].y.shape) == chosen[0].y.size - 1
        labels = (np.where(is_ignored, OTHER_IGNORE_VALUE, b.y).astype(b.y.dtype) for b in chosen)
        return [
            sampler.finalize_batch(b.with_inputs(y=y)) for b, y in zip(chosen, labels, strict=True)
        ]
    # An argument may act on one family only, such as a reduction that leaves out ignored labels.
    others = {batch.family: batch for batch in reversed(medium)}
    families = (Family.SOFT_LABELS, Family.IGNORED_LABELS, Family.NO_POSITIVE)
    return chosen + [others[family] for family in families if family in others]


def _exercise_value(
    pair: LossPair, name: str, candidates: Sequence[Any], batches: Sequence[Batch]
) -> Cause | Untested | None:
    """Pass the first of `candidates` that both sides accept. None means that they agree."""
    rejecting: Any = None
    for value in candidates:
        old, new = (_pass_value(side, name, value, batches[0]) for side in (pair.old, pair.new))
        if old is None or new is None:
            rejecting = rejecting or (None if old is new else "old" if old is None else "new")
            continue
        if not any(is_finite(side.evaluate(batches[0])) for side in (old, new)):
            continue
        is_reduction = "reduction" in name
        varied = replace(pair, old=old, new=new, factor=None if is_reduction else pair.factor)
        dtype = "float32"
        effects = {
            side: _has_effect(pair.sides[side], varied.sides[side], batches[0])
            for side in pair.sides
        }
        ignoring = next(
            (s for s, has in effects.items() if not has and any(effects.values())), None
        )
        is_plain = not (
            is_reduction and (pair.factor or old.call.output_reduction or new.call.output_reduction)
        )
        # Where the losses differ without the argument, only ignoring it can be told apart.
        usable = [
            b
            for b in batches
            if "ignore" in name or (is_plain and not pair.compare(b, dtype).mismatches)
        ]
        if "ignore" in name and pair.compare(batches[0].origin or batches[0], dtype).mismatches:
            usable = []
        if batches[0] not in usable and not (ignoring and "ignore" not in name):
            return Untested(UntestedKind.MASKED_ARGUMENT, name)
        comparisons = [varied.compare(batch, dtype) for batch in usable or batches[:1]]
        if differences := [each for each in comparisons if each.mismatches]:
            return _make_argument_cause(varied, name, differences, ignoring, batches[0] in usable)
        return None
    if "reduction" in name:
        return Untested(UntestedKind.REJECTED_REDUCTION, str(candidates[0]), rejecting or "both")
    return Untested(UntestedKind.UNKNOWN_ARGUMENT, name, rejecting)


def _make_argument_cause(
    pair: LossPair,
    name: str,
    differences: Sequence[BatchComparison],
    ignoring: Any,
    localizes: bool,
) -> Cause:
    values = [each for each in differences if "value" in each.mismatches]
    finding = None
    if localizes and values:
        finding = next(iter(make_localizer(pair, values).locate_values(split=False)), None)
    elif localizes and differences[0].is_compared:
        finding = make_localizer(pair, differences).locate_gradient()
    fields: dict[str, Any] = {
        f"{side}_location": proxy.description.parameter_locations.get(name)
        for side, proxy in pair.sides.items()
        if not finding
    }
    value = pair.old.call.arguments[name]
    text = f"<tensor {np.shape(value)}>" if np.size(value) > 8 else repr(np.asarray(value).tolist())
    shown = (values or differences)[0]
    return make_cause(
        CauseKind.ARGUMENT,
        pair,
        shown,
        finding,
        side=ignoring,
        arguments={name: (text, text)},
        **fields,
    )


def exercise_arguments(
    pair: LossPair, sampler: Sampler, batches: Sequence[Batch]
) -> ArgumentResults:
    """Vary, one at a time, each optional argument that both sides have."""
    results = ArgumentResults([], [], [])
    optional = {
        side: [
            name
            for name in proxy.description.signature.parameters
            if name not in proxy.call.inputs and not _COSMETIC_NAMES.fullmatch(name)
        ]
        for side, proxy in pair.sides.items()
    }
    for (side, names), other in zip(optional.items(), reversed(optional.values()), strict=True):
        alone = [n for n in names if n not in other and n not in pair.sides[side].call.arguments]
        results.untested.extend(Untested(UntestedKind.ONE_SIDED_ARGUMENT, n, side) for n in alone)
    for name in (name for name in optional["old"] if name in optional["new"]):
        current = pair.old.argument_values.get(name, ())
        if CLASS_COUNT_NAMES.fullmatch(name) or isinstance(
            current, np.ndarray | list
        ):  # it fixes a shape
            results.untested.append(Untested(UntestedKind.FIXED_ARGUMENT, name))
            continue
        is_given = any(name in side.call.arguments for side in pair.sides.values())
        if is_given and not is_same_value(current, pair.new.argument_values.get(name, ())):
            results.untested.append(Untested(UntestedKind.FIXED_ARGUMENT, name))
            continue
        chosen = _select_batches(name, sampler, batches)
        if "reduction" in name:
            trials = [[value] for value in REDUCTIONS if value != current]
        else:
            trials = [_list_values(name, current, chosen[0])]
        outcomes = [_exercise_value(pair, name, candidates, chosen) for candidates in trials]
        causes = [outcome for outcome in outcomes if isinstance(outcome, Cause)]
        results.causes.extend(sorted(causes, key=lambda cause: not cause.divergence)[:1])
        results.untested.extend(dict.fromkeys(o for o in outcomes if isinstance(o, Untested)))
        if not all(isinstance(outcome, Untested) for outcome in outcomes):
            results.tested.append(name)
    return results
