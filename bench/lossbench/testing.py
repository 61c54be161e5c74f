"""Compare two losses from a test, as `lossbench port` does from the command line.

Example:
    >>> from lossbench.testing import assert_losses_close
    >>> assert_losses_close(reference_loss, my_loss, args=(logits, labels))  # doctest: +SKIP
"""

import importlib.util
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from .errors import UsageError
from .harness.users import start_losses
from .report.comparison_text import format_comparison
from .results.user import (
    Cause,
    CauseKind,
    Comparison,
    SourceLocation,
    Untested,
    UntestedKind,
    Verdict,
)
from .spec.catalog import FRAMEWORKS
from .spec.options import Options
from .user_loss import discovery
from .user_loss.adapters import load_loss_adapter
from .user_loss.call_inference import CallHints
from .user_loss.equivalence import compare_pair, parse_cause_kinds
from .user_loss.examples import Example
from .user_loss.instrumented_execution import InstrumentedExecutor
from .user_loss.loading import parse_loss_spec
from .user_loss.pairing import pair_example_calls, pair_inferred_calls
from .user_loss.proxy import LossProxy

__all__ = [
    "Cause",
    "CauseKind",
    "Comparison",
    "SourceLocation",
    "Untested",
    "UntestedKind",
    "UsageError",
    "Verdict",
    "assert_losses_close",
    "compare_losses",
]


def _find_tensor_framework(value: Any) -> str | None:
    names = (name for name in discovery.list_imported_frameworks() if name != "keras")
    return next((name for name in names if load_loss_adapter(name).is_tensor(value)), None)


def _to_array(name: object, value: Any) -> Any:
    if framework := _find_tensor_framework(value):
        return load_loss_adapter(framework).to_array(value)
    members = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, list | tuple | Mapping) and any(map(_find_tensor_framework, members)):
        raise UsageError(
            f"argument {name} is a {type(value).__name__} of tensors; "
            "wrap the loss in a function that takes each tensor as an argument"
        )
    return value.item() if isinstance(value, np.generic) else value


def _load_losses(
    losses: Sequence[str | Callable[..., Any]], prepare: discovery.Prepare, hint: Sequence[str],
    stack: ExitStack,
) -> list[LossProxy]:  # fmt: skip
    """Run each string in a worker, and each callable in this process."""
    specs = [(parse_loss_spec(loss), prepare) for loss in losses if isinstance(loss, str)]
    started = iter(start_losses(specs, Options(), stack))
    # Ties between the imported frameworks go to that of the example's tensors.
    frameworks = list(dict.fromkeys([*hint, *discovery.list_imported_frameworks()]))
    frameworks = frameworks or [name for name in FRAMEWORKS if importlib.util.find_spec(name)]

    def load_callable(loss: Callable[..., Any]) -> LossProxy:
        return discovery.find_framework(
            loss,
            frameworks,
            lambda framework: InstrumentedExecutor(framework, loss).handle,
            prepare,
        )

    return [
        next(started).proxy if isinstance(loss, str) else load_callable(loss) for loss in losses
    ]


def compare_losses(
    old: str | Callable[..., Any],
    new: str | Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    allow: Collection[str] | str = (),
) -> Comparison:
    """Compare two losses' values and gradients, and locate each difference in their source.

    Args:
        old: The reference: a function, an instance or a class, which runs in this process; or
            "FILE.py:NAME" or "module:NAME", which runs in a worker and so may use another Python.
        new: The loss to check, in the same or another framework.
        args: The positional arguments of one call, in `old`'s order. A tensor may be of any
            supported framework, or a NumPy array. Further batches are derived from the tensors.
            If there is no tensor in `args` or `kwargs`, the call is inferred.
        kwargs: The keyword arguments of that call. A class's constructor gets those that it names.
        rtol: A relative tolerance, which applies where it is wider than the default.
        allow: The kinds of cause to accept, such as `"gradient-at-zero"`.

    Returns:
        The `verdict`, the `causes` of any difference, and what is `untested`.

    Raises:
        UsageError: If a loss cannot be loaded or called, or an argument is invalid.
    """
    if not isinstance(args, list | tuple):
        raise UsageError(
            f"args is a {type(args).__name__}; expected a tuple, such as (logits, labels)"
        )
    if rtol is not None and not (math.isfinite(rtol) and 0 <= rtol < 1):
        raise UsageError(f"rtol is {rtol}; expected a number in [0, 1)")
    allowed, kwargs = parse_cause_kinds(allow), kwargs or {}
    example = Example(
        [_to_array(index, value) for index, value in enumerate(args)],
        {key: _to_array(key, value) for key, value in kwargs.items()},
    )
    has_tensors = bool(args) or any(isinstance(v, np.ndarray) for v in example.kwargs.values())
    hints = CallHints({} if has_tensors else example.kwargs)
    prepare = discovery.make_preparer(hints, example if has_tensors else None)
    tensor_frameworks = filter(None, map(_find_tensor_framework, (*args, *kwargs.values())))
    with ExitStack() as stack:
        old_proxy, new_proxy = _load_losses((old, new), prepare, list(tensor_frameworks), stack)
        if has_tensors:
            pair, sampler = pair_example_calls(old_proxy, new_proxy, example)
        else:
            pair, sampler = pair_inferred_calls(old_proxy, new_proxy, hints)
        return compare_pair(replace(pair, rtol=rtol or 0.0), sampler, allow=allowed).comparison


def assert_losses_close(
    old: str | Callable[..., Any],
    new: str | Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    allow: Collection[str] | str = (),
) -> Comparison:
    """Call `compare_losses`, and raise `AssertionError` unless the verdict is "same"."""
    __tracebackhide__ = True  # pytest shows the caller's line
    comparison = compare_losses(old, new, args, kwargs, rtol, allow)
    if comparison.verdict is not Verdict.SAME:
        raise AssertionError(format_comparison(comparison))
    return comparison
