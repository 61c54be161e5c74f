"""Put the analysis of one loss into words."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..results.user import Analysis, Defect, DefectKind, Family
from .comparison_text import FAMILY_NAMES, describe_call, format_evidence, format_location
from .formatting import join_words
from .formula_text import describe_formula

_REDUCTION_RESULTS = {
    "scalar": "one number",
    "none": "more than one number",
    "mean": "the mean",
    "sum": "the sum",
    None: "something other than the sum",
}


def _describe_reference(analysis: Analysis) -> str:
    form = analysis.formula or analysis.nearest_formula
    assert form is not None
    return describe_formula(replace(form, soft=True), with_reduction=False)


def _describe_kind(defect: Defect, analysis: Analysis) -> str:
    family, where = FAMILY_NAMES[defect.family], format_evidence(defect)
    match defect.kind:
        case DefectKind.EXCEPTION:
            hint = " If it is for hard labels only, give --takes hard."
            is_soft = defect.family is Family.SOFT_LABELS
            return (
                f"It raises on {family}: {defect.message}. Smallest input: {where}.{hint * is_soft}"
            )
        case DefectKind.NOT_FINITE:
            what = "NaN" if math.isnan(defect.actual or 0) else "infinite"
            return (
                f"It has a {defect.quantity} that is {what} on {family}. Smallest input: {where}."
            )
        case DefectKind.MUTATION:
            return f"It modifies its input {join_words(defect.modified_inputs)}."
        case DefectKind.GRAD_MODE:
            return (
                "It leaves the gradient mode changed, which undoes a caller's no_grad or "
                "disables training."
            )
        case DefectKind.REDUCTION if defect.message:
            return f"It raises with reduction={defect.reduction!r}: {defect.message}."
        case DefectKind.REDUCTION:
            return (
                f"It returns {_REDUCTION_RESULTS[defect.acts_as]} with "
                f"reduction={defect.reduction!r}."
            )
        case DefectKind.NOT_MONOTONIC:
            element, direction = ("positive", "falls") if defect.label else ("negative", "rises")
            text = (
                f"A {element}'s loss falls as its logit {direction}: it is {defect.actual:.3g} at "
                f"x = {defect.logit:g}"
            )
            if defect.expected is not None:
                text += f", where {_describe_reference(analysis)} gives {defect.expected:.4g}"
            return text + "."
        case DefectKind.DOUBLE_SIGMOID:
            return "It has the values of a known loss with the sigmoid applied twice."
        case DefectKind.CLAMP:
            return (
                "It has a clamp or an epsilon: a positive's loss stops growing below x = "
                f"{defect.logit:g}."
            )
        case DefectKind.DEPARTURE:
            reference = f"its own formula on {family}" if analysis.formula else "that formula"
            return (
                f"It departs from {reference}: at {where} the {defect.quantity} is "
                f"{defect.actual:.5g}, not {defect.expected:.5g}."
            )
        case DefectKind.STATE:
            return "It gives another result when it is called again on the same batch."


def describe_defect(defect: Defect, analysis: Analysis) -> str:
    has_location = defect.location and defect.kind is not DefectKind.EXCEPTION
    location = (
        f" See {format_location(defect.location)}" if has_location and defect.location else ""
    )
    return _describe_kind(defect, analysis) + location


def list_findings(analysis: Analysis) -> Iterator[str]:
    """Yield what the loss is, what is notable about it, and how it was called."""
    if form := analysis.formula:
        is_unknown_on_soft = not form.soft and analysis.call_summary.labels == "soft"
        caveat = " On soft labels it has no known formula." * is_unknown_on_soft
        yield f"It is {describe_formula(form, analysis.is_elementwise)}.{caveat}"
    elif analysis.nearest_formula:
        yield f"No known formula matches. The nearest is {_describe_reference(analysis)}."
    else:
        yield "No known formula matches."
    yield from (describe_defect(each, analysis) for each in analysis.observations)
    for name, (value, fitted) in analysis.ineffective_arguments.items():
        effect = "weighs both classes alike" if fitted == -1 else f"acts as {fitted:g}"
        yield f"Its {name} is {value:g}, and {effect}."
    expression, *conventions = describe_call(analysis.call_summary)
    yield " ".join([f"Called as {expression}.", *conventions])
    if analysis.other_reductions:
        yield f"Also called with reduction={join_words(map(repr, analysis.other_reductions))}."
    if analysis.strict:
        yield "--strict requires the error bound in every check."
