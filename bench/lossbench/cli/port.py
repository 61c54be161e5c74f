"""`lossbench port`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import UsageError
from ..results.user import Verdict
from ..spec.options import Options
from ..user_loss.loading import parse_loss_spec
from . import user_flags
from .flags import (
    DEFAULT_OUTPUT_DIRECTORY,
    Data,
    Device,
    Out,
    Python,
    Seed,
    Shape,
    StringList,
    Threads,
    TimeLimit,
)
from .measure import run_measurement
from .user_flags import Takes

LossSpec = Annotated[str, Argument(help="FILE.py:NAME or module:NAME. The file is run.")]
Arg = Annotated[StringList, Option(metavar="KEY=VALUE", help="An argument of both; may repeat.")]
OldArg = Annotated[StringList, Option(metavar="KEY=VALUE", help="An argument of OLD alone.")]
NewArg = Annotated[StringList, Option(metavar="KEY=VALUE", help="An argument of NEW alone.")]
ExampleFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="The arguments of one call, by name or in order: an .npz, .pt or .safetensors file. "
        "Default: the call is inferred.",
    ),
]
Allow = Annotated[
    StringList,
    Option(metavar="KIND", help="Accept a kind of cause, such as gradient-at-zero; may repeat."),
]
Rtol = Annotated[float, Option(help="A relative tolerance, used where it is above the default.")]


def _run_comparison(options: Options, flags: Mapping[str, Any]) -> bool | None:
    from ..port import PortRequest, run_port
    from ..user_loss.equivalence import parse_cause_kinds
    from ..user_loss.example_files import load_example

    example = None
    if flags["example"]:
        example = load_example(flags["example"].expanduser(), options.get_interpreters("torch")[0])
    request = PortRequest(
        parse_loss_spec(flags["old"]),
        parse_loss_spec(flags["new"]),
        user_flags.parse_arguments("--old-arg", flags["old_arg"]),
        user_flags.parse_arguments("--new-arg", flags["new_arg"]),
        user_flags.parse_label_kind(flags["takes"]),
        example,
        parse_cause_kinds(flags["allow"] or ()),
        flags["rtol"],
    )
    shared_arguments = user_flags.parse_arguments("--arg", flags["arg"])
    verdict = run_port(replace(options, impl_arguments=shared_arguments), request)
    return None if verdict is Verdict.INCONCLUSIVE else verdict is Verdict.SAME


def port(
    old: LossSpec, new: LossSpec, example: ExampleFile = None,
    arg: Arg = None, old_arg: OldArg = None, new_arg: NewArg = None,
    allow: Allow = None, rtol: Rtol = 0.0,
    takes: Takes = None, shape: Shape = None, data: Data = None, device: Device = None,
    threads: Threads = None, seed: Seed = 0, python: Python = None,
    time_limit: TimeLimit = Options.timeout, out: Out = DEFAULT_OUTPUT_DIRECTORY,
) -> None:  # fmt: skip
    """Compare two losses, and show the lines at which they diverge.

    Each is a function, an instance or a class, in Torch, Paddle, JAX or Keras. The exit status is
    0 if they are the same, 1 if they differ and 2 if the comparison is inconclusive. Writes
    port.json, report.html and report.md. For example:
    lossbench port old/loss.py:FocalLoss new/loss.py:FocalLoss --arg gamma=1.5
    """
    flags = dict(locals())
    for spec in (old, new):
        parse_loss_spec(spec)
    if not 0 <= rtol < 1:
        raise UsageError(f"--rtol is {rtol}; expected a number in [0, 1)")
    if example and (shape or data or takes):
        raise UsageError("--example fixes the call, so leave out --shape, --data and --takes")
    run_measurement(lambda options: _run_comparison(options, flags), "port", flags)
