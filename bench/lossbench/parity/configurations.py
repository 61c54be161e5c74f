"""The configurations that parity checks."""

import itertools
from collections.abc import Iterator, Sequence

from ..spec import data
from ..spec.cases import LABEL_FORMS, Case
from ..spec.catalog import ALL_LOSSES, DTYPES, LOSSES, REDUCTIONS
from ..spec.implementations import COMPILED
from ..spec.inputs import FAMILIES, WEIGHTS
from ..spec.options import Options
from ..spec.parameters import Parameters
from . import head_cases, segmentation_cases

SHAPE = (37, 61)  # more than one block of the kernel, and a multiple of no vector's width
LONG_REDUCTION_ELEMENTS = 10**7
EXPONENTS = (0.0, 0.5, 1.7, 5.0)
COMPILED_BY_DEFAULT = ("bce", "focal")  # in mode "compile", at seconds per case
QUICK_FAMILIES = ("ordinary", "mixup", "saturated", "zeros", "ramp", "masked")


def list_configurations(options: Options, reductions: Sequence[str] = ()) -> list[Case]:
    """Return the configurations to check, varying one axis at a time (not the full product)."""
    reductions = reductions or options.reductions or REDUCTIONS
    batch = data.load_batch(options.data) if options.data else None
    default_dtype = batch.logits.dtype.name if batch else "float32"
    is_single_dtype = options.impls or options.preset == "quick"
    dtypes = options.dtypes or ((default_dtype,) if is_single_dtype else DTYPES)
    shapes = (batch.logits.shape,) if batch else options.shapes or (SHAPE,)
    cases: list[Case] = []
    for loss in options.elementwise_losses:
        for dtype in dtypes:
            for shape in shapes:
                base = Case(loss=loss, dtype=dtype, shape=shape)
                if batch:
                    axes = batch.get_axes(is_user_loss=bool(options.impls))
                    cases += [base.to_case(reduction=r, **axes) for r in reductions]
                elif options.modes or options.label_forms:
                    cases += [base.to_case(reduction=r, family="mixup") for r in reductions]
                if options.impls or not (batch or options.modes or options.label_forms):
                    is_thorough = options.preset == "full" or dtype == dtypes[0]
                    cases += _vary_axes(base, reductions, options, is_thorough)
    cases += segmentation_cases.list_cases(options, dtypes, reductions)
    cases += head_cases.list_cases(options, dtypes, reductions)
    combinations = itertools.product(cases, options.modes or [None], options.label_forms or [None])
    return options.resolve_cases(
        c.to_case(mode=mode or c.mode, label_form=form or c.label_form)
        if ALL_LOSSES[c.loss].has_labels
        else c.to_case(mode=mode or c.mode, label_form=None, ignored=None)
        for c, mode, form in combinations
    )


def _vary_axes(
    base: Case, reductions: Sequence[str], options: Options, is_thorough: bool
) -> Iterator[Case]:
    loss, classes = LOSSES[base.loss], base.shape[-1]
    # A mean hides an error in one element, so most checks use the finest available reduction.
    elementwise = base.to_case(reduction="none" if "none" in reductions else reductions[0])
    reduced = base.to_case(reduction="mean" if "mean" in reductions else reductions[-1])
    is_quick = options.preset == "quick"

    for reduction in reductions if options.preset == "full" else [elementwise.reduction]:
        for family in QUICK_FAMILIES if is_quick else FAMILIES:
            yield base.to_case(family=family, reduction=reduction)
    for reduction in reductions:
        yield base.to_case(reduction=reduction)
        yield base.to_case(reduction=reduction, upstream="uneven")
    if is_quick:
        return
    yield elementwise.to_case(family="ramp", upstream="scaled")
    yield reduced.to_case(family="trained", upstream="scaled")
    for parameter in loss.parameters:
        if parameter.is_exponent and not options.impls:
            for value in EXPONENTS:
                for family in ("mixup", "saturated", "sweep") if is_thorough else ("mixup",):
                    yield elementwise.to_case(
                        family=family, parameters=Parameters({parameter.name: value})
                    )
    has_fixed_shape = bool(options.shapes or options.data)
    if loss.has_labels and (is_thorough or loss.reduces_rows):
        rows = -(-LONG_REDUCTION_ELEMENTS // classes)
        rows += -rows % 128 if rows > 128 else 0  # so that the input repeats a small block
        yield reduced.to_case(
            shape=(rows, classes) if has_fixed_shape else (1, LONG_REDUCTION_ELEMENTS),
            direction="forward",
        )
    if loss.has_labels and base.dtype == "bfloat16":
        yield reduced.to_case(mode="autocast", label_dtype="float32")
    if not is_thorough:
        return

    yield elementwise.to_case(direction="forward")
    yield reduced.to_case(shape=(60000 // classes + 1, classes))
    for shape in ((classes,), (3, 5, classes), (2, 3, 5, classes)):
        yield elementwise.to_case(shape=shape)
    yield base.to_case(shape=(classes,), reduction=reductions[-1])
    for reduction in reductions:
        yield base.to_case(shape=(0, classes), reduction=reduction)
    if loss.has_labels:
        yield elementwise.to_case(family="mixup", direction="labels")
    if options.impls:
        return
    yield reduced.to_case(mode="module")
    if "float32" in base.dtype or "float64" in base.dtype:
        yield from (base.to_case(mode="static", reduction=r, family="mixup") for r in reductions)
    if loss.has_labels:
        yield from (elementwise.to_case(weights=kind, family="mixup") for kind in WEIGHTS)
        yield reduced.to_case(weights="class", mode="module")
        yield reduced.to_case(label_dtype="uint8")
        yield from _vary_labels(elementwise, reduced, options)
    yield from _vary_execution_modes(elementwise, reduced, options)
    for parameter in loss.parameters:
        if parameter.disabled_value is not None:
            yield elementwise.to_case(
                parameters=Parameters({parameter.name: parameter.disabled_value})
            )
        for other in parameter.extra_test_values:
            for family in ("mixup", "ramp"):
                yield elementwise.to_case(
                    family=family, parameters=Parameters({parameter.name: other})
                )


def _vary_labels(elementwise: Case, reduced: Case, options: Options) -> Iterator[Case]:
    yield from (elementwise.to_case(label_form=f) for f in LABEL_FORMS if f != "class-map")
    images = (2, 3, 5, elementwise.shape[-1])
    yield elementwise.to_case(label_form="class-map", shape=images)
    yield reduced.to_case(label_form="class-map", shape=images, ignored="255")
    yield reduced.to_case(label_form="index", ignored="-100")
    yield reduced.to_case(label_form="soft-indices", ignored="-100", label_smoothing=0.1)
    yield reduced.to_case(label_form="csr", ignored="-1", weights="class")
    yield elementwise.to_case(label_form="indices", shape=(3, 5, elementwise.shape[-1]))
    yield reduced.to_case(ignored="255", label_dtype="uint8")
    yield reduced.to_case(ignored="nan", family="mixup", weights="positive")
    yield elementwise.to_case(
        ignored="-100", family="mixup", label_smoothing=0.1, direction="labels"
    )
    yield elementwise.to_case(label_smoothing=0.1, family="trained")
    if "alpha" in LOSSES[elementwise.loss].fill_defaults(options.parameters):
        yield elementwise.to_case(per_class="alpha", family="mixup")


def _vary_execution_modes(elementwise: Case, reduced: Case, options: Options) -> Iterator[Case]:
    yield reduced.to_case(upstream="changing")
    yield from (reduced.to_case(mode=mode) for mode in ("subclass", "dtensor", "checkpoint"))
    yield elementwise.to_case(
        mode="channels-last", shape=(2, 3, 5, elementwise.shape[-1]), upstream="uneven"
    )
    if LOSSES[elementwise.loss].has_labels:
        yield reduced.to_case(weights="class", direction="weights", family="mixup")
    if options.preset == "full" or options.losses or elementwise.loss in COMPILED_BY_DEFAULT:
        yield reduced.to_case(mode="compile", upstream="uneven")
    if options.preset == "full":
        yield elementwise.to_case(mode="compile", label_form="index", ignored="-100")


def should_compile(configuration: Case, options: Options) -> bool:
    """Each compilation takes seconds, so by default `compiled` gets the plain float32 cases."""
    if configuration.mode is not None or configuration.family == "strided":
        return False
    if COMPILED in options.implementations or options.preset == "full":
        return True
    if not configuration.is_elementwise:
        return (
            options.preset != "quick"
            and bool(options.losses or options.feature_counts)
            and configuration.dtype == (options.dtypes or DTYPES)[0]
            and configuration.upstream == "uneven"
        )
    return (
        options.preset != "quick"
        and not options.impls
        and configuration.dtype == (options.dtypes or DTYPES)[0]
        and (configuration.family == "data" or configuration.shape in (options.shapes or (SHAPE,)))
        and configuration.direction == "backward"
        and configuration.reduction != "sum"
        and (configuration.weights in (None, "data") and configuration.label_dtype is None)
        and (
            configuration.family == "data"
            or not (configuration.label_form or configuration.ignored)
        )
        and not (configuration.label_smoothing or configuration.per_class)
        and configuration.parameters == LOSSES[configuration.loss].fill_defaults(options.parameters)
    )
