"""A run's environment, and the differences between two environments."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """The interpreter that runs one framework."""

    version: str | None = None
    commit: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    devices: dict[str, str] = field(default_factory=dict)
    bandwidth: dict[str, float] = field(default_factory=dict)  # bytes per second, by device
    reason: str | None = None  # why it cannot run


@dataclass(frozen=True, kw_only=True)
class Environment:
    lossbench: str
    created: str
    command: str
    machine: dict[str, str]
    settings: dict[str, str]  # settings that affect results and are not axes of a case
    workers: dict[str, WorkerInfo]


def get_worker_name(framework: str, interpreter: int) -> str:
    """Return the key in `Environment.workers` for a framework's zero-based `interpreter` index."""
    return f"{framework} ({interpreter + 1})" if interpreter else framework


def flatten_environment(environment: Environment) -> dict[str, str]:
    """Return the properties that determine whether two runs are comparable, by name."""
    properties = {"lossbench": environment.lossbench, **environment.machine}
    for name, worker in environment.workers.items():
        properties[name] = worker.reason or f"{worker.version} ({(worker.commit or '')[:8]})"
        properties |= {
            f"{name}: {key}": text for key, text in (worker.packages | worker.devices).items()
        }
    return properties


def diff_properties(a: dict[str, str], b: dict[str, str]) -> list[tuple[str, str, str]]:
    names = dict.fromkeys([*a, *b])
    return [
        (name, a.get(name, "–"), b.get(name, "–")) for name in names if a.get(name) != b.get(name)
    ]
