"""Load a user's logits, labels and weights from the `--data` file."""

import atexit
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError, sanitize_text
from . import archives
from .archives import Archive
from .arrays import Array, Shape
from .cases import LabelForm
from .catalog import DEFAULT_IGNORE_INDEX
from .data_checks import check_headers, check_labels, check_weights, infer_label_form
from .data_entries import WEIGHT_ROLES, describe_selection, format_entry, select_entries

NPZ_EXAMPLE = "numpy.savez('batch.npz', logits=..., labels=...)"
TORCH_EXAMPLE = "torch.save({'logits': ..., 'labels': ...}, 'batch.pt')"
SAFETENSORS_EXAMPLE = "save_file({'logits': ..., 'labels': ...}, 'batch.safetensors')"


class Batch(NamedTuple):
    logits: Array
    labels: Array  # dense, in the shape of `logits`, even if the file has class indices
    weight: Array | None
    pos_weight: Array | None
    label_form: LabelForm | None

    def get_axes(self, is_user_loss: bool) -> dict[str, Any]:
        """Return the axes of a case on this batch. A user's loss gets no weights or indices."""
        has_weights = self.weight is not None or self.pos_weight is not None
        has_ignored_labels = (self.labels == DEFAULT_IGNORE_INDEX).any()
        return {
            "family": "data",
            "weights": "data" if has_weights and not is_user_loss else None,
            "label_form": None if is_user_loss else self.label_form,
            "ignored": str(DEFAULT_IGNORE_INDEX) if has_ignored_labels else None,
        }


def prepare_data_file(
    path: Path, torch_python: str | None = None, uses_weights: bool = True
) -> Path:
    """Validate a `--data` file, and print which of its entries are used.

    Args:
        path: An .npz, .pt or .safetensors file.
        torch_python: The interpreter that converts a .pt file.
        uses_weights: Whether the command passes the file's weights to the loss.

    Returns:
        A path for `load_batch`: `path` itself, or a temporary .npz copy.
    """
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        npz_path = _make_temporary_path(path)
        with _translate_read_errors(path, SAFETENSORS_EXAMPLE):
            archive = archives.open_safetensors(path)
            archives.save_npz(npz_path, _read_arrays(path, archive, SAFETENSORS_EXAMPLE))
    elif suffix in archives.TORCH_SUFFIXES:
        npz_path = _make_temporary_path(path)
        with _translate_read_errors(path, TORCH_EXAMPLE):
            path.stat()
            archives.convert_torch_to_npz(path, npz_path, torch_python or sys.executable)
            archive = archives.open_npz(npz_path)
            _read_arrays(path, archive, TORCH_EXAMPLE)
    else:
        npz_path = path
        with _translate_read_errors(path, NPZ_EXAMPLE):
            archive = archives.open_npz(path)
    logits = load_batch(npz_path).logits.astype("float64")
    names = select_entries(archive.headers, NPZ_EXAMPLE)
    names = {role: name for role, name in names.items() if uses_weights or role not in WEIGHT_ROLES}
    message = f"{path}: {describe_selection(archive.headers, names)}"
    if 0 <= logits.min() < logits.max() <= 1:
        message += (
            " Every logit is in [0, 1], so these look like probabilities. "
            "The losses expect the input of the sigmoid, log(p / (1 − p))."
        )
    print(sanitize_text(message), file=sys.stderr)
    return npz_path


@lru_cache(maxsize=1)
def load_batch(path: Path) -> Batch:
    """Read and validate the .npz file at `path`."""
    with _translate_read_errors(path, NPZ_EXAMPLE):
        archive = archives.open_npz(path)
        if not archive.headers:
            raise UsageError(f"{path} contains no arrays; if torch.save wrote it, name it .pt")
        arrays = _read_arrays(path, archive, NPZ_EXAMPLE)
    logits, labels = arrays["logits"], np.array(arrays["labels"], "float64", order="C")
    form = infer_label_form(logits.shape, labels.shape)

    def get_weights(role: str) -> Array | None:
        """Return the weights for `role` in float64, with a scalar repeated for each class."""
        if role not in arrays:
            return None
        weights = np.array(arrays[role], "float64", order="C")
        return weights if weights.ndim else np.full(logits.shape[-1], weights)

    native_dtype = logits.dtype.newbyteorder("=") if logits.dtype.itemsize <= 8 else "float64"
    return Batch(
        logits=np.ascontiguousarray(logits, native_dtype),
        labels=_expand_indices(labels, logits.shape) if form else labels.reshape(logits.shape),
        weight=get_weights("weight"),
        pos_weight=get_weights("pos_weight"),
        label_form=form,
    )


def _make_temporary_path(source: Path) -> Path:
    directory = tempfile.mkdtemp(prefix="lossbench-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory) / f"{source.name}.npz"


@contextmanager
def _translate_read_errors(path: Path, example: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"cannot read {path} ({error}); expected what {example} writes") from error


def _read_arrays(path: Path, archive: Archive, example: str) -> dict[str, Array]:
    """Return the validated arrays of `archive`, keyed by role."""
    headers = archive.headers
    try:
        names = select_entries(headers, example)
        check_headers({role: headers[name] for role, name in names.items()})
        arrays = {role: archive.read(name) for role, name in names.items()}
        check_labels(arrays["labels"].astype("float64"), arrays["logits"].shape)
        for role in arrays.keys() & WEIGHT_ROLES:
            check_weights(role, arrays[role].astype("float64"))
    except UsageError as error:
        entries = ", ".join(format_entry(name, header) for name, header in headers.items())
        raise UsageError(f"{path}: {error}. It contains {entries or 'no arrays'}") from None
    return arrays


def _expand_indices(indices: Array, shape: Shape) -> Array:
    """Return dense labels of `shape` for class indices into its last axis."""
    indices, class_count = indices.reshape(*shape[:-1], -1).astype("int64"), shape[-1]
    labels = np.zeros((*shape[:-1], class_count + 1))  # the extra column absorbs "no class"
    np.put_along_axis(labels, np.where(indices < 0, class_count, indices), 1, -1)
    is_ignored_row = (indices == DEFAULT_IGNORE_INDEX).any(-1, keepdims=True)
    return np.where(is_ignored_row, DEFAULT_IGNORE_INDEX, labels[..., :class_count])
