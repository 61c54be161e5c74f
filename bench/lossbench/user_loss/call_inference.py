"""Find how a loss is called, from its parameter names and from trial calls."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import Cause, Failure, UsageError
from ..spec.arrays import Shape
from ..spec.calls import ROLES, Call, Labels, Role, get_class_axis
from ..spec.catalog import REDUCTIONS
from .batches import DEFAULT_SHAPE, Batch, SyntheticSampler, sigmoid
from .binding import Signature
from .execution import Result
from .proxy import LossProxy, is_finite

TRIAL_CLASS_COUNT = 7
ROLE_NAMES: dict[Role, str] = {
    "normalizer": r"normali[sz]er|avg_factor|num_(boxes|masks|pos\w*|gts?|total\w*)",
    "weight": r"(label_|sample_|loss_|element_)?weights?|w|(valid_)?mask",
    "positives": r"labels?|one_hot\w*|matched",
    "scale": r"(logit_)?scale",
    "bias": r"(logit_)?bias",
}
LABEL_NAMES = re.compile(r"y|y_true|(gt|true)(_\w+)?|(\w+_)?(labels?|targets?|true|gt)|label_ids")
PREDICTION_NAMES = re.compile(r"x|y_hat|\w*(pred|logit|input|output|prob|score)\w*")
PROBABILITY_NAMES = re.compile(r"(\w+_)?prob(s|as?|abilit(y|ies))?")
EMBEDDING_NAMES = re.compile(r"\w*(feat|emb)\w*")
CLASS_COUNT_NAMES = re.compile(r"(num|n|nb)_(class|classes|labels)|class_num|nc")


@dataclass(frozen=True)
class CallHints:
    """What the user has said about a call."""

    arguments: Mapping[str, Any] = field(default_factory=dict)  # "@role" marks an input
    labels: Labels | None = None
    shape: Shape | None = None


def get_role(parameter: str) -> Role | None:
    return next((r for r, names in ROLE_NAMES.items() if re.fullmatch(names, parameter)), None)


def has_labels_first(names: Sequence[str]) -> bool:
    """Whether the first two parameter `names` read as (labels, prediction)."""
    if len(names) < 2:
        return False
    first, second = (bool(LABEL_NAMES.fullmatch(name)) for name in names[:2])
    return first and not second and not PREDICTION_NAMES.fullmatch(names[0])


def list_positional_names(signature: Signature, count: int) -> list[str]:
    """Return the names of up to `count` positional parameters, inventing those of `*args`."""
    names = list(signature.positional)
    if signature.has_var_positional:
        names += [f"arg{index}" for index in range(len(names), count)]
    return names[:count]


def check_argument_names(name: str, signature: Signature, arguments: Mapping[str, Any]) -> None:
    unknown = [key for key in arguments if key not in signature.parameters]
    if unknown and not signature.has_var_keyword:
        known = ", ".join(signature.parameters) or "none"
        raise UsageError(f"{name} has no argument {', '.join(unknown)}; it has {known}")


def swap_inputs(proxy: LossProxy) -> LossProxy:
    """Return `proxy` with the prediction and the labels exchanged."""
    swapped = {"x": "y", "y": "x"}
    return proxy.with_call(inputs={k: swapped.get(v, v) for k, v in proxy.call.inputs.items()})


def _make_base_call(proxy: LossProxy, hints: CallHints) -> Call:
    """Assign each required parameter a batch input or a value."""
    signature = proxy.description.signature
    names = list_positional_names(signature, 2)
    order = ["y", "x"] if has_labels_first(names) else ["x", "y"]
    if len(names) == 2 and all(map(EMBEDDING_NAMES.fullmatch, names)):
        order = ["x", "x2"]
    inputs = dict(zip(names, order, strict=False))
    if not inputs:
        raise UsageError(f"cannot call {proxy.name}: it has no positional parameter for the logits")
    markers = {f"@{role}": role for role in ROLES}
    arguments = {}
    for key, value in hints.arguments.items():
        if isinstance(value, str) and value in markers:
            inputs[key] = markers[value]
        else:
            arguments[key] = value
    for name in (name for name in signature.required if name not in {*inputs, *arguments}):
        if (role := get_role(name)) and name in signature.call_parameters:
            inputs[name] = role
        elif name == "reduction":
            arguments[name] = "mean"
        elif CLASS_COUNT_NAMES.fullmatch(name):
            shape = hints.shape or DEFAULT_SHAPE
            arguments[name] = shape[get_class_axis(len(shape))]
        else:
            raise UsageError(
                f"cannot call {proxy.name}: it needs a value for {name}. Give one as an argument, "
                f"{name}=VALUE, or give the whole call with --example. For a tensor that goes with "
                f"the batch, VALUE is one of {', '.join(markers)}"
            )
    return Call(inputs, len(names), arguments)


def _list_candidates(proxy: LossProxy, hints: CallHints) -> Iterator[list[Call]]:
    """Yield calls, the plainest first. Those in one list differ only in their labels."""
    base, signature = _make_base_call(proxy, hints), proxy.description.signature
    arguments, values = base.arguments, {**signature.defaults, **base.arguments}
    lists = [key for key, value in arguments.items() if isinstance(value, list | tuple)]
    scalars = [key for key, value in arguments.items() if "weight" in key and np.isscalar(value)]
    scalars += [key for key, role in base.inputs.items() if role == "normalizer"]
    declared = [value for key, value in values.items() if CLASS_COUNT_NAMES.fullmatch(key)]
    counts = [*declared, *(len(arguments[key]) for key in lists), *proxy.description.tensor_sizes]
    class_counts: list[int | None] = [None, *(n for n in counts if isinstance(n, int) and n > 0)]
    layouts = list(itertools.product((2, 4, 3, 5), dict.fromkeys([*class_counts, 2, 1])))
    if hints.shape:
        layouts = [(max(len(hints.shape), 2), hints.shape[get_class_axis(len(hints.shape))])]
    row_inputs = {
        key: "row-weight" if role == "weight" and key not in hints.arguments else role
        for key, role in base.inputs.items()
    }
    # Some constructors reject their own default `reduction`.
    reductions = REDUCTIONS if "reduction" in signature.defaults.keys() - arguments.keys() else ()
    for extra, (rank, class_count), tensors, inputs in itertools.product(
        [{}, *({"reduction": name} for name in reductions)],
        layouts,
        dict.fromkeys([(), tuple(lists), (*lists, *scalars)]),
        [base.inputs] if row_inputs == base.inputs else [base.inputs, row_inputs],
    ):
        call = replace(
            base, inputs=inputs, arguments={**arguments, **extra}, tensor_arguments=tensors,
            rank=rank, class_count=class_count,
        )  # fmt: skip
        kinds: list[Labels] = ["soft", "integer", "mask" if class_count == 1 else "indices"]
        calls = [replace(call, labels=kind) for kind in ([hints.labels] if hints.labels else kinds)]
        yield calls + [replace(c, keeps_class_axis=True) for c in calls if c.labels == "indices"]


def make_trial_batch(call: Call, class_count: int = TRIAL_CLASS_COUNT, rows: int = 5) -> Batch:
    """Return an ordinary batch in the call's own rank."""
    sampler = SyntheticSampler(call, default_shape=(1,) * call.rank, roles=_get_scalar_roles(call))
    return sampler.sample_batch(sampler.make_shape(rows, class_count), seed=0)


def _get_scalar_roles(call: Call) -> frozenset[str]:
    return frozenset({"scale", "bias"} & {*call.inputs.values()})


def _make_portable_batch(call: Call, class_count: int = TRIAL_CLASS_COUNT) -> Batch:
    """Return a batch whose prediction is valid both as logits and as probabilities."""
    batch = make_trial_batch(call, class_count)
    return batch if call.probabilities else batch.with_inputs(x=sigmoid(batch.x))


def _is_callable_with(proxy: LossProxy, class_count: int = TRIAL_CLASS_COUNT) -> bool:
    return isinstance(proxy.evaluate(_make_portable_batch(proxy.call, class_count)), Result)


def is_label_aligned(proxy: LossProxy) -> bool:
    """Labels of the wrong kind may broadcast against every row of logits, and raise nothing."""
    batch = _make_portable_batch(proxy.call)
    if "y" not in batch.inputs:
        return True
    a, b = proxy.evaluate(batch), proxy.evaluate(batch.with_inputs(y=np.roll(batch.y, 1, axis=0)))
    if isinstance(a, Failure) or isinstance(b, Failure):
        return False
    return not np.allclose(a.value, b.value, rtol=1e-5, atol=0)


def is_zero_at_labels(proxy: LossProxy) -> bool:
    """Whether the loss vanishes where the prediction equals the labels, as one on logits cannot."""
    batch = make_trial_batch(proxy.call)
    if "y" not in proxy.call.inputs.values():
        return False
    right, wrong = (proxy.evaluate(batch.with_inputs(x=x)) for x in (batch.y, 1 - batch.y))
    if isinstance(right, Failure) or isinstance(wrong, Failure):
        return False
    return bool(abs(right.value).sum() < 1e-3 * abs(wrong.value).sum())


def _has_probability_input(proxy: LossProxy) -> bool:
    if "y" not in proxy.call.inputs.values():
        return False
    parameter = next(key for key, name in proxy.call.inputs.items() if name == "x")
    if PROBABILITY_NAMES.fullmatch(parameter) or proxy.argument_values.get("from_logits") is False:
        return True
    batch = make_trial_batch(proxy.call)
    on_logits = proxy.evaluate(batch)
    if isinstance(on_logits, Failure) or not is_finite(on_logits):
        return is_finite(proxy.evaluate(_make_portable_batch(proxy.call)))
    is_outside, gradient = (batch.x < 0) | (batch.x > 1), on_logits.gradients["x"]
    if gradient.any() and not gradient[is_outside].any():  # it clips to [0, 1]
        return True
    return _is_overlap_measure(proxy)


def _is_overlap_measure(proxy: LossProxy) -> bool:
    """Whether it goes from 0 to 1 between the labels and their complement, and stays bounded.

    Dice and Jaccard on probabilities do. A squared error has the same end points, but no bound.
    """
    batch, means = make_trial_batch(proxy.call), []
    for x in (batch.y, 1 - batch.y, 100 * batch.y):
        if isinstance(outcome := proxy.evaluate(batch.with_inputs(x=x)), Failure):
            return False
        means.append(float(outcome.value.mean()))
    right, wrong, far = means
    return (
        min(abs(right), abs(right - 1)) < 1e-3 and 0.6 < abs(wrong - right) < 1.01 and abs(far) < 3
    )


def _complete_call(proxy: LossProxy) -> LossProxy:
    """Find whether the class count is fixed, the prediction's domain, and any background index."""
    if proxy.call.class_count is None and not _is_callable_with(proxy, TRIAL_CLASS_COUNT + 4):
        proxy = proxy.with_call(class_count=TRIAL_CLASS_COUNT)
    proxy = proxy.with_call(probabilities=_has_probability_input(proxy))
    if proxy.call.labels != "indices":
        return proxy
    extended, batch = proxy.with_call(background=True), make_trial_batch(proxy.call)
    outcome = extended.evaluate(batch.with_inputs(y=0 * batch.y))
    return extended if is_finite(outcome) else proxy


@np.errstate(all="ignore")
def infer_call(proxy: LossProxy, hints: CallHints) -> LossProxy | Failure:
    """Return `proxy` with the first call that works, or else the most informative failure."""
    failures: list[Failure] = []
    for calls in _list_candidates(proxy, hints):
        working: list[LossProxy] = []
        for candidate in (replace(proxy, call=call) for call in calls):
            outcome = candidate.request("evaluate", _make_portable_batch(candidate.call))
            if isinstance(outcome, Failure):
                if outcome.cause is not Cause.EXCEPTION and not working:
                    return outcome
                failures.append(outcome)
            elif is_label_aligned(candidate):
                return _complete_call(candidate)
            else:
                working.append(candidate)
        if working:
            return _complete_call(working[0])
    return failures[0]


def find_min_class_count(proxy: LossProxy) -> int:
    call = proxy.call
    first = 2 if call.labels == "indices" and not call.background else 1
    accepted = (
        count for count in range(first, TRIAL_CLASS_COUNT) if _is_callable_with(proxy, count)
    )
    return call.class_count or next(accepted, TRIAL_CLASS_COUNT)


def get_default_shape(call: Call, requested: Shape | None) -> Shape:
    """Return the largest shape of the ordinary batches: that of --shape, within a size limit."""
    if requested:
        requested = requested if len(requested) > 1 else (1, *requested)
        axis = get_class_axis(len(requested))
        limits = [
            512 if len(requested) == 2 else 8 if n == 0 else 16 for n in range(len(requested))
        ]
        return tuple(n if i == axis else min(n, limits[i]) for i, n in enumerate(requested))
    if call.rank == 2:
        return (DEFAULT_SHAPE[0], call.class_count or DEFAULT_SHAPE[1])
    sampler = SyntheticSampler(call, default_shape=(1,) * call.rank)
    return sampler.make_shape(4, TRIAL_CLASS_COUNT, (5, 6, 3))
