"""The summary and the section on the training runs."""

import math
from collections.abc import Sequence

import numpy as np

from ..results.records import Record, filter_by_type
from ..results.training import DIVERGENCE_TOLERANCE, EnsembleRecord, TrainingRecord
from ..spec.implementations import REFERENCE
from .charts import ChartRenderer, ReferenceLine, Series
from .document import (
    TRAINING,
    Block,
    Cell,
    Chart,
    Charts,
    Facets,
    Heading,
    Items,
    Row,
    SearchIndex,
    Section,
    Table,
    Text,
)
from .formatting import EMPTY_CELL, format_digits, format_implementation, format_platform, group_by

CURVE_POINT_COUNT = 100


def _format_loss(record: Record) -> str:
    return f"{record.loss}{', weighted' if record.weights else ''}, {record.dtype}"


def _format_run(record: Record) -> str:
    return REFERENCE.name if record.implementation == REFERENCE else format_implementation(record)


def _select_finished_runs(records: Sequence[Record]) -> list[TrainingRecord]:
    return [record for record in filter_by_type(TrainingRecord, records) if record.losses]


def _make_divergence_cell(record: TrainingRecord) -> Cell:
    if record.implementation == REFERENCE:
        return EMPTY_CELL
    if not math.isfinite(record.losses[-1]):
        return Cell(f"✗ NaN at step {len(record.losses) - 1}", len(record.losses) - 1, "bad")
    if record.leaves_at is None:
        return Cell("✓ never", math.inf, "good")
    if record.status == "fail":
        return Cell(f"✗ step {record.leaves_at}", record.leaves_at, "bad")
    return Cell(f"≈ step {record.leaves_at}", record.leaves_at, "fair")


def _make_score_cells(record: TrainingRecord | EnsembleRecord) -> list[Cell]:
    """Return the best F1 over all thresholds, on all species and on the scored ones."""
    return [
        Cell(f"{max(scores):.3f}", max(scores)) if scores else EMPTY_CELL
        for scores in (record.f1_all, record.f1_scored)
    ]


def summarize_training(records: Sequence[Record]) -> Section:
    items = []
    runs = [run for run in _select_finished_runs(records) if run.implementation != REFERENCE]
    for name, group in group_by(runs, _format_run).items():
        if divergences := [
            f"{_format_loss(run)} ({_make_divergence_cell(run).text[2:]})"
            for run in group
            if run.leaves_at is not None
        ]:
            items.append(f"{name} diverges from the reference run with {'; '.join(divergences)}.")
        else:
            distance = format_digits(max((d for run in group for d in run.distances), default=0), 1)
            items.append(f"{name} stays within {distance} of the reference run's loss.")
    note = Text("The reference run computes its loss in NumPy.", "muted", [TRAINING])
    return Section("Does a model train the same? (synthetic data)", [Items(items), note])


def _downsample_curve(values: Sequence[float], reducer: np.ufunc) -> tuple[list[int], list[float]]:
    """Return the first step and the reduced value of each bin. `np.add` gives the mean."""
    starts = np.arange(0, len(values), max(1, len(values) // CURVE_POINT_COUNT))
    divisors = np.diff(starts, append=len(values)) if reducer is np.add else 1
    return starts.tolist(), (reducer.reduceat(np.array(values), starts) / divisors).tolist()


def _build_charts(runs: Sequence[TrainingRecord], renderer: ChartRenderer) -> list[Chart]:
    losses, distances, scores = [], [], []
    for run in runs:
        key, label = run.implementation.name, _format_run(run)
        losses.append(Series(key, *_downsample_curve(run.losses, np.add), label))
        scores.append(Series(key, run.thresholds, run.f1_all, label))
        if run.implementation != REFERENCE and run.distances:
            positive = np.maximum(run.distances, 1e-17).tolist()  # for the logarithmic axis
            distances.append(Series(key, *_downsample_curve(positive, np.maximum), label))
    name, step_count = _format_loss(runs[0]), max(len(run.losses) for run in runs)
    tolerance = DIVERGENCE_TOLERANCE.get(runs[0].dtype, 0)
    threshold = ReferenceLine("tolerance", (0, step_count), (tolerance, tolerance))
    constant = ReferenceLine("constant predictor", (0, 1), (runs[0].f1_constant or 0,) * 2)
    return [
        renderer.plot_lines(f"Loss: {name}", "step", "training loss", losses),
        renderer.plot_lines(
            f"Divergence: {name}", "step", "relative to the reference run", distances, threshold
        ),
        renderer.plot_lines(
            f"F1: {name}", "threshold", "macro F1, all species", scores, constant, log_axes=""
        ),
    ]


def _index_run(record: Record) -> SearchIndex:
    framework = "" if record.implementation == REFERENCE else format_platform(record)
    return SearchIndex([Facets(framework, record.loss, record.dtype)])


def build_training_section(records: Sequence[Record], renderer: ChartRenderer) -> Section:
    runs = _select_finished_runs(records)
    groups = group_by(runs, _format_loss)
    rows = [
        Row([name, _format_run(r), _make_divergence_cell(r), *_make_score_cells(r)], _index_run(r))
        for name, group in groups.items()
        for r in group
    ]
    note = (
        "A small BirdCLEF 2022 recipe on synthetic spectrograms: 152 species, MixUp, GeM pooling, "
        "SAM over Adam. Every run has the same initial weights and batches; the reference run "
        "computes its loss in NumPy. Step n is the loss after n updates. "
        f"A constant predictor's F1 is {runs[0].f1_constant if runs else 0:.3f}."
    )
    score_columns = ("Best F1", "On scored species")
    charts = [chart for group in groups.values() for chart in _build_charts(group, renderer)]
    blocks: list[Block] = [
        Text(note, "muted"),
        Table(("Loss", "Run", "Diverges at", *score_columns), rows, key_column_count=2),
        Charts(charts, collapsed_title="Training curves"),
    ]
    if ensemble_rows := [
        Row([r.loss, _format_run(r), r.ensemble.upper(), *_make_score_cells(r)], _index_run(r))
        for r in filter_by_type(EnsembleRecord, records)
    ]:
        columns = ("Loss", "Run", "Predictions combined by", *score_columns)
        blocks += [
            Heading("Ensemble of the weighted and unweighted models"),
            Table(columns, ensemble_rows, key_column_count=2),
        ]
    return Section(TRAINING, blocks)
