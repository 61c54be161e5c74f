"""A case: one call of one loss, described by its axes."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from .catalog import DEFAULT_IGNORE_INDEX, FRAMEWORKS, SEGMENTATION_LOSSES, SIGLIP
from .implementations import COMPILED, UNASSIGNED, Implementation
from .parameters import NO_PARAMETERS, Parameters

type Direction = Literal["forward", "backward", "labels", "weights"]
type Mode = Literal[
    "module", "static", "autocast", "compile", "subclass", "dtensor", "channels-last", "checkpoint"
]
type LabelForm = Literal["index", "indices", "soft-indices", "coo", "csr", "class-map"]
type Quantity = Literal[
    "value", "gradient", "label gradient", "weight gradient",
    "linear weight gradient", "bias gradient", "text gradient", "scale gradient",
]  # fmt: skip

# Each execution mode, and its description in each framework that supports it.
MODES: dict[Mode, dict[str, str]] = {
    "module": dict.fromkeys(FRAMEWORKS, "as a module"),
    "static": {"paddle": "in a static graph"},
    "autocast": dict.fromkeys(FRAMEWORKS, "under autocast"),
    "compile": {"torch": "inside torch.compile", "paddle": "inside to_static"},
    "subclass": {"torch": "on a tensor subclass"},
    "dtensor": {"torch": "on a DTensor"},
    "channels-last": dict.fromkeys(FRAMEWORKS, "channels last"),
    "checkpoint": dict.fromkeys(FRAMEWORKS, "under checkpointing"),
}
LABEL_FORMS: dict[LabelForm, str] = {
    "index": "one index per row",
    "indices": "several indices per row",
    "soft-indices": "indices with values",
    "coo": "COO labels",
    "csr": "CSR labels",
    "class-map": "a class map",
}
SPARSE_FORMS = ("coo", "csr")
SINGLE_INDEX_FORMS = ("index", "class-map")


def get_mode_name(mode: Mode) -> str:
    """Return a description of `mode` that applies to both frameworks."""
    return "inside torch.compile or to_static" if mode == "compile" else min(MODES[mode].values())


class Gradient(NamedTuple):
    quantity: Quantity
    tensor_name: str  # the tensor: x for the logits or a head's features, y for the labels, etc.


_TO_LOGITS = Gradient("gradient", "x")
GRADIENTS: dict[Direction, tuple[Gradient, ...]] = {
    "forward": (),
    "backward": (_TO_LOGITS,),
    "labels": (_TO_LOGITS, Gradient("label gradient", "y")),
    "weights": (_TO_LOGITS, Gradient("weight gradient", "weight")),
}
_TO_BIAS = Gradient("bias gradient", "bias")
LINEAR_GRADIENTS = (Gradient("linear weight gradient", "linear_weight"), _TO_BIAS)
SIGLIP_GRADIENTS = (
    Gradient("text gradient", "text"),
    Gradient("scale gradient", "scale"),
    _TO_BIAS,
)


@dataclass(frozen=True, kw_only=True)
class Case:
    loss: str
    framework: str = ""
    implementation: Implementation = UNASSIGNED
    dtype: str = "float32"
    reduction: str = "mean"
    device: str = "cpu"
    shape: tuple[int, ...]
    family: str = "ordinary"  # the generator of the logits and labels
    direction: Direction = "backward"  # with "labels" or "weights", those need a gradient too
    parameters: Parameters = NO_PARAMETERS
    per_class: str | None = None  # the parameter passed as a tensor with one value per class
    weights: str | None = None
    label_dtype: str | None = None  # None: the logits' dtype
    label_form: LabelForm | None = None  # None: one label for each logit
    ignored: str | None = None  # the `ignore_index` that some labels hold; text, as NaN ≠ NaN
    label_smoothing: float | None = None
    upstream: str | None = None  # "uneven", "scaled" or "changing"; None: ones
    mode: Mode | None = None  # None: a function, run eagerly
    varies: Literal["shape", "parameter"] | None = None  # changes on each timed call
    threads: int | None = None
    feature_count: int | None = None  # of a linear head that computes the logits within the call
    dim: tuple[int, ...] | None = None  # the axes that Dice sums over; None: the default ones

    @property
    def is_head(self) -> bool:
        """Whether the call takes features instead of logits. SigLIP always does."""
        return self.feature_count is not None

    @property
    def is_segmentation(self) -> bool:
        return self.loss in SEGMENTATION_LOSSES

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of the gradient depends on one logit only."""
        return not (self.is_head or self.is_segmentation)

    @property
    def overlap_axes(self) -> tuple[int, ...]:
        """The axes that a segmentation loss sums over."""
        return self.dim or tuple(range(2, len(self.shape))) or (len(self.shape) - 1,)

    @property
    def class_axis(self) -> int:
        """The axis of the logits that index labels refer to."""
        return 1 if self.label_form == "class-map" else -1

    @property
    def gradients(self) -> tuple[Gradient, ...]:
        """The gradients that the backward pass computes."""
        gradients = GRADIENTS[self.direction]
        if gradients and self.is_head:
            return gradients + (SIGLIP_GRADIENTS if self.loss == SIGLIP.name else LINEAR_GRADIENTS)
        return gradients

    @property
    def gradient(self) -> Gradient | None:
        """The gradient that distinguishes this direction from the others."""
        return self.gradients[-1] if self.gradients else None

    @property
    def ignore_index(self) -> float:
        return float(self.ignored or DEFAULT_IGNORE_INDEX)

    @property
    def is_compiled(self) -> bool:
        return self.mode == "compile" or self.implementation.without_control == COMPILED

    @property
    def is_supported(self) -> bool:
        """Whether the framework supports the execution mode."""
        return self.mode is None or self.framework in MODES[self.mode]

    def allows_platform(self, framework: str, device: str) -> bool:
        """A configuration that names a framework or a GPU is restricted to it."""
        return self.framework in ("", framework) and self.device in ("", "cpu", device)

    def describe_options(self) -> list[str]:
        """Return a phrase for each label option and execution option that is set."""
        notes = {
            f"head with {self.feature_count} features": self.is_head,
            f"summed over axes {self.dim}": self.dim,
            f"gradient to {self.direction}": len(GRADIENTS[self.direction]) > 1,
            f"{self.per_class} by class": self.per_class,
            f"{self.weights} weights": self.weights,
            f"{self.label_dtype} labels": self.label_dtype,
            LABEL_FORMS[self.label_form] if self.label_form else "": self.label_form,
            f"labels of {self.ignored} ignored": self.ignored,
            f"smoothing {self.label_smoothing}": self.label_smoothing,
            f"{self.upstream} grad_output": self.upstream,
            f"a new {self.varies} per call": self.varies,
        }
        descriptions = [note for note, is_set in notes.items() if is_set]
        if self.mode is not None:
            descriptions.append(get_mode_name(self.mode))
        return descriptions

    def get_axes(self) -> dict[str, Any]:
        return {axis: getattr(self, axis) for axis in AXES}

    def to_case(self, **changes: Any) -> "Case":
        """Return a plain `Case`, without a record's fields, with `changes` applied."""
        return Case(**(self.get_axes() | changes))

    def to_configuration(self) -> "Case":
        """Return the case without its framework, implementation and device."""
        return self.to_case(framework="", implementation=UNASSIGNED, device="")


AXES = tuple(axis.name for axis in fields(Case))


def count_elements(case: Case) -> int:
    return math.prod(case.shape)
