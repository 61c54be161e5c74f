"""Reduce a request on distributed tensors, sparse labels or subclasses to one on plain tensors."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from ..definitions.loss import LOGITS
from ..errors import KernelUnavailableError, check_fallback
from ..labels import Indices
from ..runtime.request import Request
from . import adapter, sparse
from .eager import run_decomposed, run_eager
from .memory import overrides_dispatch


def unwrap_and_run(run: Callable[[Request], Tensor], request: Request) -> Tensor:
    logits, labels = request.arguments[LOGITS], request.labels
    if isinstance(labels, Indices):  # under torch.fx, its type was not known earlier
        request = request.unpack_indices(labels)
    if (module := sys.modules.get("torch.distributed.tensor")) and isinstance(
        logits, module.DTensor
    ):
        from . import distributed  # loads torch.distributed

        return distributed.run_on_shards(run, request)
    if isinstance(logits, Tensor):
        adapter.check_strided(logits)
        if isinstance(labels, Tensor) and labels.is_nested:
            adapter.check_strided(labels)
        if isinstance(labels, Tensor) and labels.layout is not torch.strided:
            request = request.unpack_csr(*sparse.get_csr_arrays(labels, logits))
        if run is run_eager and overrides_dispatch(logits):
            check_fallback(
                KernelUnavailableError(f"{type(logits).__name__} is not a plain tensor"),
                request.backend,
            )
            run = run_decomposed
    return run(request)
