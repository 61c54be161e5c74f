"""Decide which entries of a `--data` file hold the logits, labels and weights."""

import re
from collections.abc import Mapping

from ..errors import UsageError
from .archives import Header

# These commonly name a model's input features, as well as a loss's input.
FEATURE_NAMES = ("x", "input", "inputs")
NAMES_BY_ROLE = {
    "logits": (
        "logits", "logit", "output", "outputs", "pred", "preds", "prediction", "predictions",
        "y_pred", "y_hat", "yhat", "scores", *FEATURE_NAMES,
    ),
    "labels": ("labels", "label", "label_ids", "y", "target", "targets", "y_true"),
    "weight": ("weight", "weights", "w", "class_weight", "class_weights"),
    "pos_weight": ("pos_weight", "pos_weights"),
}  # fmt: skip
REQUIRED_ROLES = ("logits", "labels")
WEIGHT_ROLES = ("weight", "pos_weight")


def _normalize_name(name: str) -> str:
    return re.sub(r"[ -]", "_", name.strip().lower())


def _find_entry(role: str, headers: Mapping[str, Header], example: str) -> str | None:
    names = [name for name in headers if _normalize_name(name) in NAMES_BY_ROLE[role]]
    names = [name for name in names if _normalize_name(name) == role] or names
    if len(names) > 1:
        raise UsageError(f"{' and '.join(names)} could each be the {role}; name one {role!r}")
    if not names and role in REQUIRED_ROLES:
        raise UsageError(
            f"no entry has a name for the {role} ({', '.join(NAMES_BY_ROLE[role])}); use {example}"
        )
    return names[0] if names else None


def select_entries(headers: Mapping[str, Header], example: str) -> dict[str, str]:
    """Return the entry name for each role that the file has, or raise if a role is ambiguous.

    `example` is the code that writes a valid file, for the error message.
    """
    names = {role: name for role in NAMES_BY_ROLE if (name := _find_entry(role, headers, example))}
    if _normalize_name(names["logits"]) in FEATURE_NAMES:
        label_shape = headers[names["labels"]].shape
        for name, header in headers.items():
            is_batch = len(header.shape) > 1 and header.shape[:1] == label_shape[:1]
            could_be_logits = header.kind == "f" and (is_batch or header.shape == label_shape)
            if could_be_logits and name not in names.values():
                raise UsageError(
                    f"{names['logits']} and {name} could each be the logits; name one 'logits'"
                )
    return names


def format_entry(name: str, header: Header) -> str:
    return f"{name} ({header.dtype.name}, {header.shape})"


def describe_selection(headers: Mapping[str, Header], names: Mapping[str, str]) -> str:
    """List the entries in `names` with their roles, and then every other entry."""
    used = ", ".join(
        f"{format_entry(name, headers[name])} as {role}" for role, name in names.items()
    )
    unused = ", ".join(name for name in headers if name not in names.values())
    return f"using {used}." + (f" Not used: {unused}." if unused else "")
