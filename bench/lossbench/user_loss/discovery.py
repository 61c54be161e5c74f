"""Guess a loss's framework from its imports, and find a call that works in one."""

import ast
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import Cause, Failure, UsageError
from .adapters import UNSUPPORTED_FRAMEWORKS, USER_FRAMEWORKS
from .call_inference import CallHints, check_argument_names, infer_call
from .examples import Example, bind_example
from .execution import Description, LossFailure
from .proxy import LossProxy, SendRequest, make_unavailable_error

type Loss = str | Callable[..., Any]
type Prepare = Callable[[LossProxy], LossProxy | Failure]

_FOREIGN_TENSOR_ERRORS = ("TypeError", "AttributeError", "ValueError")
DEFINITION_WEIGHT = 100  # of a name that the loss's own definition uses, against an import


@dataclass(frozen=True)
class _Fallback(Failure):
    """The example fails in this framework. `proxy` is used if no other framework is better."""

    proxy: LossProxy | None = None


def get_loss_name(loss: Loss) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def _count_file_packages(path: Path, name: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # the worker reports it, or has a newer Python
        return counts
    packages: dict[str, list[str]] = {}  # by the name that an import binds

    def count_imports(root: ast.AST, weight: int) -> None:
        for node in ast.walk(root):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                packages[alias.asname or alias.name.partition(".")[0]] = parts
                counts.update(dict.fromkeys(parts, weight))

    count_imports(tree, 1)
    for node in tree.body:
        targets = [getattr(each, "id", None) for each in getattr(node, "targets", ())]
        if name.partition(".")[0] in (getattr(node, "name", None), *targets):
            count_imports(node, DEFINITION_WEIGHT)
            for used in (each.id for each in ast.walk(node) if isinstance(each, ast.Name)):
                counts.update(dict.fromkeys(packages.get(used, ()), DEFINITION_WEIGHT))
    return counts


def count_packages(loss: Loss) -> Counter[str]:
    """Return a score for each package name that `loss` or its module refers to."""
    if isinstance(loss, str):
        location, _, name = loss.rpartition(":")
        is_file = location.lower().endswith(".py")
        path = Path(location if is_file else location.replace(".", "/") + ".py")
        counts = _count_file_packages(path, name) if path.is_file() else Counter()
        return counts + Counter(
            dict.fromkeys([] if is_file else location.split("."), DEFINITION_WEIGHT)
        )
    function = inspect.unwrap(getattr(loss, "func", loss))
    kinds = inspect.getmro(function if inspect.isclass(function) else type(function))
    modules = [getattr(each, "__module__", None) or "" for each in (function, *kinds)]
    counts = Counter({part: DEFINITION_WEIGHT for module in modules for part in module.split(".")})
    used = getattr(getattr(function, "__code__", None), "co_names", ())
    for key, value in getattr(function, "__globals__", {}).items():
        if isinstance(value, ModuleType):
            counts[value.__name__.partition(".")[0]] += DEFINITION_WEIGHT if key in used else 1
    return counts


def rank_frameworks(packages: Mapping[str, int], available: Iterable[str]) -> list[str]:
    """Return the `available` frameworks that `packages` suggest, best first, or else all."""
    scores = {
        name: sum(packages.get(package, 0) for package in USER_FRAMEWORKS[name].packages)
        for name in available
    }
    # A Keras loss may use its back end's functions too.
    suggested = sorted(
        filter(scores.__getitem__, scores),
        key=lambda name: (name != "keras" or scores[name] < DEFINITION_WEIGHT, -scores[name]),
    )
    is_foreign = any(packages.get(package) for package in UNSUPPORTED_FRAMEWORKS)
    return suggested or ([] if is_foreign else list(scores))


def list_imported_frameworks() -> list[str]:
    return [name for name in USER_FRAMEWORKS if name in sys.modules]


def make_preparer(hints: CallHints, example: Example | None) -> Prepare:
    """Return the step that gives a loaded loss its arguments, and without `example` its call."""

    def prepare(proxy: LossProxy) -> LossProxy | Failure:
        check_argument_names(proxy.name, proxy.description.signature, hints.arguments)
        if example is None:
            return infer_call(proxy, hints)
        proxy = proxy.with_arguments(hints.arguments)
        # This call only rules out a wrong guess of the framework.
        (bound,), sampler = bind_example([proxy], example)
        outcome = bound.request("evaluate", sampler.batch)
        is_foreign = isinstance(outcome, Failure) and outcome.exception in _FOREIGN_TENSOR_ERRORS
        return _Fallback(outcome.cause, outcome.reason, proxy=proxy) if is_foreign else proxy

    return prepare


def make_impl_preparer(
    hints: CallHints, parameters: Mapping[str, Any], arguments: Mapping[str, Any]
) -> Prepare:
    """Return the step for an `--impl`, which gets each value only if it has such a parameter."""

    def prepare(proxy: LossProxy) -> LossProxy | Failure:
        signature = proxy.description.signature
        accepted = {*signature.parameters, *(arguments if signature.has_var_keyword else ())}
        values = {key: each for key, each in {**parameters, **arguments}.items() if key in accepted}
        return infer_call(proxy, replace(hints, arguments=values))

    return prepare


def find_framework(
    loss: Loss, frameworks: Sequence[str], connect: Callable[[str], SendRequest], prepare: Prepare
) -> LossProxy:
    """Return `loss` in the first of `frameworks` in which it loads and `prepare` succeeds."""
    name, packages = get_loss_name(loss), count_packages(loss)
    failures: dict[str, Failure] = {}
    for framework in rank_frameworks(packages, frameworks):
        send_request = connect(framework)
        reply = send_request("describe")
        if isinstance(reply, Description):
            reply = prepare(LossProxy(name, framework, send_request, reply))
            if isinstance(reply, LossProxy):
                return reply
        elif reply.cause is Cause.EXCEPTION and not reply.exception:  # such as no such name
            raise UsageError(reply.reason)
        failures[framework] = reply
    for failure in failures.values():
        if isinstance(failure, _Fallback) and failure.proxy:
            return failure.proxy
    missing = [f.missing_module for f in failures.values() if isinstance(f, LossFailure)]
    for package, title in UNSUPPORTED_FRAMEWORKS.items():
        if package in missing or packages[package] >= (DEFINITION_WEIGHT if failures else 1):
            raise UsageError(
                f"{name} uses {title}, which lossbench does not support. It takes losses in "
                "Torch, Paddle, JAX, and Keras 3 on the JAX or Torch back end"
            )
    if not failures:
        raise UsageError(f"cannot tell the framework of {name}: none is installed")
    framework, failure = next(iter(failures.items()))
    if failure.cause is Cause.UNSUPPORTED:
        raise make_unavailable_error(name, framework, failure)
    listed = "\n".join(f"  with {framework}: {each.reason}" for framework, each in failures.items())
    raise UsageError(
        f"no trial call of {name} worked, with dense labels or with class indices.\n{listed}\n"
        "If it needs a certain shape, give --shape. If it is called in another way, save the "
        "arguments of one call and give them to port with --example"
    )
