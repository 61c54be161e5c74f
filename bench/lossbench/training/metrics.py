"""Macro F1 over a sweep of thresholds."""

from collections.abc import Callable

import numpy as np

from ..spec.arrays import Array

THRESHOLDS = tuple(round(0.05 * step, 2) for step in range(1, 20))


def compute_macro_f1(predicted: Array, labels: Array) -> float:
    """Return the mean F1 over the species that occur in `labels`."""
    truth = labels > 0.5
    occurs = truth.any(axis=0)
    true_positives = (predicted & truth).sum(axis=0)[occurs]
    return float(np.mean(2 * true_positives / (predicted.sum(axis=0) + truth.sum(axis=0))[occurs]))


def sweep_thresholds(
    predict: Callable[[float], Array], labels: Array, species: Array
) -> tuple[float, ...]:
    return tuple(
        round(compute_macro_f1(predict(t)[:, species], labels[:, species]), 4) for t in THRESHOLDS
    )


def compute_constant_f1(labels: Array) -> float:
    """Return the best F1 of a constant predictor, which predicts every species."""
    return round(compute_macro_f1(np.ones(labels.shape, bool), labels), 4)
