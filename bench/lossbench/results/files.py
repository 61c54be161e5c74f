"""Result files: one JSON file per command, in a run's directory."""

import gzip
import json
import operator
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from ..errors import UsageError, sanitize_text
from .environment import Environment
from .migrations import MIGRATIONS
from .parity import AccuracyRecord, AgreementRecord, ArgumentsRecord
from .records import Record
from .timing import TimingRecord
from .training import EnsembleRecord, TrainingRecord
from .user import AnalysisRecord, ComparisonRecord, PortRecord, StatementRecord

FORMAT_VERSION = 3
CHECKPOINT_DIRECTORY = ".unfinished"  # holds a command's results until it completes
SUFFIXES = (".json", ".json.gz")  # if both exist, the first is read
RECORD_TYPES: dict[str, tuple[type[Record], ...]] = {
    "parity": (
        AccuracyRecord,
        ArgumentsRecord,
        AgreementRecord,
        AnalysisRecord,
        ComparisonRecord,
        PortRecord,
        StatementRecord,
    ),
    "bench": (TimingRecord,),
    "train": (TrainingRecord, EnsembleRecord),
    "port": (ComparisonRecord, PortRecord, StatementRecord),
}


@dataclass(frozen=True)
class Results[R: Record]:
    format: int
    environment: Environment
    records: list[R]


@dataclass(frozen=True)
class Run:
    name: str
    files: dict[str, Results[Any]]  # by command
    interrupted: tuple[str, ...] = ()  # commands with a newer, unfinished run

    def get_records(self, command: str) -> list[Any]:
        return self.files[command].records if command in self.files else []


@cache
def _get_type_adapter(command: str) -> TypeAdapter[Results[Any]]:
    record_union = reduce(operator.or_, RECORD_TYPES[command])
    return TypeAdapter(Results[Annotated[record_union, Field(discriminator="check")]])  # type: ignore[valid-type]


def write_atomically(contents: Mapping[Path, str | bytes]) -> None:
    """Replace all files in `contents` or, if any cannot be written, none."""
    temporary_paths = {path: path.with_name(f".{path.name}.draft") for path in contents}
    try:
        for path, temporary_path in temporary_paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                file.write(text.encode() if isinstance(text := contents[path], str) else text)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        for temporary_path in filter(Path.exists, temporary_paths.values()):
            temporary_path.unlink()


def _sanitize_strings(content: Any) -> Any:
    if isinstance(content, dict):
        return {_sanitize_strings(key): _sanitize_strings(value) for key, value in content.items()}
    if isinstance(content, (list, tuple)):
        return [_sanitize_strings(item) for item in content]
    return (
        sanitize_text(content)
        if isinstance(content, str) and not content.isprintable()
        else content
    )


def write_results(
    directory: Path, command: str, environment: Environment, records: Sequence[Record]
) -> None:
    results = Results(FORMAT_VERSION, environment, list(records))
    content = _sanitize_strings(_get_type_adapter(command).dump_python(results, exclude_none=True))
    text = to_json(content, inf_nan_mode="strings").decode()  # strict JSON has no Infinity or NaN
    text = text.replace('{"loss":', '\n{"loss":')  # one record per line, for diff and grep
    write_atomically({directory / f"{command}.json": text + "\n"})


def get_checkpoint_path(directory: Path, command: str) -> Path:
    return directory / CHECKPOINT_DIRECTORY / f"{command}.json"


def _get_command_name(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def read_json_bytes(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def read_results(path: Path) -> Results[Any]:
    try:
        content = json.loads(read_json_bytes(path))
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {version}, but this lossbench reads formats up to "
            f"{FORMAT_VERSION}; upgrade it"
        )
    try:
        while version in range(1, FORMAT_VERSION):
            content = MIGRATIONS[content["format"]](_get_command_name(path), content)
            version = content["format"]
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is damaged: it is not as format {version} was written ({error!r})"
        ) from error
    try:
        return _get_type_adapter(_get_command_name(path)).validate_python(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the top level"
        raise UsageError(f"{path} is damaged at {location}: {first_error['msg']}") from error


def find_result_files(location: Path) -> dict[str, Path]:
    """Return the result files by command, where `location` is a run's directory or one file."""
    if location.is_file() and _get_command_name(location) in RECORD_TYPES:
        return {_get_command_name(location): location}
    paths = [
        location / f"{command}{suffix}" for command in RECORD_TYPES for suffix in SUFFIXES[::-1]
    ]
    return {_get_command_name(path): path for path in paths if path.is_file()}


def read_run(location: Path) -> Run:
    """Read the run at `location`: a run's directory, or one result file in it."""
    files = {command: read_results(path) for command, path in find_result_files(location).items()}
    is_file = location.is_file() and bool(files)
    directory, commands = (location.parent, [*files]) if is_file else (location, [*RECORD_TYPES])
    interrupted = tuple(name for name in commands if get_checkpoint_path(directory, name).is_file())
    if interrupted and not files:
        raise UsageError(
            f"{location} has no finished run: {interrupted[0]} was interrupted or is running"
        )
    if not files:
        raise UsageError(f"{location} is not a run: it has no result file, such as bench.json")
    return Run(sanitize_text(directory.resolve().name), files, interrupted)
