"""`lossbench parity`."""

from ..spec.options import Options
from . import user_flags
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
from .user_flags import Impl, ImplArg, Strict, Takes


def parity(
    loss: AnyLoss = None, framework: Framework = None, implementation: Implementation = None,
    dtype: Dtype = None, reduction: Reduction = None, device: Device = None, shape: Shape = None,
    preset: Preset = "default", alpha: Alpha = None, gamma: Gamma = None,
    gamma_pos: GammaPos = None, gamma_neg: GammaNeg = None, clip: Clip = None,
    detach_focus: DetachFocus = None, mode: Mode = None, labels: Labels = None,
    features: Features = None, beta: Beta = None, smooth: Smooth = None,
    data: Data = None, impl: Impl = None, impl_arg: ImplArg = None,
    takes: Takes = None, strict: Strict = False,
    threads: Threads = None, seed: Seed = 0, python: Python = None,
    time_limit: TimeLimit = Options.timeout, out: Out = DEFAULT_OUTPUT_DIRECTORY,
    resume: Resume = False,
) -> None:  # fmt: skip
    """Check values and gradients against the reference, and Paddle against Torch.

    Writes parity.json, report.html and report.md. A LIST has commas, and its flag may repeat.
    For your own loss: lossbench parity --impl losses.py:FocalLoss
    """
    flags = dict(locals())
    from ..parity.run import run_parity

    kind = user_flags.parse_label_kind(takes)
    run_measurement(lambda options: run_parity(options, kind), "parity", flags)
