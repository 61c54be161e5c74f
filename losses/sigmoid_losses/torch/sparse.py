"""Sparse labels, as the three arrays of a CSR matrix whose rows are the logits' last axis."""

import math

import torch
from torch import Tensor

from ..runtime import validation


def get_csr_arrays(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the column indices, their values, and the row offsets."""
    validation.check_label_shape(labels.shape, logits.shape)
    if labels.layout is torch.sparse_csr and labels.ndim == 2 and not labels.dense_dim():
        return labels.col_indices(), labels.values(), labels.crow_indices()
    if labels.dense_dim() or labels.ndim == 0:
        raise TypeError("the labels are sparse in only some axes; call .to_dense() on them first")
    entries = labels.to_sparse(layout=torch.sparse_coo).coalesce()
    *leading, columns = entries.indices()
    rows = torch.zeros_like(columns)
    for index, size in zip(leading, labels.shape, strict=False):
        rows = rows * size + index
        columns = torch.where((index >= 0) & (index < size), columns, -1)  # an invalid column
    rows = rows.clamp(0, max(math.prod(labels.shape[:-1]) - 1, 0))
    row_indices = torch.arange(math.prod(labels.shape[:-1]) + 1, device=labels.device)
    return columns, entries.values(), torch.searchsorted(rows, row_indices)


def to_dense(labels: Tensor) -> Tensor:
    return labels if labels.layout is torch.strided else labels.to_dense()
