"""Lower a kernel's graph into the stages of the CPU's software pipeline.

One element is a chain of dependent operations that is longer than a CPU's reorder window. So the
inner loop runs three short stages on different steps: while it finishes one step, it computes
log1p(e) for a later step, and e = exp(−|x|) for a step after that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...definitions.loss import LOGITS
from ...ir.expression import ZERO, Expression, make_leaf
from ...ir.lowering import SigmoidLowering, remove_annotations, remove_detach
from ...ir.primitives import assume_range, exp, log1p
from ...ir.traversal import list_nodes, rewrite_graph
from ..elementary import ElementaryFunctions
from ..kernel import KernelLevel, KernelSpec

EXP_STAGE, LOG1P_STAGE = make_leaf("stage", 0), make_leaf("stage", 1)
_LOGITS_LEAF = make_leaf("tensor", LOGITS)
_TAIL = assume_range(EXP_STAGE, 0.0, 1.0)


class Pipeline(NamedTuple):
    stages: dict[Expression, Expression]  # from each stage's leaf to the graph that computes it
    levels: list[KernelLevel]  # lowered; an output that the kernel does not write is ZERO

    def list_nodes(self) -> list[Expression]:
        outputs = [
            each for level in self.levels for each in (level.needs_next_level, *level.outputs)
        ]
        return list_nodes([*self.stages.values(), *outputs])


class _StagedLowering(SigmoidLowering):
    def compute_tail(self, z: Expression) -> Expression:
        is_logit = remove_annotations([abs(z)])[0] is abs(_LOGITS_LEAF)
        return _TAIL if is_logit else super().compute_tail(z)


def _read_log1p_stage(t: Expression) -> Expression:
    return assume_range(LOG1P_STAGE, 0.0, 1.0) if t is _TAIL else log1p(t)


def build_pipeline(spec: KernelSpec) -> Pipeline:
    functions = ElementaryFunctions(spec.precision)

    def lower_outputs(outputs: Sequence[Expression]) -> tuple[Expression, ...]:
        staged = _StagedLowering().lower_graph(remove_detach(outputs))
        return functions.lower_graph(rewrite_graph(staged, {"log1p": _read_log1p_stage}))

    levels = []
    for level in spec.build_levels():
        # All outputs are lowered together, so that their rounding is the same in every kernel.
        gradient, is_ignored, is_invalid, *values = lower_outputs(level.outputs)
        if spec.value_dtype is None:
            is_ignored, is_invalid, values = ZERO, ZERO, []
        gradient = gradient if spec.gradient_dtype else ZERO
        (condition,) = lower_outputs([level.needs_next_level])
        levels.append(KernelLevel(condition, gradient, is_ignored, is_invalid, tuple(values)))

    nodes, stages = Pipeline({}, levels).list_nodes(), {}
    if EXP_STAGE in nodes or LOG1P_STAGE in nodes:
        (stages[EXP_STAGE],) = functions.lower_graph([exp(-abs(_LOGITS_LEAF))])
    if LOG1P_STAGE in nodes:
        (stages[LOG1P_STAGE],) = functions.lower_graph([log1p(_TAIL)])
    return Pipeline(stages, levels)
