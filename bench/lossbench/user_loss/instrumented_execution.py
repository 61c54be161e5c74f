"""Run a user's loss from its instrumented source, to read or replace intermediate values."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import UsageError
from ..results.user import SourceLocation
from . import binding, source
from .adapters import TensorFunction
from .execution import Invocation, LossExecutor, Result, Substitutions, Value
from .instrumentation import Hook, Instrumenter, Site
from .rounding import ROUNDING_PATTERNS, SATURATING_FUNCTIONS, perturb_rounding


class InstrumentedExecutor(LossExecutor):
    """Adds the requests that localization and the invariant checks send."""

    _has_compiled_code: bool | None = None  # None until the first discovery

    @cached_property
    def _instrumenter(self) -> Instrumenter:
        definition = source.find_definition(binding.get_entry_function(self._loss))
        return Instrumenter(definition[0] if definition else None)

    def _read_value(self, value: Any) -> Value | None:
        """Return the contents of a tensor or a number, and None for anything else."""
        if isinstance(value, int | float | np.floating) and not isinstance(value, bool):
            return value  # type: ignore[return-value]
        if self.adapter.is_tensor(value):
            with contextlib.suppress(Exception):  # such as an abstract tracer
                return self.adapter.to_array(value)
        return None

    @contextlib.contextmanager
    def _prepare_function(self, invocation: Invocation, discover: bool) -> Iterator[TensorFunction]:
        if discover:
            entered = self._discover_functions(
                invocation, eager=self._has_compiled_code is not False
            )
            if self._has_compiled_code is None:
                # Once compiled, a function is no longer entered. Disabling compilation where there
                # is none would make each of JAX's own operations ten times slower.
                self._discover_functions(invocation, eager=False)
                self._has_compiled_code = (
                    self._discover_functions(invocation, eager=False) != entered
                )
        with self.adapter.configure_execution(
            invocation.dtype, eager=bool(self._has_compiled_code)
        ):
            yield self._bind_loss(invocation)

    def _discover_functions(self, invocation: Invocation, eager: bool) -> set[Any]:
        with self.adapter.configure_execution(invocation.dtype, eager):
            function, tensors = self._bind_loss(invocation), self._make_tensors(invocation)
            return self._instrumenter.discover(lambda: function(tensors))

    def _run_hooked(self, function: TensorFunction, inputs: Mapping[str, Any], hook: Hook) -> Any:
        with self._instrumenter.install(hook):
            return function(inputs)

    def _make_hook(self, replace: Callable[[int, int, Any], Any], sites: Any = None) -> Hook:
        """Return a hook that calls `replace(site, occurrence, value)` at `sites` (default: all)."""
        counts: Counter[int] = Counter()

        def hook(site: int, value: Any) -> Any:
            if sites is not None and site not in sites:
                return value
            counts[site] += 1
            return replace(site, counts[site] - 1, value)

        return hook

    def _convert_substitute(self, value: Value, device: str) -> Any:
        is_array = isinstance(value, np.ndarray)
        return self.adapter.to_tensor(value, value.dtype.name, device) if is_array else value  # type: ignore[arg-type, union-attr]

    def _record_steps(
        self, invocation: Invocation, function: TensorFunction, substitutions: Substitutions,
        sites: Any,
    ) -> tuple[Any, list[tuple[int, Value]]]:  # fmt: skip
        """Return the output and the values at `sites`, with `substitutions` applied."""
        steps = []

        def replace(site: int, occurrence: int, value: Any) -> Any:
            if site in substitutions:
                value = self._convert_substitute(substitutions[site][occurrence], invocation.device)
            if (sites is None or site in sites) and (read := self._read_value(value)) is not None:
                steps.append((site, read))
            return value

        hook = self._make_hook(replace, None if sites is None else {*sites, *substitutions})
        return self._run_hooked(function, self._make_tensors(invocation), hook), steps

    def trace(
        self, invocation: Invocation, substitutions: Substitutions
    ) -> tuple[list[tuple[int, Value]], dict[int, Site]]:
        """Return the site and value of each evaluated expression in order, and those sites."""
        with self._prepare_function(invocation, discover=True) as function:
            _, steps = self._record_steps(invocation, function, substitutions, None)
        return steps, {site: self._instrumenter.sites[site] for site, _ in steps}

    def run_substitutions(
        self, invocation: Invocation, trials: Sequence[Substitutions], site: int | None
    ) -> list[list[Value] | None]:
        """For each trial, return the values at `site` (None: the output), or None if it raises."""
        results: list[list[Value] | None] = []
        with self._prepare_function(invocation, discover=False) as function:
            for substitutions in trials:
                try:
                    output, steps = self._record_steps(invocation, function, substitutions, {site})
                    values = [value for _, value in steps]
                    results.append([self.adapter.to_array(output)] if site is None else values)
                except Exception:
                    results.append(None)
        return results

    def differentiate_substituted(
        self, invocation: Invocation, substitutions: Substitutions
    ) -> Result:
        """Evaluate with each float substitute as an additional input, named "SITE.OCCURRENCE"."""
        with self._prepare_function(invocation, discover=False) as function:
            extra = {
                f"{site}.{occurrence}": self._convert_substitute(value, invocation.device)
                for site, values in substitutions.items()
                for occurrence, value in enumerate(values)
                if isinstance(value, np.ndarray) and value.dtype.kind == "f"
            }

            def call(inputs: Mapping[str, Any]) -> Any:
                def replace(site: int, occurrence: int, _: Any) -> Any:
                    if (name := f"{site}.{occurrence}") in inputs:
                        return inputs[name]
                    value = substitutions[site][occurrence]
                    return self._convert_substitute(value, invocation.device)

                return self._run_hooked(function, inputs, self._make_hook(replace, substitutions))

            return self._compute_result(invocation, call, extra)

    def differentiate_site(self, invocation: Invocation, site: int, occurrence: int) -> Result:
        """Evaluate with the value at `site` in place of the output."""

        class Reached(BaseException):
            """Ends the call before a later statement can modify the value in place."""

        def stop(_: int, index: int, value: Any) -> Any:
            if index == occurrence:
                raise Reached(value)
            return value

        with self._prepare_function(invocation, discover=False) as function:

            def call(inputs: Mapping[str, Any]) -> Any:
                try:
                    self._run_hooked(function, inputs, self._make_hook(stop, {site}))
                except Reached as reached:
                    self.adapter.set_grad_enabled(True)
                    return reached.args[0]
                raise UsageError(f"site {site} was evaluated fewer than {occurrence + 1} times")

            return self._compute_result(invocation, call)

    def evaluate_perturbed(self, invocation: Invocation) -> list[Result]:
        """Evaluate with every intermediate tensor rounded differently, once per pattern."""
        sites = self._instrumenter.sites

        def evaluate(function: TensorFunction, mask: int, bits: int) -> Result:
            def perturb(site: int, value: Any) -> Any:
                array = self._read_value(value) if sites[site].kind == "operation" else None
                if not isinstance(array, np.ndarray) or array.dtype not in ("f4", "f8"):
                    return value
                is_saturating = bool(SATURATING_FUNCTIONS.search(sites[site].operator))
                with np.errstate(all="ignore"):
                    shift = np.nan_to_num(
                        perturb_rounding(array, mask, bits, is_saturating) - array
                    )
                if not shift.any():
                    return value  # which keeps a view a view
                return value + self.adapter.to_tensor(shift, array.dtype.name, invocation.device)

            return self._compute_result(
                invocation, lambda inputs: self._run_hooked(function, inputs, perturb)
            )

        with self._prepare_function(invocation, discover=True) as function:
            return [evaluate(function, *pattern) for pattern in ROUNDING_PATTERNS]

    def _locate_changes(
        self, invocation: Invocation, read_state: Callable[[Mapping[str, Any]], Any],
        grad_enabled: bool,
    ) -> tuple[bool, list[SourceLocation]]:  # fmt: skip
        """Return whether a call changes the state, and each expression at which it does."""
        sites, locations = self._instrumenter.sites, []
        with self._prepare_function(invocation, discover=True) as function:
            self.adapter.set_grad_enabled(grad_enabled)
            tensors = self._make_tensors(invocation)
            initial = state = read_state(tensors)
            previous: int | None = None

            def watch(site: int, value: Any) -> Any:
                nonlocal state, previous
                if (current := read_state(tensors)) != state:
                    # A statement such as `y[mask] = 0` has run since the previous expression.
                    is_current = sites[site].kind == "operation"
                    locations.append(
                        sites[site if is_current or previous is None else previous].location
                    )
                state, previous = current, site
                return value

            self._run_hooked(function, tensors, watch)
            return read_state(tensors) != initial, locations

    def locate_mutation(self, invocation: Invocation) -> SourceLocation | None:
        _, locations = self._locate_changes(invocation, self._read_tensors, grad_enabled=True)
        return locations[0] if locations else None

    def find_grad_mode_leak(self, invocation: Invocation) -> tuple[bool, SourceLocation | None]:
        """Return whether a call leaves the gradient mode changed, and the expression that does."""
        for enabled in (False, True) if self.adapter.is_grad_enabled() is not None else ():
            leaks, locations = self._locate_changes(
                invocation, lambda _: self.adapter.is_grad_enabled(), enabled
            )
            if leaks:
                return True, locations[-1] if locations else None
        return False, None
