"""`lossbench bench`."""

from typing import Annotated

from typer import Option

from ..spec.options import Options
from .flags import (
    DEFAULT_OUTPUT_DIRECTORY,
    Alpha,
    AnyLoss,
    Beta,
    Clip,
    Data,
    DetachFocus,
    Device,
    Dtype,
    Features,
    Framework,
    Gamma,
    GammaNeg,
    GammaPos,
    Implementation,
    Labels,
    Mode,
    Out,
    Preset,
    Python,
    Reduction,
    Resume,
    Seed,
    Shape,
    Smooth,
    Threads,
    TimeLimit,
)
from .measure import run_measurement
from .user_flags import Impl, ImplArg

Sample = Annotated[
    int,
    Option(
        min=0,
        max=10_000,
        metavar="N",
        help="Instead of a preset, time N configurations sampled from a wide grid with --seed.",
    ),
]
ExtraTime = Annotated[
    float | None,
    Option(
        min=0,
        max=1e6,
        metavar="SECONDS",
        help="Time budget per framework for extra trials of contended or noisy cases. "
        "Default: 8, or 0.9 per configuration if that is more.",
    ),
]


def bench(
    loss: AnyLoss = None, framework: Framework = None, implementation: Implementation = None,
    dtype: Dtype = None, reduction: Reduction = None, device: Device = None, shape: Shape = None,
    mode: Mode = None, labels: Labels = None,
    preset: Preset = "default", sample: Sample = 0, extra_time: ExtraTime = None,
    alpha: Alpha = None, gamma: Gamma = None, gamma_pos: GammaPos = None,
    gamma_neg: GammaNeg = None, clip: Clip = None, detach_focus: DetachFocus = None,
    features: Features = None, beta: Beta = None, smooth: Smooth = None,
    data: Data = None, impl: Impl = None, impl_arg: ImplArg = None,
    threads: Threads = None, seed: Seed = 0, python: Python = None,
    time_limit: TimeLimit = Options.timeout,
    out: Out = DEFAULT_OUTPUT_DIRECTORY, resume: Resume = False,
) -> None:  # fmt: skip
    """Time forward and backward, measure memory, and check each timed result.

    Writes bench.json, report.html and report.md. A LIST is comma-separated, and its flag may be
    repeated; it overrides that axis of the preset. On two cores, quick takes under a minute,
    default several minutes and full up to an hour. For one configuration:
    lossbench bench --loss focal --shape 64x5000 --dtype float32 --reduction mean
    """
    flags = dict(locals())
    from ..timing.run import run_benchmarks

    run_measurement(run_benchmarks, "timing", flags)
