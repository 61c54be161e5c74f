"""Index and sparse labels. The reference always receives the equivalent dense labels."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ..errors import UnavailableError
from .arrays import Array, Shape
from .cases import SINGLE_INDEX_FORMS, SPARSE_FORMS, Case

MAX_POSITIVES = 5  # per generated row
IGNORED_FRACTION = 0.1


class EncodedLabels(NamedTuple):
    indices: Array  # as for `Indices`; for a sparse form, one row of coordinates per axis
    values: Array | None


def is_ignored(labels: Array, ignore_index: float) -> Array:
    return np.asarray(np.isnan(labels) if np.isnan(ignore_index) else labels == ignore_index)


def sample_sparse_labels(rng: Generator, case: Case, shape: Shape) -> Array:
    """Return dense labels that `case.label_form` can represent. Some rows have no positive."""
    if case.label_form == "class-map":
        classes_last = (*shape[:1], *shape[2:], shape[1])
        labels = sample_sparse_labels(rng, case.to_case(label_form="index"), classes_last)
        return np.ascontiguousarray(np.moveaxis(labels, -1, 1))
    slots = (*shape[:-1], 1 if case.label_form == "index" else MAX_POSITIVES)
    is_hard = case.label_form in ("index", "indices") or "float" not in (
        case.label_dtype or "float"
    )
    values = np.ones(slots) if is_hard else rng.uniform(0.1, 1, slots)
    labels = np.zeros(shape)
    classes = rng.integers(shape[-1], size=slots)
    np.put_along_axis(labels, classes, values * (rng.random(slots) < 0.7), -1)
    return labels


def insert_ignored_labels(rng: Generator, case: Case, labels: Array) -> Array:
    """Replace a random subset of `labels` with the ignore index: whole rows for index forms."""
    shape = list(labels.shape)
    if case.label_form not in (None, *SPARSE_FORMS):
        shape[case.class_axis] = 1
    samples = rng.random(shape)
    return np.where(samples < IGNORED_FRACTION, case.ignore_index, labels)


def encode_labels(case: Case, block: Array, tiles: Shape) -> EncodedLabels:
    """Return the dense `block`, repeated `tiles` times, in `case.label_form`."""
    if case.label_form == "class-map":
        block, tiles = np.moveaxis(block, 1, -1), (*tiles[:1], *tiles[2:], tiles[1])
    rows, repeats = np.tile(block, tiles[-1]), (*tiles[:-1], 1)
    stored = rows != 0
    if case.label_form not in SPARSE_FORMS:
        ignored = np.asarray(is_ignored(rows, case.ignore_index).all(-1))
        stored &= ~ignored[..., None]
    counts = stored.sum(-1)
    indices = np.full((*counts.shape, max(counts.max(initial=0), 1)), -1)
    values = np.zeros(indices.shape)
    used = np.arange(indices.shape[-1]) < counts[..., None]
    indices[used], values[used] = np.nonzero(stored)[-1], rows[stored]

    if case.label_form in SPARSE_FORMS:
        indices, values, used = (np.tile(a, repeats) for a in (indices, values, used))
        return EncodedLabels(np.stack([*np.nonzero(used)[:-1], indices[used]]), values[used])
    is_soft, is_single = case.label_form == "soft-indices", case.label_form in SINGLE_INDEX_FORMS
    if (not is_soft and (values[used] != 1).any()) or (is_single and indices.shape[-1] > 1):
        raise UnavailableError(f"these labels do not fit the form {case.label_form!r}")
    if not is_single:  # each row repeats its first class, with a smaller value
        indices = np.concatenate([indices, indices[..., :1]], -1)
        values = np.concatenate([values, values[..., :1] / 2], -1)
    # Both −1 and the class count mean "no class", so alternate between them by row.
    is_odd_row = (np.arange(counts.size) % 2 == 1).reshape(*counts.shape, 1)
    indices = np.where((indices < 0) & is_odd_row, rows.shape[-1], indices)
    if ignored.any():
        indices[ignored] = case.ignore_index
    indices = np.tile(indices, repeats)
    if is_single:
        return EncodedLabels(indices[..., 0].copy(), None)
    return EncodedLabels(indices, np.tile(values, repeats) if is_soft else None)
