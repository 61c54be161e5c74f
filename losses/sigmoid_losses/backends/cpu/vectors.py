"""Emit a lowered expression graph as LLVM vector instructions.

LLVM's own vectorizer silently gives up on a long formula, picks half the width on Intel, and does
not interleave. Explicit vectors avoid all three.
"""

from collections.abc import Callable, Sequence
from functools import cache

from llvmlite import ir
from numba.core import cgutils

from ...dtypes import get_itemsize, overflow_to_infinity
from ...ir.expression import Expression
from ...ir.traversal import evaluate_graph
from ..formats import FORMATS
from .compiler import FEATURES

# The polynomials are long dependency chains, so a step spans four registers to hide their latency.
REGISTER_BYTES = 64 if "+avx512f" in FEATURES else 32
REGISTERS_PER_STEP = 4
STEP_BYTES = REGISTERS_PER_STEP * REGISTER_BYTES

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOAT_TYPES = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}
# No fast-math flags: they lose NaN and infinity, and make rounding depend on the optimizer.
ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}
INTRINSICS = {"abs": "llvm.fabs", "sqrt": "llvm.sqrt", "fma": "llvm.fmuladd"}


@cache
def _make_uniform_vector(vector_type: ir.VectorType, value: float) -> ir.Constant:
    """Cached, because building and printing vector constants is a third of the compile time."""
    return ir.Constant(vector_type, [value] * vector_type.count)


class VectorBuilder:
    """Emits instructions on the `lane_count` elements of one step, in dtype `precision`."""

    def __init__(self, builder: ir.IRBuilder, precision: str) -> None:
        self.builder, self.precision, self.format = builder, precision, FORMATS[precision]
        self.lane_count = STEP_BYTES // get_itemsize(precision)
        self.float_type = self.get_vector_type(FLOAT_TYPES[precision])
        self.bits_type = self.get_vector_type(ir.IntType(self.format.bits))

    def get_vector_type(self, element_type: ir.Type) -> ir.VectorType:
        return ir.VectorType(element_type, self.lane_count)

    def make_constant(self, value: float, vector_type: ir.VectorType | None = None) -> ir.Constant:
        if vector_type is None:
            value, vector_type = overflow_to_infinity(value, self.precision), self.float_type
        return _make_uniform_vector(vector_type, value)

    def broadcast_scalar(self, scalar: ir.Value, lane_count: int | None = None) -> ir.Value:
        lane_count = lane_count or self.lane_count
        undefined = ir.Constant(ir.VectorType(scalar.type, lane_count), ir.Undefined)
        first = self.builder.insert_element(undefined, scalar, I32(0))
        zeros = ir.Constant(ir.VectorType(I32, lane_count), None)
        return self.builder.shuffle_vector(first, undefined, zeros)

    def slice_vector(self, vector: ir.Value, start: int, count: int) -> ir.Value:
        lanes = ir.Constant(ir.VectorType(I32, count), list(range(start, start + count)))
        return self.builder.shuffle_vector(vector, vector, lanes)

    def pack_mask(self, mask: ir.Value) -> ir.Value:
        """Return an integer with one bit for each lane."""
        return self.builder.bitcast(mask, ir.IntType(self.lane_count))

    def test_any_lane(self, mask: ir.Value) -> ir.Value:
        bits = self.pack_mask(mask)
        return self.builder.icmp_unsigned("!=", bits, bits.type(0))

    def call_intrinsic(self, operation: str, *operands: ir.Value) -> ir.Value:
        vector_type = operands[0].type
        name = f"{INTRINSICS[operation]}.v{vector_type.count}{vector_type.element.intrinsic_name}"
        function_type = ir.FunctionType(vector_type, [vector_type] * len(operands))
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, operands)

    def load_vector(self, address: ir.Value, dtype: str, is_scalar: bool = False) -> ir.Value:
        builder = self.builder
        element_type = FLOAT_TYPES.get(dtype) or ir.IntType(8 * get_itemsize(dtype))
        stored_type = element_type if is_scalar else self.get_vector_type(element_type)
        stored = builder.load(builder.inttoptr(address, stored_type.as_pointer()), align=1)
        if is_scalar:
            stored = self.broadcast_scalar(stored)
        if dtype == "bfloat16":
            bits_type = self.get_vector_type(I32)
            bits = builder.shl(builder.zext(stored, bits_type), self.make_constant(16, bits_type))
            stored, dtype = builder.bitcast(bits, self.get_vector_type(ir.FloatType())), "float32"
        if dtype not in FLOAT_TYPES:
            convert = builder.sitofp if dtype.startswith("int") else builder.uitofp
            return convert(stored, self.float_type)
        return self._convert_floats(stored, dtype, self.precision)

    def store_vector(
        self, vector: ir.Value, address: ir.Value, dtype: str, mask: ir.Value | None
    ) -> None:
        """Store the lanes where `mask` is true, or all lanes if it is None."""
        builder = self.builder
        if dtype == "bfloat16":
            stored = self._round_to_bfloat16(
                self._convert_floats(vector, self.precision, "float32")
            )
        else:
            stored = self._convert_floats(vector, self.precision, dtype)
        pointer = builder.inttoptr(address, stored.type.as_pointer())
        if mask is not None:
            stored = builder.select(mask, stored, builder.load(pointer, align=1))
        builder.store(stored, pointer, align=1)

    def _convert_floats(self, vector: ir.Value, source: str, target: str) -> ir.Value:
        if source == target:
            return vector
        if {source, target} == {"float16", "float64"}:  # few CPUs have one instruction for this
            vector, source = self._convert_floats(vector, source, "float32"), "float32"
        is_widening = get_itemsize(source) < get_itemsize(target)
        convert = self.builder.fpext if is_widening else self.builder.fptrunc
        return convert(vector, self.get_vector_type(FLOAT_TYPES[target]))

    def _round_to_bfloat16(self, vector: ir.Value) -> ir.Value:
        """Round to nearest, ties to even. NaN is handled apart: the carry could destroy it."""
        builder, bits_type = self.builder, self.get_vector_type(I32)
        bits, shift = builder.bitcast(vector, bits_type), self.make_constant(16, bits_type)
        parity = builder.and_(builder.lshr(bits, shift), self.make_constant(1, bits_type))
        rounded = builder.add(builder.add(bits, self.make_constant(0x7FFF, bits_type)), parity)
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        selected = builder.select(is_nan, self.make_constant(0x7FC00000, bits_type), rounded)
        return builder.trunc(builder.lshr(selected, shift), self.get_vector_type(I16))

    def emit_graph(
        self, outputs: Sequence[Expression], read_leaf: Callable[[Expression], ir.Value]
    ) -> list[ir.Value]:
        """Emit `outputs`. `read_leaf` supplies the leaves that are not constants."""

        def emit_node(node: Expression, operands: list[ir.Value]) -> ir.Value:
            if operands:
                return self._emit_instruction(node.operation, *operands)
            return read_leaf(node) if node.constant is None else self.make_constant(node.value)

        return evaluate_graph(outputs, emit_node)

    def _emit_instruction(self, operation: str, *operands: ir.Value) -> ir.Value:
        builder, a, zero = self.builder, operands[0], self.make_constant(0.0)
        if operation in ARITHMETIC:
            return getattr(builder, ARITHMETIC[operation])(*operands)
        if operation in COMPARISONS:
            return builder.fcmp_ordered(COMPARISONS[operation], *operands)
        if operation in INTRINSICS:
            return self.call_intrinsic(operation, *operands)
        match operation:
            case "and" | "or":
                return getattr(builder, f"{operation}_")(*operands)
            case "not":
                return builder.xor(a, self.make_constant(1, a.type))
            case "where":
                return builder.select(*operands)
            case "negative":
                return builder.fneg(a)
            case "relu":
                return builder.select(builder.fcmp_ordered("<", a, zero), zero, a)
        return self._emit_bit_operation(operation, builder.bitcast(a, self.bits_type))

    def _emit_bit_operation(self, operation: str, bits: ir.Value) -> ir.Value:
        builder, float_format = self.builder, self.format
        shift = self.make_constant(float_format.mantissa_bits, self.bits_type)
        one = self.make_constant(float_format.one_bits, self.bits_type)
        match operation:
            case "outside_unit_interval":  # as unsigned integers, negatives and NaN exceed 1.0
                return builder.icmp_unsigned(">", bits, one)
            case "shift_to_exponent":
                bits = builder.shl(bits, shift)
            case "exponent_field":
                rounder = self.make_constant(float_format.rounder_bits, self.bits_type)
                bits = builder.or_(builder.lshr(bits, shift), rounder)
            case "significand":
                mask = self.make_constant((1 << float_format.mantissa_bits) - 1, self.bits_type)
                bits = builder.or_(builder.and_(bits, mask), one)
            case _:
                raise NotImplementedError(f"the CPU kernel has no operation {operation!r}")
        return builder.bitcast(bits, self.float_type)
