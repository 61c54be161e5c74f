"""Segmentation losses, class maps and heads in each framework, on inputs that repeat a block."""

import pytest

from lossbench.parity import head_cases, segmentation_cases
from lossbench.report import findings
from lossbench.results.parity import AccuracyRecord
from lossbench.spec.cases import Case
from lossbench.spec.catalog import SEGMENTATION_LOSSES
from lossbench.spec.implementations import FUSED, STOCK
from lossbench.spec.options import Options
from suite.helpers import run_checks

FRAMEWORKS = ["torch", pytest.param("paddle", marks=pytest.mark.paddle)]
IMAGES = (262, 3, 2, 262)  # repeats a block along the first and the last axis
CLASS_MAP = {"shape": IMAGES, "label_form": "class-map", "ignored": "255"}
CASES = [
    *(Case(loss=loss, **CLASS_MAP) for loss in ("bce", *SEGMENTATION_LOSSES)),
    Case(loss="dice", shape=IMAGES, reduction="none", upstream="uneven"),
    Case(loss="tversky", shape=IMAGES, reduction="sum", dim=(0, 2, 3)),
    Case(loss="bce", shape=head_cases.SHAPE, feature_count=5, upstream="uneven"),
    Case(
        loss="soft-margin", shape=(262, 274), feature_count=5, reduction="none", upstream="uneven"
    ),
    Case(loss="siglip", shape=head_cases.SHAPE[:1] * 2, feature_count=5, upstream="uneven"),
]


def check_case(case, framework, implementation):
    (case,) = Options().resolve_cases([case])
    check = AccuracyRecord.make_pending(
        case.to_case(framework=framework, implementation=implementation)
    )
    (outcome,) = run_checks(framework, Options(), [check])
    return outcome.records


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.loss}-{case.reduction}")
def test_baseline_and_library_match_the_reference(case, framework):
    # In float64, a stock loss's own summation error is far below the tolerance.
    for implementation, dtype in ((STOCK, "float64"), (FUSED, "float32")):
        records = check_case(case.to_case(dtype=dtype), framework, implementation)
        assert {record.quantity: record.status for record in records} == dict.fromkeys(
            ["value", *(gradient.quantity for gradient in case.gradients)], "pass"
        )


def test_overflow_of_handwritten_dice_is_a_finding():
    case = Case(loss="dice", shape=segmentation_cases.LARGE_MASK, dtype="float16")
    value, _ = check_case(case, "torch", STOCK)
    assert findings.classify_record(value) == "overflow"
    assert 0 < value.expected < 1
