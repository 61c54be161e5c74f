"""Triton code that runs an expression graph. The graph is a constant, so the loop unrolls away."""

# Triton has no annotations and no starred expressions, and its tuples grow as the loops unroll.
# mypy: disable-error-code="untyped-decorator, assignment"
# ruff: noqa: RUF005

import triton
import triton.language as tl


@triton.jit
def run_instruction(ASSEMBLY: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(ASSEMBLY, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def convert_bfloat16(x: tl.tensor) -> tl.tensor:
    """Convert to float32 in two instructions per pair; the compiler's conversion takes three."""
    ASSEMBLY: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    wide = tl.inline_asm_elementwise(ASSEMBLY, "=&r,=r,r", [x], tl.uint32, True, 2)
    return wide.to(tl.float32, bitcast=True)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(a, b, c)


@triton.jit
def _apply_unary(OPERATION: tl.constexpr, a: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if OPERATION == "negative":
        result = a * -1.0  # 0 − a would cost an instruction, for the sign of zero
    elif OPERATION == "abs":
        result = tl.abs(a)
    elif OPERATION == "not":
        result = ~a
    elif OPERATION == "relu":
        result = tl.maximum(a, 0.0, tl.PropagateNan.ALL)
    elif OPERATION == "group_max":
        result = tl.max(a, 1, keep_dims=True)
    elif OPERATION == "sqrt":
        result = tl.sqrt(a)
    elif OPERATION == "exp2":
        result = run_instruction("ex2.approx.ftz.f32 $0, $1;", a)
    elif OPERATION == "log2":
        result = run_instruction("lg2.approx.ftz.f32 $0, $1;", a)
    elif OPERATION == "reciprocal":
        result = run_instruction("rcp.approx.ftz.f32 $0, $1;", a)
    elif OPERATION == "approximate_sqrt":
        result = run_instruction("sqrt.approx.ftz.f32 $0, $1;", a)
    else:
        result = _apply_to_bits(OPERATION, a.to(K.bits_dtype, bitcast=True), K)
    return result


@triton.jit
def _apply_to_bits(OPERATION: tl.constexpr, bits: tl.tensor, K: tl.constexpr) -> tl.tensor:
    one = tl.full(bits.shape, K.one_bits, K.bits_dtype)
    if OPERATION == "outside_unit_interval":  # as unsigned integers, negatives and NaN exceed 1.0
        result = bits > one
    elif OPERATION == "group_outside_unit_interval":
        result = tl.max(bits, 1, keep_dims=True) > one
    elif OPERATION == "shift_to_exponent":
        result = (bits << K.mantissa_bits).to(K.real_dtype, bitcast=True)
    elif OPERATION == "exponent_field":
        rounder = tl.full(bits.shape, K.rounder_bits, K.bits_dtype)
        result = ((bits >> K.mantissa_bits) | rounder).to(K.real_dtype, bitcast=True)
    else:
        tl.static_assert(OPERATION == "significand")
        fraction = tl.full(bits.shape, (1 << K.mantissa_bits) - 1, K.bits_dtype)
        result = ((bits & fraction) | one).to(K.real_dtype, bitcast=True)
    return result


@triton.jit
def _apply_binary(OPERATION: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if OPERATION == "add":
        result = a + b
    elif OPERATION == "subtract":
        result = a - b
    elif OPERATION == "multiply":
        result = a * b
    elif OPERATION == "divide":
        result = a / b
    elif OPERATION == "less":
        result = a < b
    elif OPERATION == "less_equal":
        result = a <= b
    elif OPERATION == "equal":
        result = a == b
    elif OPERATION == "and":
        result = a & b
    else:
        tl.static_assert(OPERATION == "or")
        result = a | b
    return result


@triton.jit
def run_graph(INDEX: tl.constexpr, leaves: tl.tuple, K: tl.constexpr) -> tl.tuple:
    """Return the outputs of `K.graphs[INDEX]`, given a tile of each of the kernel's leaves."""
    GRAPH: tl.constexpr = K.graphs[INDEX]
    results = leaves
    count: tl.constexpr = GRAPH.node_count
    for i in tl.static_range(count):
        if GRAPH.arities[i] == 0:
            result = tl.full(leaves[0].shape, GRAPH.constants[i], K.real_dtype)
        elif GRAPH.arities[i] == 1:
            result = _apply_unary(tl.constexpr(GRAPH.operations[i]), results[GRAPH.a[i]], K)
        elif GRAPH.arities[i] == 2:
            result = _apply_binary(
                tl.constexpr(GRAPH.operations[i]), results[GRAPH.a[i]], results[GRAPH.b[i]]
            )
        elif GRAPH.operations[i] == "fma":
            result = fma(results[GRAPH.a[i]], results[GRAPH.b[i]], results[GRAPH.c[i]])
        else:
            result = tl.where(results[GRAPH.a[i]], results[GRAPH.b[i]], results[GRAPH.c[i]])
        results = results + (result,)
    outputs = ()
    output_count: tl.constexpr = GRAPH.output_count
    for i in tl.static_range(output_count):
        outputs = outputs + (results[GRAPH.outputs[i]],)
    return outputs
