"""Run a failure's minimal example in other dtypes and modes, to find which are affected."""

import math
from collections.abc import Callable, Iterator

from ..results.parity import SYMPTOMS, Variant
from ..spec.arrays import get_finfo, round_to_dtype
from ..spec.cases import Case, Mode, Quantity, count_elements
from ..spec.catalog import DTYPES, LOSSES
from ..spec.implementations import COMPILED
from ..worker.runner import Runner
from .candidates import Candidate, grade_candidate
from .configurations import SHAPE

# A probability rounds to 1 from a logit of 7 in bfloat16, 9 in float16, 17 in float32 and 37 in
# float64, and to 0 from −17 in float16, −104 in float32 and −746 in float64.
LOGITS = (3, 5, 7, 9, 17, 20, 37, 50, 104, 400, 746)
# Omitted: channels-last, which equal elements cannot show, and autocast, which only sets dtypes.
MODES: tuple[Mode, ...] = ("module", "static", "subclass", "dtensor", "checkpoint")
MAX_SEARCH_ELEMENTS = 2**17  # a larger example is tried only with its own logit

_LOST_DIGITS = (SYMPTOMS.index("digits lost") + 1, SYMPTOMS.index("no digit right") + 1)
_outcome_cache: dict[tuple[Candidate, Quantity], tuple[int, Variant] | None] = {}


def find_failing_variants(
    runner: Runner, example: Candidate, quantity: Quantity, severity: int
) -> tuple[Variant, ...]:
    """Return the other dtypes with the same symptom, and the modes that fail in the first."""
    case = example.case
    if case.implementation == COMPILED or case.mode is not None:
        return ()  # an eager failure is found from its eager case
    if case.implementation.is_user_defined:
        return ()  # a crash at a much larger logit would be attributed to this case
    matching_severities = _LOST_DIGITS if severity in _LOST_DIGITS else (severity,)

    def get_failing_variant(candidate: Candidate) -> Variant | None:
        outcome = _evaluate_candidate(runner, candidate, quantity)
        return outcome[1] if outcome and outcome[0] in matching_severities else None

    failing = [
        candidate
        for dtype in DTYPES
        if (
            candidate := next(
                filter(get_failing_variant, _iterate_dtype_candidates(example, dtype)), None
            )
        )
    ]
    others = [candidate for candidate in failing if candidate.case.dtype != case.dtype]
    if failing and runner.options.preset != "quick":
        first = failing[0]
        others += [first._replace(case=first.case.to_case(mode=mode)) for mode in MODES]
        unweighted = first.element.weight is first.element.pos_weight is None
        if runner.options.preset == "full" or (
            unweighted and _is_worth_compiling(first.case, severity)
        ):
            # Single-element failures reuse the shape, and so the compilation, of parity's cases.
            shape = SHAPE if count_elements(first.case) == 1 else first.case.shape
            others.append(first._replace(case=first.case.to_case(mode="compile", shape=shape)))
    return tuple(filter(None, map(get_failing_variant, others)))


def find_raising_variants(
    example: Candidate, raises: Callable[[Candidate], bool]
) -> tuple[Variant, ...]:
    """Return the other dtypes and modes in which `example` also raises."""
    case = example.case
    others = [case.to_case(dtype=dtype) for dtype in DTYPES if dtype != case.dtype]
    if case.mode is None and not case.implementation.is_user_defined:
        others += [case.to_case(mode=mode) for mode in MODES]
    return tuple(
        Variant(dtype=other.dtype, mode=other.mode, logit=example.element.logit)
        for other in others
        if raises(example._replace(case=other))
    )


def _is_worth_compiling(case: Case, severity: int) -> bool:
    """Compiling is slow, so allow only the default call, or a NaN under other parameters."""
    plain = Case(loss=case.loss, shape=(1, 1), reduction="none", parameters=case.parameters)
    return case.to_configuration().to_case(threads=None) == plain.to_configuration() and (
        severity == len(SYMPTOMS)
        or not LOSSES[case.loss].get_non_default_parameters(case.parameters)
    )


def _iterate_dtype_candidates(example: Candidate, dtype: str) -> Iterator[Candidate]:
    case, x = example.case, example.element.logit
    logits = [x]
    if math.isfinite(x) and abs(x) > 1000:  # the same fraction of this dtype's maximum
        logits = [x / float(get_finfo(case.dtype).max) * float(get_finfo(dtype).max), x]
    elif (
        math.isfinite(x)
        and abs(x) > 1
        and dtype != case.dtype
        and count_elements(case) <= MAX_SEARCH_ELEMENTS
    ):
        logits = [*(math.copysign(step, x) for step in LOGITS), x]
    for logit in logits:
        if math.isfinite(round_to_dtype(logit, dtype)) or not math.isfinite(x):
            yield Candidate(case.to_case(dtype=dtype), example.element._replace(logit=logit))


def _evaluate_candidate(
    runner: Runner, candidate: Candidate, quantity: Quantity
) -> tuple[int, Variant] | None:
    """Return the severity and variant if `candidate` fails. Many records share one example."""
    if (key := (candidate, quantity)) not in _outcome_cache:
        grade_result, _outcome_cache[key] = grade_candidate(runner, candidate, quantity), None
        if grade_result is not None and grade_result.severity:
            actual, expected = grade_result.worst_element
            _outcome_cache[key] = grade_result.severity, Variant(
                dtype=candidate.case.dtype, mode=candidate.case.mode, logit=candidate.element.logit,
                symptom=SYMPTOMS[grade_result.severity - 1], grade=grade_result.grade,
                got=actual, expected=expected,
            )  # fmt: skip
    return _outcome_cache[key]
