"""Run one loss with values from another, and test whether that removes their difference.

For a gradient, the substitute becomes an additional input s of the target. If the source computes
it as a(x), the target's gradient with that subgraph grafted in is ∂/∂x + (∂a/∂x)ᵀ·∂/∂s, which takes
one vector-Jacobian product on each side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import Failure
from ..spec.arrays import Array
from ..spec.bounds import PAIR_TOLERANCES
from .batches import Batch
from .comparison import LossPair, SideName
from .execution import Result, Substitutions, Value
from .traces import Trace, is_close


class Substitution(NamedTuple):
    """Replace the value at the target's `site` by that at `source`."""

    site: int
    source: int
    occurrence: int | None = None  # None: each occurrence by the corresponding one
    is_operand: bool = False  # `source` is an operand of `site` in the target, which removes `site`


def _concatenate(values: Sequence[Value]) -> Array:
    return np.concatenate([np.zeros(0), *map(np.ravel, values)])


class Experiment:
    """Substitutions into one side, on one batch."""

    def __init__(
        self, pair: LossPair, target: SideName, batch: Batch, dtype: str,
        traces: dict[SideName, Trace],
    ) -> None:  # fmt: skip
        source: SideName = "old" if target == "new" else "new"
        self.batch, self.dtype = batch, dtype
        self.target, self.source = pair.sides[target], pair.sides[source]
        self.target_trace, self.source_trace = traces[target], traces[source]
        old, new = pair.compare(batch, dtype, max_rounding=0).results
        scale = pair.get_scale(batch, old, new) ** (1 if target == "new" else -1)
        self.actual, result = (new, old) if target == "new" else (old, new)
        gradients = {name: gradient * scale for name, gradient in result.gradients.items()}
        self.expected = Result(result.value * scale, gradients)

    def _list_sources(self, substitution: Substitution) -> list[tuple[int, Value, Array]] | None:
        """Return, per occurrence, the source's occurrence, value and element indices."""
        trace = self.target_trace if substitution.is_operand else self.source_trace
        current = self.target_trace.values.get(substitution.site, [])
        available = trace.values.get(substitution.source, [])
        occurrences: Sequence[int] = range(len(available))
        if substitution.occurrence is not None:
            occurrences = [substitution.occurrence] * len(current)
        if not current or len(occurrences) != len(current) or max(occurrences) >= len(available):
            return None
        sources = []
        for occurrence, value in zip(occurrences, current, strict=True):
            indices = trace.align(available[occurrence], self.target_trace, value)
            # The source's result, broadcast into anything that is then averaged, always works.
            is_broadcast = np.size(available[occurrence]) < np.size(value)
            if indices is None or (
                is_broadcast and trace.is_output(substitution.source, any_sign=True)
            ):
                return None
            sources.append((occurrence, available[occurrence], indices))
        return sources

    def resolve(self, substitution: Substitution) -> list[Value] | None:
        """Return the substitutes, in the shapes and dtypes of the values that they replace."""
        if (sources := self._list_sources(substitution)) is None:
            return None
        values: list[Value] = []
        for (_, source, indices), current in zip(
            sources, self.target_trace.values[substitution.site], strict=True
        ):
            array = np.asarray(np.ravel(source)[indices])
            if not isinstance(current, np.ndarray):
                values.append(array.item())
            elif current.dtype.kind == "f" or np.array_equal(array.astype(current.dtype), array):
                values.append(array.astype(current.dtype))
            else:
                return None
        return values

    def resolve_all(self, substitutions: Sequence[Substitution]) -> Substitutions | None:
        resolved = {each.site: self.resolve(each) for each in substitutions}
        values = {site: each for site, each in resolved.items() if each is not None}
        return values if len(values) == len(resolved) else None

    def changes_value(self, substitution: Substitution) -> bool:
        values, current = self.resolve(substitution), self.target_trace.values[substitution.site]
        rtol = self.target_trace.rtol
        return values is not None and not all(
            is_close(a, b, rtol) for a, b in zip(values, current, strict=True)
        )

    def _is_reached(
        self, actual: Sequence[Value], expected: Sequence[Value], before: Sequence[Value]
    ) -> bool:
        """Whether nearly all of the distance from `before` to `expected` is gone in `actual`."""
        reached, goal, start = map(_concatenate, (actual, expected, before))
        if reached.shape != goal.shape:
            return False
        magnitude = abs(goal).sum()
        rounding = PAIR_TOLERANCES[self.dtype][0] * magnitude
        distance = abs(start - goal).sum() if start.shape == goal.shape else np.inf
        limit = 10 * rounding
        if np.isfinite(distance):
            limit = max(1e-3 * min(distance, magnitude), min(rounding, 0.1 * distance))
        return bool(abs(reached - goal).sum() <= limit)

    def test_values(
        self, trials: Sequence[Sequence[Substitution]], goal: Substitution | None
    ) -> list[bool]:
        """Whether each trial makes the output equal the source's, or `goal.site` its substitute."""
        expected = self.resolve(goal) if goal else [self.expected.value]
        before = self.target_trace.values.get(goal.site, []) if goal else [self.actual.value]
        resolved = [self.resolve_all(trial) for trial in trials]
        runnable = [each for each in resolved if each is not None]
        if expected is None or not runnable:
            return [False] * len(trials)
        site = goal.site if goal else None
        replies = self.target.request("run_substitutions", self.batch, self.dtype, runnable, site)
        outputs: Iterator[Any] = iter(
            [None] * len(runnable) if isinstance(replies, Failure) else replies
        )
        return [
            each is not None and self._is_reached(next(outputs) or [], expected, before)
            for each in resolved
        ]

    def differentiate_source(
        self, substitution: Substitution, occurrence: int, cotangent: Array
    ) -> Result | None:
        side = self.target if substitution.is_operand else self.source
        invocation = replace(side.make_invocation(self.batch, self.dtype), cotangent=cotangent)
        result = side.send_request(
            "differentiate_site", invocation, substitution.source, occurrence
        )
        return None if isinstance(result, Failure) else side.decode_gradients(self.batch, result)

    def compute_grafted_gradient(self, substitutions: Sequence[Substitution]) -> list[Value] | None:
        """Return the target's gradients with the sources' subgraphs in place of the sites'."""
        values = self.resolve_all(substitutions)
        if values is None:
            return None
        result = self.target.request("differentiate_substituted", self.batch, self.dtype, values)
        if isinstance(result, Failure):
            return None
        gradients = self.target.decode_gradients(self.batch, result).gradients
        totals = {name: gradients[name] for name in sorted(self.expected.gradients)}
        for substitution in substitutions:
            sources = self._list_sources(substitution) or []
            for index, (occurrence, source, indices) in enumerate(sources):
                cotangent = gradients.get(f"{substitution.site}.{index}")
                is_float = isinstance(source, np.ndarray) and source.dtype.kind == "f"
                if cotangent is None or not (is_float and cotangent.any()):
                    continue
                cotangent = np.bincount(indices.ravel(), cotangent.ravel(), np.size(source))
                if (part := self.differentiate_source(substitution, occurrence, cotangent)) is None:
                    return None
                totals = {name: total + part.gradients[name] for name, total in totals.items()}
        return list(totals.values())

    def test_gradients(
        self, substitutions: Sequence[Substitution], before: Sequence[Value] | None = None
    ) -> bool:
        def list_gradients(result: Result) -> list[Value]:
            return [gradient for _, gradient in sorted(result.gradients.items())]

        actual = self.compute_grafted_gradient(substitutions) or []
        expected = list_gradients(self.expected)
        return self._is_reached(actual, expected, before or list_gradients(self.actual))
