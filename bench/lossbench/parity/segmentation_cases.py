"""The configurations that parity checks for the segmentation losses."""

from collections.abc import Iterator, Sequence

from ..spec import data
from ..spec.cases import Case
from ..spec.catalog import SEGMENTATION_LOSSES
from ..spec.inputs import FAMILIES
from ..spec.options import Options
from ..spec.parameters import Parameters

SHAPE = (2, 3, 37, 61)  # each mask is more than one block of the kernel
LARGE_MASK, SMALL_MASKS = (1, 1, 131 * 8, 137 * 8), (131 * 8, 3, 7, 7)
BASIC_FAMILIES = ("ordinary", "mixup", "saturated")


def list_cases(
    options: Options, dtypes: Sequence[str], reductions: Sequence[str]
) -> Iterator[Case]:
    """Yield the cases of the selected segmentation losses, or of all if no flag selects cases."""
    losses = options.segmentation_losses if options.has_custom_cases else SEGMENTATION_LOSSES
    for name in losses:
        for dtype in dtypes:
            for shape in options.shapes or (options.requested_shape or SHAPE,):
                base = Case(loss=name, dtype=dtype, shape=shape)
                if options.data:
                    axes = data.load_batch(options.data).get_axes(is_user_loss=False)
                    yield from (base.to_case(reduction=r, **axes) for r in reductions)
                    continue
                yield from (base.to_case(reduction=r, upstream="uneven") for r in reductions)
                if not (options.modes or options.label_forms):
                    is_thorough = options.preset == "full" or dtype == dtypes[0]
                    finest = base.to_case(
                        reduction="none" if "none" in reductions else reductions[0]
                    )
                    yield from _vary_axes(finest, options, is_thorough)


def _vary_axes(base: Case, options: Options, is_thorough: bool) -> Iterator[Case]:
    is_quick = options.preset == "quick"
    families = FAMILIES if is_thorough and not is_quick else BASIC_FAMILIES
    yield from (base.to_case(family=family) for family in families)
    yield base.to_case(label_form="class-map", ignored="255")
    if is_quick:
        return
    if not options.shapes:
        yield base.to_case(shape=LARGE_MASK, upstream="scaled")  # its sums exceed float16's range
    if base.dtype == "bfloat16":
        yield base.to_case(mode="autocast", label_dtype="float32")
    if not is_thorough:
        return

    if not options.shapes:
        yield from (base.to_case(shape=s) for s in (SMALL_MASKS, SHAPE[2:], (2, 3, 4, 5, 7)))
    yield base.to_case(direction="forward")
    yield base.to_case(dim=(0, *base.overlap_axes), family="mixup")
    yield base.to_case(dim=(0, *base.overlap_axes), label_form="class-map")
    yield base.to_case(label_form="class-map")
    yield base.to_case(label_dtype="bool")
    yield base.to_case(label_dtype="uint8", ignored="255")
    yield base.to_case(upstream="changing")
    for mode in ("module", "static", "subclass", "channels-last", "checkpoint"):
        yield base.to_case(mode=mode)
    if options.preset == "full" or options.losses:
        yield base.to_case(mode="compile")
    for parameter in SEGMENTATION_LOSSES[base.loss].parameters:
        values = (0.5, 5.0) if parameter.is_exponent else parameter.extra_test_values
        for value in values:
            yield base.to_case(family="mixup", parameters=Parameters({parameter.name: value}))
