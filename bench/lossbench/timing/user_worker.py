"""Worker side: time one of a user's losses, in the worker that holds it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..user_loss.execution import Invocation, LossExecutor, describe_user_error
from . import machine
from .requests import IdleRequest
from .timer import TimerPlugin


class OpenStepRequest(NamedTuple):
    """Create new tensors for a trial, and compile the step if its framework does."""

    invocation: Invocation
    threads: int


class TimeStepRequest(NamedTuple):
    """The response is the seconds of one forward and backward pass."""


class _StepPlugin(TimerPlugin):
    def __init__(
        self, executor: LossExecutor, requests: Iterator[Any], send: Callable[[Any], None]
    ) -> None:
        super().__init__(requests, send)
        self._executor, self._context = executor, ExitStack()
        self._step: Callable[[], Any] = lambda: None

    def respond(self, request: OpenStepRequest | TimeStepRequest | IdleRequest) -> Any:
        try:
            match request:
                case OpenStepRequest(invocation, threads):
                    self._context.close()
                    self._executor.adapter.set_threads(threads)
                    self._step = self._context.enter_context(self._executor.open_step(invocation))
                    self._step()
                case TimeStepRequest():
                    return self.measure_seconds(None, self._step, time.perf_counter)
                case IdleRequest():
                    machine.wait_until_idle()
        except Exception as error:
            return describe_user_error(error)
        return None


def serve_timing_requests(
    executor: LossExecutor, requests: Iterator[Any], send: Callable[[Any], None]
) -> None:
    send(None)
    _StepPlugin(executor, requests, send).run_session()
