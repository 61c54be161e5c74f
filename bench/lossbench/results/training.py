"""The records of train.json."""

from dataclasses import dataclass
from typing import Literal

from .records import Record, RecordKey

# A run has diverged from the reference run once their losses differ by this relative amount.
# Training amplifies rounding errors without limit, so only early divergence is a failure.
DIVERGENCE_TOLERANCE = {"float64": 1e-8, "float32": 1e-3}
CHECKED_STEP_COUNT = 50


@dataclass(frozen=True, kw_only=True)
class ScoredRecord(Record):
    """Macro F1 on the validation clips, at each threshold."""

    thresholds: tuple[float, ...] = ()
    f1_all: tuple[float, ...] = ()
    f1_scored: tuple[float, ...] = ()
    f1_constant: float | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingRecord(ScoredRecord):
    check: Literal["training"] = "training"
    losses: tuple[float, ...] = ()
    distances: tuple[float, ...] = ()  # relative, from the reference run's loss
    leaves_at: int | None = None
    # Only in format 1. These were not interleaved, so no report shows them.
    step_seconds: float | None = None
    loss_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class EnsembleRecord(ScoredRecord):
    """The ensemble of this case's model and the one trained without weights."""

    check: Literal["ensemble"] = "ensemble"
    ensemble: Literal["or", "and"]

    def get_key(self) -> RecordKey:
        return (*super().get_key(), self.ensemble)
