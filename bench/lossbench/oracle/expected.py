"""Select the reference for a case: an elementwise loss, a segmentation loss or a linear head."""

from ..spec.cases import Case, Quantity
from ..spec.inputs import Inputs
from .grading import Expected, compute_expected
from .heads import compute_head_expected
from .segmentation import compute_segmentation_expected


def compute_expected_outputs(case: Case, inputs: Inputs) -> dict[Quantity, Expected]:
    """Return the reference value and error scales of each quantity, for one block."""
    if case.is_head:
        return compute_head_expected(case, inputs)
    if case.is_segmentation:
        return compute_segmentation_expected(case, inputs)
    return compute_expected(case, inputs)
