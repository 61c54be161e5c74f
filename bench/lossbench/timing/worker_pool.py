"""The worker processes that time one framework's cases."""

import itertools
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from ..harness.environment import count_usable_cores
from ..harness.memory import get_max_worker_count
from ..harness.workers import Job, WorkerClient
from ..results.records import RecordKey
from ..results.timing import TimingRecord
from ..spec.options import Options
from . import worker
from .machine import SHORT_SPIN_ENVIRONMENT, STEADY_ALLOCATOR_ENVIRONMENT
from .requests import CheckRequest, IdleRequest, Request

MIN_GROUPS_PER_WORKER = 6  # fewer do not amortize a worker's startup
MAX_WORKERS = 4


class WorkerPool:
    """Assigns each group of interleaved records to a worker.

    Another interpreter and a user's loss get separate workers. Compiling takes longer than timing,
    so groups are sharded across workers, which compile in parallel and are then timed one at a
    time.
    """

    def __init__(self, groups: Sequence[Sequence[TimingRecord]], options: Options) -> None:
        records = list(itertools.chain(*groups))
        self._max_workers = max(
            1, min(count_usable_cores(), MAX_WORKERS, get_max_worker_count(records))
        )
        if any(record.device != "cpu" for record in records):
            self._max_workers = 1  # each worker would cache its own GPU memory
        self._shard_count = shard_count = max(
            1, min(self._max_workers, len(groups) // MIN_GROUPS_PER_WORKER)
        )
        clients: dict[object, WorkerClient] = {}
        self._clients: dict[RecordKey, WorkerClient] = {}
        self._last_client: WorkerClient | None = None
        for index, group in enumerate(groups):
            for record in group:
                owner = (
                    record.implementation.without_control
                    if record.implementation.is_user_defined
                    else index % shard_count
                )
                job = Job(
                    record.framework,
                    worker.serve_requests,
                    (),
                    STEADY_ALLOCATOR_ENVIRONMENT | SHORT_SPIN_ENVIRONMENT,
                    record.interpreter,
                )
                client = clients.setdefault((record.interpreter, owner), WorkerClient(job, options))
                self._clients[record.get_key()] = client

    def shuffle_indices(self, group_count: int, rng: random.Random) -> list[int]:
        """Return shuffled group indices, ordered by worker, because switching workers is slow."""
        return sorted(
            rng.sample(range(group_count), group_count), key=lambda index: index % self._shard_count
        )

    def check_records(self, records: Sequence[TimingRecord]) -> Iterator[tuple[TimingRecord, Any]]:
        """Yield each record with the response to its `CheckRequest`, in completion order."""
        responses: SimpleQueue[tuple[TimingRecord, Any]] = SimpleQueue()

        def check_assigned_records(client: WorkerClient) -> None:
            assigned = [record for record in records if self._clients[record.get_key()] is client]
            for record in assigned:
                try:
                    responses.put((record, client.request(CheckRequest(record.to_case()))))
                except Exception as error:  # re-raised in the caller's thread
                    responses.put((record, error))

        pool = ThreadPoolExecutor(self._max_workers)
        for client in dict.fromkeys(self._clients.values()):
            pool.submit(check_assigned_records, client)
        pool.shutdown(wait=False)  # `close` ends the threads
        for _ in records:
            record, response = responses.get()
            if isinstance(response, Exception):
                raise response
            yield record, response

    def request(self, record: TimingRecord, request: Request) -> Any:
        client = self._clients[record.get_key()]
        if self._last_client is not None and self._last_client is not client:
            self._last_client.request(IdleRequest())
        self._last_client = client
        return client.request(request)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
