"""The flags that name a user's own loss, and their checks."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from typer import Option

from ..errors import UsageError
from ..spec.calls import LABELS, Labels
from ..spec.catalog import PARAMETER_NAMES
from ..spec.implementations import Implementation, Kind
from ..spec.parameters import Parameters, Value
from ..user_loss.loading import parse_loss_spec
from .flags import StringList

Impl = Annotated[
    StringList,
    Option(
        metavar="FILE.py:NAME",
        help="Your own loss (or package.module:NAME): a function, instance or class, called as "
        "f(logits, labels). May repeat. The file is run.",
    ),
]
ImplArg = Annotated[
    StringList, Option(metavar="KEY=VALUE", help="An argument of your loss; may repeat.")
]
Takes = Annotated[
    str | None,
    Option(
        metavar="LABELS",
        help=f"The labels that your loss takes: {', '.join(LABELS)}. Default: found by trial.",
    ),
]
Strict = Annotated[
    bool, Option("--strict", help="Fail unless your loss is within the error bound throughout.")
]


def parse_literal(text: str) -> Any:
    booleans = {"true": True, "false": False}
    try:
        return booleans[text.lower()] if text.lower() in booleans else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def parse_key_values(
    flag: str, values: Sequence[str] | None, example: str, is_name: Callable[[str], bool] = bool
) -> Iterator[tuple[str, str]]:
    for value in values or ():
        key, equals, text = (part.strip() for part in value.partition("="))
        if not (is_name(key) and equals):
            raise UsageError(f"{flag} {value!r} has no name and value; expected the form {example}")
        yield key, text


def parse_arguments(flag: str, values: Sequence[str] | None) -> dict[str, Any]:
    return {
        key: parse_literal(text)
        for key, text in parse_key_values(flag, values, "gamma=1.5", str.isidentifier)
    }


def parse_label_kind(value: str | None) -> Labels | None:
    if value is not None and value.strip().lower() not in LABELS:
        raise UsageError(f"--takes {value!r} is not known; expected one of {', '.join(LABELS)}")
    return next((kind for kind in LABELS if value and kind == value.strip().lower()), None)


def parse_impls(values: Sequence[str] | None, losses: Sequence[str]) -> tuple[Implementation, ...]:
    specs = dict.fromkeys(map(parse_loss_spec, values or ()))
    if specs and len(losses) > 1:
        raise UsageError("--impl needs one --loss to be held to, or none")
    return tuple(Implementation(each, Kind.USER) for each in specs)


def merge_parameters(flagged: Mapping[str, Value], arguments: Mapping[str, Any]) -> Parameters:
    """A parameter that goes to the user's loss by --impl-arg is the reference's too."""
    passed = {
        name: value if isinstance(value, bool) else float(value)
        for name, value in arguments.items()
        if name in PARAMETER_NAMES and isinstance(value, (int, float))
    }
    for name, value in passed.items():
        if flagged.get(name, value) != value:
            flag = f"--{name.replace('_', '-')} {flagged[name]:g}"
            raise UsageError(f"{flag} and --impl-arg {name}={value:g} disagree")
    return Parameters(flagged, **passed)
