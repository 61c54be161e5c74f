"""Put the comparison of two losses into words, for the terminal, the report and assertions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..results.user import (
    CallSummary,
    Cause,
    CauseKind,
    Comparison,
    Count,
    Evidence,
    Factor,
    Family,
    PairTiming,
    SourceLocation,
    Untested,
    UntestedKind,
    Verdict,
)
from .formatting import format_shape, group_by, join_words
from .formula_text import describe_formula

MAX_PRINTED_ELEMENTS = 8  # of one input
MAX_EXPRESSION_LENGTH = 140

FAMILY_NAMES = {
    Family.ORDINARY: "ordinary batches",
    Family.EXAMPLE: "your batch",
    Family.NO_POSITIVE: "a batch with no positive",
    Family.NO_NEGATIVE: "a batch with no negative",
    Family.SOFT_LABELS: "soft labels",
    Family.IGNORED_LABELS: "ignored labels",
    Family.INDEPENDENT_INPUTS: "an additional input that does not follow the labels",
    Family.ZERO_LOGIT: "a logit of exactly 0",
    Family.LARGE_LOGITS: "large logits",
    Family.GRAD_OUTPUT: "a grad_output other than 1",
    Family.TRANSPOSED: "transposed inputs",
    Family.LARGE_BATCH: "a large batch",
    Family.THREE_AXES: "logits with three axes",
    Family.EXTREME_LOGITS: "logits beyond ±30, infinite or NaN",
}
COUNT_NAMES = {
    Count.ELEMENTS: "the number of elements",
    Count.CLASSES: "the number of classes",
    Count.ROWS: "the number of rows",
    Count.SAMPLES: "the batch size",
    Count.POSITIVES: "the number of positives",
    Count.KEPT: "the number of elements that are not ignored",
}
ROLE_NAMES = {
    "weight": "a weight for each element",
    "row-weight": "a weight for each row",
    "normalizer": "a number to divide by",
    "positives": "a flag that marks the positives",
    "scale": "the scale of the logits",
    "bias": "the bias of the logits",
}
REDUCTION_NAMES = {
    "mean": "its mean",
    "sum": "its sum",
    "class mean": "its mean over the last axis",
    "class sum": "its sum over the last axis",
}


def _shorten(code: str) -> str:
    return code if len(code) <= MAX_EXPRESSION_LENGTH else code[: MAX_EXPRESSION_LENGTH - 1] + "…"


def format_location(location: SourceLocation) -> str:
    """Return `FILE.py:LINE: expression`, with its statement if the expression is a small part."""
    text, line = f"{location}: {_shorten(location.expression)}", location.source_line
    is_fragment = location.expression in line and len(location.expression) < len(line) / 2
    return f"{text}   (in {_shorten(line)})" if is_fragment else text


def _format_array(values: Any) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_format_array, values))}]"
    return str(values) if isinstance(values, bool | str) else f"{values:.6g}"


def format_inputs(inputs: Mapping[str, Any]) -> str | None:
    """Return the inputs' values, or None if they are too many for a line."""
    if not inputs or any(np.size(values) > MAX_PRINTED_ELEMENTS for values in inputs.values()):
        return None
    flat = {name: np.ravel(v)[0].item() if np.size(v) == 1 else v for name, v in inputs.items()}
    return ", ".join(f"{name} = {_format_array(values)}" for name, values in flat.items())


def format_evidence(evidence: Evidence) -> str:
    text = format_inputs(evidence.inputs) or f"a batch of shape {format_shape(evidence.shape)}"
    return text if evidence.dtype == "float32" else f"{text}, in {evidence.dtype}"


def _format_factor(factor: Factor) -> str:
    """Return a sentence that has the larger side as its subject, where that is known."""
    constant, above, below = factor.constant, factor.numerator, factor.denominator
    sides = ("New", "old")
    if (below and not above) or (not (above or below) and abs(constant) < 1):
        constant, above, below, sides = 1 / constant, below, above, ("Old", "new")
    terms = [f"{constant:.6g}"] if constant != 1 else []
    terms += [COUNT_NAMES[above]] if above else []
    divisor = f", divided by {COUNT_NAMES[below]}" if below else ""
    return f"{sides[0]} is {sides[1]} times {' times '.join(terms)}{divisor}."


def _format_subject(cause: Cause) -> str:
    return "Each" if cause.side == "both" else f"Only {cause.side}"


def _get_other_side(cause: Cause) -> str:
    return "new" if cause.side == "old" else "old"


def _describe_arguments(cause: Cause) -> str:
    if cause.is_sufficient is None:
        ((name, (value, _)),) = cause.arguments.items()
        if cause.side:
            return (
                f"{cause.side.capitalize()} ignores {name}: {name}={value} changes only the other."
            )
        return f"They differ when both are given {name}={value}."
    listed = "; ".join(f"{k} is {a} in old and {b} in new" for k, (a, b) in cause.arguments.items())
    subject = "defaults" if cause.kind is CauseKind.DEFAULT else "arguments"
    outcome = "they agree" if cause.is_sufficient else "other differences remain"
    return f"The {subject} differ: {listed}. With equal values, {outcome}."


def describe_cause(cause: Cause) -> str:
    """Return what the difference is, in a sentence or two."""
    family, subject = FAMILY_NAMES[cause.family], _format_subject(cause)
    factor = f" The divisor differs. {_format_factor(cause.factor)}" if cause.factor else ""
    match cause.kind:
        case CauseKind.FORMULA:
            return "The values differ on ordinary batches."
        case CauseKind.FACTOR if cause.factor:
            is_count = cause.factor.numerator or cause.factor.denominator
            return factor.strip() if is_count else _format_factor(cause.factor)
        case CauseKind.GRADIENT:
            if cause.divergence and (side := cause.divergence.detached):
                return f"The gradients differ: {side} detaches a value that the other does not."
            return "The gradients differ where the values agree."
        case CauseKind.SHAPE if cause.output_shapes:
            text = "Old returns shape {} and new {}.".format(*cause.output_shapes)
            if reduction := cause.output_reduction:
                return (
                    f"{text} With {cause.side}'s result reduced to {REDUCTION_NAMES[reduction]}, "
                    "the values agree."
                )
            return text
        case CauseKind.CLASS_OFFSET:
            return (
                "The classes are shifted by one: the class that old calls k is "
                f"k {'+' if cause.index_offset == 1 else '−'} 1 in new."
            )
        case CauseKind.PROBABILITIES:
            return (
                f"{subject} takes probabilities; {_get_other_side(cause)} takes logits. "
                f"For all that follows, {cause.side} was given σ(x)."
            )
        case CauseKind.DEFAULT | CauseKind.ARGUMENT:
            return _describe_arguments(cause)
        case CauseKind.GRADIENT_AT_ZERO if cause.side:
            return (
                f"{subject} has a wrong gradient at a logit of exactly 0: it is not the limit "
                "from both sides."
            )
        case CauseKind.CLAMP if cause.side == "both":
            return (
                "Both stop growing on large logits, at different levels: their clamps or "
                "epsilons differ."
            )
        case CauseKind.CLAMP:
            return f"{subject} stops growing on large logits: it has a clamp or an epsilon."
        case CauseKind.EXCEPTION:
            return f"{subject} raises on {family}: {cause.message}."
        case CauseKind.NOT_FINITE:
            return f"{subject} has a {cause.quantity} that is NaN or infinite on {family}."
        case CauseKind.MUTATION:
            return f"{subject} modifies its input {join_words(cause.modified_inputs)}."
        case CauseKind.GRAD_MODE if cause.message or cause.quantity:
            return (
                f"{subject} {f'raises {cause.message}' if cause.message else 'changes its value'} "
                "under no_grad."
            )
        case CauseKind.GRAD_MODE:
            return (
                f"{subject} leaves the gradient mode changed, which undoes a caller's no_grad or "
                "disables training."
            )
        case CauseKind.STATE:
            return (
                f"{subject} gives another result when it is called again on the same batch, so no "
                "batch can be compared. Turn off what is random, or what it keeps between calls."
            )
        case CauseKind.ROUNDING:
            return f"They round differently on {family}."
        case CauseKind.EXTREME_LOGITS:
            return f"They differ on {family}."
        case CauseKind.THREE_AXES if not cause.quantity:
            return "They do not both take logits with three axes, or return other shapes for them."
    return f"The {cause.quantity}s differ on {family}.{factor}"


def _describe_fix(cause: Cause) -> Iterator[str]:
    if not (divergence := cause.divergence):
        return
    side = divergence.substituted
    other = "old" if side == "new" else "new"
    if divergence.replacement:
        yield (
            f"To remove this difference, replace {side}'s expression by "
            f"{_shorten(divergence.replacement)}."
        )
    elif divergence.scalars:
        old, new = divergence.scalars
        yield f"To remove this difference, make them equal: {old:g} in old, {new:g} in new."
    elif divergence.detached:
        yield "To remove this difference, detach both expressions or neither."
    else:
        what = "the gradient" if cause.quantity == "gradient" else "the value"
        yield f"To remove this difference, give {side}'s expression {what} of {other}'s."


def _describe_example(cause: Cause) -> Iterator[str]:
    if cause.kind in (CauseKind.GRAD_MODE, CauseKind.STATE):
        return
    text = f"Smallest input: {format_evidence(cause)}"
    if new_inputs := format_inputs(cause.new_inputs or {}):
        text += f" (new receives {new_inputs})"
    if cause.results:
        old, new = (float(each) for each in cause.results)
        digits = 8 if math.isclose(old, new, rel_tol=1e-3) else 4
        quantity = f"gradient by {cause.wrt}" if cause.wrt else cause.quantity
        text += f". The {quantity} is {old:.{digits}g} in old and {new:.{digits}g} in new"
    yield text + "."


def list_cause_details(cause: Cause) -> Iterator[str]:
    """Yield both locations, what to change, the known formulas and the smallest input."""
    for side, location in (("old", cause.old_location), ("new", cause.new_location)):
        if location:
            yield f"{side}  {format_location(location)}"
    if cause.first_unshared:
        yield "No earlier substitution makes them agree. They share no value from here on:"
        yield from (
            f"{s}  {format_location(each)}"
            for s, each in zip(("old", "new"), cause.first_unshared, strict=True)
        )
    else:
        yield from _describe_fix(cause)
    if cause.old_formula or cause.new_formula:
        formulas = cause.old_formula, cause.new_formula
        texts = [describe_formula(form) if form else "of no known formula" for form in formulas]
        yield "Old is {}. New is {}.".format(*texts)
    yield from _describe_example(cause)


def describe_call(call: CallSummary) -> Iterator[str]:
    """Yield the call, and then each convention that was assumed for it."""
    defaults = ", ".join(f"{name}={value}" for name, value in call.defaults.items())
    yield f"{call.expression} in {call.framework}" + (
        f", with its own {defaults}" if defaults else ""
    )
    if call.labels_first:
        yield "It takes the labels first."
    if call.probabilities:
        yield "It takes probabilities, not logits."
    if call.labels == "indices":
        background = ", and C where there is no positive" if call.background else ""
        yield f"y holds class indices{background}."
    elif call.labels != "soft":
        yield "It is given hard labels only."
    for name, role in call.roles.items():
        yield f"{name} is taken to be {ROLE_NAMES[role]}."
    if call.stubbed_modules:
        yield (
            f"Missing imports that it does not use are stubbed: {', '.join(call.stubbed_modules)}."
        )


def _describe_untested(kind: UntestedKind, members: Sequence[Untested]) -> str:
    names = [each.name for each in members]
    match kind:
        case UntestedKind.ONE_SIDED_ARGUMENT:
            by_side = group_by(members, lambda each: each.side)
            return "; ".join(
                f"{', '.join(each.name for each in group)} (only in {side})"
                for side, group in by_side.items()
            )
        case UntestedKind.UNKNOWN_ARGUMENT:
            return f"{', '.join(names)} (no other value was found that both accept)"
        case UntestedKind.FIXED_ARGUMENT:
            return f"other values of {join_words(names)}"
        case UntestedKind.REJECTED_REDUCTION:
            return "; ".join(
                f"reduction={each.name!r} (rejected by {each.side})" for each in members
            )
        case UntestedKind.MASKED_ARGUMENT:
            return f"{', '.join(names)} (the losses differ already)"
        case UntestedKind.GRADIENT:
            return f"the gradient by {join_words(names)}"
        case UntestedKind.DTYPE:
            return f"{join_words(names)} (not computed by both)"
    families = join_words(FAMILY_NAMES[Family(name)] for name in names)
    reason = (
        "outside the call's domain"
        if kind is UntestedKind.OUTSIDE_DOMAIN
        else "neither gives finite numbers"
    )
    return f"{families} ({reason})"


def describe_timing(timing: PairTiming) -> str:
    low, high = timing.ratio_interval
    caveat = ", not statistically significant" if low <= 1 <= high else ""
    return (
        f"Forward and backward on {format_shape(timing.shape)}: old "
        f"{timing.old_seconds * 1e3:.3g} ms, "
        f"new {timing.new_seconds * 1e3:.3g} ms. New takes {timing.ratio:.3g}× as long "
        f"(95% interval {low:.3g}–{high:.3g}{caveat})."
    )


def list_scope(comparison: Comparison) -> Iterator[str]:
    """Yield how each loss was called, what was and was not tested, and the timing."""
    for side, call in (("old", comparison.old_call), ("new", comparison.new_call)):
        expression, *conventions = describe_call(call)
        yield f"{side}: {' '.join([expression + '.' * bool(conventions), *conventions])}"
    if comparison.batch_count:
        text = (
            f"Tested: values and gradients on {comparison.batch_count} batches, in "
            f"{join_words(comparison.dtypes)}"
        )
        if comparison.tested_arguments:
            text += f"; other values of {join_words(comparison.tested_arguments)}"
        yield text + (f"; with rtol={comparison.rtol:g}." if comparison.rtol else ".")
    if groups := group_by(comparison.untested, lambda each: each.kind):
        yield f"Not tested: {'; '.join(_describe_untested(*each) for each in groups.items())}."
    if comparison.timing:
        yield describe_timing(comparison.timing)


def describe_observation(cause: Cause) -> str:
    return " ".join([describe_cause(cause), *_describe_example(cause)])


def list_summary(comparison: Comparison) -> Iterator[str]:
    """Yield what qualifies the verdict."""
    if comparison.old_call.labels_first != comparison.new_call.labels_first:
        side = "old" if comparison.old_call.labels_first else "new"
        is_same = comparison.verdict is Verdict.SAME
        outcome = "They are the same once the arguments are" if is_same else "The arguments were"
        yield f"{outcome} swapped: {side} takes the labels first."
    if comparison.verdict is Verdict.INCONCLUSIVE and not comparison.causes:
        yield (
            "No ordinary batch gave finite numbers on both sides, or a worker stopped before the "
            "last batch."
        )


def format_heading(cause: Cause, is_allowed: bool) -> str:
    return f"{'Allowed ' if is_allowed else ''}[{cause.kind}]"


def list_causes(comparison: Comparison) -> list[tuple[Cause, bool]]:
    """Return each cause, and whether it is allowed."""
    return [(c, False) for c in comparison.causes] + [(c, True) for c in comparison.allowed_causes]


def format_comparison(comparison: Comparison) -> str:
    names = f"{comparison.old_call.name} and {comparison.new_call.name}"
    lines = [f"{comparison.verdict.capitalize()}: {names}"]
    lines += [f"  {line}" for line in list_summary(comparison)]
    for cause, is_allowed in list_causes(comparison):
        lines.append(f"  {format_heading(cause, is_allowed)} {describe_cause(cause)}")
        lines += [f"  - {line}" for line in list_cause_details(cause)]
    lines += ["  What was compared:", *(f"  - {line}" for line in list_scope(comparison))]
    return "\n".join(lines)
