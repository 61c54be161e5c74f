"""Wrappers that a user would write for arguments that a stock loss lacks. They are timed too."""

import importlib
import math
from collections.abc import Callable
from typing import Any

from ..spec.bounds import get_compute_dtype
from ..spec.cases import SINGLE_INDEX_FORMS, SPARSE_FORMS, Case
from ..spec.catalog import ALL_LOSSES
from . import handwritten
from .frameworks import Adapter, Tensor

# Arguments: logits, labels, the values that accompany indices, and keyword arguments.
type Call = Callable[[Tensor, Tensor, Tensor | None, dict[str, Any]], Tensor]


def extend_baseline(call: Call, case: Case, adapter: Adapter) -> Call:
    """Wrap `call` for each feature of `case` that a stock loss lacks."""
    if case.direction == "weights" and not ALL_LOSSES[case.loss].reduces_rows:
        call = _wrap_with_weight(call, case.reduction)
    if case.label_smoothing:
        call = _wrap_with_smoothing(call, case.label_smoothing)
    has_indices = case.label_form not in (None, *SPARSE_FORMS)
    if case.label_form == "class-map":
        call = _wrap_with_class_map(call, case, adapter)
    elif has_indices:
        call = _wrap_with_one_hot(call, case, adapter)
    if case.ignored:
        call = _wrap_with_mask(call, case, adapter, has_indices)
    return call


def add_dice(call: Call, case: Case, adapter: Adapter) -> Call:
    """Return the weighted sum of handwritten Dice and of `call`, an elementwise stock loss."""
    F, dice = importlib.import_module(adapter.STOCK_MODULES[0]), handwritten.dice
    term, parameters = str(ALL_LOSSES[case.loss].elementwise_term), case.parameters
    arguments = {**ALL_LOSSES[term].fill_defaults(parameters), "reduction": "mean"}
    smooth, dim = parameters["smooth"], list(case.overlap_axes)
    lambda_dice, lambda_term = parameters["lambda_dice"], parameters[f"lambda_{term}"]

    def call_with_dice(x: Tensor, y: Tensor, values: Tensor, keywords: dict[str, Any]) -> Tensor:
        mask = keywords.get("weight")
        if mask is None:
            mean = call(x, y, values, arguments)
        else:
            mean = call(x, y, values, {**arguments, "weight": mask}) / mask.mean()
        return lambda_dice * dice(F, x, y, smooth, "mean", dim, mask) + lambda_term * mean

    return call_with_dice


def _wrap_with_weight(call: Call, reduction: str) -> Call:
    """Apply the weight outside the loss, because Torch's BCE has no weight gradient."""

    def call_weighted(x: Tensor, y: Tensor, values: Tensor, keywords: dict[str, Any]) -> Tensor:
        rest = {key: value for key, value in keywords.items() if key != "weight"}
        loss = keywords["weight"] * call(x, y, values, {**rest, "reduction": "none"})
        return loss if reduction == "none" else getattr(loss, keywords["reduction"])()

    return call_weighted


def _wrap_with_smoothing(call: Call, smoothing: float) -> Call:
    def call_smoothed(x: Tensor, y: Tensor, values: Tensor, keywords: dict[str, Any]) -> Tensor:
        return call(x, y * (1 - smoothing) + smoothing / 2, values, keywords)

    return call_smoothed


def _wrap_with_one_hot(call: Call, case: Case, adapter: Adapter) -> Call:
    one_hot, scatter, is_single_index = adapter.one_hot, adapter.scatter, case.label_form == "index"

    def call_dense(x: Tensor, y: Tensor, values: Tensor, keywords: dict[str, Any]) -> Tensor:
        return call(x, one_hot(x, y) if is_single_index else scatter(x, y, values), None, keywords)

    return call_dense


def _wrap_with_class_map(call: Call, case: Case, adapter: Adapter) -> Call:
    """Compare with the class indices by broadcasting, which keeps the logits' memory layout."""
    arange, cast, dtype = importlib.import_module(case.framework).arange, adapter.cast, case.dtype
    # Paddle creates tensors on its current device.
    device = {"device": case.device} if case.framework == "torch" else {}
    shape = [-1] + [1] * (len(case.shape) - 2)

    def call_one_hot(x: Tensor, y: Tensor, values: Tensor, keywords: dict[str, Any]) -> Tensor:
        classes = arange(x.shape[1], **device).reshape(shape)
        return call(x, cast(y.unsqueeze(1) == classes, dtype), None, keywords)

    return call_one_hot


def _wrap_with_mask(call: Call, case: Case, adapter: Adapter, has_indices: bool) -> Call:
    """Pass the mask as a weight, which BCE applies inside its kernel."""
    loss, cast, dtype, compute_dtype = (
        ALL_LOSSES[case.loss],
        adapter.cast,
        case.dtype,
        get_compute_dtype(case),
    )
    is_nan, class_axis = math.isnan(case.ignore_index), case.class_axis
    divides_by_count = case.reduction == "mean" and not case.is_segmentation
    ignore_index = int(case.ignore_index) if has_indices else case.ignore_index
    is_single_index, reduces_rows = case.label_form in SINGLE_INDEX_FORMS, loss.reduces_rows
    has_powers = bool(loss.parameters)  # which a label such as 255 would turn into NaN

    def call_masked(x: Tensor, y: Tensor, values: Tensor, keywords: dict[str, Any]) -> Tensor:
        kept = ~y.isnan() if is_nan else y != ignore_index
        if has_indices:
            kept = kept.unsqueeze(class_axis) if is_single_index else kept.all(-1, keepdim=True)
        mask = cast(kept, dtype)
        if is_nan:
            y = y.nan_to_num()
        elif has_powers and not has_indices:
            y = y * mask
        keywords = {
            **keywords,
            "weight": keywords["weight"] * mask if "weight" in keywords else mask,
        }
        if not divides_by_count:
            return call(x, y, values, keywords)
        count = cast(kept.sum(), compute_dtype).clip(min=1) * (
            x.shape[class_axis] if has_indices else 1
        )
        total = cast(call(x, y, values, {**keywords, "reduction": "sum"}), compute_dtype)
        return cast(total * (x.shape[-1] if reduces_rows else 1) / count, dtype)

    return call_masked
