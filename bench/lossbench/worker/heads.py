"""The tensors and the functions of a linear head and of SigLIP."""

import importlib
from typing import Any

import numpy as np

from ..spec.arrays import Array, Shape, get_transfer_dtype
from ..spec.cases import LINEAR_GRADIENTS, SIGLIP_GRADIENTS, Case
from ..spec.catalog import LOSSES, SIGLIP
from ..spec.heads import HeadInputs
from .frameworks import Function, Tensor, load_adapter

PARAMETER_NAMES = {name for _, name in (*LINEAR_GRADIENTS, *SIGLIP_GRADIENTS)}


def is_transposed(case: Case) -> bool:
    """Return whether the framework's linear weight has shape (F, C) instead of (C, F)."""
    return case.framework == "paddle"


def make_head_arrays(case: Case, head: HeadInputs, tiles: Shape) -> dict[str, tuple[Array, str]]:
    """Return each of the head's full-size arrays and its dtype, by argument name."""
    dtype = "float32" if case.mode == "autocast" else case.dtype  # autocast lowers the precision
    arrays = {"x": np.tile(head.features, (*tiles[:-1], 1))}
    weight, labels = np.tile(head.weight, (tiles[-1], 1)), {}
    if case.loss == SIGLIP.name:
        arrays |= {"text": weight, "scale": np.asarray(head.scale), "bias": head.bias}
        labels = {"y": (np.arange(case.shape[0]), "int64")}  # each image's text
    else:
        arrays["linear_weight"] = weight.T if is_transposed(case) else weight
        arrays["bias"] = np.tile(head.bias, tiles[-1])
    return labels | {
        name: (array.astype(get_transfer_dtype(dtype), order="C"), dtype)
        for name, array in arrays.items()
    }


def bind_fused_head(case: Case, loss: Function) -> Function:
    """Return the library's `loss`, taking (features, weight, bias) instead of the logits."""
    fused_linear_loss = load_adapter(case.framework).import_library().fused_linear_loss

    def call_head(head: tuple[Tensor, Tensor, Tensor], y: Tensor, **keywords: Any) -> Tensor:
        features, weight, bias = head
        return fused_linear_loss(features, weight, y, linear_bias=bias, loss=loss, **keywords)

    return call_head


def bind_siglip(case: Case) -> tuple[Function, str]:
    """Return the implementation's SigLIP loss, and a description of its source."""
    adapter = load_adapter(case.framework)
    if case.implementation.is_library:
        library, backend = adapter.import_library(), case.implementation.name
        siglip_loss = library.siglip_loss

        def call_library(x: Tensor, y: Tensor, text: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
            return siglip_loss(x, text, scale, bias, backend=backend)

        return call_library, f"{library.__name__}.siglip_loss"

    F, one_hot = importlib.import_module(adapter.STOCK_MODULES[0]), adapter.one_hot
    log_sigmoid = getattr(F, LOSSES["log-sigmoid"].functions[case.framework])

    def call_stock(x: Tensor, y: Tensor, text: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        logits = (scale * x) @ text.T + bias
        signs = 2 * one_hot(logits, y) - 1
        return -log_sigmoid(signs * logits).sum() / x.shape[0]

    return call_stock, f"the usual lines over {case.framework}'s matmul and log-sigmoid"
