"""The `TensorOperations` for Paddle, in dynamic and static graphs alike."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import paddle
from paddle import Tensor
from paddle.base import core

from ..dtypes import round_mantissa
from ..ir.expression import TINY, Expression, make_node
from ..ir.primitives import detach, exp, log, where
from ..ir.traversal import Rules

_AMP_OFF = core.AmpLevel.O0.value
_TREE_FAN_IN = 32  # how many terms are added sequentially at each level of a tree sum

# On a CPU, Paddle's cast to float16 turns numbers near 1e-24 into ones near 1e-4. Multiplying by
# this factor and dividing again makes them 0 first, and changes nothing that float16 can hold.
_FLUSH = 2.0**-100


def make_constant(value: float, like: Tensor) -> Tensor:
    if paddle.in_dynamic_mode():
        return paddle._C_ops.full([], float(value), like.dtype, like.place)
    if not math.isfinite(value):  # a saved program cannot hold one: it is JSON
        return make_constant(
            0.0 if math.isnan(value) else math.copysign(1, value), like
        ) / make_constant(0.0, like)
    return paddle.full([], value, like.dtype)


def _is_exact(value: float) -> bool:
    """Whether `value` is unchanged as an operation's attribute, which is a float32."""
    return value == 0 or (1e-30 < abs(value) < 1e30 and round_mantissa(value, "float32") == value)


def _wrap_binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """A Python scalar beside a tensor would be rounded to float32."""

    def apply_function(a: Tensor | float, b: Tensor | float) -> Tensor:
        if isinstance(a, (int, float)):
            a = make_constant(a, b)
        elif isinstance(b, (int, float)):
            b = make_constant(b, a)
        elif a.dtype != b.dtype:  # a size, which is an integer
            b = b.astype(a.dtype)
        return function(a, b)

    return apply_function


def _try_scale(a: Tensor | float, b: Tensor | float, operation: str) -> Tensor | None:
    """With a scalar that float32 represents exactly, `scale` is faster than a broadcast."""
    tensor, scalar = (b, a) if isinstance(a, float) else (a, b)
    if not isinstance(scalar, float) or not _is_exact(scalar):
        return None
    if operation == "multiply":
        return paddle.scale(tensor, scalar)
    if operation == "add":
        return paddle.scale(tensor, 1.0, scalar)
    return paddle.scale(tensor, 1.0, -scalar) if tensor is a else paddle.scale(tensor, -1.0, scalar)


def _make_arithmetic(operation: str) -> Callable[..., Tensor]:
    general = _wrap_binary(getattr(paddle, operation))
    return lambda a, b: general(a, b) if (scaled := _try_scale(a, b, operation)) is None else scaled


def _fill_like(like: Tensor, value: float) -> Tensor:
    if _is_exact(value):
        return paddle.full_like(like, value)
    return paddle.zeros_like(like) + make_constant(value, like)


def _select_elements(
    condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float
) -> Tensor:
    if isinstance(chosen, float):
        chosen = _fill_like(otherwise, chosen)
    if isinstance(otherwise, float):
        otherwise = _fill_like(chosen, otherwise)
    return paddle.where(condition, chosen, otherwise)


ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{operation: _make_arithmetic(operation) for operation in ("add", "subtract", "multiply")},
    "divide": _wrap_binary(paddle.divide),
    "power": _wrap_binary(paddle.pow),
    "less": _wrap_binary(paddle.less_than),
    "less_equal": _wrap_binary(paddle.less_equal),
    "and": paddle.logical_and,
    "or": paddle.logical_or,
    "not": paddle.logical_not,
    "where": _select_elements,
    "negative": paddle.neg,
    "abs": paddle.abs,
    "relu": paddle.nn.functional.relu,
    "exp": paddle.exp,
    "expm1": paddle.expm1,
    "log": paddle.log,
    "log1p": paddle.log1p,
    "sqrt": paddle.sqrt,
    "sigmoid": paddle.nn.functional.sigmoid,
    "detach": lambda tensor: tensor.detach(),
}
RULES: Rules = {"equal": lambda a, b: (a >= b) & (a <= b)}  # Paddle's `==` has a tolerance


def _lower_log1p(t: Expression) -> Expression:
    """`paddle.log1p` has no second derivative. This is log u, plus what u = 1 + t rounded away."""
    u = 1.0 + t
    return log(u) + detach((t - (u - 1.0)) / u)


def _lower_exp(z: Expression) -> Expression:
    """`paddle.exp` never returns 0, so its derivative would not either."""
    result = exp(z)
    return where(result < TINY, 0.0, result)


def _lower_expm1(z: Expression) -> Expression:
    """`paddle.expm1` computes its derivative as the result plus 1, which cancels for z ≪ 0."""
    return detach(make_node("expm1", z)) + (_lower_exp(z) - detach(_lower_exp(z)))


AUTOGRAD_RULES: Rules = {"log1p": _lower_log1p, "exp": _lower_exp, "expm1": _lower_expm1}


def get_inplace_operations(like: Tensor) -> dict[str, Callable[..., Tensor]]:
    return {}


def match_contiguity(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor  # the result of an operation is always contiguous


def is_amp_on() -> bool:
    return bool(core._get_amp_attrs()._amp_level.value != _AMP_OFF)


def disable_amp() -> AbstractContextManager[object]:
    """At some levels AMP casts the inputs of every operation, even of a copy or a view."""
    manager: AbstractContextManager[object]
    manager = paddle.amp.auto_cast(enable=False) if is_amp_on() else nullcontext()
    return manager


def cast_tensor(tensor: Tensor, dtype: str) -> Tensor:
    if paddle.in_dynamic_mode() and not tensor.is_contiguous():
        tensor = tensor.clone()  # an operation on a strided view may rearrange it in place
    source_dtype = tensor.dtype.name.lower()
    if source_dtype == dtype:
        return tensor
    if source_dtype == "float16":
        tensor = tensor.astype("float32") / _FLUSH * _FLUSH  # flushes the gradient on its way back
    elif dtype == "float16":
        tensor = tensor.astype("float32") * _FLUSH / _FLUSH
    return tensor.astype(dtype)


def zeros_like(tensor: Tensor) -> Tensor:
    return paddle.zeros_like(tensor)


def get_size(tensor: Tensor, last_axis: bool) -> Tensor | int:
    shape = tensor.shape[-1:] if last_axis else tensor.shape
    if -1 not in shape:
        return int(math.prod(shape))
    return paddle.shape(tensor)[-1] if last_axis else paddle.numel(tensor)


def sum_elements(tensor: Tensor, last_axis: bool) -> Tensor:
    """In float64, and along an axis as a tree, because Paddle's own sums drift."""
    values = tensor.astype("float64")
    if not last_axis:
        return values.sum()
    while values.shape[-1] > _TREE_FAN_IN and tensor.dtype.name.lower() == "float64":
        group_count = values.shape[-1] // _TREE_FAN_IN
        head = (
            values[..., : group_count * _TREE_FAN_IN]
            .unflatten(-1, [_TREE_FAN_IN, group_count])
            .sum(-2)
        )
        if values.shape[-1] % _TREE_FAN_IN:
            head = paddle.concat(
                [head, values[..., group_count * _TREE_FAN_IN :].sum(-1, keepdim=True)], -1
            )
        values = head
    return values.sum(-1)


def count_true(mask: Tensor) -> Tensor:
    return mask.astype("int64").sum()


def sum_to_shape(tensor: Tensor, like: Tensor) -> Tensor:
    if list(tensor.shape) == list(like.shape):
        return tensor
    padded = [1] * (tensor.ndim - like.ndim) + list(like.shape)
    axes = [axis for axis, length in enumerate(padded) if length == 1]
    return cast_tensor(tensor, "float64").sum(axes).reshape(like.shape)


def insert_axis(tensor: Tensor, axis: int) -> Tensor:
    return cast_tensor(tensor, tensor.dtype.name.lower()).unsqueeze(axis)


def permute_axes(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return cast_tensor(tensor.transpose(list(order)), tensor.dtype.name.lower())


def stack_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return paddle.stack(list(tensors))


def find_extremes(tensor: Tensor) -> tuple[float, float]:
    is_64_bit = tensor.dtype in (paddle.float64, paddle.int64)
    values = cast_tensor(tensor.detach(), "float64" if is_64_bit else "float32").numpy()
    return float(values.min()), float(values.max())


def get_chunk_size(inputs: Sequence[Tensor]) -> None:
    return None  # Paddle's slices cost more than they would save


def scatter_max(like: Tensor, indices: Tensor, values: Tensor, axis: int) -> Tensor:
    zeros = paddle.zeros_like(like, values.dtype)
    if 0 in indices.shape or 0 in like.shape:
        return zeros
    return paddle.put_along_axis(zeros, indices, values, axis, "amax", broadcast=False)


def find_csr_rows(offsets: Tensor, entry_count: int) -> Tensor:
    return (
        paddle.searchsorted(offsets, paddle.arange(entry_count, dtype=offsets.dtype), right=True)
        - 1
    )


def scatter_add(like: Tensor, flat_indices: Tensor, values: Tensor) -> Tensor:
    zeros = paddle.zeros_like(like, values.dtype).flatten()
    return paddle.scatter_nd_add(zeros, flat_indices.unsqueeze(-1), values).reshape(like.shape)
