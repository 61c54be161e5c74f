"""Evaluate an expression graph with a framework's tensor operations."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from ...definitions.loss import LOGITS
from ...dtypes import SMALLEST_NORMAL, overflow_to_infinity
from ...ir.expression import (
    BOOLEAN_OPERATIONS,
    TINY,
    Expression,
    as_expression,
    evaluate_scalars,
    make_node,
)
from ...ir.lowering import SigmoidLowering, remove_annotations, remove_detach
from ...ir.primitives import equal, where
from ...ir.traversal import Rules, rewrite_graph, schedule_graph
from ..framework import Tensor, TensorOperations

COMMUTATIVE_OPERATIONS = ("add", "multiply")


class _EagerLowering(SigmoidLowering):
    """The fewest operations. A framework's `where` is slower than several arithmetic ones."""

    def sigmoid(self, z: Expression) -> Expression:
        return make_node("sigmoid", z)

    def compute_hinge(self, z: Expression, left: Expression, right: Expression) -> Expression:
        return left * self.relu(-z) + right * self.relu(z)


class _AutogradLowering(SigmoidLowering):
    """Every piecewise-linear part takes its right-hand derivative at 0, so the kinks cancel."""

    def abs(self, z: Expression) -> Expression:
        return where(z < 0.0, -z, z)

    def relu(self, z: Expression) -> Expression:
        if z.operation == "negative":
            return where(-z < 0.0, z, 0.0)
        return where(z < 0.0, 0.0, z)


# Autograd also multiplies by the derivative of the branch that was not selected, and 0·∞ there is
# NaN. So these two mask their input as well as their output.


def _make_safe_power(base: Expression, exponent: Expression) -> Expression:
    is_zero = abs(base) < TINY
    at_zero = where(equal(exponent, 0.0), 1.0, where(exponent < 0.0, float("inf"), 0.0))
    return where(is_zero, at_zero, where(is_zero, 1.0, base) ** exponent)


def _make_safe_sqrt(x: Expression) -> Expression:
    is_zero = abs(x) < TINY
    return where(is_zero, 0.0, make_node("sqrt", where(is_zero, 1.0, x)))


_AUTOGRAD_RULES: Rules = {"power": _make_safe_power, "sqrt": _make_safe_sqrt}


@cache
def _lower_graph(
    operations: TensorOperations[Any], outputs: tuple[Expression, ...], precision: str,
    for_autograd: bool,
) -> tuple[Expression, ...]:  # fmt: skip
    if for_autograd:
        outputs = remove_annotations(_AutogradLowering().lower_graph(outputs))
        outputs = rewrite_graph(rewrite_graph(outputs, _AUTOGRAD_RULES), operations.AUTOGRAD_RULES)
    else:
        outputs = remove_annotations(_EagerLowering().lower_graph(remove_detach(outputs)))
    tiny = as_expression(SMALLEST_NORMAL[precision])
    return rewrite_graph(outputs, {**operations.RULES, "tiny": lambda: tiny})


def run_graph[T: Tensor](
    operations: TensorOperations[T], outputs: Sequence[Expression], inputs: Sequence[T | float],
    precision: str, for_autograd: bool,
) -> list[Any]:  # fmt: skip
    """Return each output: a tensor in dtype `precision`, a bool tensor, or a Python number."""
    logits: Any = inputs[LOGITS]
    x = operations.cast_tensor(logits, precision)
    inplace_operations = {} if for_autograd else operations.get_inplace_operations(x)

    def read_leaf(leaf: Expression) -> Any:
        if leaf.operation == "constant":
            return overflow_to_infinity(leaf.value, precision)
        value = x if leaf.value == LOGITS else inputs[int(leaf.value)]
        if isinstance(value, float):
            return overflow_to_infinity(
                1.0 - value if leaf.operation == "complement" else value, precision
            )
        return operations.cast_tensor(value, precision)

    schedule = schedule_graph(_lower_graph(operations, tuple(outputs), precision, for_autograd))  # type: ignore[arg-type]
    results: list[Any] = []
    for node, operand_indices, dead_indices in schedule.steps:
        operation, operands = node.operation, [results[index] for index in operand_indices]
        for index in dead_indices:
            results[index] = None
        if not operands:
            results.append(read_leaf(node))
            continue
        if operation in inplace_operations:  # overwrite a full-size temporary that is now dead
            is_reusable = [
                index in dead_indices
                and _is_temporary(schedule.steps[index].expression, operand, x)
                for index, operand in zip(operand_indices, operands, strict=True)
            ]
            if is_reusable[0] or (operation in COMMUTATIVE_OPERATIONS and is_reusable[1]):
                results.append(
                    inplace_operations[operation](*operands[:: 1 if is_reusable[0] else -1])
                )
                continue
        results.append(_apply_operation(operations, operation, operands, x))
    return [results[index] for index in schedule.output_indices]


def _is_temporary(node: Expression, value: Any, logits: Tensor) -> bool:
    return bool(node.operands) and not isinstance(value, float) and value.shape == logits.shape


def _apply_operation[T: Tensor](
    operations: TensorOperations[T], operation: str, operands: list[Any], logits: T
) -> Any:
    is_scalar = [isinstance(each, (float, bool)) for each in operands]
    if operation == "where":
        if is_scalar[0]:
            selected = operands[1] if operands[0] else operands[2]
            # A copy, because an in-place operation may later overwrite the selected operand.
            return (
                selected
                if isinstance(selected, float)
                else operations.ELEMENTWISE["multiply"](selected, 1.0)
            )
        if is_scalar[1] and is_scalar[2]:
            operands[1] = operations.make_constant(operands[1], logits)
    elif all(is_scalar):
        result = evaluate_scalars(operation, *operands)
        return bool(result) if operation in BOOLEAN_OPERATIONS else result
    elif operation in ("and", "or") and any(is_scalar):
        truth, mask = operands if is_scalar[0] else operands[::-1]
        return mask if bool(truth) == (operation == "and") else bool(truth)
    return operations.ELEMENTWISE[operation](*operands)
