"""Turn a comparison on one batch into a `Cause`, with its input, numbers and locations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import Failure
from ..results.user import Cause, CauseKind, SourceLocation
from .comparison import BatchComparison, LossPair, list_quantities, may_saturate
from .localization import Finding, Localizer
from .proxy import LossProxy, is_finite
from .reproducers import list_inputs, write_script
from .traces import MAX_TRACED_ELEMENTS, record_trace

MIN_LOCALIZATION_SIZE = 8  # in a smaller batch, unrelated values coincide


def _describe_results(pair: LossPair, comparison: BatchComparison) -> dict[str, Any]:
    """Return the fields that say which quantity differs, and where it differs most."""
    outcomes = comparison.old, comparison.new
    if failures := [outcome for outcome in outcomes if isinstance(outcome, Failure)]:
        return {"message": failures[0].reason}
    old, new = comparison.results
    if old.value.size != new.value.size:
        return {"output_shapes": (old.value.shape, new.value.shape)}
    arrays = [dict(list_quantities(result)) for result in (old, new)]
    name = None if "value" in comparison.mismatches else comparison.wrt
    if not comparison.is_compared:
        name = next(n for n in arrays[0] if not all(np.isfinite(a[n]).all() for a in arrays))
    elif not comparison.mismatches:  # only rounding separates them
        name = max(arrays[0], key=lambda n: abs(arrays[0][n] - arrays[1][n]).max())
    a, b = arrays[0][name], arrays[1][name]
    index = int(np.argmax(np.nan_to_num(abs(a - b), nan=np.inf)))
    parameter = next((key for key, each in pair.old.call.inputs.items() if each == name), None)
    return {
        "quantity": "gradient" if name else "value",
        "wrt": parameter if len(old.gradients) > 1 else None,
        "results": (float(a[index]), float(b[index])),
    }


def make_cause(
    kind: CauseKind, pair: LossPair, comparison: BatchComparison, finding: Finding | None = None,
    **fields: Any,
) -> Cause:  # fmt: skip
    batch, dtype = comparison.batch, comparison.dtype
    if dtype == "float64" and comparison.mismatches:  # show the usual dtype, if it differs too
        single = pair.compare(batch, "float32")
        if single.mismatches >= comparison.mismatches:
            comparison, dtype = comparison._replace(old=single.old, new=single.new), "float32"
    old_inputs, new_inputs = (list_inputs(side, batch) for side in (pair.old, pair.new))
    is_alike = sorted(map(repr, old_inputs.values())) == sorted(map(repr, new_inputs.values()))
    if finding:
        divergence = finding.divergence
        locations = {"old_location": divergence.old, "new_location": divergence.new}
        fields = {"divergence": divergence, **locations, **fields}
    if kind not in (CauseKind.MUTATION, CauseKind.GRAD_MODE, CauseKind.STATE):
        fields = _describe_results(pair, comparison) | fields
    has_script = kind not in (CauseKind.GRAD_MODE, CauseKind.STATE)
    shows_inputs = kind is CauseKind.MUTATION
    return Cause(
        kind=kind,
        family=batch.family,
        shape=batch.shape,
        dtype=dtype,
        inputs=old_inputs,
        new_inputs=None if is_alike else new_inputs,
        reproducer=write_script(pair.sides, batch, dtype, shows_inputs) if has_script else None,
        **fields,
    )


def make_localizer(pair: LossPair, comparisons: Sequence[BatchComparison]) -> Localizer:
    """Return a localizer on the two clearest batches of one shape among `comparisons`."""
    usable = [
        each
        for each in comparisons
        if each.batch.size <= MAX_TRACED_ELEMENTS
        and not any(isinstance(outcome, Failure) for outcome in (each.old, each.new))
    ]
    if not usable:
        return Localizer(pair, [], "float32", 0)

    def get_rank(comparison: BatchComparison) -> tuple[bool, bool, int, bool, float]:
        batch = comparison.batch
        # With one label throughout, much of a loss is constant. Large positive logits round p to 1.
        is_uniform = "y" in batch.inputs and batch.y.min() == batch.y.max()
        is_rounded = may_saturate(batch) and batch.x.max() > 0.5
        return (
            batch.size < MIN_LOCALIZATION_SIZE,
            is_uniform,
            batch.size,
            is_rounded,
            -comparison.gap,
        )

    first, *rest = sorted(usable, key=get_rank)
    others = [c.batch for c in rest if (c.batch.shape, c.dtype) == (first.batch.shape, first.dtype)]
    if not others:  # among thousands of substitutions, one may fit a single batch by chance
        variant = first.batch.with_inputs(x=first.batch.x * 0.875)
        others = [variant] if pair.compare(variant, first.dtype, 0).is_compared else []
    return Localizer(pair, [first.batch, *others[:1]], first.dtype, first.gap or 1)


def locate_output(proxy: LossProxy, comparison: BatchComparison) -> SourceLocation | None:
    """Return the expression that computes the loss's result."""
    trace = record_trace(proxy, comparison.batch, comparison.dtype)
    return trace.sites[trace.output_site].location if trace else None


def get_failing_side(comparison: BatchComparison) -> Any:
    return "new" if is_finite(comparison.old) else "old"
