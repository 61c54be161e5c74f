"""The calling convention of a user's loss, and the encoding of a batch for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from .arrays import Array

# soft: floats in [0, 1]. hard: floats, 0 or 1. integer: int64, 0 or 1. indices: int64 without the
# class axis. mask: int64, 0 or 1, without the class axis of one-channel logits.
type Labels = Literal["soft", "hard", "integer", "indices", "mask"]
# Additional inputs that the suite can generate. `positives` is 1 where the label is above 0.
type Role = Literal["weight", "row-weight", "normalizer", "positives", "scale", "bias"]
type FormulaMode = Literal["eager", "compiled"]
type OutputReduction = Literal["mean", "sum", "class mean", "class sum"]

LABELS: tuple[Labels, ...] = get_args(Labels.__value__)
ROLES: tuple[Role, ...] = get_args(Role.__value__)


@dataclass(frozen=True)
class Call:
    """How to call one loss on a batch, whose prediction is "x" and whose labels are "y"."""

    # Parameter name -> batch input name. The first `positional_count` are passed by position.
    inputs: Mapping[str, str] = field(default_factory=lambda: {"x": "x", "y": "y"})
    positional_count: int = 2
    arguments: Mapping[str, Any] = field(default_factory=dict)  # constant across batches
    tensor_arguments: tuple[str, ...] = ()  # scalars and lists that are passed as tensors
    labels: Labels = "soft"
    keeps_class_axis: bool = False  # indices have shape N×1×H×W instead of N×H×W
    background: bool = False  # the index C denotes a row with no positive
    index_offset: int = 0  # added to each class index, modulo the number of indices
    class_count: int | None = None  # the only number of classes that the loss accepts
    rank: int = 2  # inputs of a lower rank get trailing axes of size 1
    probabilities: bool = False  # the loss receives σ(x)
    output_reduction: OutputReduction | None = None  # applied to the returned tensor
    any_reduction: bool = False  # each case's `reduction` is passed as an argument
    # For a `DefinedLoss`: call its undecorated formula instead of its kernel.
    formula_mode: FormulaMode | None = None
    formula_spec: str | None = None  # the `--impl` whose formula a baseline runs
    is_graded: bool = True  # False for a `DefinedLoss` that has no known formula

    @property
    def roles(self) -> dict[str, str]:
        """The inputs other than "x" and "y", by parameter name."""
        return {key: name for key, name in self.inputs.items() if name not in ("x", "y")}

    @property
    def labels_first(self) -> bool:
        return list(self.inputs.values())[:2] == ["y", "x"]

    @property
    def is_plain(self) -> bool:
        """Whether the loss takes logits and dense float labels unchanged, and no other tensor."""
        is_dense = self.labels in ("soft", "hard")
        return is_dense and self.rank <= 2 and not (self.roles or self.probabilities)


def get_class_axis(rank: int) -> int:
    """Return 1 for images and volumes (N×C×H×W and up), and the last axis otherwise."""
    return 1 if rank >= 4 else rank - 1


def to_representable_labels(call: Call, labels: Array) -> Array:
    """Return the dense labels nearest to `labels` that `call` can express."""
    if call.labels != "indices":
        return labels
    axis = get_class_axis(labels.ndim)
    one_hot = _to_indices(call, labels)[..., None] == np.arange(labels.shape[axis])
    return np.asarray(np.moveaxis(one_hot, -1, axis), labels.dtype)


def _to_indices(call: Call, labels: Array) -> Array:
    """Return class indices. A label outside [0, 1] is an ignore value, and becomes the index."""
    axis = get_class_axis(labels.ndim)
    class_count, low, high = labels.shape[axis], labels.min(axis), labels.max(axis)
    indices = np.where(high > 0, labels.argmax(axis), class_count if call.background else 0)
    indices = (indices + call.index_offset) % (class_count + call.background)
    return np.where(low < 0, low, np.where(high > 1, high, indices)).astype("int64")


def pad_rank(array: Array, rank: int) -> Array:
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def _encode_labels(call: Call, labels: Array) -> Array:
    if call.labels == "indices":
        indices = _to_indices(call, labels)
        axis = get_class_axis(labels.ndim)
        return np.expand_dims(indices, axis) if call.keeps_class_axis else indices
    if call.labels == "mask":
        return labels.squeeze(get_class_axis(labels.ndim)).astype("int64")
    if call.index_offset:  # the batch itself holds class indices
        return labels + call.index_offset
    return labels.astype("int64") if call.labels == "integer" else labels


def make_neutral_input(role: str, labels: Array) -> Array:
    """Return the value of `role` that leaves a loss unchanged."""
    match role:
        case "positives":
            return (labels > 0).astype("float64")
        case "weight":
            return np.ones(labels.shape)
        case "row-weight":
            return np.ones(labels.sum(get_class_axis(labels.ndim)).shape)
        case _:
            return np.array(0.0 if role == "bias" else 1.0)


def encode_inputs(call: Call, batch_inputs: Mapping[str, Array]) -> dict[str, Array | float]:
    """Return the value of each parameter in `call.inputs`. A missing role gets a neutral value."""
    encoded: dict[str, Array | float] = {}
    for parameter, name in call.inputs.items():
        if name in batch_inputs:
            array = batch_inputs[name]
        else:
            array = make_neutral_input(name, batch_inputs.get("y", batch_inputs["x"]))
        if call.rank > 2 and name in ("x", "y", "weight", "positives"):
            array = pad_rank(array, call.rank)
        if name == "y":
            array = _encode_labels(call, array)
        elif name == "x" and call.probabilities:
            array = np.asarray(np.exp(-np.logaddexp(0, -array)))
        is_scalar = name == "normalizer" and parameter not in call.tensor_arguments
        encoded[parameter] = array.item() if is_scalar else array
    return encoded
