"""Typer declarations of the flags that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..spec import catalog
from ..spec.cases import LABEL_FORMS, MODES
from ..spec.implementations import BUILT_IN
from ..spec.options import Options


def _make_filter_option(names: Iterable[str], default: str) -> Any:
    return Option(metavar="LIST", help=f"Any of {', '.join(names)}. Default: {default}.")


StringList = list[str] | None
Loss = Annotated[StringList, _make_filter_option(catalog.LOSSES, "all that apply")]
AnyLoss = Annotated[StringList, _make_filter_option(catalog.ALL_LOSSES, "all that apply")]
Features = Annotated[
    StringList,
    Option(
        metavar="LIST",
        help="Make every case a linear head with this many input features, such as 64. "
        "--shape is that of its logits.",
    ),
]
Framework = Annotated[StringList, _make_filter_option(catalog.FRAMEWORKS, "both")]
Implementation = Annotated[StringList, _make_filter_option(BUILT_IN, "set by the command")]
Dtype = Annotated[StringList, _make_filter_option(catalog.DTYPES, "set by the command")]
Reduction = Annotated[StringList, _make_filter_option(catalog.REDUCTIONS, "all")]
Device = Annotated[StringList, _make_filter_option((*catalog.DEVICES, "cuda:N"), "all available")]
Mode = Annotated[StringList, _make_filter_option(MODES, "set by the command")]
Labels = Annotated[StringList, _make_filter_option(LABEL_FORMS, "set by the command")]
Shape = Annotated[StringList, Option(metavar="LIST", help="Rows x classes, such as 32x152.")]
Preset = Annotated[str, Option(metavar="NAME", help="How much to run: quick, default or full.")]
Alpha = Annotated[
    float | None,
    Option(help="α of the focal and Tversky losses. Default: 0.25; varifocal 0.75; tversky 0.5."),
]
Gamma = Annotated[float | None, Option(help="γ of the focal losses. Default: 2, and a few others.")]
GammaPos = Annotated[float | None, Option(help="γ₊ of the asymmetric loss. Default: 1.")]
GammaNeg = Annotated[float | None, Option(help="γ₋ of the asymmetric loss. Default: 4.")]
Clip = Annotated[float | None, Option(help="The asymmetric loss's margin. Default: 0.05.")]
Beta = Annotated[float | None, Option(help="β of the Tversky loss. Default: 0.5.")]
Smooth = Annotated[
    float | None, Option(help="The segmentation losses' smoothing constant. Default: 1.")
]
DetachFocus = Annotated[
    bool | None,
    Option("--detach-focus", help="For asymmetric and varifocal: detach the modulating factor."),
]
Threads = Annotated[
    int | None, Option(min=1, max=1024, help="Threads for each framework. Default: one per core.")
]
Seed = Annotated[int, Option(min=0, help="Seed for all generated inputs.")]
Data = Annotated[
    Path | None,
    Option(metavar="FILE", help="Your own logits and labels: an .npz, .pt or .safetensors file."),
]
Python = Annotated[
    StringList,
    Option(
        metavar="FRAMEWORK=PATH",
        help="Run that framework in another environment. If given twice for one framework, "
        "bench interleaves the two.",
    ),
]
TimeLimit = Annotated[
    float, Option(min=1, max=1e6, metavar="SECONDS", help="Timeout for one case.")
]
Out = Annotated[Path, Option(metavar="DIRECTORY", help="Output directory for results and reports.")]
Resume = Annotated[bool, Option("--resume", help="Resume the interrupted run in --out.")]
DEFAULT_OUTPUT_DIRECTORY = Options.output_directory
