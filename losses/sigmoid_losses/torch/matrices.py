"""The `MatrixOperations` for Torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.linear_head import MatrixProduct
from .operations import DTYPES

CLASS_AXIS = 0


def compute_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, buffer: Tensor | None = None
) -> Tensor:
    if buffer is None:
        return torch.nn.functional.linear(input, weight, bias)
    logits = buffer[: len(input) * len(weight)].view(len(input), len(weight))
    if bias is None:
        return torch.mm(input, weight.T, out=logits)
    return torch.addmm(bias, input, weight.T, out=logits)


def _get_operands(product: MatrixProduct[Tensor]) -> tuple[Tensor, Tensor]:
    return (
        product.a.T if product.transpose_a else product.a,
        product.b.T if product.transpose_b else product.b,
    )


def compute_product(product: MatrixProduct[Tensor]) -> Tensor:
    return torch.mm(*_get_operands(product))


def accumulate_product(target: Tensor, product: MatrixProduct[Tensor], is_first: bool) -> None:
    (a, b), beta = _get_operands(product), 0 if is_first else 1
    if a.dtype != target.dtype and a.is_cuda and not torch.version.hip:
        torch.addmm(target, a, b, out_dtype=target.dtype, beta=beta, out=target)
    else:  # only CUDA has a half-precision product with a float32 result
        target.addmm_(a.to(target.dtype), b.to(target.dtype), beta=beta)


def accumulate_column_sums(target: Tensor, matrix: Tensor, is_first: bool) -> None:
    if is_first:
        torch.sum(matrix, 0, dtype=target.dtype, out=target)
    else:
        target += matrix.sum(0, dtype=target.dtype)


def make_placeholder(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return like.new_empty((), dtype=DTYPES[dtype]).expand(shape)
