"""The task of a worker that holds one of a user's losses."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..user_loss.execution import LossExecutor, select_keras_backend
from ..user_loss.instrumented_execution import InstrumentedExecutor
from .runner import Runner

# A request may also be such a task, which then handles all later requests.
type ExecutorTask = Callable[[LossExecutor, Iterator[Any], Callable[[Any], None]], None]


def serve_user_loss(
    spec: str, runner: Runner, requests: Iterable[Any], send: Callable[[Any], None]
) -> None:
    """Each request is the name of an `InstrumentedExecutor` method, followed by its arguments."""
    select_keras_backend(runner.adapter.NAME)
    runner.adapter.set_threads(1)
    executor, remaining = InstrumentedExecutor(runner.adapter.NAME, spec), iter(requests)
    for request in remaining:
        if callable(request):
            request(executor, remaining, send)
        else:
            send(executor.handle(*request))
