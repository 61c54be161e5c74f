"""Validate command-line values, accepting common spellings, and convert them to `Options`."""

import difflib
import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..harness.environment import count_usable_cores
from ..spec import catalog, data
from ..spec.cases import LABEL_FORMS, MODES
from ..spec.catalog import ALL_LOSSES, ALL_PARAMETER_NAMES, HEAD_LOSSES, LOSSES, SIGLIP
from ..spec.implementations import BUILT_IN
from ..spec.interpreters import get_default_interpreter, resolve_interpreter
from ..spec.options import Options
from ..spec.parameters import Parameters
from ..timing.presets import PRESETS
from ..training.model import HEADS
from ..user_loss.adapters import USER_FRAMEWORKS
from . import user_flags

MAX_ELEMENTS = 2**40
MAX_FEATURE_COUNT = 2**14

ALIASES = {
    "pytorch": "torch", "paddlepaddle": "paddle", "gpu": "cuda",
    "fp16": "float16", "half": "float16", "bf16": "bfloat16",
    "fp32": "float32", "float": "float32", "fp64": "float64", "double": "float64",
    "bcewithlogits": "bce", "multilabelsoftmargin": "soft-margin", "sigmoidfocal": "focal",
}  # fmt: skip


def _normalize_choice(token: str) -> str:
    return re.sub(r"[\s_-]", "", token.lower())


def _split_lists(values: Sequence[str] | None) -> list[str]:
    return [token.strip() for value in values or () for token in value.split(",") if token.strip()]


def parse_choice(flag: str, token: str, valid_names: Collection[str]) -> str:
    names = {_normalize_choice(name): name for name in valid_names}
    names |= {spelling: name for spelling, name in ALIASES.items() if name in valid_names}
    if _normalize_choice(token) in names:
        return names[_normalize_choice(token)]
    close_matches = difflib.get_close_matches(token.lower(), valid_names, 1)
    hint = f" (did you mean {close_matches[0]}?)" if close_matches else ""
    raise UsageError(
        f"{flag} {token!r} is not known{hint}; expected one of {', '.join(valid_names)}"
    )


def parse_choices(
    flag: str, values: Sequence[str] | None, valid_names: Collection[str]
) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(parse_choice(flag, token, valid_names) for token in _split_lists(values))
    )


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[x×*]\s*", text.lower())
    if len(sizes) < 2 or not all(
        re.fullmatch(r"0*[1-9][0-9_]{0,15}(?<!_)", size) for size in sizes
    ):
        raise UsageError(
            f"--shape {text!r} is not a shape; expected rows x classes, such as 32x152"
        )
    result = tuple(int(size.replace("_", "")) for size in sizes)
    if math.prod(result) > MAX_ELEMENTS:
        raise UsageError(
            f"--shape {text} needs over {math.prod(result) * 4 / 1e9:,.0f} GB for its logits alone"
        )
    return result


def _parse_devices(values: Sequence[str] | None) -> tuple[tuple[str, ...], int | None]:
    """Return the device types, and the N of any cuda:N."""
    names, gpus = [], set()
    for token in _split_lists(values):
        numbered = re.fullmatch(r"(.*?)\s*:\s*([0-9]{1,4})", token)
        names.append(parse_choice("--device", numbered[1] if numbered else token, catalog.DEVICES))
        if numbered and names[-1] != "cpu":
            gpus.add(int(numbered[2]))
    if len(gpus) > 1:
        raise UsageError("--device names several GPUs; a run uses one, so start one run per GPU")
    return tuple(dict.fromkeys(names)), min(gpus, default=None)


def _parse_interpreters(values: Sequence[str] | None) -> dict[str, tuple[str, ...]]:
    pythons: dict[str, tuple[str, ...]] = {}
    for name, text in user_flags.parse_key_values(
        "--python", values, "paddle=.venv-paddle/bin/python"
    ):
        interpreter = resolve_interpreter(text, f"--python {name}")
        framework = parse_choice("--python", name, USER_FRAMEWORKS)
        pythons[framework] = (*pythons.get(framework, ()), interpreter)
    return pythons


def _check_parameters(values: Parameters, losses: Sequence[str]) -> None:
    """Raise `UsageError` unless every selected loss accepts the parameter `values`."""
    declared = [
        (name, parameter) for name, loss in ALL_LOSSES.items() for parameter in loss.parameters
    ]
    for loss, parameter in declared:
        if loss in (losses or ALL_LOSSES) and not parameter.accepts(
            value := values.get(parameter.name, parameter.default)
        ):
            valid_range = (
                f"{parameter.low:g} to {parameter.high:g}"
                if parameter.high < math.inf
                else f"a finite number that is at least {parameter.low:g}"
            )
            hints = "".join(
                f", or {other.disabled_value:g} with --loss {name} to disable it"
                for name, other in declared
                if other.name == parameter.name and other.disabled_value is not None
            )
            raise UsageError(f"{parameter.symbol} is {value:g}; expected {valid_range}{hints}")


def _parse_feature_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text) or not 1 <= int(text) <= MAX_FEATURE_COUNT:
        raise UsageError(
            f"--features is {text!r}; expected an integer from 1 to {MAX_FEATURE_COUNT}"
        )
    return int(text)


def _check_loss_selection(
    flags: Mapping[str, Any], losses: Sequence[str], shapes: Sequence[tuple[int, ...]]
) -> None:
    """Raise `UsageError` if a flag does not apply to a selected segmentation loss or head."""
    has_features = bool(_split_lists(flags.get("features")))
    selections = [f"--loss {name}" for name in losses if name not in LOSSES]
    if selections and "features" not in flags:
        raise UsageError(f"{selections[0]} is not elementwise, so only parity and bench take it")
    selections += ["--features"] * has_features
    for flag in ("impl", "sample"):
        if selections and flags.get(flag):
            raise UsageError(f"--{flag} takes elementwise losses on logits; omit {selections[0]}")
    if flags.get("data") and (has_features or SIGLIP.name in losses):
        raise UsageError("--data holds logits, but a linear head or siglip computes its own")
    if has_features and (others := [name for name in losses if name not in HEAD_LOSSES]):
        raise UsageError(
            f"--features does not apply to {others[0]}; expected one of {', '.join(HEAD_LOSSES)}"
        )
    if SIGLIP.name in losses and any(shape != shape[:1] * 2 for shape in shapes):
        raise UsageError("--loss siglip needs a square --shape of images x texts, such as 512x512")


def format_command_line(arguments: Sequence[str]) -> str:
    """Return the command to record, without --resume and the flags that contain local paths."""
    kept, skip = [], False
    for token in arguments:
        if not skip and token.partition("=")[0] not in ("--out", "--python", "--resume"):
            kept.append(token)
        skip = not skip and token in ("--out", "--python")
    return shlex.join(["lossbench", *kept])


def parse_options(flags: Mapping[str, Any], command_line: str) -> Options:
    """Build `Options` from `flags`, a command function's arguments by name."""
    losses = parse_choices("--loss", flags.get("loss"), ALL_LOSSES)
    pairs = user_flags.parse_key_values("--impl-arg", flags.get("impl_arg"), "gamma=1.5")
    arguments = {key: user_flags.parse_literal(text) for key, text in pairs}
    if arguments and not flags.get("impl"):
        raise UsageError("--impl-arg requires --impl")
    flag_parameters = {
        name: flags[name] for name in ALL_PARAMETER_NAMES if flags.get(name) is not None
    }
    parameters = user_flags.merge_parameters(flag_parameters, arguments)
    _check_parameters(parameters, losses)
    shapes = tuple(dict.fromkeys(map(parse_shape, _split_lists(flags.get("shape")))))
    feature_counts = tuple(
        dict.fromkeys(map(_parse_feature_count, _split_lists(flags.get("features"))))
    )
    _check_loss_selection(flags, losses, shapes)
    pythons = _parse_interpreters(flags.get("python"))
    path = flags.get("data") and Path(flags["data"]).expanduser()
    if path:
        if shapes:
            raise UsageError("--data fixes the shape, so omit --shape")
        torch_python = (pythons.get("torch") or [get_default_interpreter("torch")])[0]
        has_user_loss = bool(flags.get("impl") or flags.get("old"))
        path = data.prepare_data_file(path, torch_python, uses_weights=not has_user_loss)
    built_in = parse_choices("--implementation", flags.get("implementation"), BUILT_IN)
    passthrough_names = ("seed", "strict", "resume", "sample", "steps", "extra_time")
    devices, gpu = _parse_devices(flags.get("device"))
    return Options(
        output_directory=Path(flags["out"]).expanduser(),
        command_line=command_line,
        preset=parse_choice("--preset", flags.get("preset", "default"), PRESETS),
        losses=losses,
        frameworks=parse_choices(
            "--framework",
            flags.get("framework"),
            USER_FRAMEWORKS if flags.get("impl") else catalog.FRAMEWORKS,
        ),
        implementations=tuple(BUILT_IN[name] for name in built_in),
        dtypes=parse_choices("--dtype", flags.get("dtype"), catalog.DTYPES),
        reductions=parse_choices("--reduction", flags.get("reduction"), catalog.REDUCTIONS),
        devices=devices,
        gpu=gpu,
        modes=parse_choices("--mode", flags.get("mode"), MODES),
        label_forms=parse_choices("--labels", flags.get("labels"), LABEL_FORMS),
        shapes=shapes,
        feature_counts=feature_counts,
        parameters=parameters,
        threads=flags.get("threads") or count_usable_cores(),
        data=path or None,
        impls=user_flags.parse_impls(flags.get("impl"), losses),
        impl_arguments=arguments,
        pythons=pythons,
        timeout=flags.get("time_limit", Options.timeout),
        head=parse_choice("--head", flags.get("head", "prior"), HEADS),
        **{name: flags[name] for name in passthrough_names if name in flags},
    )
