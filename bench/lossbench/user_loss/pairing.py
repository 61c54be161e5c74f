"""Give two losses calls that accept the same batches."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import Failure, UsageError
from ..spec.calls import LABELS
from ..spec.data import load_batch
from .batches import Batch, Domain, Sampler, SyntheticSampler
from .call_inference import (
    CallHints,
    find_min_class_count,
    get_default_shape,
    get_role,
    is_label_aligned,
    is_zero_at_labels,
    make_trial_batch,
    swap_inputs,
)
from .comparison import LossPair
from .examples import Example, ExampleSampler, bind_example
from .execution import Result
from .proxy import BOUNDARY_VALUES, LossProxy, is_finite


def _adopt_layout(proxy: LossProxy, other: LossProxy) -> LossProxy:
    """Return `proxy` with the other loss's rank, class count and labels, where it accepts them."""
    current, target = proxy.call, other.call
    class_count = current.class_count or target.class_count
    resized = proxy.with_call(rank=max(current.rank, target.rank), class_count=class_count)
    candidates = [resized]
    # On rows, a loss for dense labels may silently broadcast class indices.
    if LABELS.index(target.labels) > LABELS.index(current.labels) and resized.call.rank >= 4:
        encoding = {"keeps_class_axis": target.keeps_class_axis, "background": target.background}
        if is_label_aligned(encoded := resized.with_call(labels=target.labels, **encoding)):
            candidates.insert(0, encoded)
    accepted = (c for c in candidates if is_finite(c.evaluate(make_trial_batch(c.call))))
    return next(accepted, proxy)


def _adopt_roles(proxy: LossProxy, other: LossProxy) -> LossProxy:
    """Return `proxy` with each input that the other loss requires, if it has such a parameter."""
    inputs = dict(proxy.call.inputs)
    for role in sorted({*other.call.roles.values()} - {*inputs.values(), "positives"}):
        parameters = proxy.description.signature.call_parameters
        free = [name for name in parameters if name not in proxy.passed_parameters]
        names = [name for name in free if get_role(name) == role.removeprefix("row-")]
        inputs |= dict.fromkeys(names[:1], role)
    added = tuple(inputs.keys() - proxy.call.inputs.keys())
    for tensors in ((), added) if added else ():
        candidate = proxy.with_call(
            inputs=inputs, tensor_arguments=(*proxy.call.tensor_arguments, *tensors)
        )
        if isinstance(candidate.evaluate(make_trial_batch(candidate.call)), Result):
            return candidate
    return proxy


def _adopt_domain(proxy: LossProxy, other: LossProxy) -> LossProxy:
    """Return `proxy` on probabilities if the other loss takes them, and they suit this one too."""
    if proxy.call.probabilities or not other.call.probabilities:
        return proxy
    candidate = proxy.with_call(probabilities=True)
    strictest = max(proxy.call, other.call, key=lambda call: LABELS.index(call.labels))
    agrees = LossPair(candidate, other).compare(make_trial_batch(strictest), "float32").agrees
    return candidate if agrees or is_zero_at_labels(proxy) else proxy


@np.errstate(all="ignore")
def pair_inferred_calls(
    old: LossProxy, new: LossProxy, hints: CallHints, data_path: Path | None = None
) -> tuple[LossPair, Sampler]:
    """Reconcile two calls that `infer_call` found separately."""
    if len({old.call.class_count, new.call.class_count} - {None}) > 1:
        raise UsageError(
            f"old takes {old.call.class_count} classes and new takes {new.call.class_count}, so no "
            "batch fits both; give one side the other's number with --old-arg or --new-arg"
        )
    old, new = _adopt_layout(old, new), _adopt_layout(new, old)
    old, new = _adopt_roles(old, new), _adopt_roles(new, old)
    old, new = _adopt_domain(old, new), _adopt_domain(new, old)
    calls = old.call, new.call
    common = {
        "class_count": old.call.class_count or new.call.class_count,
        "background": all(call.background for call in calls if call.labels == "indices"),
    }
    old, new = old.with_call(**common), new.with_call(**common)
    min_class_count = max(map(find_min_class_count, (old, new)))
    strictest = max(old.call, new.call, key=lambda call: LABELS.index(call.labels))
    strictest = replace(strictest, rank=min(call.rank for call in calls), probabilities=False)
    domain: Domain = "other" if "x2" in strictest.inputs.values() else "logits"
    if all(call.probabilities for call in calls):
        domain = "probabilities"
        old, new = (proxy.with_call(probabilities=False) for proxy in (old, new))
    shape = get_default_shape(strictest, hints.shape)
    data = {}
    if data_path:
        loaded = load_batch(data_path)
        data = {"x": loaded.logits.astype("float64"), "y": loaded.labels.astype("float64")}
        data = {name: np.atleast_2d(array) for name, array in data.items()}
    sampler = SyntheticSampler(
        strictest,
        min_class_count,
        shape,
        frozenset({*old.call.roles.values()} & {*new.call.roles.values()}),
        domain,
        rounds_probabilities=old.call.probabilities != new.call.probabilities,
        data=data,
    )
    differentiable = [name for name in ("x2", "scale", "bias") if name in sampler.roles]
    return _make_pair(old, new, sampler, differentiable, ()), sampler


@np.errstate(all="ignore")
def pair_example_calls(
    old: LossProxy, new: LossProxy, example: Example
) -> tuple[LossPair, Sampler]:
    """Bind `example` to both losses. Raise `UsageError` if neither can be called with it."""
    (old, new), sampler = bind_example((old, new), example)
    outcomes = [proxy.evaluate(sampler.batch) for proxy in (old, new)]
    if all(isinstance(outcome, Failure) for outcome in outcomes):
        reasons = [outcome.reason for outcome in outcomes if isinstance(outcome, Failure)]
        raise UsageError(
            "neither loss can be called with the example.\n"
            f"  old: {reasons[0]}\n  new: {reasons[1]}"
        )
    # A shape that the side that takes the example rejects is outside the call's domain.
    reference = old if isinstance(outcomes[0], Result) else new
    shapes = [
        s for s in sampler.shapes if is_finite(reference.evaluate(sampler.sample_batch(s, 0)))
    ]
    shapes = shapes or [sampler.batch.shape]
    sampler = replace(sampler, valid_shapes=[*shapes, *shapes[-1:] * (3 - len(shapes))])
    floats = {n: a for n, a in sampler.batch.inputs.items() if a.dtype.kind == "f" and n != "x"}
    # Features and learned scalars must have equal gradients. Soft labels and weights are data.
    required = [name for name, a in floats.items() if name != "y" and (a.size == 1 or a.min() < 0)]
    optional = [name for name in floats if name not in required and has_interior(sampler, name)]
    return _make_pair(old, new, sampler, required, optional), sampler


def has_interior(sampler: ExampleSampler, name: str) -> bool:
    """Whether the input `name` has a value at which a gradient is defined, unlike a mask."""
    return not np.isin(sampler.batch.inputs[name], BOUNDARY_VALUES).all()


def _select_differentiable(
    proxies: Sequence[LossProxy], batch: Batch, required: Sequence[str], optional: Sequence[str]
) -> tuple[str, ...]:
    """Return the inputs whose gradients are compared: an `optional` one only if both have one."""
    selected = ["x"]
    for name in (*required, *optional):
        outcomes = [replace(proxy, wrt=("x", name)).evaluate(batch) for proxy in proxies]
        results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
        if len(results) == 2 and (
            name in required or all(r.gradients[name].any() for r in results)
        ):
            selected.append(name)
    return tuple(selected)


def _make_pair(
    old: LossProxy, new: LossProxy, sampler: Sampler, required: Sequence[str],
    optional: Sequence[str],
) -> LossPair:  # fmt: skip
    batch = sampler.sample_batch(sampler.shapes[-2], seed=0)
    # Parameter names do not always show that the labels come first.
    pairs = [LossPair(old, new)]
    if all("y" in proxy.call.inputs.values() for proxy in (old, new)):
        pairs += [LossPair(old, swap_inputs(new)), LossPair(swap_inputs(old), new)]
    pair = next((each for each in pairs if each.compare(batch, "float32").agrees), pairs[0])
    reference = sampler.batch if isinstance(sampler, ExampleSampler) else batch
    wrt = _select_differentiable((pair.old, pair.new), reference, required, optional)
    old, new = replace(pair.old, wrt=wrt), replace(pair.new, wrt=wrt)
    supports_float64 = old.supports_float64(batch) and new.supports_float64(batch)
    return LossPair(old, new, ("float64", "float32") if supports_float64 else ("float32",))
