"""Express a fitted form as a loss of the catalog, with that loss's parameters."""

import math

from .forms import Form


def shorten_decimal(number: float, tolerance: float) -> float:
    """Return the decimal with the fewest digits that is within `tolerance` of `number`."""
    shorter = (float(f"{number:.{count}g}") for count in range(1, 6))
    return next((s for s in shorter if abs(s - number) <= tolerance * abs(number)), number)


def get_catalog_loss(form: Form) -> str:
    """Return the catalog's loss that is nearest to `form`."""
    if not (form.gamma_pos or form.gamma_neg or form.clip) and form.name in ("split", "focal"):
        return "bce"
    if "varifocal" in form.name:
        return "varifocal"
    if form.gamma_pos != form.gamma_neg or form.clip:
        return "asymmetric"
    return {"threshold": "bce-focal"}.get(
        form.name, form.name if form.name.endswith("-focal") else "focal"
    )


def get_constant_factor(form: Form, loss: str = "") -> float:
    """Return the factor that remains when the two weights are read in the unit_weight way."""
    a, b = form.positives / form.pos_weight, form.negatives
    unit_weight = {"bce": b, "bce-focal": b, "asymmetric": b, "varifocal": a}.get(
        loss or get_catalog_loss(form)
    )
    scale = unit_weight or (b if math.isclose(a, b, rel_tol=1e-5) or b == 1 else a + b)
    return 1.0 if math.isclose(scale, 1, rel_tol=1e-5) else scale


def get_parameters(form: Form, loss: str = "") -> dict[str, float]:
    """Return the form's parameters, under the names that the catalog's losses have for them."""
    loss = loss or get_catalog_loss(form)
    scale = get_constant_factor(form, loss)
    a, b = form.positives / form.pos_weight / scale, form.negatives / scale
    values = {"gamma": form.gamma_neg}
    if loss in ("bce", "asymmetric"):
        exponents = {"gamma_pos": form.gamma_pos, "gamma_neg": form.gamma_neg, "clip": form.clip}
        values = exponents if loss == "asymmetric" else {}
        values["pos_weight"] = a
    elif loss == "varifocal":
        values["alpha"] = b
    elif loss == "bce-focal" or math.isclose(a + b, 1, rel_tol=1e-5):
        values |= {"alpha": a, "pos_weight": form.pos_weight}
    else:
        values |= {"alpha": -1.0, "pos_weight": a * form.pos_weight}
    return {name: shorten_decimal(value, 1e-6) for name, value in values.items()}
