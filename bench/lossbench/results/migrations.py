"""Bring a result file of an earlier format up to the next one, as plain JSON.

A released format never changes, so this module spells out the names and sentences of its day and
imports none of today's.
"""

import re
from collections.abc import Callable
from typing import Any

type Json = dict[str, Any]

_KINDS = {
    "stock": "baseline",
    "compiled": "baseline",
    "composed": "library",
    "fused": "library",
    "reference": "reference",
}


def _pop_parameters(fields: Json) -> Json:
    return {name: fields.pop(name) for name in ("alpha", "gamma") if name in fields}


def _infer_cause(status: str, reason: str) -> str | None:
    if status == "unavailable":
        return (
            "no kernel" if re.fullmatch(r"\w+ has no \w+ kernel on \w+", reason) else "unsupported"
        )
    if status != "error":
        return None
    openings = {
        "not run:": "unfinished",
        "the reference run did not finish": "no reference",
        "no answer in": "timeout",
        "the worker ": "crash",
    }
    return next((c for opening, c in openings.items() if reason.startswith(opening)), "exception")


def _migrate_parity_from_1(record: Json) -> None:
    # `family` held the name of a mistake or of the probes too, and their records said
    # `check: reference` if the case never ran.
    if record["family"] in ("label shape", "unknown reduction", "integer logits"):
        record |= {"check": "arguments", "mistake": record["family"], "family": "ordinary"}
    elif record["family"] == "probes":
        record |= {"check": "convention", "family": "ordinary"}
    if record["check"] in ("arguments", "convention"):
        del record["quantity"]
    if "agreement" in record:
        record["differing"] = record.pop("out_of_bounds")
    names = [name for name in record if name.startswith("example_")]
    if example := {name.removeprefix("example_"): record.pop(name) for name in names}:
        parameters = _pop_parameters(example)
        record["example"] = example | {"parameters": parameters}


def _migrate_record_from_1(command: str, old: Json) -> Json:
    record = dict(old)
    name = old["implementation"].removesuffix(" (control)")
    control = name != old["implementation"]
    record["implementation"] = {"name": name, "kind": _KINDS.get(name, "user"), "control": control}
    record["parameters"] = _pop_parameters(record)
    record["handwritten"] = name in _KINDS and "the usual lines" in old.get("source", "")
    if old.get("grade") == "exact":
        record["grade"] = "within bound"
    if command == "parity":
        _migrate_parity_from_1(record)
    elif command == "bench":
        record["check"] = "timing"
    else:
        record["check"] = "ensemble" if "ensemble" in old else "training"
    record["cause"] = _infer_cause(old["status"], old.get("reason", ""))
    if record["cause"] == "exception" or (record["check"], old["status"]) == ("arguments", "pass"):
        record["exception"] = old["reason"].partition(":")[0]
    return record


def _migrate_from_1(command: str, content: Json) -> Json:
    records = [_migrate_record_from_1(command, record) for record in content["records"]]
    return content | {"format": 2, "records": records}


_PORT_FAMILIES = {
    "ordinary batches": "ordinary",
    "a batch with no positive": "no-positive",
    "a batch with no negative": "no-negative",
    "soft labels": "soft-labels",
    "a logit of exactly 0": "zero-logit",
    "large logits": "large-logits",
    "an upstream gradient other than 1": "grad-output",
    "transposed inputs": "transposed",
    "a large batch": "large-batch",
    "ignored labels": "ignored-labels",
    "logits with three axes": "three-axes",
    "your data": "example",
    "logits beyond ±30, infinite or NaN": "extreme-logits",
}


def _migrate_record_from_2(record: Json) -> Json:
    if record["check"] == "diagnosis":
        return record | {"check": "statement"}
    if record["check"] == "convention":
        return record | {"check": "statement", "topic": "formula"}
    if record["check"] == "port" and record["family"] in _PORT_FAMILIES:
        # There, "both wrong" meant that neither side gave finite numbers.
        agreement = record["agreement"].replace("both wrong", "not compared")
        return record | {"family": _PORT_FAMILIES[record["family"]], "agreement": agreement}
    return record


def _migrate_from_2(command: str, content: Json) -> Json:
    return content | {"format": 3, "records": list(map(_migrate_record_from_2, content["records"]))}


# By the format that each reads. It takes the command's name and the file's content.
MIGRATIONS: dict[int, Callable[[str, Json], Json]] = {1: _migrate_from_1, 2: _migrate_from_2}
