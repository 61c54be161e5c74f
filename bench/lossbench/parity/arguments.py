"""Check how an implementation responds to an invalid call."""

import contextlib
import doctest
import importlib
import io
from typing import Any

import numpy as np

from ..errors import Failure, UnavailableError, summarize_exception
from ..results.parity import ArgumentsRecord
from ..spec.cases import Case
from ..spec.invalid_calls import INVALID_CALLS, InvalidCall
from ..worker import targets
from ..worker.runner import Runner

LABEL_NAMES = ("label", "labels", "target", "targets")


def check_invalid_call(runner: Runner, case: Case, name: str) -> ArgumentsRecord:
    invalid_call = INVALID_CALLS[name]
    try:
        if not invalid_call.applies_to(case):
            raise UnavailableError(f"{case.implementation} is not held to this")
        run_check = (
            _check_documented_example if invalid_call.kind == "example" else _run_invalid_call
        )
        return ArgumentsRecord(
            **case.get_axes(), mistake=name, **run_check(runner, case, invalid_call)
        )
    except UnavailableError as error:
        return ArgumentsRecord.make_pending(case, mistake=name).with_failure(
            Failure.from_exception(error)
        )


def _run_invalid_call(runner: Runner, case: Case, invalid_call: InvalidCall) -> dict[str, Any]:
    adapter = runner.adapter
    tensors = {
        "x": (invalid_call.logits or case.shape, 1, invalid_call.dtype or case.dtype),
        "y": (invalid_call.labels or case.shape, invalid_call.label, case.dtype),
    }
    try:
        target = runner.resolve_target(
            case.to_case(reduction=invalid_call.reduction or case.reduction)
        )
        inputs = {
            name: adapter.make_tensor(np.full(shape, float(value)), dtype, case.device)
            for name, (shape, value, dtype) in tensors.items()
        }
        result = adapter.to_output(target.function(**inputs)).values
    except UnavailableError:
        raise
    except (Exception, SystemExit) as error:
        failure = runner.classify_error(case, error)
        if case.implementation.is_library and failure.cause.is_unavailable:
            raise UnavailableError(failure.reason) from error
        return {
            "status": "pass",
            "reason": summarize_exception(error),
            "exception": type(error).__name__,
        }
    if invalid_call.kind == "bad label" and case.device != "cpu" and np.isnan(result).all():
        return {"status": "pass", "reason": "returns NaN, since raising would wait for the device"}
    lines = [f"import {case.framework}", target.setup, ""]
    lines += [
        adapter.FULL_TEMPLATE.format(
            name=name, shape=list(shape), value=value, dtype=dtype, device=case.device
        )
        for name, (shape, value, dtype) in tensors.items()
    ]
    lines.append(f"print({target.expression}.flatten()[0].item(), 'should be', 'an error')")
    return {
        "status": "fail",
        "reason": "returns a number",
        "source": target.source,
        "handwritten": target.handwritten,
        "got": float(result.flat[0]),
        "reproducer": "\n".join(lines),
    }


def _check_documented_example(
    runner: Runner, case: Case, invalid_call: InvalidCall
) -> dict[str, Any]:
    """Run the example in the stock function's docstring as far as its labels, and look at them."""
    adapter, resolved = runner.adapter, targets.find_callable(case, set())
    lines = [f"import {case.framework}", f"import {adapter.STOCK_MODULES[0]} as F"]
    scope = {case.framework: importlib.import_module(case.framework)}
    for example in doctest.DocTestParser().get_examples(resolved.callable.__doc__ or ""):
        lines.append(example.source.rstrip())
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                exec(example.source, scope)
        except Exception as error:
            raise UnavailableError(
                f"its example does not run: {summarize_exception(error)}"
            ) from error
        for name in filter(lambda name: adapter.is_tensor(scope.get(name)), LABEL_NAMES):
            labels = adapter.to_output(scope[name]).values
            if labels.min() >= 0 and labels.max() <= 1:
                return {"status": "pass", "source": resolved.source}
            bound, actual, limit = (
                ("min", labels.min(), 0) if labels.min() < 0 else ("max", labels.max(), 1)
            )
            lines.append(f"print({name}.{bound}().item(), 'should be', {limit})")
            return {
                "status": "fail",
                "reason": f"a label of {actual:g}",
                "source": resolved.source,
                "got": float(actual),
                "reproducer": "\n".join(dict.fromkeys(lines)),
            }
    raise UnavailableError("it has no documented example with labels")
