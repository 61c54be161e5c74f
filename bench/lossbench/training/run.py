"""`lossbench train`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import Cause, Failure, UsageError
from ..harness.session import Session
from ..harness.workers import WorkerFailure
from ..results.records import Record, all_records_pass
from ..results.training import (
    CHECKED_STEP_COUNT,
    DIVERGENCE_TOLERANCE,
    EnsembleRecord,
    TrainingRecord,
)
from ..spec.arrays import Array
from ..spec.cases import Case
from ..spec.catalog import LOSSES
from ..spec.implementations import FUSED, REFERENCE, STOCK
from ..spec.options import Options
from . import metrics, worker
from .synthetic_dataset import BATCH, SPECIES, SyntheticDataset
from .worker import TrainingResult

DEFAULT_LOSSES = ("soft-margin", "focal", "bce-focal")
WEIGHTED_LOSS = "bce-focal"  # runs a second time, with the scored birds' pos_weight


def run_training(options: Options) -> bool:
    """Write train.json, and return whether every check passed."""
    if set(options.dtypes) - set(DIVERGENCE_TOLERANCE) or not all(
        LOSSES[n].has_labels for n in options.losses
    ):
        raise UsageError("training takes a loss that has labels, in float32 or float64")
    settings = {"steps": str(options.steps), "head": options.head, "data": "synthetic"}
    session = Session[Record]("train", options, settings)
    cases = list(dict.fromkeys(_list_cases(session)))
    for case in cases:
        if failure := session.get_unavailable_failure(case):
            session.add_records(TrainingRecord.make_pending(case).with_failure(failure))
    todo = [case for case in cases if not session.get_unavailable_failure(case)]
    dataset = SyntheticDataset(options.seed)
    labels = dataset.make_validation_set()[1]
    trained: dict[Case, TrainingResult] = {}
    references: dict[Case, TrainingRecord] = {}

    def compute_scores(predict: Callable[[float], Array]) -> dict[str, Any]:
        return {
            "thresholds": metrics.THRESHOLDS,
            "f1_all": metrics.sweep_thresholds(predict, labels, np.ones(SPECIES, bool)),
            "f1_scored": metrics.sweep_thresholds(predict, labels, dataset.scored),
            "f1_constant": metrics.compute_constant_f1(labels),
        }

    def record_result(case: Case, result: TrainingResult) -> None:
        record, p = result
        if p is not None:
            trained[case] = result
            if case.implementation == REFERENCE:
                references[_get_reference_key(case)] = record
            record = replace(
                _add_divergence(record, references.get(_get_reference_key(case))),
                **compute_scores(lambda t: p >= t),
            )
        session.add_records(record)
        other = trained.get(case.to_case(weights=None)) if case.weights else None
        if other and p is not None:
            q: Any = other.probabilities
            axes = case.get_axes()
            session.add_records(
                EnsembleRecord(
                    **axes,
                    status="pass",
                    ensemble="or",
                    **compute_scores(lambda t: (p >= t) | (q >= t)),
                ),
                EnsembleRecord(
                    **axes,
                    status="pass",
                    ensemble="and",
                    **compute_scores(lambda t: (p >= t) & (q >= t)),
                ),
            )

    pending = [TrainingRecord.make_pending(case) for case in cases]
    with session.run_jobs(pending, session.make_jobs(worker.serve_requests, todo)) as stream:
        for _, case, result in stream:
            if isinstance(result, WorkerFailure):
                result = TrainingResult(TrainingRecord.make_pending(case).with_failure(result))
            record_result(case, result)
    return all_records_pass(session.records.values())


def _get_reference_key(case: Case) -> Case:
    return case.to_configuration().to_case(reduction="mean")


def _list_cases(session: Session[Record]) -> Iterator[Case]:
    options = session.options
    recipe = [
        (loss, weights)
        for loss in options.losses or DEFAULT_LOSSES
        for weights in (None, "scored")
        if weights is None or loss == WEIGHTED_LOSS
    ]
    # A user's loss may hold its own float32 weights.
    dtypes = options.dtypes or (("float32",) if options.impls else ("float64",))
    configurations = options.resolve_cases(
        Case(
            loss=loss,
            weights=weights,
            dtype=dtype,
            shape=(BATCH, SPECIES),
            family="synthetic birds",
        )
        for loss, weights in recipe
        for dtype in dtypes
    )
    for configuration in configurations:  # reference runs first; the others are compared with them
        yield next(
            c
            for c in session.expand_cases(configuration, [REFERENCE])
            if not session.environment.workers[c.framework].reason
        ).to_case(device="cpu")
    for configuration in configurations:
        yield from session.expand_cases(configuration, options.implementations or (STOCK, FUSED))
        for user in session.users:
            reduced = configuration.to_case(reduction=user.default_reduction)
            yield from session.expand_cases(reduced, [user.implementation])


def _add_divergence(record: TrainingRecord, reference: TrainingRecord | None) -> TrainingRecord:
    """Add the distance from the reference run. Step n is the loss after n updates."""
    if reference is None:
        return record.with_failure(Failure(Cause.NO_REFERENCE, "the reference run did not finish"))
    steps = min(len(record.losses), len(reference.losses))
    with np.errstate(all="ignore"):
        distances = abs(np.divide(record.losses[:steps], reference.losses[:steps]) - 1)
    diverged_steps = np.flatnonzero(~(distances <= DIVERGENCE_TOLERANCE[record.dtype]))
    divergence_step = int(diverged_steps[0]) if diverged_steps.size else None
    return replace(
        record,
        distances=tuple(float(f"{distance:.3g}") for distance in distances),
        leaves_at=divergence_step,
        status="fail"
        if divergence_step is not None and divergence_step < CHECKED_STEP_COUNT
        else "pass",
    )
