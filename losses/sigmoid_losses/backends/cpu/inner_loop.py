"""Generate the LLVM function that runs one kernel on one block.

    void process_block(int64 *buffers, double *scalars, double *scale, int64 count,
                       double *results, int64 prefetches)

`buffers` holds the address of each input tensor, then of the value and of the gradient. Each is at
least one step long. `results` receives the counts and the scaled sums that `records.py` lists. If a
kernel with row sums gets a nonzero value address, it stores its values there instead of summing.
"""

from llvmlite import ir
from numba.core import cgutils

from ...dtypes import get_itemsize
from ...ir.expression import FALSE, Expression, make_leaf
from ..kernel import KernelLevel, KernelSpec
from .compiler import TRIPLE
from .pipeline import build_pipeline
from .records import BUFFER_BYTES
from .vectors import I32, I64, REGISTER_BYTES, REGISTERS_PER_STEP, STEP_BYTES, VectorBuilder

FUNCTION_NAME = "process_block"
F64 = ir.DoubleType()
STAGE_LAG_STEPS = 2  # between one stage and the next
RING_STEPS = 8  # a stage's results are kept in a ring buffer until the last stage has used them
PREFETCH_STEPS = 12  # ahead of the first stage
# x86's MXCSR: round to nearest, mask all exceptions, flush subnormal results to zero. Saturated
# logits produce subnormals, which Intel CPUs handle in slow microcode. Setting the mode also makes
# the result independent of the mode of the caller's threads.
FLUSH_TO_ZERO_MODE = 0x9F80


class InnerLoopBuilder:
    """Builds `module`. `streamed_inputs` lists the inputs from which it reads every element."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.module, self.pipeline = spec, ir.Module(), build_pipeline(spec)
        function = ir.Function(
            self.module, ir.FunctionType(ir.VoidType(), [I64] * 6), FUNCTION_NAME
        )
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        self.vectors = vectors = VectorBuilder(builder, spec.precision)
        buffers, scalars, scale, self.count, results, self.prefetches = function.args

        *addresses, self.value_address, self.gradient_address = (
            builder.load(self._get_pointer(buffers, i, I64)) for i in range(len(spec.tensors) + 2)
        )
        self.addresses = dict(zip(spec.tensors, addresses, strict=True))
        nodes = self.pipeline.list_nodes()
        self.streamed_inputs = [
            index
            for index, tensor in spec.tensors.items()
            if tensor.has_axes and make_leaf("tensor", index) in nodes
        ]
        previous_mode = self._swap_float_mode(I32(FLUSH_TO_ZERO_MODE))
        self.uniforms = self._load_uniforms(scalars)
        self.rings = {stage: self._allocate_ring() for stage in self.pipeline.stages}
        zeros = ir.Constant(ir.VectorType(F64, vectors.lane_count // REGISTERS_PER_STEP), None)
        sum_count = spec.output_count if spec.has_sums else 0
        self.totals = [cgutils.alloca_once_value(builder, zeros) for _ in range(sum_count)]
        sum_scale = builder.fmul(
            builder.load(self._get_pointer(scale, 0, F64)), F64(REGISTERS_PER_STEP)
        )
        self.sum_scale = vectors.broadcast_scalar(sum_scale, zeros.type.count)
        self.ignored_count = cgutils.alloca_once_value(builder, I64(0))
        self.invalid_count = cgutils.alloca_once_value(builder, I64(0))

        self._emit_loop()

        counts = [
            builder.sitofp(builder.load(each), F64)
            for each in (self.ignored_count, self.invalid_count)
        ]
        sums = [self._sum_lanes(builder.load(total)) for total in self.totals]
        for index, result in enumerate([*counts, *sums]):
            builder.store(result, self._get_pointer(results, index, F64))
        self._swap_float_mode(previous_mode)
        builder.ret_void()

    def _get_pointer(self, address: ir.Value, index: int, element_type: ir.Type) -> ir.Value:
        return self.builder.gep(
            self.builder.inttoptr(address, element_type.as_pointer()), [I64(index)]
        )

    def _allocate_ring(self) -> ir.Value:
        ring = cgutils.alloca_once(self.builder, ir.IntType(8), RING_STEPS * STEP_BYTES)
        ring.align = REGISTER_BYTES
        return self.builder.ptrtoint(ring, I64)

    def _load_uniforms(self, scalars: ir.Value) -> dict[Expression, ir.Value]:
        """Load the leaves that are the same for every element."""
        builder, vectors, uniforms = self.builder, self.vectors, {}
        for position, index in enumerate(self.spec.scalar_indices):
            scalar = builder.load(self._get_pointer(scalars, position, F64))
            for name, value in (("scalar", scalar), ("complement", builder.fsub(F64(1), scalar))):
                rounded = builder.fptrunc(value, vectors.float_type.element)
                uniforms[make_leaf(name, index)] = vectors.broadcast_scalar(rounded)
        for index, tensor in self.spec.tensors.items():
            if not tensor.has_axes:
                value = vectors.load_vector(self.addresses[index], tensor.dtype, is_scalar=True)
                uniforms[make_leaf("tensor", index)] = value
        return uniforms

    def _swap_float_mode(self, mode: ir.Value) -> ir.Value:
        """Set this thread's floating-point mode on x86, and return the previous one."""
        if not TRIPLE.startswith("x86_64"):
            return mode
        builder, function_type = self.builder, ir.FunctionType(ir.VoidType(), [I32.as_pointer()])
        previous, new = cgutils.alloca_once(builder, I32), cgutils.alloca_once_value(builder, mode)
        for name, pointer in (("llvm.x86.sse.stmxcsr", previous), ("llvm.x86.sse.ldmxcsr", new)):
            builder.call(
                cgutils.get_or_insert_function(self.module, function_type, name), [pointer]
            )
        return builder.load(previous)

    def _emit_loop(self) -> None:
        builder, lane_count = self.builder, self.vectors.lane_count
        lag = STAGE_LAG_STEPS * lane_count
        last = builder.sub(self.count, I64(lane_count))  # the last step overlaps its predecessor
        self.last_start = builder.select(builder.icmp_signed("<", last, I64(0)), I64(0), last)
        depth = len(self.rings) * lag
        end = builder.add(self.count, I64(depth))
        with cgutils.for_range_slice(builder, I64(0), end, I64(lane_count), I64) as (front, _):
            with builder.if_then(builder.icmp_signed("!=", self.prefetches, I64(0))):
                self._emit_prefetches(front)
            for position, (stage, graph) in enumerate(self.pipeline.stages.items()):
                start = builder.sub(front, I64(position * lag))
                with builder.if_then(builder.icmp_unsigned("<", start, self.count), likely=True):
                    (result,) = self._emit_graph([graph], start)
                    slot = self._get_ring_address(stage, start)
                    self.vectors.store_vector(result, slot, self.spec.precision, None)
            start = builder.sub(front, I64(depth))
            with builder.if_then(builder.icmp_signed(">=", start, I64(0)), likely=True):
                self._emit_last_stage(start, self.pipeline.levels)

    def _get_step_address(self, address: ir.Value, start: ir.Value, dtype: str) -> ir.Value:
        builder = self.builder
        index = builder.select(
            builder.icmp_signed("<", start, self.last_start), start, self.last_start
        )
        return builder.add(address, builder.mul(index, I64(get_itemsize(dtype))))

    def _get_ring_address(self, stage: Expression, start: ir.Value) -> ir.Value:
        builder = self.builder
        offset = builder.mul(start, I64(get_itemsize(self.spec.precision)))
        return builder.add(
            self.rings[stage], builder.and_(offset, I64(RING_STEPS * STEP_BYTES - 1))
        )

    def _emit_prefetches(self, front: ir.Value) -> None:
        """A prefetch is only a hint, so it may go past the end of a buffer."""
        builder, spec, lane_count = self.builder, self.spec, self.vectors.lane_count
        streams = [(self.addresses[i], spec.get_loaded_dtype(i)) for i in self.streamed_inputs]
        if spec.gradient_dtype:
            streams.append((self.gradient_address, spec.gradient_dtype))
        if spec.value_dtype and not spec.has_sums:
            streams.append((self.value_address, spec.value_dtype))
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        prefetch = cgutils.get_or_insert_function(self.module, function_type, "llvm.prefetch.p0")
        index = builder.add(front, I64(PREFETCH_STEPS * lane_count))
        for address, dtype in streams:
            first = builder.add(address, builder.mul(index, I64(get_itemsize(dtype))))
            for offset in range(0, lane_count * get_itemsize(dtype), 64):
                line = builder.inttoptr(builder.add(first, I64(offset)), cgutils.voidptr_t)
                builder.call(prefetch, [line, I32(0), I32(3), I32(1)])

    def _emit_graph(self, outputs: list[Expression], start: ir.Value) -> list[ir.Value]:
        def read_leaf(leaf: Expression) -> ir.Value:
            if leaf in self.uniforms:
                return self.uniforms[leaf]
            if leaf in self.rings:
                return self.vectors.load_vector(
                    self._get_ring_address(leaf, start), self.spec.precision
                )
            dtype = self.spec.get_loaded_dtype(int(leaf.value))
            address = self._get_step_address(self.addresses[int(leaf.value)], start, dtype)
            return self.vectors.load_vector(address, dtype)

        return self.vectors.emit_graph(outputs, read_leaf)

    def _emit_last_stage(self, start: ir.Value, levels: list[KernelLevel]) -> None:
        """Emit the first of `levels` that is correct for this step.

        The last of them masks its lanes, so it also handles a partial step.
        """
        builder, (level, *higher_levels) = self.builder, levels
        escalates = builder.icmp_signed(
            ">", builder.add(start, I64(self.vectors.lane_count)), self.count
        )
        if higher_levels:
            (mask,) = self._emit_graph([level.needs_next_level], start)
            escalates = builder.or_(escalates, self.vectors.test_any_lane(mask))
        with builder.if_else(escalates, likely=False) as (if_escalates, otherwise):
            with if_escalates:
                if len(higher_levels) <= 1:
                    self._emit_outputs(levels[-1], start, self._make_lane_mask(start))
                else:
                    self._emit_last_stage(start, higher_levels)
            with otherwise:
                self._emit_outputs(level, start, None)

    def _make_lane_mask(self, start: ir.Value) -> ir.Value:
        """Select the lanes that are inside the block and were not part of the previous step."""
        builder, vectors = self.builder, self.vectors
        first, low, high = (
            vectors.broadcast_scalar(builder.trunc(each, I32))
            for each in (self._get_step_address(I64(0), start, "uint8"), start, self.count)
        )
        lanes = ir.Constant(vectors.get_vector_type(I32), list(range(vectors.lane_count)))
        index = builder.add(first, lanes)
        return builder.and_(
            builder.icmp_signed(">=", index, low), builder.icmp_signed("<", index, high)
        )

    def _emit_outputs(self, level: KernelLevel, start: ir.Value, lanes: ir.Value | None) -> None:
        builder, vectors, spec = self.builder, self.vectors, self.spec
        gradient, is_ignored, is_invalid, *values = self._emit_graph(list(level.outputs), start)
        for node, mask, counter in (
            (level.is_ignored, is_ignored, self.ignored_count),
            (level.is_invalid, is_invalid, self.invalid_count),
        ):
            if node is not FALSE:
                bits = vectors.pack_mask(mask if lanes is None else builder.and_(mask, lanes))
                increment = builder.zext(builder.ctpop(bits), I64)
                builder.store(builder.add(builder.load(counter), increment), counter)
        if spec.gradient_dtype:
            address = self._get_step_address(self.gradient_address, start, spec.gradient_dtype)
            vectors.store_vector(gradient, address, spec.gradient_dtype, lanes)
        if spec.has_row_sums:
            with builder.if_else(builder.icmp_signed("!=", self.value_address, I64(0))) as (
                store,
                add,
            ):
                with store:
                    self._store_values(values, start, lanes)
                with add:
                    self._accumulate_values(values, lanes)
        elif spec.has_sums:
            self._accumulate_values(values, lanes)
        else:
            self._store_values(values, start, lanes)

    def _store_values(
        self, values: list[ir.Value], start: ir.Value, lanes: ir.Value | None
    ) -> None:
        dtype = self.spec.value_dtype or self.spec.precision
        for index, value in enumerate(values):
            base = self.builder.add(self.value_address, I64(index * BUFFER_BYTES))
            self.vectors.store_vector(
                value, self._get_step_address(base, start, dtype), dtype, lanes
            )

    def _accumulate_values(self, values: list[ir.Value], lanes: ir.Value | None) -> None:
        """Average each value's registers, which cannot overflow, and add that up in float64."""
        builder, vectors = self.builder, self.vectors
        count = vectors.lane_count // REGISTERS_PER_STEP
        for value, total in zip(values, self.totals, strict=True):
            masked = (
                value if lanes is None else builder.select(lanes, value, vectors.make_constant(0))
            )
            first, *others = (
                vectors.slice_vector(masked, index * count, count)
                for index in range(REGISTERS_PER_STEP)
            )
            fraction = vectors.make_constant(1 / REGISTERS_PER_STEP, first.type)
            mean = builder.fmul(first, fraction)
            for register in others:
                mean = vectors.call_intrinsic("fma", register, fraction, mean)
            widened = builder.fpext(mean, self.sum_scale.type)
            builder.store(
                vectors.call_intrinsic("fma", widened, self.sum_scale, builder.load(total)), total
            )

    def _sum_lanes(self, vector: ir.Value) -> ir.Value:
        while (half := vector.type.count // 2) > 0:
            vector = self.builder.fadd(
                *(self.vectors.slice_vector(vector, i, half) for i in (0, half))
            )
        return self.builder.extract_element(vector, I32(0))
