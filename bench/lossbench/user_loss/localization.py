"""Find the expressions at which two losses diverge, by substituting one's values into the other.

Both losses are traced on the same batch. One, the *target*, is then run again with the value of one
expression replaced by a value from the other, the *source*. The earliest substitution that makes
the results equal is a divergence. Only NumPy arrays cross between the two, so they may be in
different frameworks and processes.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from typing import NamedTuple

import numpy as np

from ..results.user import Divergence, SourceLocation
from ..spec.bounds import PAIR_TOLERANCES
from .batches import Batch
from .comparison import LossPair, SideName
from .substitution import Experiment, Substitution
from .traces import Trace, is_close, record_trace

MAX_TRIAL_COUNT = 3000  # reruns in one search
MAX_TRIAL_ELEMENTS = 3e7  # and the elements of "x" in all of them
MAX_OCCURRENCES = 4  # of a source expression, that are each tried alone


class Finding(NamedTuple):
    target: SideName
    substitution: Substitution
    divergence: Divergence
    is_output: bool  # the whole result had to be replaced


class _Search:
    """The search for substitutions into one side. Each is found on the first batch, and confirmed
    on the others.
    """

    def __init__(self, target: SideName, experiments: Sequence[Experiment]) -> None:
        self.target, self._experiments = target, experiments
        self._first = experiments[0]
        self._trace, self._source = self._first.target_trace, self._first.source_trace
        self._remaining_trials = min(MAX_TRIAL_COUNT, MAX_TRIAL_ELEMENTS / self._first.batch.size)

    def find_successful(
        self, trials: Sequence[Sequence[Substitution]], goal: Substitution | None
    ) -> list[Sequence[Substitution]]:
        self._remaining_trials -= len(trials)
        for experiment in self._experiments:
            trials = list(itertools.compress(trials, experiment.test_values(trials, goal)))
        return list(trials)

    def _list_candidates(self, site: int, sources: Sequence[int]) -> Iterator[Substitution]:
        count = len(self._trace.values[site])
        for source in sources:
            available = len(self._source.values[source])
            if available == count:
                yield Substitution(site, source)
            if available != count or count > 1:
                yield from (
                    Substitution(site, source, n) for n in range(min(available, MAX_OCCURRENCES))
                )

    def _sort_sources(self, site: int) -> list[int]:
        """Return the source's sites, with those first that best present a value to the user."""
        line = self._trace.sites[site].location.source_line

        @cache
        def get_similarity(source_line: str) -> float:
            return SequenceMatcher(None, line, source_line).ratio()

        def get_rank(source: int) -> tuple[bool, bool, float]:
            """A computed value is shown where it is computed, and an input on a similar line."""
            candidate = self._source.sites[source]
            if candidate.kind == "operation":
                return self._source.is_shared(source, self._trace), source in copies, 0
            return False, source not in copies, -get_similarity(candidate.location.source_line)

        def is_incidental(source: int) -> bool:
            """Nearly every loss has a 0 and a 1 somewhere, and either undoes many an operation."""
            candidate = self._source.sites[source]
            value = self._source.values[source][0]
            is_named = (
                candidate.kind == "variable"
                and get_similarity(candidate.location.source_line) > 0.5
            )
            is_neutral = not is_named and (np.all(value == 0) or np.all(value == 1))
            return (
                bool(is_neutral)
                and not self._source.is_output(source)
                and get_similarity(candidate.location.source_line) < 0.7
            )

        copies = self._source.input_copies
        return sorted(itertools.filterfalse(is_incidental, self._source.values), key=get_rank)

    def _try_site(
        self, site: int, goal: Substitution | None, is_candidate: Callable[[int], bool]
    ) -> Substitution | None:
        sources = list(filter(is_candidate, self._sort_sources(site)))
        candidates = list(self._list_candidates(site, sources))
        if self._trace.sites[site].kind == "operation":
            operands = self._trace.get_operands(site)
            candidates += [Substitution(site, operand, is_operand=True) for operand in operands]
        distinct: dict[bytes, Substitution] = {}
        for candidate in filter(self._first.changes_value, candidates):
            values = [v for each in self._experiments for v in each.resolve(candidate) or []]
            key = b"".join(np.asarray(value, "float32").tobytes() for value in values)
            distinct.setdefault(key, candidate)
        found = self.find_successful([[each] for each in distinct.values()], goal)
        return found[0][0] if found else None

    def _scan_sites(
        self, sites: Sequence[int], goal: Substitution | None, is_candidate: Callable[[int], bool]
    ) -> Substitution | None:
        for site in sites:
            if self._remaining_trials > 0 and (found := self._try_site(site, goal, is_candidate)):
                return found
        return None

    def find_earliest(self, goal: Substitution | None = None) -> Substitution | None:
        """Return the earliest substitution that reaches `goal` (None: the source's output)."""
        trace, source = self._trace, self._source
        sites = [site for site in trace.values if not trace.is_shared(site, source)]
        if not (goal or (self._first.actual.value.any() and self._first.expected.value.any())):
            sites = list(filter(trace.is_output, sites))[-1:]  # a zero has too many explanations
        if goal:
            sites = [
                site for site in sites if trace.get_position(site) <= trace.get_position(goal.site)
            ]
        # A value that both sides compute is rarely the fault, so the others are tried first.
        unmatched = [site for site in sites if not trace.is_matched(site, source)]
        found = self._scan_sites(unmatched, goal, lambda each: not source.is_matched(each, trace))
        found = found or self._scan_sites(sites, goal, lambda _: True)
        if found is None:
            return None
        inputs = trace.find_inputs(found.site)
        # For a wrong sign, `-x` says more than the `x` inside it.
        negated = {
            o for each in trace.sites.values() if each.operator == "USub" for o in each.operands
        }
        earlier = [
            s
            for s in sites
            if s in inputs and not (s in negated and trace.sites[s].kind == "variable")
        ]
        return self._scan_sites([*earlier, found.site], goal, lambda _: True) or found

    def _trace_back(self, goal: Substitution) -> tuple[Substitution, bool]:
        """Return the earliest substitution for `goal`, and whether an operation lies between."""
        found = self.find_earliest(goal) or goal
        values = self._trace.values
        return found, not is_close(values[found.site][-1], values[goal.site][-1], self._trace.rtol)

    def split_substitution(self, substitution: Substitution) -> list[Substitution]:
        """Return the separate differences that meet in `substitution`, or else itself."""
        if substitution.is_operand:
            return [substitution]
        trace, source = self._trace, self._source
        operand_pairs = itertools.product(
            trace.get_operands(substitution.site), source.get_operands(substitution.source)
        )
        pairs = list(
            filter(self._first.changes_value, itertools.starmap(Substitution, operand_pairs))
        )
        # In parallel: two operands differ, and the operation is the same.
        trials = [
            (a, b)
            for a, b in itertools.combinations(pairs, 2)
            if a.site != b.site and a.source != b.source
        ]
        for trial in self.find_successful(trials, substitution)[:1]:
            parts = [self._trace_back(each) for each in trial]
            if any(is_upstream or trace.is_scalar(part.site) for part, is_upstream in parts):
                return [each for part, _ in parts for each in self.split_substitution(part)]
        # In series: the operation differs, and so does the tensor that it is applied to.
        main_sites = (
            trace.find_main_input(substitution.site),
            source.find_main_input(substitution.source),
        )
        if main_sites[0] is not None and main_sites[1] is not None:
            main = Substitution(main_sites[0], main_sites[1])
            is_new = not (
                trace.is_matched(main.site, source) and source.is_matched(main.source, trace)
            )
            if is_new and self._first.changes_value(main):
                upstream, is_upstream = self._trace_back(main)
                if is_upstream and not self.find_successful([[upstream]], substitution):
                    return [*self.split_substitution(upstream), substitution]
        return [substitution]

    def find_gradient_substitution(self, applied: Sequence[Substitution]) -> Substitution | None:
        """Return the earliest pair of equal values whose derivatives explain the gradient."""
        first, before = self._first, None
        trace = self._trace
        if applied:  # value differences: what do they leave unexplained?
            if first.test_gradients(applied) or not (values := first.resolve_all(applied)):
                return None
            before = first.compute_grafted_gradient(applied)
            trace = (
                record_trace(first.target, first.batch, first.dtype, trace.rtol, values) or trace
            )
        operations = [s for s, site in self._source.sites.items() if site.kind == "operation"]
        for site in (site for site in trace.values if trace.is_float_tensor(site)):
            if site not in self._trace.values or site in {each.site for each in applied}:
                continue
            sources = [*operations, *self._source.list_input_sites()]
            for candidate in self._list_candidates(site, sources):
                values_here = first.resolve(candidate)
                if self._remaining_trials <= 0 or values_here is None:
                    continue
                pairs = zip(values_here, trace.values[site], strict=False)
                if not all(is_close(a, b, 10 * trace.rtol, 1e-6) for a, b in pairs):
                    continue
                self._remaining_trials -= 10
                trial = [*applied, candidate]
                if first.test_gradients(trial, before) and all(
                    applied or other.test_gradients(trial) for other in self._experiments[1:]
                ):
                    return candidate
        return None

    def get_cost(self, substitution: Substitution) -> int:
        """Return how many operations lead to the two expressions; the fewer, the more precise."""
        source = self._trace if substitution.is_operand else self._source
        target_count = self._trace.count_operations(substitution.site)
        return target_count + source.count_operations(substitution.source)

    def list_equivalents(self, substitution: Substitution) -> list[Substitution]:
        """Return `substitution` with each source site that has the same values."""
        values, rtol = self._source.values[substitution.source], self._source.rtol
        return [
            substitution._replace(source=source)
            for source in self._sort_sources(substitution.site)
            if len(others := self._source.values[source]) == len(values)
            and all(is_close(a, b, rtol) for a, b in zip(others, values, strict=True))
        ]

    def _find_replacement(self, substitution: Substitution) -> str | None:
        """Return the operand that has the substitute's value, if there is one."""
        trace, values = self._trace, self._first.resolve(substitution) or []
        for operand in trace.get_operands(substitution.site):
            if len(operand_values := trace.values[operand]) == len(values) and all(
                is_close(a, b, trace.rtol) for a, b in zip(operand_values, values, strict=True)
            ):
                return trace.sites[operand].location.expression
        return None

    def describe_finding(self, substitution: Substitution, is_gradient: bool = False) -> Finding:
        trace, source = self._trace, self._source
        target_location, is_operand = (
            trace.sites[substitution.site].location,
            substitution.is_operand,
        )
        other = source.sites[source.output_site if is_operand else substitution.source].location
        scalars, detached = None, None
        if (
            not is_operand
            and trace.is_scalar(substitution.site)
            and source.is_scalar(substitution.source)
        ):
            pair = trace.values[substitution.site][0], source.values[substitution.source][0]
            scalars = (float(pair[0]), float(pair[1]))[:: 1 if self.target == "old" else -1]
        if is_gradient:
            other_side: SideName = "old" if self.target == "new" else "new"
            itself = Substitution(substitution.site, substitution.site, is_operand=True)
            for side, each in ((self.target, itself), (other_side, substitution)):
                result = self._first.differentiate_source(each, 0, np.array([1.0, -2.3, 0.7]))
                if result and not any(gradient.any() for gradient in result.gradients.values()):
                    detached = side
        divergence = Divergence(
            old=target_location if self.target == "old" else other,
            new=target_location if self.target == "new" else other,
            substituted=self.target,
            replacement=None if is_gradient else self._find_replacement(substitution),
            scalars=scalars,  # type: ignore[arg-type]
            detached=detached,
        )
        return Finding(self.target, substitution, divergence, trace.is_output(substitution.site))


class Localizer:
    """Locates a difference that `pair` shows on `batches`, which have one shape."""

    def __init__(self, pair: LossPair, batches: Sequence[Batch], dtype: str, gap: float) -> None:
        rtol = float(
            np.clip(gap / 30, 1e-6 if dtype == "float32" else 1e-9, PAIR_TOLERANCES[dtype][0])
        )
        experiments: dict[SideName, list[Experiment]] = {"new": [], "old": []}
        self._traces: dict[SideName, Trace] = {}
        for batch in batches:
            recorded = {
                name: record_trace(side, batch, dtype, rtol) for name, side in pair.sides.items()
            }
            if all(recorded.values()):
                traces = {name: trace for name, trace in recorded.items() if trace}
                self._traces = self._traces or traces
                for target, found in experiments.items():
                    found.append(Experiment(pair, target, batch, dtype, traces))
        self._searches = {
            name: _Search(name, found) for name, found in experiments.items() if found
        }

    def _select_earliest(
        self, find: Callable[[_Search], Substitution | None], target: SideName | None
    ) -> tuple[_Search, Substitution] | None:
        searches = [s for name, s in self._searches.items() if target in (name, None)]
        found = [(search, each) for search in searches if (each := find(search))]
        # Substituting into new says what to change in the port, so it wins a tie.
        return min(found, key=lambda each: each[0].get_cost(each[1]), default=None)

    def _disambiguate_source(self, search: _Search, substitution: Substitution) -> Substitution:
        """Of several sources with one value, prefer one whose reverse substitution works too."""
        if substitution.is_operand or len(equivalents := search.list_equivalents(substitution)) < 2:
            return substitution
        reverse = self._searches["old" if search.target == "new" else "new"]
        trials = [[Substitution(each.source, each.site)] for each in equivalents]
        confirmed = reverse.find_successful(trials, None)
        return substitution._replace(source=confirmed[0][0].site) if confirmed else substitution

    def locate_values(
        self, *, split: bool, known: Sequence[Finding] = (), target: SideName | None = None
    ) -> list[Finding]:
        """Return the divergences in value. The `known` ones are tried first."""
        for name, search in self._searches.items():
            substitutions = [each.substitution for each in known if each.target == name]
            if substitutions and search.find_successful([substitutions], None):
                return [
                    search.describe_finding(part)
                    for each in substitutions
                    for part in search.split_substitution(each)
                ]
        if (earliest := self._select_earliest(_Search.find_earliest, target)) is None:
            return []
        search, substitution = earliest[0], self._disambiguate_source(*earliest)
        return [
            search.describe_finding(each)
            for each in (search.split_substitution(substitution) if split else [substitution])
        ]

    def locate_first_unshared(self) -> tuple[SourceLocation, SourceLocation] | None:
        """Return old's and new's first operation after the last value that both compute."""
        if not self._traces:
            return None
        old, new = self._traces["old"], self._traces["new"]
        first, second = old.find_first_unshared(new), new.find_first_unshared(old)
        return (first, second) if first and second else None

    def locate_gradient(
        self, applied: Sequence[Finding] = (), target: SideName | None = None
    ) -> Finding | None:
        """Return the divergence in gradient that remains once `applied` are substituted."""
        substitutions = [each.substitution for each in applied]
        earliest = self._select_earliest(
            lambda search: search.find_gradient_substitution(substitutions),
            applied[0].target if applied else target,
        )
        return earliest and earliest[0].describe_finding(earliest[1], is_gradient=True)
