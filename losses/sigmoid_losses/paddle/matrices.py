"""The `MatrixOperations` for Paddle."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ..dtypes import HALF_DTYPES
from ..runtime.linear_head import MatrixProduct
from .adapter import can_read
from .operations import cast_tensor

CLASS_AXIS = 1


def compute_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, buffer: Tensor | None = None
) -> Tensor:
    """`buffer` is unused: Paddle's products have no `out`, and its allocator reuses blocks."""
    dtype = input.dtype.name.lower()
    # Paddle has no half-precision matrix product on a CPU.
    if dtype in HALF_DTYPES and input.dtype == weight.dtype and can_read(input):
        operands = (
            None if each is None else cast_tensor(each, "float32") for each in (input, weight, bias)
        )
        return cast_tensor(paddle.nn.functional.linear(*operands), dtype)
    return paddle.nn.functional.linear(input, weight, bias)


def compute_product(product: MatrixProduct[Tensor]) -> Tensor:
    return paddle.matmul(*product)


def _accumulate_tensor(target: Tensor, term: Tensor, is_first: bool) -> None:
    if is_first:
        target[...] = term
    else:
        target.add_(term)


def accumulate_product(target: Tensor, product: MatrixProduct[Tensor], is_first: bool) -> None:
    """No product has a float32 result for half operands, and a float16 one could overflow."""
    dtype = target.dtype.name.lower()
    a, b = product.a, product.b
    if a.dtype != paddle.bfloat16 or a.place.is_cpu_place():
        a, b = cast_tensor(a, dtype), cast_tensor(b, dtype)
    term = paddle.matmul(a, b, product.transpose_a, product.transpose_b)
    _accumulate_tensor(target, cast_tensor(term, dtype), is_first)


def accumulate_column_sums(target: Tensor, matrix: Tensor, is_first: bool) -> None:
    matrix = cast_tensor(matrix, target.dtype.name.lower())
    # A product with ones, because `sum` over the first axis is several times slower.
    _accumulate_tensor(target, paddle.matmul(paddle.ones_like(matrix[:, 0]), matrix), is_first)


def make_placeholder(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return paddle._C_ops.empty([1], getattr(paddle, dtype), like.place).as_strided(
        list(shape), [0] * len(shape)
    )
