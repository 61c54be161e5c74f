"""Find the function that a case calls, and the lines that call it in a reproducer."""

import importlib
import inspect
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from ..errors import UnavailableError
from ..spec.cases import SPARSE_FORMS, Case
from ..spec.catalog import ALL_LOSSES, SIGLIP
from ..spec.implementations import COMPILED
from ..spec.options import Options
from ..user_loss.binding import copy_function
from . import baselines, frameworks, handwritten, user_cases
from .frameworks import Function, Tensor
from .heads import bind_fused_head, bind_siglip


class Target(NamedTuple):
    function: Function  # of x, y and the other tensors by keyword
    source: str
    setup: str  # the lines that define it in a reproducer
    expression: str | None  # and what calls it, if one expression can
    handwritten: bool = False


class ResolvedCallable(NamedTuple):
    """A function or a class."""

    callable: Any
    name: str
    source: str
    setup: str
    functional: ModuleType | None = None  # what a handwritten function takes first, as F


def resolve_target(case: Case, weights: tuple[str, ...], options: Options) -> Target:
    implementation = case.implementation.without_control
    if not case.is_supported:
        raise UnavailableError(f"{case.framework} has no mode {case.mode!r}")
    if implementation.call and (spec := implementation.call.formula_spec):
        source = f"the {implementation.call.formula_mode} formula of {spec}"
        return Target(user_cases.bind_case(case, options).function, source, "", None)
    if implementation.is_user_defined:
        call = user_cases.bind_case(case, options)
        return Target(call.function, implementation.name, call.setup, call.expression)
    if case.is_head and case.mode == "module":
        raise UnavailableError("the suite calls a linear head only as a function")
    # Cases that differ only in their numbers share a compilation.
    family = case.family if case.family == "strided" else "ordinary"
    return _target(
        case.to_case(implementation=implementation, family=family, upstream=None), weights
    )


def get_varied_parameter(case: Case) -> str | None:
    """The parameter that each call is given, as a tensor or as the next value of a schedule."""
    if case.varies != "parameter":
        return case.per_class
    if not (parameters := ALL_LOSSES[case.loss].parameters):
        raise UnavailableError(f"{case.loss} has no parameter to schedule")
    return min(parameters, key=lambda parameter: parameter.is_exponent).name


def _reduction(case: Case) -> dict[str, Any]:
    loss = ALL_LOSSES[case.loss]
    keywords: dict[str, Any] = {}
    if loss.has_labels and loss.has_reduction:
        keywords["reduction"] = case.reduction
    if case.dim or (case.is_segmentation and not case.implementation.is_library):
        keywords["dim"] = list(case.overlap_axes)
    return keywords


def _library_keywords(case: Case) -> dict[str, Any]:
    keywords: dict[str, Any] = {"backend": case.implementation.name}
    if case.ignored:
        marker = case.ignore_index
        keywords["ignore_index"] = int(marker) if marker.is_integer() else marker
    if case.label_smoothing:
        keywords["label_smoothing"] = case.label_smoothing
    return keywords


@cache
def _import_if_it_works(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception:  # beside a CPU-only Torch, PyPI's torchvision fails with a RuntimeError
        return None


def find_callable(case: Case, keywords: set[str]) -> ResolvedCallable:
    """The best function or module of the case's implementation that takes these keywords."""
    adapter, loss, module = (
        frameworks.load_adapter(case.framework),
        ALL_LOSSES[case.loss],
        case.mode == "module",
    )
    name = loss.module if module else loss.functions[case.framework]
    if case.implementation.is_library:
        place = adapter.import_library()
        setup = f"from {place.__name__} import {name}"
        return ResolvedCallable(getattr(place, name), name, f"{place.__name__}.{name}", setup)
    if loss.elementwise_term:  # `baselines.add_dice` adds the other term
        if module:
            raise UnavailableError(f"{case.framework} has no such module")
        term = ALL_LOSSES[loss.elementwise_term]
        term_keywords = {"reduction", *(p.name for p in term.parameters), *keywords & {"weight"}}
        resolved = find_callable(case.to_case(loss=term.name), term_keywords)
        return resolved._replace(source=f"the usual lines for Dice, plus {resolved.source}")
    stock = [f"{case.framework}.nn"] if module else adapter.STOCK_MODULES
    # No stock function takes a tensor for a parameter.
    for place in filter(None, map(_import_if_it_works, () if case.per_class else stock)):
        found = getattr(place, name, None)
        if found and (not keywords or keywords <= set(inspect.signature(found).parameters)):
            setup = f"from {place.__name__} import {name}"
            return ResolvedCallable(found, name, f"{place.__name__}.{name}", setup)
    name = case.loss.replace("-", "_")
    if module or not hasattr(handwritten, name):
        raise UnavailableError(f"{case.framework} has no such {'module' if module else 'function'}")
    found = getattr(handwritten, name)
    setup = f"import {adapter.STOCK_MODULES[0]} as F\nfrom typing import Any\n\n"
    setup += inspect.getsource(found)
    basis = "sigmoid" if case.is_segmentation else "BCE with logits"
    source = f"the usual lines over {case.framework}'s {basis}"
    return ResolvedCallable(
        found, name, source, setup, importlib.import_module(adapter.STOCK_MODULES[0])
    )


def _call(case: Case, found: ResolvedCallable) -> baselines.Call:
    loss, functional = found.callable, found.functional
    labelled, module = ALL_LOSSES[case.loss].has_labels, case.mode == "module"
    library, indices = case.implementation.is_library, None
    if library and case.label_form not in (None, *SPARSE_FORMS):
        indices = frameworks.load_adapter(case.framework).import_library().Indices
    if library and case.is_head:
        loss = bind_fused_head(case, loss)
    class_axis = case.class_axis
    casts = case.is_compiled and case.framework == "torch" and not library

    def call(x: Tensor, y: Tensor, values: Tensor, keywords: dict[str, Any]) -> Tensor:
        if not labelled:
            return loss(**keywords)(x) if module else loss(x, **keywords)
        if indices is not None:
            y = indices(y, values, class_axis)
        if casts:
            y = y.to(x.dtype)
        if module:
            return loss(**keywords)(x, y)
        if functional is not None:
            return loss(functional, x, y, **keywords)
        return loss(x, y, **keywords)

    return call


@lru_cache(maxsize=256)
def _target(case: Case, weights: tuple[str, ...]) -> Target:
    adapter, library = frameworks.load_adapter(case.framework), case.implementation.is_library
    if case.loss == SIGLIP.name:
        siglip, source = bind_siglip(case)
        return _apply_mode(case, Target(siglip, source, "", None, handwritten=not library))
    plain = {**_reduction(case), **case.parameters, **(_library_keywords(case) if library else {})}
    found = find_callable(case, {*plain, *weights, *["weight"] * bool(case.ignored)})
    bare = copy_function(_call(case, found))
    call = bare
    if not library:
        if ALL_LOSSES[case.loss].elementwise_term:
            call = copy_function(baselines.add_dice(call, case, adapter))
        call = baselines.extend_baseline(call, case, adapter)
    varied = get_varied_parameter(case)
    linear = importlib.import_module(adapter.STOCK_MODULES[0]).linear

    def function(
        x: Tensor, y: Tensor, values: Tensor = None, weight: Tensor = None,
        pos_weight: Tensor = None, parameter: Tensor = None, linear_weight: Tensor = None,
        bias: Tensor = None,
    ) -> Tensor:  # fmt: skip
        keywords = plain
        if linear_weight is not None:
            x = (x, linear_weight, bias) if library else linear(x, linear_weight, bias)
        if weight is not None:
            keywords = {**keywords, "weight": weight}
        if pos_weight is not None:
            keywords = {**keywords, "pos_weight": pos_weight}
        if varied is not None:
            keywords = {**keywords, varied: parameter}
        return call(x, y, values, keywords)

    source = found.source
    if case.is_head:
        source = f"fused_linear_loss with {source}" if library else f"linear, then {source}"
    name = f"{adapter.COMPILER}({found.name})" if case.is_compiled else found.name
    is_one_call = call is bare and case.label_form is None and varied is None and not case.is_head
    expression = _expression(case, found, name, weights, plain) if is_one_call else None
    is_handwritten = found.functional is not None or (case.is_segmentation and not library)
    return _apply_mode(case, Target(function, source, found.setup, expression, is_handwritten))


def _apply_mode(case: Case, target: Target) -> Target:
    """Compile or checkpoint `target.function`, as `case` requires."""
    adapter, function, source = frameworks.load_adapter(case.framework), *target[:2]
    if case.is_compiled:
        whole = case.implementation == COMPILED
        function = adapter.compile(copy_function(function), whole, case.varies is not None)
        source = f"{adapter.COMPILER} of {source}"
    elif case.mode == "checkpoint":
        function = adapter.wrap_checkpoint(function)
    if case.label_form in SPARSE_FORMS and not case.implementation.is_library:
        function = _densified(function)
    return target._replace(function=function, source=source)


def _densified(function: Function) -> Any:
    """Outside any compiled graph, which takes no sparse tensor, but inside the clock."""
    return lambda x, y, **others: function(x, y=y.to_dense(), **others)


def _expression(
    case: Case,
    found: ResolvedCallable,
    name: str,
    weights: tuple[str, ...],
    keywords: dict[str, Any],
) -> str:
    inputs = (
        ["F"] * (found.functional is not None) + ["x"] + ["y"] * ALL_LOSSES[case.loss].has_labels
    )
    listed = [f"{weight}={weight}" for weight in weights]
    listed += [f"{k}={v!r}" if v == v else f"{k}=float('nan')" for k, v in keywords.items()]
    if case.mode == "module":
        return f"{name}({', '.join(listed)})({', '.join(inputs)})"
    return f"{name}({', '.join(inputs + listed)})"
