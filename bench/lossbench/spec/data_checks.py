"""Validate the shapes, dtypes and values in a `--data` file."""

import math
from collections.abc import Mapping

import numpy as np
import psutil

from ..errors import UsageError
from .archives import Header
from .arrays import Array, Shape
from .cases import LabelForm
from .catalog import DEFAULT_IGNORE_INDEX
from .data_entries import WEIGHT_ROLES

BYTES_PER_LOGIT = 256  # the reference holds about thirty float64 arrays at once


def infer_label_form(logit_shape: Shape, label_shape: Shape) -> LabelForm | None:
    """Return the form of class indices that `label_shape` implies, or None for dense labels.

    Dense labels may lack a trailing axis or a channel axis of size 1: N labels for N×1 logits,
    and N×H×W masks for N×1×H×W logits.
    """
    dense_shapes = (label_shape, (*label_shape, 1), (*label_shape[:1], 1, *label_shape[1:]))
    if logit_shape in dense_shapes or label_shape == (*logit_shape, 1):
        return None
    if len(logit_shape) > 3 and label_shape == (logit_shape[0], *logit_shape[2:]):
        raise UsageError(
            f"the labels look like a class map for axis 1 of the logits, which has size "
            f"{logit_shape[1]}; save one-hot labels of shape {logit_shape}"
        )
    if label_shape == logit_shape[:-1]:
        return "index"
    if label_shape[:-1] == logit_shape[:-1] and len(label_shape) == len(logit_shape):
        return "indices"
    raise UsageError(
        f"labels of shape {label_shape} do not match logits of shape {logit_shape}; expected one "
        "label per logit, or class indices for the last axis: N or N×K integers for N×C logits"
    )


def check_labels(labels: Array, logit_shape: Shape) -> None:
    form, class_count = infer_label_form(logit_shape, labels.shape), logit_shape[-1]
    low, high = (-1, class_count) if form else (0, 1)
    kept = labels[labels != DEFAULT_IGNORE_INDEX]
    invalid = kept[~((kept >= low) & (kept <= high))]
    if invalid.size and form:
        raise UsageError(
            f"a class index is {invalid[0]:g}; expected 0 to {class_count - 1}, −1 or "
            f"{class_count} for no class, or −100 to ignore the row"
        )
    if invalid.size:
        raise UsageError(
            f"a label is {invalid[0]:g}; expected values in [0, 1], or −100 to ignore. "
            "Convert labels of −1 and 1 with (labels + 1) / 2"
        )
    # One index per row into two classes can only be 0 or 1, so that case is not ambiguous.
    is_two_class_index = class_count == 2 and labels.size == math.prod(logit_shape[:-1])
    if form and not is_two_class_index and np.isin(kept, (0, 1)).all():
        raise UsageError(
            f"labels of shape {labels.shape} contain only 0 and 1, so they could be binary labels "
            f"or indices into the {class_count} classes; save dense labels of shape {logit_shape}"
        )


def check_weights(role: str, weights: Array) -> None:
    if (indices := np.flatnonzero(~np.isfinite(weights))).size:
        hint = (
            ". negatives / positives is infinite for a class with no positive; clip the count at 1"
            if role == "pos_weight"
            else ""
        )
        raise UsageError(
            f"{role} is {weights.flat[indices[0]]:g} at index {indices[0]}; "
            f"expected finite values{hint}"
        )


def check_headers(headers: Mapping[str, Header]) -> None:
    """Validate `headers`, keyed by role, before any array is read."""
    logits, labels = headers["logits"], headers["labels"]
    if logits.kind in "iu" or (logits.kind == "V" and logits.dtype.itemsize == 2):
        raise UsageError(
            f"the logits are {logits.dtype.name}, not floats. If they are bfloat16 bits, as "
            "Paddle's .numpy() returns, save tensor.astype('float32').numpy(), or convert them "
            "with (bits.view('uint16').astype('uint32') << 16).view('float32')"
        )
    for role, header in headers.items():
        if header.kind not in ("f" if role == "logits" else "fiub"):
            raise UsageError(f"the {role} array is {header.dtype.name}; expected real numbers")
    logit_count = math.prod(logits.shape)
    if logit_count == 0 or not logits.shape:
        raise UsageError(f"the logits have shape {logits.shape}; expected a batch, such as N×C")
    is_index_form = infer_label_form(logits.shape, labels.shape) is not None
    if is_index_form and (labels.kind not in "iu" or 0 in labels.shape):
        raise UsageError(
            "the labels and logits differ in shape; expected one label per logit, "
            "or class indices, which are integers"
        )
    for role in WEIGHT_ROLES:
        shape = headers[role].shape if role in headers else ()
        sizes = zip(reversed(shape), reversed(logits.shape), strict=False)
        if len(shape) > len(logits.shape) or any(size not in (1, full) for size, full in sizes):
            raise UsageError(f"{role} does not broadcast to the logits; use shape (C,) or (N, 1)")
    required, available = logit_count * BYTES_PER_LOGIT, psutil.virtual_memory().available
    if required > available:
        raise UsageError(
            f"checking {logit_count:,} logits needs about {required / 1e9:,.1f} GB, but "
            f"{available / 1e9:.1f} GB is available; save fewer rows"
        )
