"""Compare implementations with each other, across frameworks and across devices."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from ..oracle import grading
from ..oracle.expected import compute_expected_outputs
from ..oracle.grading import Expected, Output
from ..results.parity import AgreementRecord, PairRecord, select_accuracy_records
from ..spec import inputs
from ..spec.cases import Case
from ..spec.options import Options
from .worker import Outcome


def _are_paired(a: Case, b: Case) -> bool:
    if a.device != b.device:
        return a == b.to_case(device=a.device)
    return a.implementation == b.implementation


def compare_outcomes(outcomes: Mapping[Case, Outcome], options: Options) -> Iterator[PairRecord]:
    """Yield a record for each comparable pair among one configuration's cases."""
    expected = None
    completed = {case: outcome for case, outcome in outcomes.items() if outcome.outputs}
    for a, b in combinations(completed, 2):
        if not _are_paired(a, b):
            continue
        expected = expected or compute_expected_outputs(a, inputs.generate_inputs(a, options))
        for first, second in zip(
            select_accuracy_records(completed[a].records),
            select_accuracy_records(completed[b].records),
            strict=True,
        ):
            quantity = first.quantity
            x, y = completed[a].outputs[quantity], completed[b].outputs[quantity]
            differing = _count_differing_elements(a, x, y, expected[quantity])
            both_wrong = first.grade == second.grade == "wrong"
            fields: dict[str, Any] = {
                **b.get_axes(),
                "status": "fail" if differing or both_wrong else "pass",
                "quantity": quantity,
                "agreement": "differ" if differing else "both wrong" if both_wrong else "agree",
                "elements": x.values.size,
                "differing": differing,
            }
            if a.device != b.device:
                yield AgreementRecord(**fields, check="devices", against=a.device)
            else:
                yield AgreementRecord(**fields, check="frameworks", against=a.framework)


def _count_differing_elements(case: Case, a: Output, b: Output, expected: Expected) -> int:
    """Count the elements that differ by more than two results graded "close" can."""
    dtypes = {grading.get_grading_dtype(case, output.dtype) for output in (a, b)}
    with np.errstate(all="ignore"):
        close_error = np.max(
            [grading.get_max_close_error(expected, dtype) for dtype in dtypes], axis=0
        )
        # Two results with the same bug may be far from the reference, so also use their own
        # magnitude.
        rtol = max(grading.get_close_tolerances(dtype)[0] for dtype in dtypes)
        max_distance = 2 * np.fmax(close_error, rtol * np.minimum(abs(a.values), abs(b.values)))
        is_equal = (a.values == b.values) | (np.isnan(a.values) & np.isnan(b.values))
        distance = abs(a.values - b.values)
        return int(
            np.count_nonzero(~is_equal & ~(np.isfinite(distance) & (distance <= max_distance)))
        )
