"""The configurations that parity checks for linear heads and SigLIP."""

import itertools
from collections.abc import Iterator, Sequence

from ..spec.cases import Case
from ..spec.catalog import HEAD_LOSSES, SIGLIP
from ..spec.options import Options

# The library tiles above 2**20 logits on a CPU and 2**26 on a GPU. Both shapes repeat a block with
# prime sides, so that a wrong tile offset changes the result. On a CPU, SHAPE has 2×2 tiles.
SHAPE, GPU_SHAPE = (131 * 12, 137 * 11), (131 * 64, 137 * 64)
UNTILED_SHAPE = (37, 61)
FEATURE_COUNT = 24
THOROUGH_LOSSES = ("bce", SIGLIP.name)  # unless a flag selects others


def list_cases(
    options: Options, dtypes: Sequence[str], reductions: Sequence[str]
) -> Iterator[Case]:
    """Yield the cases of the selected heads, or of all if no flag selects cases."""
    losses = options.head_losses if options.has_custom_cases else HEAD_LOSSES
    for loss, feature_count, dtype, shape in itertools.product(
        losses, options.feature_counts or [FEATURE_COUNT], dtypes, options.shapes or [SHAPE]
    ):
        reduction = "mean" if "mean" in reductions else reductions[-1]
        base = Case(
            loss=loss, dtype=dtype, shape=shape, reduction=reduction, feature_count=feature_count
        )
        is_selected = (
            options.has_custom_cases or options.preset == "full" or loss in THOROUGH_LOSSES
        )
        cases = []
        if is_selected or (dtype == dtypes[0] and options.preset != "quick"):
            cases.append(base.to_case(upstream="uneven"))
        if is_selected and not (options.preset == "quick" or options.modes or options.label_forms):
            is_thorough = options.preset == "full" or dtype == dtypes[0]
            cases += _vary_axes(base, reductions, options, is_thorough)
        for case in cases:
            yield case.to_case(shape=case.shape[:1] * 2) if loss == SIGLIP.name else case


def _vary_axes(
    base: Case, reductions: Sequence[str], options: Options, is_thorough: bool
) -> Iterator[Case]:
    if base.dtype == "float16":
        yield base.to_case(upstream="scaled")
    if base.dtype == "bfloat16":
        yield base.to_case(mode="autocast", label_dtype="float32")
    if not options.shapes:
        yield base.to_case(shape=UNTILED_SHAPE)
    if not options.shapes and base.dtype != "float64":  # which would double the memory requirement
        yield base.to_case(shape=GPU_SHAPE, device="cuda")
    if not is_thorough:
        return

    yield base.to_case(direction="forward")
    yield base.to_case(upstream="changing")
    yield base.to_case(mode="checkpoint")
    if options.preset == "full" or options.has_custom_cases:
        yield base.to_case(mode="compile")
    if base.loss == SIGLIP.name:
        return
    yield from (base.to_case(reduction=reduction, family="mixup") for reduction in reductions)
    yield from (base.to_case(family=family) for family in ("detector", "saturated"))
    yield from (base.to_case(weights=kind) for kind in ("class", "row", "positive"))
    yield from (base.to_case(label_form=form) for form in ("indices", "csr"))
    yield base.to_case(label_form="index", ignored="-100")
    yield base.to_case(label_dtype="uint8", ignored="255")
    if not options.shapes:
        yield base.to_case(shape=(2, SHAPE[0] // 2, SHAPE[1]))
