"""Describe a fitted formula in words."""

from ..spec.form_parameters import get_catalog_loss, get_constant_factor, get_parameters
from ..spec.forms import DEFAULT_REDUCTION, Form

TITLES = {
    "split": "the split focal form",
    "focal": "the focal loss",
    "bce-focal": "the BCE focal loss",
    "quality-focal": "the quality focal loss",
    "varifocal": "the varifocal loss",
    "unweighted varifocal": "the varifocal loss (positives unweighted)",
    "threshold": "the threshold focal form (y ≥ 0.5 is positive)",
    "exp": "the exp(−BCE) focal form",
    "signed": "the signed focal form",
    "mixed": "the mixed focal form",
}
REDUCTIONS = {
    "elements": "as a mean over all elements",
    "nothing": "summed",
    "rows": "as a sum over classes and a mean over rows",
    "classes": "as a mean over classes and a sum over rows",
    "positives": "summed and divided by the number of positives",
}


def describe_formula(form: Form, is_elementwise: bool = False, with_reduction: bool = True) -> str:
    loss, values = get_catalog_loss(form), get_parameters(form)
    title = {"bce": "binary cross-entropy", "asymmetric": "the asymmetric loss"}.get(loss)
    if title and form.soft and form.name != "split":
        shared = "one weight for both terms" if form.name == "focal" else f"the {form.name} form"
        title += f" (on soft labels with {shared})"
    symbols = {"alpha": "α", "gamma": "γ", "gamma_pos": "γ₊", "gamma_neg": "γ₋"}
    neutral_values = {"alpha": -1, "pos_weight": 1, "clip": 0}
    shown = [
        f"{symbols.get(k, k)} = {v:g}" for k, v in values.items() if neutral_values.get(k) != v
    ]
    parts = {
        f"{title or TITLES[form.name]}{' with ' * bool(shown)}{', '.join(shown)}": True,
        "with no α": values.get("alpha") == -1 and loss == "focal",
        "with a weight for each class": form.by_class,
        f"times a constant {get_constant_factor(form):.6g}": get_constant_factor(form) != 1,
        "for each element"
        if is_elementwise
        else REDUCTIONS[form.divisors[DEFAULT_REDUCTION]]: with_reduction,
        "with a detached focusing weight": form.detached,
        f"with probabilities clamped at {form.floor:.3g} in the logarithm": form.floor,
        f"with {form.epsilon:.3g} added in the logarithm": form.epsilon,
        "on hard labels": not form.soft,
    }
    return ", ".join(part for part, applies in parts.items() if applies)
