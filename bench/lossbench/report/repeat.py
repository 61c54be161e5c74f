"""How to install the library, and a script that repeats the runs on another machine."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..results.environment import WorkerInfo
from ..results.files import Run
from ..results.records import Record
from ..spec.catalog import ALL_LOSSES
from .document import ENVIRONMENT, INSTALLATION, REPEAT, Block, Code, Section, Text
from .formatting import get_base_framework, get_default_threads
from .scope import list_used_frameworks

DISTRIBUTIONS = {"paddle": "paddlepaddle"}  # where it differs from the framework's name
PINNED_PACKAGES = ("numpy", "numba", "torchvision")  # these affect the results too
CHECK_VERSION = (
    'check_version() { [ "$("$1" --version)" = "$2" ] || '
    '{ echo "this run needs lossbench $2" >&2; exit 1; }; }'
)


class VirtualEnvironment(NamedTuple):
    """What one worker had installed."""

    python: str  # the command, such as python3.13
    requirements: tuple[str, ...]


def build_installation_section(records: Sequence[Record]) -> Section | None:
    records = [r for r in records if r.implementation.is_library and r.loss in ALL_LOSSES]
    if not records:
        return None
    loss = ALL_LOSSES["focal" if any(r.loss == "focal" for r in records) else records[0].loss]
    imports = [
        f"from sigmoid_losses.{framework} import {loss.functions[framework]}"
        for framework in dict.fromkeys(map(get_base_framework, records))
    ]
    blocks: list[Block] = [
        Text("It is part of lossbench. Install it from a checkout into your environment:"),
        Code("pip install path/to/lossbench", language="sh"),
        Text("Then change one import. docs/losses.md in the checkout lists every loss."),
        *map(Code, imports),
    ]
    return Section(INSTALLATION, blocks)


def _describe_worker(framework: str, worker: WorkerInfo, lossbench: str) -> VirtualEnvironment:
    distribution = DISTRIBUTIONS.get(framework, framework)
    if framework == "paddle" and worker.devices:
        distribution += "-gpu"
    pinned = (*PINNED_PACKAGES, "triton") if worker.devices else PINNED_PACKAGES
    versions = {"lossbench": lossbench, distribution: str(worker.version)}
    versions |= {name: version for name, version in worker.packages.items() if name in pinned}
    # PyPI has no local versions such as 2.13.0+cpu.
    requirements = [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]
    minor_version = ".".join(worker.packages.get("python", "3").split(".")[:2])
    return VirtualEnvironment(f"python{minor_version}", tuple(requirements))


def _generate_script(runs: Sequence[Run]) -> Iterator[str]:
    """Yield the lines of a shell script that installs each worker's versions and runs each command.

    Each worker gets its own virtual environment, because the frameworks may need different Python
    versions. The script is a subshell, so that a failed step does not close the user's terminal.
    """
    directories: dict[VirtualEnvironment, str] = {}
    version_checks: dict[str, None] = {}
    commands: list[str] = []
    executable = "lossbench"
    for run in runs:
        for command, file in run.files.items():
            environment, frameworks = file.environment, list_used_frameworks(run, command)
            interpreters = []
            for name, worker in environment.workers.items():
                if (framework := name.split()[0]) in frameworks and worker.version:
                    key = _describe_worker(framework, worker, environment.lossbench)
                    directories.setdefault(key, f".venv-repeat/{framework}-{len(directories) + 1}")
                    interpreters.append((framework, directories[key]))
            if interpreters:
                executable = f"{interpreters[0][1]}/bin/lossbench"
            version_checks[shlex.join(["check_version", executable, environment.lossbench])] = None

            arguments = shlex.split(environment.command)[1:]
            if not any(argument.partition("=")[0] == "--threads" for argument in arguments):
                arguments += ["--threads", str(get_default_threads(file.records))]
            for framework, directory in interpreters:
                arguments += ["--python", f"{framework}={directory}/bin/python"]
            if len(runs) > 1:
                arguments += ["--out", f"runs/{run.name}"]
            commands.append(shlex.join([executable, *arguments]))

    yield from ("(", "set -e")
    for (python, requirements), directory in directories.items():
        yield shlex.join([python, "-m", "venv", directory])
        yield shlex.join([f"{directory}/bin/pip", "install", ".[suite]", *requirements])
    yield from (CHECK_VERSION, *version_checks)
    yield "set +e"  # Exit status 1 is a result, so the remaining commands still run.
    yield from commands
    if len(runs) > 1:
        yield shlex.join([executable, "report", *(f"runs/{run.name}" for run in runs)])
    yield ")"


def build_repeat_section(runs: Sequence[Run]) -> Section:
    files = [file for run in runs for file in run.files.values()]
    records = [record for file in files for record in file.records]
    workers = [worker for file in files for worker in file.environment.workers.values()]
    notes = {
        "The report is written to reports/latest/report.html.": True,
        "The part of lossbench's version after + is a digest of its source.": True,
        "First copy the files that the commands name into the checkout.": any(
            record.implementation.is_user_defined or record.family == "data" for record in records
        ),
        "docs/gpu.md says where the GPU builds come from.": any(w.devices for w in workers),
    }
    blocks: list[Block] = [
        Text(
            "Run this in a checkout of lossbench, with a C++ compiler installed. It pins the "
            "versions of lossbench, Python and the frameworks, and the thread count."
        ),
        Code("\n".join(_generate_script(runs)), language="sh"),
        Text(" ".join(note for note, applies in notes.items() if applies), links=[ENVIRONMENT]),
    ]
    return Section(REPEAT, blocks)
