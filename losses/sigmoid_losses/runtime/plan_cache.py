"""Turn a `Request` into a `Call`, reusing its plan. Whatever runs the call checks shapes."""

import math
from collections.abc import Container, Hashable, Sequence

from ..backends.framework import FrameworkAdapter, Tensor
from ..definitions.loss import LABELS, LOGITS, WEIGHT, Parameter
from . import validation
from .plan import ABSENT, Call, Inputs, Plan
from .request import LABEL_VALUES, Request

MAX_RECENT_CALLS = 256
PYTHON_SCALAR_TYPES = frozenset({float, int, bool, type(None)})


class PlanCache[T: Tensor]:
    """The plans of one framework."""

    def __init__(self, adapter: FrameworkAdapter[T]) -> None:
        self.adapter = adapter
        self.plans: dict[tuple[Hashable, ...], Plan[T]] = {}
        # Keyed by the values of the scalar arguments too, so that a hit skips their validation.
        self.recent_calls: dict[tuple[object, ...], tuple[Plan[T], Sequence[float]]] = {}

    def clear(self) -> None:
        self.plans.clear()
        self.recent_calls.clear()

    def make_call(
        self, request: Request, promote_to_float32: bool, keep_as_tensor: Container[int] = ()
    ) -> Call[T]:
        """Validate `request`. With `promote_to_float32` the result is at least float32.

        A readable one-element parameter becomes a scalar unless its index is in `keep_as_tensor`.
        """
        is_tensor, get_cache_key = self.adapter.is_tensor, self.adapter.get_cache_key
        arguments = request.arguments
        tensors = [*arguments[:WEIGHT]]
        key: list[object] = [
            request.loss, request.encoding, request.class_dim, request.reduction, request.backend,
            promote_to_float32,
        ]  # fmt: skip
        for tensor in tensors:
            if not is_tensor(tensor):
                name = "logits" if tensor is arguments[LOGITS] else "labels"
                raise validation.make_tensor_type_error(name, tensor)
            key.append(get_cache_key(tensor))
        prefix_length = len(key)
        for value in arguments[WEIGHT:]:
            if type(value) in PYTHON_SCALAR_TYPES:
                key.append(value)
            elif is_tensor(value) and self._stays_tensor(value):
                key.append(get_cache_key(value))
                tensors.append(value)
            else:
                return self._parse_request(
                    request, key[:prefix_length], promote_to_float32, keep_as_tensor
                )
        try:
            plan, scalars = self.recent_calls[tuple(key)]
        except (KeyError, TypeError):  # an unhashable option gets its error from `Plan`
            call = self._parse_request(
                request, key[:prefix_length], promote_to_float32, keep_as_tensor
            )
            if len(self.recent_calls) >= MAX_RECENT_CALLS:
                self.recent_calls.clear()
            self.recent_calls[tuple(key)] = call.plan, call.scalars
            return call
        return Call(plan, tensors, scalars)

    @staticmethod
    def _stays_tensor(tensor: T) -> bool:
        """Whether it has more than one element. The type test avoids a guard on a symbolic size."""
        size = math.prod(tensor.shape)
        return type(size) is not int or size != 1

    def _parse_request(
        self,
        request: Request,
        key: list[object],
        promote_to_float32: bool,
        keep_as_tensor: Container[int],
    ) -> Call[T]:
        adapter, arguments = self.adapter, request.arguments
        inputs: Inputs[T] = [*arguments[: LABELS + 1]]
        scalars = []
        for parameter, value in zip(request.loss.parameters, arguments[WEIGHT:], strict=False):
            parsed = self._parse_parameter(
                parameter, value, arguments[LOGITS], len(inputs) in keep_as_tensor
            )
            inputs.append(parsed)
            if not isinstance(parsed, float):
                key.append(adapter.get_cache_key(parsed))
            elif parsed in parameter.compiled_values:
                key.append(parsed)
            else:
                scalars.append(parsed)
                key.append(None)
        for value in () if request.encoding == "dense" else arguments[LABEL_VALUES:]:
            is_absent = value is None or (isinstance(value, float) and value == ABSENT)
            if not (is_absent or adapter.is_tensor(value)):
                raise validation.make_tensor_type_error("values", value)
            inputs.append(ABSENT if is_absent else value)
            key.append(None if is_absent else adapter.get_cache_key(value))
        try:
            plan = self.plans[tuple(key)]
        except (KeyError, TypeError):
            plan = Plan(adapter, request, inputs, promote_to_float32)
            plan = self.plans.setdefault(tuple(key), plan)
        return Call(plan, [each for each in inputs if not isinstance(each, float)], scalars)

    def _parse_parameter(
        self, parameter: Parameter, value: object, logits: T, keeps_tensor: bool
    ) -> T | float:
        adapter = self.adapter
        if type(value) is float:
            return parameter.check_value(value)
        if not adapter.is_tensor(value):
            return validation.parse_scalar(parameter, value)
        is_scalar = not value.shape or (parameter.is_bounded and not self._stays_tensor(value))
        if (
            is_scalar
            and not keeps_tensor
            and adapter.can_read(value)
            and not adapter.needs_gradient(value)
        ):
            validation.check_broadcast(parameter.name, value.shape, logits.shape)
            return validation.parse_scalar(parameter, value.item())
        return value if parameter.accepts_tensor else validation.parse_scalar(parameter, value)
