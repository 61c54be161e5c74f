"""Time two of a user's losses against each other, interleaved."""

import random
from collections.abc import Sequence

from ..errors import Failure
from ..harness.workers import WorkerClient
from ..results.statistics import divide_paired, estimate_interval, estimate_seconds
from ..results.timing import MIN_TRIALS
from ..results.user import PairTiming
from ..user_loss.execution import Invocation
from .interleaving import ROUNDS_PER_TRIAL
from .requests import IdleRequest
from .user_worker import OpenStepRequest, TimeStepRequest, serve_timing_requests


def time_pair(
    clients: Sequence[WorkerClient], invocations: Sequence[Invocation], shape: tuple[int, ...],
    threads: int, seed: int,
) -> PairTiming | None:  # fmt: skip
    """Return None if either loss fails. Afterwards, the workers take no other request."""
    rng, samples = random.Random(seed), [[[] for _ in range(MIN_TRIALS)] for _ in clients]  # type: ignore[var-annotated]
    for client in clients:
        client.request(serve_timing_requests)
    for trial in range(MIN_TRIALS):
        for client, invocation in zip(clients, invocations, strict=True):
            if isinstance(client.request(OpenStepRequest(invocation, threads)), Failure):
                return None
            client.request(IdleRequest())
        for _ in range(ROUNDS_PER_TRIAL):
            for index in rng.sample(range(len(clients)), len(clients)):
                if isinstance(seconds := clients[index].request(TimeStepRequest()), Failure):
                    return None
                samples[index][trial].append(seconds)
                clients[index].request(IdleRequest())
    old_seconds, new_seconds = map(estimate_seconds, samples)
    ratio = new_seconds / old_seconds
    # The interval has the width of the paired estimate, in which shared noise cancels.
    margin = 1 + estimate_interval(divide_paired(samples[1], samples[0])).margin
    return PairTiming(
        shape=shape, old_seconds=old_seconds, new_seconds=new_seconds, ratio=ratio,
        ratio_interval=(ratio / margin, ratio * margin),
    )  # fmt: skip
