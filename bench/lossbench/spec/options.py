"""Validated command options. Workers receive the same object."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .cases import Case
from .catalog import ALL_LOSSES, FRAMEWORKS, LOSSES, SEGMENTATION_LOSSES, SIGLIP
from .data import load_batch
from .implementations import BUILT_IN, Implementation
from .interpreters import get_default_interpreter
from .parameters import NO_PARAMETERS, Parameters


@dataclass(frozen=True)
class Options:
    """For an empty filter, the preset chooses the values of that axis."""

    output_directory: Path = Path("reports/latest")
    command_line: str = ""
    preset: str = "default"
    losses: tuple[str, ...] = ()
    frameworks: tuple[str, ...] = ()
    implementations: tuple[Implementation, ...] = ()
    dtypes: tuple[str, ...] = ()
    reductions: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    label_forms: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    feature_counts: tuple[int, ...] = ()  # if set, every case is a linear head
    parameters: Parameters = NO_PARAMETERS  # applied to each loss that has the parameter
    threads: int = 1
    seed: int = 0
    data: Path | None = None
    impls: tuple[Implementation, ...] = ()
    impl_arguments: dict[str, Any] = field(default_factory=dict)
    pythons: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by framework
    gpu: int | None = None  # the N of cuda:N, among the visible GPUs
    timeout: float = 120.0
    strict: bool = False
    resume: bool = False
    sample: int = 0
    extra_time: float | None = None  # None: depends on the configuration count
    steps: int = 300
    head: str = "prior"

    @property
    def selected_frameworks(self) -> Sequence[str]:
        return [name for name in self.frameworks if name in FRAMEWORKS] or FRAMEWORKS

    @property
    def selected_implementations(self) -> Sequence[Implementation]:
        return self.implementations or tuple(BUILT_IN.values())

    @property
    def elementwise_losses(self) -> Sequence[str]:
        """The selected losses that get the cases of an elementwise loss on logits."""
        if self.feature_counts:
            return ()
        return [name for name in self.losses or LOSSES if name in LOSSES]

    @property
    def segmentation_losses(self) -> Sequence[str]:
        """The segmentation losses that `losses` names."""
        return [name for name in self.losses if name in SEGMENTATION_LOSSES]

    @property
    def head_losses(self) -> Sequence[str]:
        """The losses that `losses` or `feature_counts` select for a linear head."""
        if self.feature_counts:
            return self.losses or ("bce",)
        return [name for name in self.losses if name == SIGLIP.name]

    @property
    def has_custom_cases(self) -> bool:
        """Whether a flag sets the loss or the inputs, which replaces the presets' fixed cases."""
        return bool(
            self.losses or self.feature_counts or self.shapes or self.data or self.impls
            or self.modes or self.label_forms or self.sample
        )  # fmt: skip

    def get_interpreters(self, framework: str) -> Sequence[str]:
        return self.pythons.get(framework) or (get_default_interpreter(framework),)

    @property
    def requested_shape(self) -> tuple[int, ...] | None:
        """The shape of `--data`, or else the first `--shape`."""
        if self.data:
            return tuple(load_batch(self.data).logits.shape)
        return self.shapes[0] if self.shapes else None

    def resolve_cases(self, configurations: Iterable[Case]) -> list[Case]:
        """Fill in parameters and threads, reset axes that a loss lacks, and drop duplicates."""
        resolved = []
        for case in configurations:
            loss = ALL_LOSSES[case.loss]
            changes: dict[str, Any] = {
                "parameters": loss.fill_defaults(case.parameters | self.parameters)
            }
            if not loss.has_labels:
                changes |= {"reduction": "none", "weights": None, "label_dtype": None}
            if not loss.has_reduction:
                changes["reduction"] = "mean"
            if case.is_segmentation:
                changes["weights"] = None
            if loss is SIGLIP:  # its labels are implicit
                changes["label_form"] = None
            resolved.append(case.to_case(threads=case.threads or self.threads, **changes))
        return list(dict.fromkeys(resolved))
