"""Topological ordering, evaluation and rewriting of expression graphs."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from .expression import Expression, make_node

# Maps an operation to a function of its operands that returns the replacement node.
type Rules = Mapping[str, Callable[..., Expression]]


class Step(NamedTuple):
    expression: Expression
    operand_indices: tuple[int, ...]  # the steps that compute its operands
    dead_indices: tuple[int, ...]  # the steps whose results have no use after this one


class Schedule(NamedTuple):
    steps: tuple[Step, ...]
    output_indices: tuple[int, ...]


@cache
def schedule_graph(outputs: tuple[Expression, ...]) -> Schedule:
    """Order the nodes that `outputs` depend on so that operands precede their users."""
    indices: dict[Expression, int] = {}
    stack = list(reversed(outputs))
    while stack:
        pending = [each for each in reversed(stack[-1].operands) if each not in indices]
        if pending:
            stack += pending
        else:
            indices.setdefault(stack.pop(), len(indices))
    last_user = {each: user for user in indices for each in user.operands if each not in outputs}
    steps = tuple(
        Step(
            node,
            tuple(indices[each] for each in node.operands),
            tuple({indices[each] for each in node.operands if last_user.get(each) is node}),
        )
        for node in indices
    )
    return Schedule(steps, tuple(indices[output] for output in outputs))


def list_nodes(outputs: Sequence[Expression]) -> list[Expression]:
    return [step.expression for step in schedule_graph(tuple(outputs)).steps]


def evaluate_graph[T](
    outputs: Sequence[Expression], evaluate_node: Callable[[Expression, list[T]], T]
) -> list[T]:
    """Call `evaluate_node(node, operand_results)` in topological order; return the outputs'."""
    schedule = schedule_graph(tuple(outputs))
    results: list[T] = []
    for step in schedule.steps:
        results.append(evaluate_node(step.expression, [results[i] for i in step.operand_indices]))
    return [results[index] for index in schedule.output_indices]


def rebuild_node(node: Expression, operands: Sequence[Expression]) -> Expression:
    return make_node(node.operation, *operands) if operands else node


def rewrite_graph(outputs: Sequence[Expression], rules: Rules) -> tuple[Expression, ...]:
    """Apply `rules` bottom-up. The nodes that a rule creates are not rewritten again."""

    def rewrite_node(node: Expression, operands: list[Expression]) -> Expression:
        rule = rules.get(node.operation)
        return rebuild_node(node, operands) if rule is None else rule(*operands)

    return tuple(evaluate_graph(outputs, rewrite_node))


def substitute_nodes(
    outputs: Sequence[Expression], replacements: Mapping[Expression, Expression]
) -> tuple[Expression, ...]:
    def replace_node(node: Expression, operands: list[Expression]) -> Expression:
        return replacements.get(node) or rebuild_node(node, operands)

    return tuple(evaluate_graph(outputs, replace_node))


def compute_digest(outputs: Sequence[Expression]) -> str:
    """Return a hash of the graph's structure that is the same in every process."""
    steps = schedule_graph(tuple(outputs)).steps
    text = repr([(s.expression.operation, s.expression.value, s.operand_indices) for s in steps])
    return hashlib.sha256(text.encode()).hexdigest()[:20]
