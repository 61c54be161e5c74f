"""`lossbench port`: compare two of a user's losses, time them, and store the result."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from .errors import UsageError
from .harness.environment import describe_environment
from .harness.memory import check_memory_requirement
from .harness.users import StartedLoss, start_losses
from .results import files
from .results.output_directory import publish_results, write_port_script
from .results.user import CauseKind, Comparison, PairTiming, Verdict
from .spec.calls import Labels
from .spec.cases import Case
from .spec.options import Options
from .timing.user_pair import time_pair
from .user_loss import discovery
from .user_loss.batches import DEFAULT_SHAPE, Batch, Sampler, SyntheticSampler
from .user_loss.call_inference import CallHints
from .user_loss.comparison import LossPair
from .user_loss.equivalence import compare_pair, make_records
from .user_loss.examples import Example, ExampleSampler
from .user_loss.pairing import pair_example_calls, pair_inferred_calls

TIMED_ELEMENT_COUNT = 256_000


@dataclass(frozen=True)
class PortRequest:
    old: str
    new: str
    old_arguments: Mapping[str, Any] = field(default_factory=dict)
    new_arguments: Mapping[str, Any] = field(default_factory=dict)
    labels: Labels | None = None
    example: Example | None = None
    allow: Collection[CauseKind] = ()
    rtol: float = 0.0


def _make_timed_batch(sampler: Sampler, options: Options) -> Batch:
    if isinstance(sampler, ExampleSampler):
        return sampler.batch
    assert isinstance(sampler, SyntheticSampler)
    if options.requested_shape:
        return sampler.sample_batch(options.requested_shape, options.seed)
    is_matrix = len(sampler.default_shape) == 2
    row = sampler.make_shape(1, 1000 if is_matrix else 8, (64, 64, 8))
    return sampler.sample_batch(
        (max(TIMED_ELEMENT_COUNT // math.prod(row), 1), *row[1:]), options.seed
    )


def _time_losses(
    losses: Sequence[StartedLoss], pair: LossPair, sampler: Sampler, options: Options
) -> PairTiming | None:
    batch = _make_timed_batch(sampler, options)
    invocations = [side.make_invocation(batch, "float32") for side in (pair.old, pair.new)]
    clients = [loss.client for loss in losses]
    return time_pair(clients, invocations, batch.shape, options.threads, options.seed)


def _select_script(comparison: Comparison) -> str | None:
    causes = (*comparison.causes, *comparison.allowed_causes)
    return next((cause.reproducer for cause in causes if cause.reproducer), None)


def run_port(options: Options, request: PortRequest) -> Verdict:
    """Write port.json, and the script that shows the first difference."""
    if any(len(paths) > 1 for paths in options.pythons.values()):
        raise UsageError("port takes one --python for each framework")
    check_memory_requirement([Case(loss="bce", shape=options.requested_shape or DEFAULT_SHAPE)])
    hints = CallHints(options.impl_arguments, request.labels, options.requested_shape)
    sides = [
        (
            spec,
            discovery.make_preparer(
                replace(hints, arguments={**hints.arguments, **side_arguments}), request.example
            ),
        )
        for spec, side_arguments in (
            (request.old, request.old_arguments),
            (request.new, request.new_arguments),
        )
    ]
    with ExitStack() as stack:
        losses = start_losses(sides, options, stack)
        old, new = (loss.proxy for loss in losses)
        if request.example:
            pair, sampler = pair_example_calls(old, new, request.example)
        else:
            pair, sampler = pair_inferred_calls(old, new, hints, options.data)
        result = compare_pair(
            replace(pair, rtol=request.rtol), sampler, options.seed, request.allow
        )
        timing = _time_losses(losses, pair, sampler, options)
    result = result._replace(comparison=replace(result.comparison, timing=timing))
    workers = {proxy.framework: proxy.description.worker for proxy in (old, new)}
    environment = describe_environment(options, {}, workers)
    directory = options.output_directory
    checkpoint_directory = files.get_checkpoint_path(directory, "port").parent
    files.write_results(
        checkpoint_directory, "port", environment, make_records(pair, result, options.threads)
    )
    publish_results(directory, "port")
    with suppress(OSError):  # it may hold the checkpoint of another command
        checkpoint_directory.rmdir()
    write_port_script(directory, _select_script(result.comparison))
    return result.comparison.verdict
