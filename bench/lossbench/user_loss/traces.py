"""The recorded values of a loss's expressions on one batch, and queries on them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..errors import Failure
from ..results.user import SourceLocation
from ..spec.arrays import Array, Shape
from .batches import Batch
from .execution import Substitutions, Value
from .instrumentation import Site
from .proxy import LossProxy

MAX_TRACED_ELEMENTS = 25_000


def is_close(a: Value, b: Value, rtol: float, floor: float = 0.0) -> bool:
    """Compare element by element. `floor` is relative to the largest magnitude in `b`."""
    x, y = np.ravel(a).astype("float64"), np.ravel(b).astype("float64")
    if x.shape != y.shape:
        return False
    with np.errstate(invalid="ignore"):
        tolerance = rtol * abs(y) + (floor * abs(y).max(initial=0) if floor else 0)
        return bool(((abs(x - y) <= tolerance) & np.isfinite(y) | (x == y)).all())


class Trace:
    def __init__(
        self, steps: Sequence[tuple[int, Value]], sites: dict[int, Site], batch: Batch, rtol: float
    ) -> None:
        self.sites, self.rtol, self._batch = sites, rtol, batch
        self.values: dict[int, list[Value]] = {}  # by site, in the order of first evaluation
        for site, value in steps:
            self.values.setdefault(site, []).append(value)
        self._positions = {site: index for index, site in enumerate(self.values)}
        self._last_value = steps[-1][1]
        self._matches: dict[tuple[int, int], bool] = {}

    def get_position(self, site: int) -> float:
        """Return when `site` is first evaluated, from 0 to 1."""
        return (self._positions[site] + 1) / len(self._positions)

    def get_operands(self, site: int) -> list[int]:
        return [operand for operand in self.sites[site].operands if operand in self.values]

    def is_scalar(self, site: int) -> bool:
        """Whether its value is a Python number."""
        return not isinstance(self.values[site][0], np.ndarray)

    def is_float_tensor(self, site: int) -> bool:
        value = self.values[site][0]
        return isinstance(value, np.ndarray) and value.dtype.kind == "f"

    def is_output(self, site: int, any_sign: bool = False) -> bool:
        signs = (1, -1) if any_sign else (1,)
        output = np.asarray(self._last_value, "float64")
        return any(is_close(self.values[site][-1], sign * output, self.rtol) for sign in signs)

    @cached_property
    def output_site(self) -> int:
        """The expression that computes the result."""
        return next(filter(self.is_output, self.values), next(reversed(self.values)))

    @cached_property
    def input_copies(self) -> set[int]:
        """The sites whose value is one of the batch's inputs."""
        inputs = self._batch.inputs.values()
        return {
            s for s, v in self.values.items() if any(is_close(v[0], a, self.rtol) for a in inputs)
        }

    def list_input_sites(self) -> list[int]:
        """Return the first site that reads each input of the batch."""
        found = (
            next((s for s, v in self.values.items() if is_close(v[0], array, self.rtol)), None)
            for array in self._batch.inputs.values()
        )
        return [site for site in found if site is not None and self.sites[site].kind != "operation"]

    def is_shared(self, site: int, other: "Trace") -> bool:
        """Whether `other` computes the same value at the same place, in a common helper."""
        return any(
            is_close(other.values[each][0], self.values[site][0], self.rtol)
            for each in other.sites_by_location.get(self._get_location_key(site), ())
        )

    def _get_location_key(self, site: int) -> tuple[str, int, str]:
        location = self.sites[site].location
        return location.path, location.line, location.expression

    @cached_property
    def sites_by_location(self) -> dict[tuple[str, int, str], list[int]]:
        found: dict[tuple[str, int, str], list[int]] = {}
        for site in self.values:
            found.setdefault(self._get_location_key(site), []).append(site)
        return found

    @cached_property
    def sorted_values(self) -> dict[int, list[Array]]:
        """Each distinct value with its elements sorted, by element count."""
        distinct = (np.sort(v, axis=None) for values in self.values.values() for v in values)
        found: dict[int, list[Array]] = {}
        for array in {array.tobytes(): array for array in distinct}.values():
            found.setdefault(array.size, []).append(array)
        return found

    def is_matched(self, site: int, other: "Trace") -> bool:
        """Whether `other` computes each of its values somewhere, in any element order."""
        if (key := (site, id(other))) not in self._matches:
            arrays = (np.sort(value, axis=None) for value in self.values[site])
            self._matches[key] = all(
                any(is_close(a, b, self.rtol) for b in other.sorted_values.get(a.size, ()))
                for a in arrays
            )
        return self._matches[key]

    def find_first_unshared(self, other: "Trace") -> SourceLocation | None:
        """Return the operation that follows the last intermediate that `other` computes too."""

        def depends_on_prediction(site: int) -> bool:  # hard labels and masks hold integers
            return self.is_float_tensor(site) and bool(np.any(self.values[site][0] % 1))

        sites = [
            s for s in self.values if self.sites[s].kind == "operation" and depends_on_prediction(s)
        ]
        shared = [index for index, site in enumerate(sites) if self.is_matched(site, other)]
        following = sites[shared[-1] + 1 :] if shared else sites
        return (
            self.sites[following[0]].location
            if following and not self.is_output(following[0])
            else None
        )

    def find_inputs(self, site: int) -> set[int]:
        """Return the subexpressions of `site`, and the earlier sites that define their values."""
        found, pending = set(), self.get_operands(site)
        while pending:
            found.add(operand := pending.pop())
            pending += self.get_operands(operand)
        variables = [self.values[each][0] for each in found if self.sites[each].kind == "variable"]
        earlier = list(self.values)[: self._positions[site]]
        return found | {
            each
            for each in earlier
            if any(is_close(self.values[each][0], value, 0) for value in variables)
        }

    def count_operations(self, site: int) -> int:
        """Return how many operations on tensors the value of `site` depends on."""
        found, pending = {site}, [site]
        while pending:
            current = pending.pop()
            inputs = {*self.get_operands(current)}
            # A variable has the value of its definition, and a helper's call that of its body.
            value = self.values[current][0]
            equal = (s for s, values in self.values.items() if is_close(values[0], value, 0))
            inputs.add(next(equal, current))
            pending += inputs - found
            found |= inputs
        return sum(self.sites[s].kind == "operation" and not self.is_scalar(s) for s in found)

    def find_main_input(self, site: int) -> int | None:
        """Return the tensor that `site` reduces or transforms: its largest, latest input."""
        tensors = list(filter(self.is_float_tensor, self.find_inputs(site)))
        return max(
            tensors,
            key=lambda each: (np.size(self.values[each][0]), self._positions[each]),
            default=None,
        )

    @cached_property
    def _layouts(self) -> dict[Shape, Array]:
        """For each shape in which the loss holds "x", the index in "x" of each element."""
        x, layouts = self._batch.x.ravel(), {}
        order = np.argsort(x)
        for values in self.values.values():
            array = np.asarray(values[0])
            if array.size == x.size and is_close(np.sort(array, axis=None), x[order], 1e-6):
                layouts[array.shape] = order[np.argsort(np.argsort(array, axis=None))]
        return layouts

    def align(self, value: Value, target: "Trace", target_value: Value) -> Array | None:
        """Return, for each element of `target_value`, its index in `value` of this trace."""
        shape, target_shape = np.shape(value), np.shape(target_value)
        size, target_size = np.size(value), np.size(target_value)
        if shape != target_shape and shape in self._layouts and target_shape in target._layouts:
            inverse = np.argsort(self._layouts[shape])
            return inverse[target._layouts[target_shape]].reshape(target_shape)
        if size == target_size:
            return np.arange(size).reshape(target_shape)
        if not isinstance(value, np.ndarray) or not size:
            return None
        try:
            return np.broadcast_to(np.arange(size).reshape(shape), target_shape)
        except ValueError:
            return None


def record_trace(
    proxy: LossProxy, batch: Batch, dtype: str, rtol: float = 1e-6,
    substitutions: Substitutions | None = None,
) -> Trace | None:  # fmt: skip
    """Return None if the loss raises, has no Python source, or `batch` is too large."""
    if batch.size > MAX_TRACED_ELEMENTS:
        return None
    reply = proxy.request("trace", batch, dtype, substitutions or {})
    return None if isinstance(reply, Failure) or not reply[0] else Trace(*reply, batch, rtol)  # type: ignore[call-arg]


def locate_non_finite(proxy: LossProxy, batch: Batch, dtype: str) -> SourceLocation | None:
    """Return the last expression that turns finite operands into a NaN or an infinity."""
    if not (trace := record_trace(proxy, batch, dtype)):
        return None
    broken = {
        s for s, values in trace.values.items() if not all(np.isfinite(v).all() for v in values)
    }
    origins = [
        site
        for site in trace.values
        if site in broken
        and trace.sites[site].kind == "operation"
        and not broken & {*trace.get_operands(site)}
    ]
    return trace.sites[origins[-1]].location if origins else None
