"""Shrink a failure to a minimal input, and write a script that reproduces it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..oracle.grading import GradeResult
from ..results.parity import Example
from ..spec.cases import Case, Quantity, count_elements
from ..spec.catalog import LOSSES
from ..spec.inputs import Inputs
from ..spec.parameters import Parameter
from ..worker.runner import Runner, get_weight_names
from . import variants
from .candidates import Candidate, Element, grade_candidate, make_constant_inputs

LENGTHS = (1, 16, 256, 8192, 2**17, 2**20)


def _get_element(case: Case, case_inputs: Inputs, index: tuple[int, ...]) -> Element:
    def get_value(array: Any) -> Any:
        return (
            None
            if array is None
            else float(np.broadcast_to(array, case_inputs.logits.shape)[index])
        )

    grad_output = (
        case_inputs.upstream[..., None]
        if case_inputs.upstream.ndim < case_inputs.logits.ndim
        else case_inputs.upstream
    )
    return Element(
        *map(
            get_value,
            (
                case_inputs.logits,
                case_inputs.labels,
                grad_output,
                case_inputs.weight,
                case_inputs.pos_weight,
            ),
        )
    )


def _iterate_shapes(runner: Runner, case: Case) -> Iterator[tuple[int, ...]]:
    """Yield shapes of increasing size, keeping the rank and any class count that the user set."""
    if not case.is_compiled:  # another shape would be another compilation
        ones, options = (1,) * (len(case.shape) - 1), runner.options
        for length in LENGTHS:
            if case.implementation.is_user_defined and (options.shapes or options.data):
                shape = (length, *ones[1:], case.shape[-1])[-len(case.shape) :]
            else:
                shape = (*ones, length)
            if math.prod(shape) < count_elements(case):
                yield shape
    yield case.shape


def _iterate_simplifications(
    runner: Runner, example: Candidate
) -> Iterator[Callable[[Candidate], Candidate]]:
    """Yield transformations that each remove one feature the failure may not require."""

    def replace_axes(**changes: Any) -> Callable[[Candidate], Candidate]:
        return lambda e: e._replace(case=e.case.to_case(**changes))

    def replace_element(**changes: Any) -> Callable[[Candidate], Candidate]:
        return lambda e: e._replace(element=e.element._replace(**changes))

    def reset_parameter(parameter: Parameter) -> Callable[[Candidate], Candidate]:
        return lambda e: replace_axes(
            parameters=e.case.parameters | {parameter.name: parameter.default}
        )(e)

    yield replace_element(upstream=1.0)
    yield replace_element(label=float(example.element.label >= 0.5))
    yield replace_element(label=round(example.element.label, 1))
    if not example.case.is_compiled:
        yield replace_element(
            weight=example.element.weight and 2.0, pos_weight=example.element.pos_weight and 2.0
        )
        yield replace_element(weight=None, pos_weight=None)
        yield replace_axes(mode=None, label_dtype=None, family="ordinary")
        yield from (
            replace_axes(**{axis: None}) for axis in ("label_form", "label_smoothing", "per_class")
        )
        if 0 <= example.element.label <= 1:
            yield replace_axes(ignored=None)
        if not example.case.implementation.is_user_defined:
            yield replace_axes(reduction="none")
            for parameter in reversed(LOSSES[example.case.loss].parameters):
                yield reset_parameter(parameter)


def _shrink_example(
    runner: Runner, start: Candidate, is_failing: Callable[[Candidate], bool]
) -> Candidate | None:
    eager = start._replace(case=start.case.to_case(mode=None))
    if start.case.mode == "compile" and is_failing(eager):
        start = eager
    sized = (
        start._replace(case=start.case.to_case(shape=s))
        for s in _iterate_shapes(runner, start.case)
    )
    example = next(filter(is_failing, sized), None)
    if example is None:
        return None
    for step in _iterate_simplifications(runner, example):
        if step(example) != example and is_failing(step(example)):
            example = step(example)
    x = example.element.logit
    candidates = [1.0, -1.0]
    if math.isfinite(x):
        steps = (2, 3, 5, 8, 10, 17, 20, 30, 40, 100, 1000)
        candidates += [math.copysign(step, x) for step in steps if step < abs(x)]
        candidates += [float(f"{x:.1g}") + 0.0, float(f"{x:.2g}")]  # + 0.0 turns −0 into 0
    if count_elements(example.case) > 2**17:  # each attempt is slow
        candidates = candidates[:1]
    attempts = (example._replace(element=example.element._replace(logit=c)) for c in candidates)
    return next(filter(is_failing, attempts), example)


def minimize_failure(
    runner: Runner, case: Case, case_inputs: Inputs, quantity: Quantity, grade_result: GradeResult
) -> dict[str, Any]:
    """Return record fields for a minimal input with the same symptom, or {} if none is found."""
    grade_results: dict[Candidate, GradeResult] = {}

    def is_failing(example: Candidate) -> bool:
        if (result := grade_candidate(runner, example, quantity)) is None:
            return False
        grade_results[example] = result
        return result.severity >= grade_result.severity

    elements = [
        _get_element(case, case_inputs, index)
        for index in _find_suspect_indices(case_inputs, quantity, grade_result)
    ]
    # A mean of the dtype's maximum may legitimately round to inf, but not a mean of a quarter of
    # it.
    for element in [*elements, *(e._replace(logit=e.logit / 4) for e in elements[:1])]:
        example = _shrink_example(runner, Candidate(case, element), is_failing)
        if example is not None:
            actual, expected = grade_results[example].worst_element
            also_in = variants.find_failing_variants(
                runner, example, quantity, grade_results[example].severity
            )
            fields = {"got": actual, "expected": expected, "also_in": also_in or None}
            return _build_example_fields(runner, example, quantity, expected) | fields
    return {}


def _find_suspect_indices(
    case_inputs: Inputs, quantity: Quantity, grade_result: GradeResult
) -> list[tuple[int, ...]]:
    """Return candidate elements for the worst symptom, which a reduced value does not identify."""
    if case_inputs.logits.size == 0:
        return []
    worst = grade_result.severities == grade_result.severity
    sizes = np.nan_to_num(abs(case_inputs.logits), nan=np.inf)
    if worst.shape == sizes.shape:
        flat_indices = [np.flatnonzero(worst)[np.argmin(sizes[worst])]]
    else:
        spread = worst[..., None] if quantity == "value" else worst
        rows = np.flatnonzero(np.broadcast_to(spread, sizes.shape))
        logits = np.nan_to_num(case_inputs.logits.ravel()[rows])
        margins = logits * (1 - 2 * case_inputs.labels.ravel()[rows])
        flat_indices = [
            rows[np.argmax(margins)],
            rows[np.argmin(margins)],
            rows[np.argmin(abs(logits))],
        ]
        flat_indices += [
            rows[pick(case_inputs.labels.ravel()[rows])] for pick in (np.argmax, np.argmin)
        ]
    return [tuple(map(int, np.unravel_index(pick, sizes.shape))) for pick in flat_indices]


def minimize_exception(
    runner: Runner, case: Case, case_inputs: Inputs, exception_type: type
) -> dict[str, Any]:
    def is_failing(example: Candidate) -> bool:
        try:
            runner.run_case(example.case, make_constant_inputs(example.case, example.element))
        except (Exception, SystemExit) as error:
            return (
                type(error) is exception_type
                and not runner.classify_error(example.case, error).cause.is_unavailable
            )
        return False

    if case.is_compiled:
        return {}
    element = (
        _get_element(case, case_inputs, (0,) * len(case.shape))
        if case_inputs.logits.size
        else Element(1, 0)
    )
    example = _shrink_example(runner, Candidate(case, element), is_failing)
    quantity = case.gradient.quantity if case.gradient else "value"
    if example is None:
        return {}
    also_in = variants.find_raising_variants(example, is_failing)
    try:
        return _build_example_fields(runner, example, quantity, None) | {"also_in": also_in or None}
    except Exception:  # it failed before there was a function to call
        return {}


def format_float_literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f"float({str(number)!r})"


def _build_example_fields(
    runner: Runner, example: Candidate, quantity: Quantity, expected: float | None
) -> dict[str, Any]:
    case, adapter = example.case, runner.adapter
    block = make_constant_inputs(case, example.element)
    element = (
        _get_element(case, block, (0,) * len(case.shape))
        if count_elements(case)
        else example.element
    )
    target = runner.resolve_target(case, get_weight_names(block))
    tensors = {"x": (element.logit, case.shape, case.dtype)}
    if LOSSES[case.loss].has_labels or case.implementation.is_user_defined:
        tensors["y"] = (element.label, case.shape, runner.make_arrays(case, block)["y"][1])
    tensors |= {
        w: (getattr(element, w), case.shape[-1:], case.dtype) for w in get_weight_names(block)
    }
    lines = [f"import {case.framework}", target.setup, ""]
    lines += [
        adapter.FULL_TEMPLATE.format(
            name=name,
            shape=list(shape),
            value=format_float_literal(value),
            dtype=dtype,
            device=case.device,
        )
        for name, (value, shape, dtype) in tensors.items()
    ]
    wrt_name = dict(case.gradients).get(quantity)
    lines += [
        adapter.REQUIRES_GRAD_TEMPLATE.format(name=name) for _, name in case.gradients if wrt_name
    ]
    context = adapter.AUTOCAST_TEMPLATE.format(device=case.device, dtype=case.dtype)
    lines.append(
        f"with {context}:\n    " * (case.mode == "autocast") + f"loss = {target.expression}"
    )
    lines += (
        [f"gradient = {adapter.GRADIENT_TEMPLATE.format(of=wrt_name, upstream=element.upstream)}"]
        if wrt_name
        else []
    )
    if expected is not None:
        result = f"{'gradient' if wrt_name else 'loss'}.flatten()[-1].item()"
        lines.append(f"print({result}, 'should be', {format_float_literal(expected)})")
    # No script is generated for index or sparse labels, strided memory or the other modes.
    is_simple_call = (
        case.mode in (None, "module", "autocast", "compile") and case.family != "strided"
    )
    is_standalone = is_simple_call and target.expression is not None
    return {
        "example": Example(
            shape=case.shape,
            parameters=case.parameters,
            reduction=case.reduction,
            mode=case.mode,
            **element._asdict(),
        ),
        "reproducer": "\n".join(lines) if is_standalone else None,
    }
