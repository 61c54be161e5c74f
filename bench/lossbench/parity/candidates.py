"""Inputs in which every element is the same: the candidates for a failure's smallest example."""

from typing import Any, NamedTuple

import numpy as np

from ..oracle import grading
from ..oracle.grading import GradeResult
from ..spec.arrays import round_to_dtype
from ..spec.cases import Case, Quantity
from ..spec.inputs import Inputs, get_output_shape
from ..worker.runner import Runner


class Element(NamedTuple):
    logit: float
    label: float
    upstream: float = 1.0
    weight: float | None = None
    pos_weight: float | None = None


class Candidate(NamedTuple):
    case: Case
    element: Element


def make_constant_inputs(case: Case, element: Element) -> Inputs:
    block = tuple(min(n, 2 if n % 2 == 0 else n) for n in case.shape)

    def fill_block(value: float, shape: tuple[int, ...] = block, dtype: str = case.dtype) -> Any:
        return round_to_dtype(np.full(shape, value), dtype)

    weight, pos_weight = (None if w is None else fill_block(w, block[-1:]) for w in element[3:])
    return Inputs(
        fill_block(element.logit),
        fill_block(element.label, dtype=case.label_dtype or case.dtype),
        weight,
        pos_weight,
        fill_block(element.upstream, get_output_shape(case, block)),
        tuple(n // b if b else 1 for n, b in zip(case.shape, block, strict=True)),
        fill_block(case.parameters[case.per_class], block[-1:]) if case.per_class else None,
    )


def grade_candidate(runner: Runner, candidate: Candidate, quantity: Quantity) -> GradeResult | None:
    """Return the grade of `quantity`, or None if the call raises."""
    case, block = candidate.case, make_constant_inputs(*candidate)
    try:
        output = runner.run_case(case, block)[quantity]
    except (Exception, SystemExit):
        return None
    return grading.grade_output(case, output, grading.compute_expected(case, block)[quantity])
