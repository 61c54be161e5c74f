"""The title and description of each kind of finding."""

from typing import NamedTuple


class FindingKind(NamedTuple):
    title: str
    description: str  # a clause; {quantity} is "value", "gradient" or both


# In order of severity: silently wrong in typical training, then non-finite, then edge cases.
FINDING_KINDS = {
    "formula": FindingKind(
        "Wrong on ordinary inputs", "the {quantity} is wrong for logits as small as ±1"
    ),
    "gradient": FindingKind(
        "The gradient is wrong",
        "the value is correct, but the gradient is wrong for logits as small as ±1",
    ),
    "soft": FindingKind(
        "Wrong on soft labels",
        "the {quantity} is correct for labels of 0 and 1, but wrong for labels in between",
    ),
    "reduction": FindingKind(
        "The reduction is wrong",
        "the {quantity} is off by a factor equal to the number of rows, classes or elements",
    ),
    "mode": FindingKind(
        "Wrong in one execution mode",
        "the {quantity} is correct in eager mode, but wrong in this execution mode",
    ),
    "zero": FindingKind(
        "Wrong at a logit of exactly 0",
        "the {quantity} is wrong where a logit is exactly 0, as with a zero-initialized head",
    ),
    "weights": FindingKind(
        "Weights are misapplied", "the {quantity} is wrong when weight or pos_weight is passed"
    ),
    "ignored": FindingKind(
        "Ignored labels are not ignored",
        "the {quantity} treats ignore_index as a label, while the reference excludes the element",
    ),
    "exponent below 1": FindingKind(
        "NaN gradient when γ < 1",
        "the gradient is NaN for confident, correct logits when γ is below 1",
    ),
    "nan": FindingKind(
        "Not finite on finite logits",
        "the {quantity} is NaN or infinite for finite logits, although the exact result is finite",
    ),
    "scaling": FindingKind(
        "Loss scaling breaks the gradient",
        "the gradient is wrong for a large grad_output, although the exact result fits the dtype",
    ),
    "grad_output": FindingKind(
        "grad_output is mishandled", "the gradient is wrong unless grad_output is 1"
    ),
    "size": FindingKind(
        "Wrong only on larger inputs",
        "the {quantity} is correct for a single element, but wrong for a larger input",
    ),
    "strided": FindingKind(
        "Wrong on transposed inputs", "the {quantity} is wrong for non-contiguous inputs"
    ),
    "batch": FindingKind(
        "Wrong on a batch",
        "the {quantity} of a batch is wrong, and no single element reproduces the error",
    ),
    "unminimized": FindingKind(
        "Wrong on a mask or in a head",
        "the {quantity} of a segmentation loss or a linear head is wrong on moderate logits",
    ),
    "drift": FindingKind(
        "A long reduction accumulates error",
        "rounding error accumulates over many elements until the value is wrong",
    ),
    "overflow": FindingKind(
        "A reduction overflows", "an intermediate sum overflows, although the result fits the dtype"
    ),
    "infinite": FindingKind(
        "Infinite logits",
        "a logit of ±inf, such as a mask, gives NaN or a wrong {quantity} instead of the limit",
    ),
    "empty": FindingKind(
        "An empty batch", "the {quantity} of a batch with no rows differs from the reference"
    ),
    "huge": FindingKind(
        "Huge logits", "the {quantity} is not finite for logits near the dtype's maximum"
    ),
    "swallowed": FindingKind(
        "A NaN is not propagated",
        "a NaN logit does not reach the {quantity}, so a loss scaler cannot skip the step",
    ),
    "label": FindingKind(
        "Wrong gradient for the labels", "the gradient with respect to the labels is wrong"
    ),
    "disabled alpha": FindingKind(
        "α = −1 is used as a weight",
        "α = −1, which disables α in torchvision, gives a wrong {quantity} and no error",
    ),
    "accepted": FindingKind(
        "An invalid call is accepted", "a call that should raise an error returns a result"
    ),
    "bad label": FindingKind(
        "A label outside [0, 1] is accepted",
        "a label such as 255 or −1 raises no error, and the loss is then unbounded below",
    ),
    "example": FindingKind(
        "The documented example has labels outside [0, 1]",
        "the function's docstring passes labels of −1, for which the loss is unbounded below",
    ),
    "raises": FindingKind("A valid call fails", "a valid call raises an error or times out"),
    "saturated": FindingKind("Wrong on large logits", "the {quantity} is wrong for large logits"),
    "tail": FindingKind(
        "Small results lose precision",
        "for confident logits, a small {quantity} loses significant digits or is rounded to 0",
    ),
    "half": FindingKind(
        "Arithmetic in half precision",
        "half-precision intermediates make the {quantity} less accurate than its dtype allows",
    ),
    "exponent": FindingKind(
        "γ is rounded to float32", "with a fractional γ, a float64 {quantity} has float32 accuracy"
    ),
    "inexact": FindingKind(
        "Precision loss on ordinary inputs",
        "the {quantity} is close, but well outside the error bound",
    ),
}
