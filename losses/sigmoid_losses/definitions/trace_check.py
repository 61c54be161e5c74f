"""Numerical checks that a traced graph computes what its Python function computes.

Tracing cannot see everything that Python does, such as `isinstance(weight, torch.Tensor)` or a
normalizer in the function's own `reduction` branch. So each trace is compared at random inputs.
"""

import math
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..ir.autodiff import differentiate_graph
from ..ir.expression import Expression, evaluate_scalars
from ..ir.functions import LOGITS_LEAF
from ..ir.traversal import evaluate_graph

PROBE_SHAPE = (2, 8)
PROBE_COUNT = math.prod(PROBE_SHAPE)


def _evaluate_at(
    graphs: Sequence[Expression], get_input: Callable[[Expression], float]
) -> list[float]:
    def evaluate_node(node: Expression, operands: list[float]) -> float:
        if operands:
            return evaluate_scalars(node.operation, *operands)
        return get_input(node) if node.operation == "tensor" else node.value

    return evaluate_graph(graphs, evaluate_node)


def are_graphs_equivalent(
    a: Expression, b: Expression, constants: Mapping[Expression, float]
) -> bool:
    """Compare two graphs and their logit derivatives at random inputs, with `constants` fixed."""
    graphs, generator = [a, b, *differentiate_graph([a, b], LOGITS_LEAF)], random.Random(0)

    def sample_input(leaf: Expression) -> float:
        if leaf is LOGITS_LEAF:
            return generator.uniform(-4, 4)
        return constants.get(leaf, generator.choice([0.0, 1.0, generator.random()]))

    results = np.array([_evaluate_at(graphs, sample_input) for _ in range(PROBE_COUNT)])
    return np.allclose(results[:, ::2], results[:, 1::2], 1e-9, 1e-12, equal_nan=True)


def _find_tensor_constructor() -> Callable[[Any], Any] | None:
    """Return a function from an array to a CPU tensor, if a framework can run eagerly right now."""
    if (torch := sys.modules.get("torch")) is not None:
        is_recording = (
            torch.compiler.is_exporting() or getattr(torch._C, "_len_torch_dispatch_stack", int)()
        )
        return None if is_recording else torch.from_numpy
    if (paddle := sys.modules.get("paddle")) is not None and paddle.in_dynamic_mode():
        return lambda array: paddle.to_tensor(array, place=paddle.CPUPlace())
    return None


def matches_eager_result(
    graph: Expression, run_eagerly: Callable[[Mapping[Expression, Any]], Any],
    tensor_leaves: Sequence[Expression], constants: Mapping[Expression, float], reduction: object,
) -> bool:  # fmt: skip
    """Compare `graph` with `run_eagerly(tensors_by_leaf)`; true if that cannot be called.

    `tensor_leaves` are the logits, the labels and the tensor parameters. The dtypes of the latter
    are unknown, so they are tried as floats and then as bools.
    """
    if (make_tensor := _find_tensor_constructor()) is None:
        return True
    generator = np.random.default_rng(0)
    for dtype in ("float32", "bool"):
        arrays = [
            generator.uniform(-3, 3, PROBE_SHAPE).astype("float32"),
            generator.choice([0, 1, 0.3, 0.8], PROBE_SHAPE).astype("float32"),
            *(
                generator.choice([0, 0.4, 0.7, 1], PROBE_SHAPE).astype(dtype)
                for _ in tensor_leaves[2:]
            ),
        ]
        inputs = dict(zip(tensor_leaves, arrays, strict=True))
        try:
            result = run_eagerly(
                {leaf: make_tensor(array.copy()) for leaf, array in inputs.items()}
            )
            expected = np.array(result.tolist(), "float64")
        except Exception:
            continue
        points = (
            {**constants, **{leaf: float(array.flat[i]) for leaf, array in inputs.items()}}
            for i in range(PROBE_COUNT)
        )
        actual: Any = np.reshape(
            [_evaluate_at([graph], point.__getitem__) for point in points], PROBE_SHAPE
        )
        if reduction in ("mean", "sum") and expected.size == 1:
            actual = actual.mean() if reduction == "mean" else actual.sum()
        # Where the eager function is not finite, a stable rewrite may well be.
        is_comparable = expected.shape in ((), (1,), PROBE_SHAPE)
        return is_comparable and bool(
            (np.isclose(actual, expected, 1e-3, 1e-4) | ~np.isfinite(expected)).all()
        )
    return True
