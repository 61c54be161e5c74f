"""Sparse labels, as the three arrays of a CSR matrix whose rows are the logits' last axis."""

import math

import paddle
from paddle import Tensor

from ..runtime import validation


def get_csr_arrays(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the column indices, their values, and the row offsets."""
    validation.check_label_shape(labels.shape, logits.shape)
    row_count, values = math.prod(labels.shape[:-1]), labels.values()
    if not labels.nnz():  # `to_sparse_csr` leaves `crows` uninitialized if there is no entry
        return (
            paddle.zeros([0], "int64"),
            values.reshape([0]),
            paddle.zeros([row_count + 1], "int64"),
        )
    if labels.is_sparse_csr():
        if labels.ndim == 2:
            return labels.cols(), values, labels.crows()
        labels = labels.to_sparse_coo(labels.ndim)
    indices, values = labels.indices().astype("int64"), labels.values()
    if indices.shape[0] != labels.ndim:
        raise TypeError("the labels are sparse in only some axes; call .to_dense() on them first")
    rows, columns = paddle.zeros_like(indices[0]), indices[-1]
    for axis, size in enumerate(labels.shape[:-1]):
        rows = rows * size + indices[axis]
        is_in_bounds = (indices[axis] >= 0) & (indices[axis] < size)
        columns = paddle.where(
            is_in_bounds, columns, paddle.full_like(columns, -1)
        )  # an invalid column
    rows = rows.clip(0, max(row_count - 1, 0))
    order = paddle.argsort(rows)
    offsets = paddle.searchsorted(rows[order], paddle.arange(row_count + 1, dtype="int64"))
    return columns[order], values[order], offsets


def to_dense(labels: Tensor) -> Tensor:
    if not (isinstance(labels, Tensor) and labels.is_sparse()):
        return labels
    return labels.to_dense() if labels.nnz() else paddle.zeros(labels.shape, labels.dtype)
