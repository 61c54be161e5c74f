"""Calls that between them take every branch of the CUDA kernels and of their launcher."""

from lossbench.spec.catalog import DTYPES, LOSSES, REDUCTIONS
from lossbench.spec.inputs import WEIGHTS

CASES = [
    *(
        {"loss": loss, "dtype": dtype, "family": family, "reduction": "none"}
        for loss in LOSSES
        for dtype, family in zip(DTYPES, ("sweep", "saturated", "ramp", "trained"), strict=True)
    ),
    *({"loss": loss, "family": "non-finite", "reduction": "none"} for loss in LOSSES),
    *(
        {"loss": loss, "gamma": gamma, "dtype": dtype, "family": family, "reduction": "none"}
        for loss in ("focal", "bce-focal")
        for gamma, dtype, family in (
            (0.5, "float32", "saturated"),
            (1.7, "float64", "mixup"),
            (0.0, "float32", "mixup"),
        )
    ),
    *(
        {"loss": "soft-margin", "dtype": dtype, "reduction": reduction, "upstream": upstream}
        for dtype in DTYPES
        for reduction, upstream in zip(REDUCTIONS, ("uneven", "scaled", None), strict=True)
    ),
    *({"loss": "focal", "weights": weights, "family": "mixup"} for weights in WEIGHTS),
    *({"loss": "bce", "label_dtype": dtype} for dtype in ("bool", "uint8", "int64", "float64")),
    *(
        {"loss": "soft-margin", "reduction": "none", "upstream": "uneven", "shape": shape}
        for shape in ((1, 1), (700, 3), (5, 1024), (3, 2500), (1, 2500))
    ),
    *(
        {"loss": "focal", "label_form": form, "shape": shape, "ignored": "-100"}
        for form in ("index", "indices", "soft-indices", "csr")
        for shape in ((700, 3), (30, 80), (2, 1101))
    ),
    {"loss": "soft-margin", "label_form": "indices", "reduction": "none"},
    *(
        {"loss": "bce", "weights": weights, "shape": shape}
        for weights in ("class", "row")
        for shape in ((700, 3), (30, 80))
    ),
    {"loss": "bce", "ignored": "255", "label_smoothing": 0.1, "shape": (130, 152)},
    {"loss": "focal", "per_class": "alpha", "gamma": 1.5, "family": "mixup"},
    {"loss": "focal", "gamma": 1.7, "family": "saturated", "reduction": "none"},
    {"loss": "asymmetric", "gamma_neg": 0.7, "gamma_pos": 0.5, "reduction": "none"},
    {"loss": "quality-focal", "direction": "labels", "family": "mixup"},
    {"loss": "soft-margin", "reduction": "none", "shape": (2, 9001)},
    {"loss": "bce", "direction": "forward"},
    {"loss": "bce", "family": "strided", "upstream": "uneven", "shape": (3, 4099)},
]


def format_case_id(axes):
    return "-".join(map(str, axes.values()))
