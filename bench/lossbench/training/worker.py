"""Worker side: train with SAM over Adam, implemented in NumPy so that both frameworks share it."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..oracle import grading, reference
from ..results.training import TrainingRecord
from ..spec.arrays import Array
from ..spec.cases import Case
from ..spec.implementations import REFERENCE
from ..spec.inputs import Inputs
from ..worker.frameworks import Tensor
from ..worker.runner import Runner
from . import model
from .synthetic_dataset import SyntheticDataset

LEARNING_RATE, BETAS, EPSILON = 0.01, (0.9, 0.99), 1e-8
SAM_RADIUS = 0.05


class TrainingResult(NamedTuple):
    record: TrainingRecord
    probabilities: Array | None = None  # on the validation clips


def serve_requests(runner: Runner, cases: Sequence[Case], send: Callable[[Any], None]) -> None:
    for case in cases:
        try:
            with np.errstate(all="ignore"):
                send(_Trainer(runner, case).train_model())
        except (Exception, SystemExit) as error:
            send(
                TrainingResult(
                    TrainingRecord.make_pending(case).with_failure(
                        runner.classify_error(case, error)
                    )
                )
            )


class _Trainer:
    def __init__(self, runner: Runner, case: Case) -> None:
        self.runner, self.case, self.adapter = runner, case, runner.adapter
        self.adapter.set_threads(case.threads or 1)
        self.dataset = SyntheticDataset(runner.options.seed)
        self.pos_weight = self.dataset.pos_weight if case.weights else None
        self.weights = (
            {"pos_weight": self.make_tensor(self.dataset.pos_weight)} if case.weights else {}
        )
        self.target = None
        if case.implementation != REFERENCE:
            self.target = runner.resolve_target(case, tuple(self.weights))

    def make_tensor(self, array: Array, track: bool = False) -> Tensor:
        return self.adapter.make_tensor(array, self.case.dtype, self.case.device, track)

    def compute_loss(self, logits: Tensor, labels: Array) -> tuple[float, Tensor]:
        """Return the loss and its gradient with respect to `logits`."""
        adapter, one = self.adapter, np.ones(())
        if self.target is None:
            x = adapter.to_output(logits).values
            exact = grading.compute_expected(
                self.case, Inputs(x, labels, None, self.pos_weight, one, (1, 1))
            )
            return float(exact["value"].exact), self.make_tensor(
                exact["gradient"].exact.astype("float64")
            )
        x, y, grad_output = (
            adapter.make_leaf(logits),
            self.make_tensor(labels),
            self.make_tensor(one),
        )
        value = self.target.function(x, y, **self.weights)
        if self.case.reduction == "none":  # a user's loss that leaves the reduction to its caller
            value = value.mean()
        (gradient,) = adapter.compute_gradients(value.reshape([]), [x], grad_output)
        return float(adapter.to_output(value).values.item()), gradient

    def compute_gradients(
        self, weights: list[Array], clips: Tensor, labels: Array
    ) -> tuple[float, list[Array]]:
        tensors = [self.make_tensor(weight, track=True) for weight in weights]
        logits = model.compute_logits(self.adapter, tensors, clips)
        value, grad_output = self.compute_loss(logits, labels)
        gradients = self.adapter.compute_gradients(logits, tensors, grad_output)
        return value, [self.adapter.to_output(gradient).values for gradient in gradients]

    def train_model(self) -> TrainingResult:
        options = self.runner.options
        weights = model.initialize_weights(options.seed, options.head)
        moments = [(np.zeros_like(weight), np.zeros_like(weight)) for weight in weights]
        losses = []
        for step, (batch, labels) in enumerate(
            itertools.islice(self.dataset.iterate_batches(), options.steps), 1
        ):
            clips = self.make_tensor(batch)
            value, gradients = self.compute_gradients(weights, clips, labels)
            losses.append(value)
            if not math.isfinite(value):
                break
            # SAM: step with the gradient at the worst point nearby.
            perturbation_scale = SAM_RADIUS / (
                math.sqrt(sum(float((g * g).sum()) for g in gradients)) + 1e-12
            )
            perturbed = [
                weight + perturbation_scale * g
                for weight, g in zip(weights, gradients, strict=True)
            ]
            _, gradients = self.compute_gradients(perturbed, clips, labels)
            rate = LEARNING_RATE * (1 + math.cos(math.pi * (step - 1) / options.steps)) / 2
            for weight, g, (mean, square) in zip(weights, gradients, moments, strict=True):
                mean += (1 - BETAS[0]) * (g - mean)
                square += (1 - BETAS[1]) * (g * g - square)
                denominator = np.sqrt(square / (1 - BETAS[1] ** step)) + EPSILON
                weight -= rate * mean / (1 - BETAS[0] ** step) / denominator

        clips = self.make_tensor(self.dataset.make_validation_set()[0])
        logits = model.compute_logits(
            self.adapter, [self.make_tensor(weight) for weight in weights], clips
        )
        record = TrainingRecord(
            **self.case.get_axes(),
            status="pass",
            source=self.target.source if self.target else "the NumPy reference",
            handwritten=self.target is not None and self.target.handwritten,
            losses=tuple(losses),
        )
        return TrainingResult(record, reference.sigmoid(self.adapter.to_output(logits).values).p)
