"""The configurations that each preset times."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from ..spec import data
from ..spec.cases import Case, count_elements
from ..spec.catalog import ALL_LOSSES, DTYPES, LOSSES, REDUCTIONS, SIGLIP
from ..spec.implementations import COMPILED, COMPOSED, Implementation
from ..spec.inputs import WEIGHTS
from ..spec.options import Options
from ..spec.parameters import Parameters

BASE = Case(loss="focal", shape=(256, 1000))
BIRDCLEF, LARGE_BATCH, ANCHORS, EXTREME = (32, 152), (4096, 1000), (200_000, 80), (8, 500_000)
AMAZON_670K, SEGMENTATION, SMALL = (64, 670_091), (8, 21, 64, 64), (64, 64)
MAX_COMPOSED_ELEMENTS = 2**20  # larger calls take seconds, so run only on request

# Each entry overrides axes of BASE; "exponent" sets every exponent of the loss.
QUICK: list[dict[str, Any]] = [
    {},
    {"loss": "soft-margin"},
    {"shape": BIRDCLEF},
    {"shape": BIRDCLEF, "loss": "soft-margin"},
    {"threads": 1},
]
DEFAULT: list[dict[str, Any]] = [
    *QUICK,
    *({"loss": loss} for loss in LOSSES),
    *({"reduction": reduction} for reduction in REDUCTIONS),
    *({"dtype": dtype} for dtype in DTYPES),
    {"direction": "forward"},
    {"direction": "forward", "loss": "soft-margin"},
    {"shape": BIRDCLEF, "loss": "bce-focal"},
    {"shape": LARGE_BATCH},
    {"shape": LARGE_BATCH, "loss": "soft-margin"},
    {"shape": ANCHORS},
    {"shape": EXTREME, "loss": "soft-margin"},
    {"exponent": 1.5},
    {"weights": "class", "loss": "soft-margin"},
    {"label_dtype": "uint8"},
    {"threads": 1, "loss": "soft-margin"},
    {"threads": 1, "loss": "bce"},
    {"threads": 1, "shape": LARGE_BATCH},
]
# Label formats and execution modes. Each has a fixed loss and shape, so filters select among them.
FEATURE_CASES: list[dict[str, Any]] = [
    {"loss": "focal", "shape": ANCHORS, "label_form": "index"},
    {"loss": "bce", "shape": AMAZON_670K, "label_form": "indices"},
    {"loss": "bce", "shape": AMAZON_670K, "label_form": "csr"},
    {"loss": "bce", "shape": LARGE_BATCH, "ignored": "255"},
    {"loss": "bce", "shape": LARGE_BATCH, "mode": "compile"},
    {"loss": "focal", "shape": LARGE_BATCH, "mode": "compile"},
    {"loss": "bce", "shape": LARGE_BATCH, "mode": "subclass"},
    {"loss": "bce", "shape": LARGE_BATCH, "mode": "dtensor"},
    {"loss": "focal", "shape": SEGMENTATION, "mode": "channels-last"},
    {"loss": "bce", "mode": "static"},
    {"loss": "bce", "direction": "labels", "family": "mixup"},
    {"loss": "bce", "direction": "weights", "weights": "class"},
    {"loss": "focal", "upstream": "scaled"},
    {"loss": "focal", "upstream": "changing"},
    {"loss": "bce", "shape": SMALL},
    {"loss": "bce", "shape": SMALL, "varies": "shape"},
    {"loss": "focal", "shape": SMALL},
    {"loss": "focal", "shape": SMALL, "varies": "parameter"},
]
# Segmentation losses and heads take seconds each, so by default most run in one framework.
MASKS, SMALL_MASKS = (8, 4, 384, 384), (1500, 4, 28, 28)
SEGMENTATION_CASES: list[dict[str, Any]] = [
    {"loss": "dice-bce", "shape": MASKS},
    {"loss": "dice-focal", "shape": MASKS, "framework": "torch"},
    {"loss": "dice-bce", "shape": MASKS, "label_form": "class-map", "framework": "torch"},
    {"loss": "dice-focal", "shape": MASKS, "label_form": "class-map", "framework": "torch"},
    {"loss": "dice-bce", "shape": SMALL_MASKS, "framework": "torch"},
]
HEAD_CASES: list[dict[str, Any]] = [
    {"loss": "bce", "shape": (1024, 4096), "feature_count": 64, "framework": "paddle"},
    {"loss": "bce", "shape": (2048, 20_000), "feature_count": 64, "framework": "torch"},
    {"loss": "bce", "shape": (4096, 4096), "feature_count": 256, "framework": "torch"},
]
SIGLIP_CASES: list[dict[str, Any]] = [
    {"loss": SIGLIP.name, "shape": (4096, 4096), "feature_count": 256, "framework": "torch"}
]
FULL: list[dict[str, Any]] = [
    *DEFAULT,
    *(
        {"loss": loss, "reduction": reduction, "dtype": dtype, "shape": shape}
        for loss, reduction, dtype, shape in itertools.product(
            LOSSES, REDUCTIONS, DTYPES, (BIRDCLEF, BASE.shape, (2048, 1000))
        )
    ),
]
PRESETS = {"quick": QUICK, "default": DEFAULT, "full": FULL}

# `--sample` samples from the product of these. A seed's configurations stay the same across
# releases, so other losses, label formats and modes come only from a filter.
GRID: dict[str, list[Any]] = {
    "loss": ["log-sigmoid", "bce", "soft-margin", "focal", "bce-focal"],
    "reduction": list(REDUCTIONS),
    "dtype": list(DTYPES),
    "direction": ["forward", "backward"],
    "weights": [None, None, *WEIGHTS],
    "label_dtype": [None, None, "bool", "uint8", "int64"],
    "family": ["ordinary", "mixup", "saturated"],
    "exponent": [2.0, 2.0, 1.5, 5.0],
    "shape": [(64, 1024), (300, 527), (1203, 365), (16, 70, 1203), (10**6, 3), EXTREME, (24, 80)],
}


def _sample_overrides(options: Options) -> Iterator[dict[str, Any]]:
    rng = random.Random(options.seed)
    for _ in range(options.sample):
        changes = {axis: rng.choice(values) for axis, values in GRID.items()}
        yield changes | ({"label_dtype": None} if changes["family"] == "mixup" else {})


def _apply_overrides(base: Case, exponent: float | None = None, **axes: Any) -> Case:
    case = base.to_case(**axes)
    if not ALL_LOSSES[case.loss].has_labels:
        case = case.to_case(label_form=None, ignored=None)
    if exponent is None:
        return case
    exponents = {p.name: exponent for p in LOSSES[case.loss].parameters if p.is_exponent}
    return case.to_case(parameters=Parameters(exponents))


def _list_feature_cases(options: Options) -> Iterator[Case]:
    has_custom_axes = (
        options.shapes or options.data or options.impls or options.modes or options.label_forms
    )
    if has_custom_axes or options.sample or options.preset == "quick":
        return
    for entry, dtype, reduction in itertools.product(
        FEATURE_CASES, options.dtypes or [BASE.dtype], options.reductions or [BASE.reduction]
    ):
        if entry["loss"] in options.elementwise_losses:
            yield BASE.to_case(**entry, dtype=dtype, reduction=reduction)


def _list_preset_entries(options: Options) -> Iterator[dict[str, Any]]:
    """Yield the preset's entries, each with a loss that `options` selects."""
    if options.elementwise_losses:
        for entry in _sample_overrides(options) if options.sample else PRESETS[options.preset]:
            losses = (
                options.elementwise_losses if options.losses else [entry.get("loss", BASE.loss)]
            )
            yield from (entry | {"loss": loss} for loss in losses)
    if options.preset != "quick" and not (
        options.has_custom_cases or options.dtypes or options.reductions
    ):
        for entry in (*SEGMENTATION_CASES, *HEAD_CASES, *SIGLIP_CASES):
            yield entry | {"framework": ""} if options.preset == "full" else entry
    for loss in (*options.segmentation_losses, *options.head_losses):
        entries = SEGMENTATION_CASES if loss in options.segmentation_losses else HEAD_CASES
        if loss == SIGLIP.name:
            entries = SIGLIP_CASES
        is_single = options.preset == "quick" or options.shapes or options.data
        for entry in entries[:1] if is_single else entries:
            yield entry | {"loss": loss, "framework": ""}


def list_configurations(options: Options) -> list[Case]:
    """Return the preset's configurations, with each axis that the user set overridden."""
    requested: dict[str, Any] = {
        "feature_count": options.feature_counts,
        "reduction": options.reductions,
        "dtype": options.dtypes,
        "shape": options.shapes,
        "mode": options.modes,
        "label_form": options.label_forms,
    }
    base = BASE
    if options.data:
        batch = data.load_batch(options.data)
        base = base.to_case(dtype=batch.logits.dtype.name)
        requested |= {"shape": [batch.logits.shape], "label_dtype": [None]}
        for axis, value in batch.get_axes(is_user_loss=bool(options.impls)).items():
            requested[axis] = requested.get(axis) or [value]
    if options.impls:  # a user's loss gets no extra arguments
        requested |= {"weights": [None], "label_dtype": [None], "exponent": [None]}
        requested["dtype"] = options.dtypes or [base.dtype]
    requested = {axis: values for axis, values in requested.items() if values}
    cases = [
        _apply_overrides(base, **changes | dict(zip(requested, values, strict=True)))
        for changes in _list_preset_entries(options)
        for values in itertools.product(*requested.values())
    ]
    return options.resolve_cases([*cases, *_list_feature_cases(options)])


def select_implementations(configuration: Case, options: Options) -> list[Implementation]:
    selected = list(options.selected_implementations)
    if not options.implementations:
        # With an execution mode or varying inputs, the baseline is `stock` called the same way.
        skips_compiled = configuration.mode not in (None, "channels-last") or configuration.varies
        if options.preset == "quick" or skips_compiled:
            selected.remove(COMPILED)
        is_redundant = (
            configuration.upstream or configuration.varies or configuration.mode == "compile"
        )
        if count_elements(configuration) > MAX_COMPOSED_ELEMENTS or options.sample or is_redundant:
            selected.remove(COMPOSED)
    return [*selected, *options.impls]
