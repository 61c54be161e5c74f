"""A handle on a user's loss that evaluates batches, wherever the loss runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..errors import Failure, UsageError
from ..results.user import Family
from ..spec.arrays import Array
from ..spec.calls import Call, encode_inputs
from .batches import Batch, sigmoid
from .execution import Description, Invocation, LossFailure, Result

type SendRequest = Callable[..., Any]  # takes the name of an executor's method and its arguments
type Outcome = Result | Failure

UNEVEN_COTANGENT = (2.5, -1.0, 0.5)
# At these values a label or a weight is on the boundary of its domain, and has no gradient.
BOUNDARY_VALUES = (0, 1, 255, -1, -100)


def get_cotangent(batch: Batch) -> Array:
    return np.array(UNEVEN_COTANGENT if batch.family is Family.GRAD_OUTPUT else (1.0,))


def is_finite(outcome: Outcome) -> bool:
    """Whether `outcome` is a result whose value and gradients are all finite."""
    if isinstance(outcome, Failure):
        return False
    return all(np.isfinite(array).all() for array in (outcome.value, *outcome.gradients.values()))


def make_unavailable_error(name: str, framework: str, failure: Failure) -> UsageError:
    hint = f". Install it, or name an environment that has it with --python {framework}=PATH"
    is_missing = isinstance(failure, LossFailure) and failure.missing_module
    return UsageError(f"{name} cannot run: {failure.reason}{hint if is_missing else ''}")


@dataclass(frozen=True, eq=False)
class LossProxy:
    """A loss with one `Call`. Gradients are returned by batch input name, such as "x"."""

    name: str
    framework: str
    send_request: SendRequest
    description: Description
    call: Call = field(default_factory=Call)
    dtype: str = "float32"  # the default
    device: str = "cpu"
    wrt: tuple[str, ...] = ("x",)

    def with_call(self, **changes: Any) -> Self:
        return replace(self, call=replace(self.call, **changes))

    def with_arguments(self, arguments: Mapping[str, Any]) -> Self:
        return self.with_call(arguments={**self.call.arguments, **arguments})

    @property
    def argument_values(self) -> dict[str, Any]:
        """The value of each parameter that is not a batch input: as passed, or its default."""
        defaults = self.description.signature.defaults
        unbound = {name: value for name, value in defaults.items() if name not in self.call.inputs}
        return {**unbound, **self.call.arguments}

    @property
    def passed_parameters(self) -> set[str]:
        return {*self.call.arguments, *self.call.inputs}

    def make_invocation(self, batch: Batch, dtype: str = "") -> Invocation:
        return Invocation(
            self.call,
            encode_inputs(self.call, batch.inputs),
            dtype or self.dtype,
            self.device,
            tuple(parameter for parameter, name in self.call.inputs.items() if name in self.wrt),
            get_cotangent(batch),
            transposed=batch.family is Family.TRANSPOSED,
        )

    def decode_gradients(self, batch: Batch, result: Result) -> Result:
        """Convert the gradients by parameters into gradients by the batch's inputs."""
        gradients = {}
        for key, gradient in result.gradients.items():
            if (name := self.call.inputs.get(key, key)) in batch.inputs:
                values = batch.inputs[name]
                gradient = gradient.reshape(values.shape)
                if name == "x" and self.call.probabilities:
                    gradient = gradient * sigmoid(values) * sigmoid(-values)
                elif name != "x" and values.size > 1:
                    gradient = np.where(np.isin(values, BOUNDARY_VALUES), 0, gradient)
            gradients[name] = gradient
        return result._replace(gradients=gradients)

    def request(self, method: str, batch: Batch, dtype: str = "", *arguments: Any) -> Any:
        """Call a method of the executor on `batch`. The reply may be a `Failure`."""
        return self.send_request(method, self.make_invocation(batch, dtype), *arguments)

    @cached_property
    def _cache(self) -> dict[tuple[str, Batch, str], Any]:
        return {}

    def evaluate(self, batch: Batch, dtype: str = "", *, cached: bool = True) -> Outcome:
        key = ("evaluate", batch, dtype or self.dtype)
        if not (cached and key in self._cache):
            outcome = self.request("evaluate", batch, dtype)
            if isinstance(outcome, Result):
                outcome = self.decode_gradients(batch, outcome)
            elif outcome.cause.is_unavailable and batch.family is not Family.EXTREME_LOGITS:
                raise make_unavailable_error(self.name, self.framework, outcome)
            self._cache[key] = outcome
        return self._cache[key]  # type: ignore[no-any-return]

    def evaluate_perturbed(self, batch: Batch, dtype: str) -> list[Result]:
        """Return its results under other roundings, or none if it cannot be instrumented."""
        key = ("evaluate_perturbed", batch, dtype)
        if key not in self._cache:
            results = self.request("evaluate_perturbed", batch, dtype)
            results = [] if isinstance(results, Failure) else results
            self._cache[key] = [self.decode_gradients(batch, result) for result in results]
        return self._cache[key]  # type: ignore[no-any-return]

    def supports_float64(self, batch: Batch) -> bool:
        """Whether it computes in float64 throughout: a cast to float32 makes a smooth loss jump."""
        step = 1.3e-6
        nearby = [batch.with_inputs(x=batch.x * (0.99 - n * step)) for n in range(5)]
        results = [self.evaluate(each, "float64") for each in nearby]
        if not all(map(is_finite, results)):
            return False
        values = np.array([r.value for r in results if isinstance(r, Result)])
        gradients = np.array([r.gradients["x"] for r in results if isinstance(r, Result)])
        is_moving = np.diff(values, axis=0).any() or not gradients.any()  # float16 hides the steps
        return bool(is_moving) and all(
            abs(np.diff(series, 2, axis=0)).max() <= 1e-9 * abs(series).max()
            for series in (values, gradients)
        )

    def is_deterministic(self, batch: Batch, other_batch: Batch) -> bool:
        """Whether `batch` gives the same result before and after `other_batch`."""
        first, _, second = (self.evaluate(b, cached=False) for b in (batch, other_batch, batch))
        if isinstance(first, Failure) or isinstance(second, Failure):
            return isinstance(first, Failure) and isinstance(second, Failure)
        arrays = [(first.value, second.value), (first.gradients["x"], second.gradients["x"])]
        return all(np.allclose(a, b, 1e-5, 1e-6 * abs(a).max(), equal_nan=True) for a, b in arrays)

    def has_gradient_jump(self, batch: Batch) -> bool:
        """Whether its gradient at the zeros of "x" is not the common limit from both sides."""
        is_zero = batch.x == 0
        nearby = [batch.with_inputs(x=batch.x + step * is_zero) for step in (-1e-3, 0, 1e-3)]
        results = [r for r in map(self.evaluate, nearby) if isinstance(r, Result)]
        if len(results) < len(nearby):
            return False
        below, at, above = (result.gradients["x"][is_zero] for result in results)
        return bool(np.allclose(below, above, 0.02, 0) and not np.allclose(at, above, 0.05, 0))
