"""Bind a user's example call to two losses, and derive further batches from it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import UsageError
from ..results.user import Family
from ..spec.arrays import Array, Shape
from ..spec.calls import Call, get_class_axis
from .batches import (
    SPATIAL_SHAPE,
    Batch,
    Domain,
    LabelDomain,
    round_floats,
    sample_logits,
    sigmoid,
)
from .binding import Signature
from .call_inference import (
    LABEL_NAMES,
    PREDICTION_NAMES,
    has_labels_first,
    list_positional_names,
)
from .proxy import LossProxy

COMMON_IGNORE_VALUES = (255, -1, -100)
MAX_DEFAULT_ELEMENTS = 20_000  # a larger example is evaluated whole once, and otherwise cropped


@dataclass(frozen=True)
class Example:
    """The arguments of one call, with each tensor as a NumPy array."""

    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "biuUS"


def _is_prediction_name(name: str) -> bool:
    return bool(PREDICTION_NAMES.fullmatch(name)) and not LABEL_NAMES.fullmatch(name)


def _assign_keywords(
    name: str, signature: Signature, bound: Mapping[str, Any], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    """Return the parameter for each key of `kwargs`: by name, then by meaning, then in order."""
    assigned = {key: key for key in kwargs if key in signature.parameters and key not in bound}
    candidates = list_positional_names(signature, len(bound) + len(kwargs))
    free = [each for each in candidates if each not in {*bound, *assigned}]
    for matches in (LABEL_NAMES.fullmatch, _is_prediction_name):
        keys = [key for key in kwargs if key not in assigned and matches(key)]
        if len(keys) == 1 and (targets := list(filter(matches, free))):
            assigned[keys[0]] = targets[0]
            free.remove(targets[0])
    # Of the rest, a prediction comes before labels, whatever the order in the file.
    rest = sorted(
        (k for k in kwargs if k not in assigned), key=lambda k: not _is_prediction_name(k)
    )
    for key in rest:
        is_needed = free and (free[0] in signature.required or free[0] not in signature.parameters)
        if is_needed and isinstance(kwargs[key], np.ndarray):
            assigned[key] = free.pop(0)
        elif signature.has_var_keyword:
            assigned[key] = key
        else:
            known = ", ".join(signature.parameters)
            raise UsageError(f"{name} has no parameter for the example's {key}; it has {known}")
    return assigned


def _bind_entries(proxy: LossProxy, example: Example, swaps: bool) -> dict[int | str, str]:
    """Return the parameter that receives each entry of `example`, by position or key."""
    signature = proxy.description.signature
    names = list_positional_names(signature, len(example.args))
    if len(names) < len(example.args):
        raise UsageError(
            f"{proxy.name} takes {len(names)} positional arguments, "
            f"and the example has {len(example.args)}"
        )
    if swaps:
        names[:2] = names[1::-1]
    bound = dict.fromkeys([*names, *proxy.call.arguments.keys() - example.kwargs.keys()])
    keywords = _assign_keywords(proxy.name, signature, bound, example.kwargs)
    return dict([*enumerate(names), *keywords.items()])


def _is_label_like(array: Array) -> bool:
    is_known = np.isin(array, COMMON_IGNORE_VALUES) | ((array >= 0) & (array <= 1))
    return not _is_float(array) or bool(is_known.all())


def _name_inputs(parameters: Mapping[Any, str], arrays: Mapping[Any, Array]) -> dict[Any, str]:
    """Return the batch input name of each entry: "x", "y", or else its parameter's name."""
    floats = [key for key, array in arrays.items() if _is_float(array)]
    if not floats:
        raise UsageError("the example has no floating-point tensor to use as the prediction")

    def is_named_labels(key: Any) -> bool:
        return any(LABEL_NAMES.fullmatch(str(name)) for name in (key, parameters[key]))

    def is_binary(key: Any) -> bool:
        return bool(np.isin(arrays[key], (0, 1)).all()) and not _is_prediction_name(parameters[key])

    x_key = min(floats, key=lambda key: (is_named_labels(key), is_binary(key)))
    names = {key: f"input {parameters[key]}" for key in arrays} | {x_key: "x"}
    others = [key for key in arrays if key != x_key and arrays[key].ndim]
    # The first other tensor is the labels, or else one that is named so.
    for key in [*others[:1], *filter(is_named_labels, others)]:
        if _is_label_like(arrays[key]):
            return names | {key: "y"}
    return names


def bind_example(
    proxies: Sequence[LossProxy], example: Example
) -> tuple[list[LossProxy], "ExampleSampler"]:
    """Return the losses with the example's call. Positional entries are in the first's order."""
    entries: dict[Any, Any] = {**dict(enumerate(example.args)), **example.kwargs}
    signatures = [proxy.description.signature for proxy in proxies]
    orders = [has_labels_first(signature.positional) for signature in signatures]
    bindings = [
        _bind_entries(proxy, example, swaps=len(example.args) >= 2 and order != orders[0])
        for proxy, order in zip(proxies, orders, strict=True)
    ]
    for key, value in entries.items():  # a file stores a string or a number as a 0-d array
        if isinstance(value, np.ndarray) and not value.ndim:
            defaults = [s.defaults.get(b[key]) for s, b in zip(signatures, bindings, strict=True)]
            if not _is_float(value) or any(default is not None for default in defaults):
                entries[key] = value.item()

    def is_batch_input(key: Any) -> bool:
        return isinstance(entries[key], np.ndarray) and not any(
            binding[key] in signature.constructor_parameters
            for signature, binding in zip(signatures, bindings, strict=True)
        )

    order = list_positional_names(signatures[0], len(entries))
    keys = sorted(
        filter(is_batch_input, entries),
        key=lambda key: order.index(bindings[0][key]) if bindings[0][key] in order else len(order),
    )
    names = _name_inputs(bindings[0], {key: entries[key] for key in keys})
    bound = []
    for proxy, binding in zip(proxies, bindings, strict=True):
        inputs = {binding[key]: name for key, name in names.items()}
        positional = list_positional_names(proxy.description.signature, len(entries))
        leading = [n for i, n in enumerate(positional) if {*positional[: i + 1]} <= inputs.keys()]
        arguments = {binding[key]: value for key, value in entries.items() if key not in names}
        call = Call(
            {**dict.fromkeys(leading, ""), **inputs},
            len(leading),
            {**arguments, **proxy.call.arguments},
        )
        bound.append(replace(proxy, call=call))
    arrays = {name: entries[key] for key, name in names.items()}
    is_logits = any(
        "logit" in binding[key] for binding in bindings for key in names if names[key] == "x"
    )
    return bound, ExampleSampler(arrays, is_logits)


def _find_simplex_axis(array: Array) -> int | None:
    """Return the axis along which `array` sums to 1, if enough rows show that."""
    for axis in dict.fromkeys((get_class_axis(array.ndim), -1)) if array.ndim > 1 else ():
        is_enough = array.shape[axis] > 1 and array.size >= 4 * array.shape[axis]
        if is_enough and array.min() >= 0 and np.allclose(array.sum(axis), 1, atol=1e-2):
            return axis
    return None


def _has_unit_norm(array: Array) -> bool:
    if array.ndim < 2 or array.min() >= 0:
        return False
    return bool(np.allclose(np.linalg.norm(array, axis=-1), 1, atol=1e-2))


@dataclass(frozen=True)
class ExampleSampler:
    """Batches with the example's inputs, each of which stays in its own domain."""

    example: Mapping[str, Array]  # by batch input name, in the original dtypes
    is_logits: bool = False  # "x" holds logits, whatever its values suggest
    valid_shapes: Sequence[Shape] = ()  # if set, replaces the candidates

    @cached_property
    def batch(self) -> Batch:
        arrays = {n: a.astype("float64") if _is_float(a) else a for n, a in self.example.items()}
        return Batch(Family.EXAMPLE, arrays)

    @cached_property
    def ignore_values(self) -> tuple[float, ...]:
        """The ignore values among the example's labels."""
        y = self.batch.inputs.get("y", np.zeros(1))
        if {*np.unique(y).tolist()} == {-1, 1}:  # signed labels
            return ()
        is_class = self.batch.shape and self.batch.shape[get_class_axis(self.batch.x.ndim)] > 255
        present = [value for value in COMMON_IGNORE_VALUES if (y.astype("float64") == value).any()]
        return tuple(value for value in present if not (value == 255 and is_class))

    @cached_property
    def _labels(self) -> Array:
        y = self.batch.y
        return np.where(np.isin(y, self.ignore_values), 0, y).astype(y.dtype)

    @cached_property
    def label_domain(self) -> LabelDomain | None:
        if "y" not in self.example:
            return None
        y = self._labels
        is_dense = y.size == self.batch.size and y.min() >= 0 and y.max() <= 1
        if not is_dense or _find_simplex_axis(y.astype("float64")) is not None:
            return "categorical"
        return "binary" if np.isin(y, (0, 1)).all() else "soft"

    @cached_property
    def domain(self) -> Domain:
        x = self.batch.x
        if self.is_logits or not x.any():
            return "logits"
        if _has_unit_norm(x) or _find_simplex_axis(x) is not None:
            return "other"
        if x.min() >= 0 and x.max() <= 1:
            return "probabilities"
        return "other" if x.min() >= 0 and x.size >= 16 else "logits"

    @cached_property
    def shapes(self) -> Sequence[Shape]:
        full = self.batch.shape
        if self.valid_shapes or not full:
            return self.valid_shapes or [full] * 3

        def crop_shape(rows: int, spatial: Sequence[int]) -> Shape:
            limits = np.resize(spatial, len(full[2:])).tolist() if len(full) >= 4 else full[2:]
            return (rows, *full[1:2], *map(min, full[2:], limits))

        default = (
            full if self.batch.size <= MAX_DEFAULT_ELEMENTS else crop_shape(min(full[0], 8), (16,))
        )
        medium = crop_shape(7 if len(full) == 1 else 3, SPATIAL_SHAPE[1::-1])
        return [crop_shape(1, (1,)), crop_shape(2, (2,)), medium, default]

    def _select_input(self, array: Array, rows: Array, shape: Shape) -> Array:
        """Return `rows` of an input that goes with the batch, cropped to `shape`'s spatial axes."""
        full = self.batch.shape
        if len(full) >= 4 and array.shape[2 - len(full) :] == full[2:]:
            index: Any = (..., *(slice(size) for size in shape[2:]))
            array = array[index]
        return array[rows] if array.ndim and array.shape[:1] == full[:1] else array

    def _resample_input(self, name: str, array: Array, rng: np.random.Generator) -> Array:
        """Return other values from the domain of the input `name`, in the shape of `array`."""
        original = self.batch.inputs[name]
        if name == "y":
            return self._resample_labels(array, rng)
        if not _is_float(original) or (name != "x" and np.isin(original, (0, 1)).all()):
            return array
        logits = sample_logits(rng, array.shape)
        if name == "x" and self.domain != "other":
            return sigmoid(logits) if self.domain == "probabilities" else logits
        if _has_unit_norm(original):
            return np.asarray(logits / np.linalg.norm(logits, axis=-1, keepdims=True))
        if (axis := _find_simplex_axis(original)) is not None:
            return np.asarray(np.exp(logits) / np.exp(logits).sum(axis, keepdims=True))
        if original.min() < 0 and original.size > 1:
            return np.asarray(logits * original.std() / 2)
        # One factor a row keeps signs, zeros and the order within a row, as boxes need.
        return np.asarray(array * rng.uniform(0.5, 1, array.shape[:1] + (1,) * (array.ndim - 1)))

    def _resample_labels(self, array: Array, rng: np.random.Generator) -> Array:
        x, y = self.batch.x, self._labels
        if self.label_domain != "categorical":
            labels = rng.random(array.shape) < 0.3
            labels.flat[-1], labels.flat[0] = False, True
            return labels.astype(y.dtype)
        if _is_float(y) and y.shape == x.shape and y.min() >= 0:  # one distribution a row
            return array
        values = np.unique(y)
        if (
            x.ndim > 1
            and y.min() >= 0
            and y.size * (count := x.shape[get_class_axis(x.ndim)]) == x.size
        ):
            values = np.union1d(values, np.arange(count))
        return rng.choice(values, array.shape).astype(y.dtype)

    def _select_rows(self, shape: Shape, rng: np.random.Generator) -> dict[str, Array]:
        rows = np.resize(rng.permutation(len(self.batch.x)), shape[0]) if shape else np.zeros(0)
        inputs = {**self.batch.inputs, **({"y": self._labels} if self.label_domain else {})}
        return {name: self._select_input(array, rows, shape) for name, array in inputs.items()}

    def sample_batch(self, shape: Shape, seed: int) -> Batch:
        rng = np.random.default_rng([seed, *shape])
        inputs = {
            n: self._resample_input(n, a, rng) for n, a in self._select_rows(shape, rng).items()
        }
        if self.domain == "logits":
            inputs["x"].flat[0] = abs(inputs["x"].flat[0]) * (1 if seed % 2 else -1)
        return self.finalize_batch(Batch(Family.ORDINARY, inputs))

    def _find_label_indicators(self) -> list[str]:
        """Return the inputs that equal `y > 0` in the example, such as a `matched` flag."""
        inputs = self.batch.inputs
        others = [name for name in inputs if name not in ("x", "y") and self.label_domain]
        return [name for name in others if np.array_equal(inputs[name], inputs["y"] > 0)]

    def list_special_batches(self, seed: int) -> Iterator[Batch]:
        yield self.batch
        rng = np.random.default_rng(seed)
        for shape in (self.shapes[0], self.shapes[-2], self.shapes[-2]):
            batch = self.sample_batch(shape, seed + 1)
            for name in self._find_label_indicators():
                flags = np.resize([1, 0, 1, 1], batch.y.shape).astype(batch.inputs[name].dtype)
                for y in (0 * batch.y, rng.permuted(batch.y)):
                    yield batch.with_inputs(Family.INDEPENDENT_INPUTS, y=y, **{name: flags})

    def finalize_batch(self, batch: Batch) -> Batch:
        if batch.family is Family.EXAMPLE:
            return batch
        if batch.family is not Family.INDEPENDENT_INPUTS:
            flags = {
                n: (batch.y > 0).astype(batch.inputs[n].dtype)
                for n in self._find_label_indicators()
            }
            batch = replace(batch, inputs={**batch.inputs, **flags})
        return round_floats(batch)
