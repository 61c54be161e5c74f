"""Report a worker's framework version, packages and devices."""

import contextlib
import platform
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from ..results.environment import WorkerInfo
from .runner import Runner


def describe_worker(runner: Runner, items: Sequence[None], send: Callable[[Any], None]) -> None:
    adapter, packages = runner.adapter, {"python": platform.python_version()}
    extras = ("torchvision",) if adapter.NAME == "torch" else ()
    for name in ("numpy", "numba", "triton", "pytest-benchmark", *extras):
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    devices = adapter.list_devices()
    send(
        WorkerInfo(
            version=adapter.VERSION, commit=adapter.COMMIT, packages=packages, devices=devices
        )
    )
