"""Numba intrinsics for raw memory: typed reads and writes, stack allocation and calls by address.

A dtype is a string that is constant when Numba compiles. Every address is an int64. Numba's
intrinsics take and return its own type objects, for which it has no annotations.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

I32, I64 = ir.IntType(32), ir.IntType(64)
FILL_BYTES = 64

type Values = list[ir.Value]
type Definition = tuple[Signature, Callable[..., ir.Value | None]]


def define_intrinsic(typing: Callable[..., Definition]) -> Callable[..., Any]:
    compiled: Callable[..., Any] = intrinsic(prefer_literal=True)(typing)
    return compiled


def _get_element_pointer(
    context: BaseContext, builder: ir.IRBuilder, args: Values, value_type: types.Type
) -> ir.Value:
    pointer = builder.inttoptr(args[0], context.get_value_type(value_type).as_pointer())
    return builder.gep(pointer, [args[1]], inbounds=True)


@define_intrinsic
def read_element(
    typing_context: Context, address: types.Type, index: types.Type, dtype: types.Type
) -> Definition:
    value_type = getattr(types, dtype.literal_value)

    def emit_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        return builder.load(_get_element_pointer(context, builder, args, value_type), align=1)

    return value_type(types.int64, types.int64, dtype), emit_code


@define_intrinsic
def write_element(
    typing_context: Context,
    address: types.Type,
    index: types.Type,
    dtype: types.Type,
    value: types.Type,
) -> Definition:
    value_type = getattr(types, dtype.literal_value)

    def emit_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> None:
        builder.store(args[3], _get_element_pointer(context, builder, args, value_type), align=1)

    return types.void(types.int64, types.int64, dtype, value_type), emit_code


@define_intrinsic
def fill_bytes(typing_context: Context, address: types.Type, pattern: types.Type) -> Definition:
    """Write FILL_BYTES bytes that repeat the 64-bit `pattern`."""

    def emit_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> None:
        value_type = ir.VectorType(I64, FILL_BYTES // 8)
        vector = ir.Constant(value_type, ir.Undefined)
        for lane in range(value_type.count):
            vector = builder.insert_element(vector, args[1], I32(lane))
        builder.store(vector, builder.inttoptr(args[0], value_type.as_pointer()), align=1)

    return types.void(types.int64, types.int64), emit_code


@define_intrinsic
def allocate_stack(typing_context: Context, size: types.Type) -> Definition:
    """Return the address of `size` bytes, aligned to 64, valid until the caller returns."""

    def emit_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        allocation = builder.alloca(ir.IntType(8), args[0])
        allocation.align = 64
        return builder.ptrtoint(allocation, I64)

    return types.int64(types.int64), emit_code


@define_intrinsic
def copy_bytes(
    typing_context: Context, target: types.Type, source: types.Type, size: types.Type
) -> Definition:
    def emit_code(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> None:
        destination, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, destination, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit_code


@define_intrinsic
def call_address(typing_context: Context, address: types.Type, arguments: types.Type) -> Definition:
    """Call a C function of integers. Its result, if it has one, is a C int."""

    def emit_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
    ) -> ir.Value:
        values = cgutils.unpack_tuple(builder, args[1])
        value_type = ir.FunctionType(I32, [I64] * len(values))
        return builder.call(builder.inttoptr(args[0], value_type.as_pointer()), values)

    argument_types = types.UniTuple(types.int64, len(arguments)) if len(arguments) else arguments
    return types.int32(types.int64, argument_types), emit_code


def make_record_view(dtype: np.dtype[np.void]) -> Callable[..., Any]:
    """Return an intrinsic that views the memory at an address as a NumPy record of `dtype`."""
    record = numba.from_dtype(dtype)

    def view_record(typing_context: Context, address: types.Type) -> Definition:
        def emit_code(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values
        ) -> ir.Value:
            return builder.inttoptr(args[0], context.get_value_type(record))

        return record(types.int64), emit_code

    return define_intrinsic(view_record)
