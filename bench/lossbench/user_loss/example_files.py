"""Read the arguments of a call from an .npz, .pt or .safetensors file."""

import re
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..spec import archives
from .examples import Example

_POSITION = re.compile(r"(?:arr_)?(\d+)")  # as `numpy.savez` names its positional arguments
_USAGE = "numpy.savez(FILE, logits, labels) or torch.save({'logits': x, 'labels': y}, FILE)"


def _read_entries(archive: archives.Archive) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key in archive.headers:
        name, _, kind = key.partition(" (")  # the marks of worker/torch_file.py
        value = archive.read(key)
        if kind == "None)":
            entries[name] = None
        else:
            entries[name] = value.tolist() if kind or value.dtype.kind == "U" else value
    return entries


def load_example(path: Path, torch_python: str) -> Example:
    try:
        if path.suffix.lower() == ".safetensors":
            entries = _read_entries(archives.open_safetensors(path))
        elif path.suffix.lower() in archives.TORCH_SUFFIXES:
            path.stat()
            with tempfile.TemporaryDirectory(prefix="lossbench-") as directory:
                converted = Path(directory, "example.npz")
                archives.convert_torch_to_npz(path, converted, torch_python, as_call=True)
                entries = _read_entries(archives.open_npz(converted))
        else:
            entries = _read_entries(archives.open_npz(path))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(
            f"cannot read --example {path}: {reason}. Write it with {_USAGE}"
        ) from error
    if not entries:
        raise UsageError(f"--example {path} contains no arrays. Write it with {_USAGE}")
    positions = {int(match[1]): key for key in entries if (match := _POSITION.fullmatch(key))}
    return Example([entries.pop(positions[index]) for index in sorted(positions)], entries)
