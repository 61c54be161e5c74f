"""Files of named arrays: .npz, .safetensors and .pt. Their headers are read before their data."""

import subprocess
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, get_numpy_dtype

BFLOAT16_SUFFIX = ":bfloat16"  # ends the name of an .npz array that holds bfloat16 as float32
TORCH_SUFFIXES = (".pt", ".pth")
_SAFETENSORS_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint"}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def kind(self) -> str:
        return "f" if self.dtype.name == "bfloat16" else self.dtype.kind


class Archive(NamedTuple):
    headers: dict[str, Header]
    read: Callable[[str], Array]


def open_npz(path: Path) -> Archive:
    headers, members = {}, {}
    with zipfile.ZipFile(path) as archive:
        for file in archive.namelist():
            if file.endswith(".npy"):
                with archive.open(file) as member:
                    is_version_1 = np.lib.format.read_magic(member) == (1, 0)
                    formats = np.lib.format
                    parse = (
                        formats.read_array_header_1_0
                        if is_version_1
                        else formats.read_array_header_2_0
                    )
                    shape, _, dtype = parse(member)
                name, suffixed, _ = file.removesuffix(".npy").partition(BFLOAT16_SUFFIX)
                headers[name] = Header(shape, get_numpy_dtype("bfloat16") if suffixed else dtype)
                members[name] = file

    def read_array(name: str) -> Array:
        with np.load(path, allow_pickle=False) as arrays:
            return np.asarray(arrays[members[name]], headers[name].dtype)

    return Archive(headers, read_array)


def open_safetensors(path: Path) -> Archive:
    from safetensors import SafetensorError, safe_open  # optional in a worker

    def parse_dtype(code: str) -> Any:
        prefix = code.rstrip("0123456789")
        if prefix not in _SAFETENSORS_KINDS:
            return np.dtype(bool if code == "BOOL" else "V1")
        return get_numpy_dtype(_SAFETENSORS_KINDS[prefix] + code.removeprefix(prefix))

    try:
        file: Any = safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(error) from error
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    headers = {
        n: Header(tuple(s.get_shape()), parse_dtype(s.get_dtype())) for n, s in slices.items()
    }
    return Archive(headers, file.get_tensor)


def convert_torch_to_npz(path: Path, destination: Path, python: str, as_call: bool = False) -> None:
    script = Path(__file__).parents[1] / "worker" / "torch_file.py"
    command = [python, "-P", str(script), str(path), str(destination), BFLOAT16_SUFFIX]
    command.append("call" if as_call else "batch")
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise ValueError(process.stderr.strip().rpartition("\n")[2])


def save_npz(destination: Path, arrays: Mapping[str, Array]) -> None:
    suffixed: dict[str, Any] = {}
    for name, array in arrays.items():
        is_bfloat16 = array.dtype.name == "bfloat16"
        suffixed[name + BFLOAT16_SUFFIX * is_bfloat16] = (
            array.astype("float32") if is_bfloat16 else array
        )
    np.savez(destination, **suffixed)
