"""`lossbench train`."""

from typing import Annotated

from typer import Option

from ..spec.options import Options
from .flags import (
    DEFAULT_OUTPUT_DIRECTORY,
    Alpha,
    Clip,
    DetachFocus,
    Device,
    Dtype,
    Framework,
    Gamma,
    GammaNeg,
    GammaPos,
    Implementation,
    Loss,
    Out,
    Python,
    Seed,
    Threads,
    TimeLimit,
)
from .measure import run_measurement
from .user_flags import Impl, ImplArg

Steps = Annotated[int, Option(min=1, max=100_000, help="Optimizer steps for each model.")]
Head = Annotated[
    str, Option(metavar="NAME", help="The head's initialization: prior, zero or confident.")
]


def train(
    loss: Loss = None, framework: Framework = None, implementation: Implementation = None,
    dtype: Dtype = None, device: Device = None, alpha: Alpha = None, gamma: Gamma = None,
    gamma_pos: GammaPos = None, gamma_neg: GammaNeg = None, clip: Clip = None,
    detach_focus: DetachFocus = None,
    steps: Steps = Options.steps, head: Head = Options.head,
    impl: Impl = None, impl_arg: ImplArg = None,
    threads: Threads = None, seed: Seed = 0, python: Python = None,
    time_limit: TimeLimit = 600.0, out: Out = DEFAULT_OUTPUT_DIRECTORY,
) -> None:  # fmt: skip
    """Train one small model on synthetic bird calls, with each loss in each framework.

    Every run starts from the same weights and sees the same batches, and is compared with a run
    that uses the reference loss. The default is stock and fused, in float64 (float32 with --impl).
    Writes train.json, report.html and report.md.
    """
    flags = dict(locals())
    from ..training.run import run_training

    run_measurement(run_training, "training", flags)
