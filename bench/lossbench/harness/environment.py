"""Describe a run's environment, without host names, user names or local paths."""

import hashlib
import os
import platform
import shlex
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import psutil

from ..errors import UsageError
from ..results.environment import Environment, WorkerInfo, get_worker_name
from ..spec.interpreters import get_interpreter_variable
from ..spec.options import Options
from ..version import get_source_version
from ..worker import probes
from . import workers

PADDLE_VERSION_NOTE = "Paddle has no build for Python 3.14 or newer"


def count_usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return (
        min(physical, len(os.sched_getaffinity(0)))
        if hasattr(os, "sched_getaffinity")
        else physical
    )


def _describe_processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    properties = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
    }
    vector_extension = [
        flag for flag in ("avx512f", "avx2") if flag in properties.get("flags", "").split()
    ][:1]
    return ", ".join([properties.get("model name") or platform.machine(), *vector_extension])


def _probe_workers(options: Options) -> dict[str, WorkerInfo]:
    """Start each selected interpreter once. One that the user configured must be able to run."""
    jobs = [
        workers.Job(framework, probes.describe_worker, [None], interpreter=index)
        for framework in options.selected_frameworks
        for index in range(len(options.get_interpreters(framework)))
    ]
    infos = {get_worker_name(job.framework, job.interpreter): WorkerInfo() for job in jobs}
    for job, _, response in workers.run_jobs(jobs, options, max_workers=len(jobs)):
        framework = job.framework
        if isinstance(response, workers.WorkerFailure):
            variable = get_interpreter_variable(framework)
            if framework in options.pythons or os.environ.get(variable):
                source = f"--python {framework}" if framework in options.pythons else variable
                python = options.get_interpreters(framework)[job.interpreter]
                explanation = _explain_startup_failure(framework, python, response)
                raise UsageError(f"{source}={python} cannot run {framework}: {explanation}")
            is_missing = framework in response.missing_modules
            response = WorkerInfo(
                reason=f"{framework} is not installed" if is_missing else response.reason
            )
        infos[get_worker_name(framework, job.interpreter)] = response
    if all(info.reason for info in infos.values()):
        raise UsageError("\n".join(["nothing can run.", *_list_install_hints(infos)]))
    return infos


def _explain_startup_failure(framework: str, python: str, failure: workers.WorkerFailure) -> str:
    if not failure.missing_modules:
        return f"{failure.reason}. A worker requires Python 3.12 or newer"
    distributions = {"paddle": "paddlepaddle"} | workers.WORKER_REQUIREMENTS
    packages = " ".join(distributions.get(name, name) for name in failure.missing_modules)
    executable = shlex.quote(python)
    return (
        f"missing modules: {', '.join(failure.missing_modules)}. Run `{executable} -m pip install "
        f"{packages}` or `uv pip install --python {executable} {packages}`."
        + (f" {PADDLE_VERSION_NOTE}." if "paddle" in failure.missing_modules else "")
    )


def _list_install_hints(infos: Mapping[str, WorkerInfo]) -> list[str]:
    """Return a line for each framework that cannot run, with the reason and how to add it."""
    hints = []
    for name, info in infos.items():
        if info.reason is None:
            continue
        selection = f"--python {name}=PATH or {get_interpreter_variable(name)}"
        if name == "paddle":
            hint = (
                f"{PADDLE_VERSION_NOTE}. To add it, run `make setup-paddle` in a checkout, or "
                f"select an environment that has paddlepaddle with {selection}"
            )
        else:
            hint = f"Run `pip install {name}`, or select an environment with {selection}"
        hints.append(f"Skipping {name}: {info.reason}. {hint}.")
    return hints


def warn_about_unavailable_frameworks(environment: Environment) -> None:
    for hint in _list_install_hints(environment.workers):
        print(hint, file=sys.stderr)


def describe_environment(
    options: Options, settings: dict[str, str], known_workers: dict[str, WorkerInfo] | None = None
) -> Environment:
    """Describe the machine, and probe each selected framework unless `known_workers` is given."""
    settings = {"seed": str(options.seed), **settings}
    if options.data:
        with options.data.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        settings["data"] = f"{options.data.name} (sha256 {digest[:12]})"
    if options.impl_arguments:
        settings["impl arguments"] = repr(options.impl_arguments)
    machine = {
        "processor": _describe_processor(),
        "cores": str(count_usable_cores()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
    }
    machine |= {
        name: os.environ[name]
        for name in ("NUMBA_CPU_NAME", "ATEN_CPU_CAPABILITY")
        if name in os.environ
    }
    return Environment(
        lossbench=get_source_version(),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=options.command_line,
        machine=machine,
        settings=settings,
        workers=known_workers or _probe_workers(options),
    )
