"""A worker's main program. It is run by path, so the interpreter need not have lossbench installed.

It reads a pickled task and items from standard input, and writes pickled messages to standard
output.
"""

import importlib
import importlib.util
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import IO, Any


def _import_by_path(name: str, init_path: str) -> None:
    """Import a package by path, without adding its parent directory to `sys.path`."""
    spec = importlib.util.spec_from_file_location(name, init_path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _forward_requests(requests: IO[bytes], item_queue: "queue.SimpleQueue[Any]") -> None:
    """Queue the items that follow the task. Kill the process group when the parent exits."""
    try:
        while True:
            item_queue.put(pickle.load(requests))
    finally:
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    # Keep the standard streams of frameworks and user code separate from the message pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def write_reply(payload: bytes) -> None:
        replies.write(payload)
        replies.flush()

    packages, requirements, framework = pickle.load(requests)
    missing = [
        name for name in (framework, *requirements) if importlib.util.find_spec(name) is None
    ]
    if missing:
        write_reply(pickle.dumps(("missing", missing)))
        return
    for name, init_path in packages.items():
        _import_by_path(name, init_path)
    del sys.argv[1:]
    serve, options, items = pickle.load(requests)
    item_queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_forward_requests, args=(requests, item_queue), daemon=True).start()
    errors = importlib.import_module("lossbench.errors")
    serialization = importlib.import_module("lossbench.worker.serialization")

    def send_message(kind: str, content: Any) -> None:
        write_reply(serialization.serialize_message((kind, content)))

    try:
        adapter = importlib.import_module("lossbench.worker.frameworks").load_adapter(framework)
        runner = importlib.import_module("lossbench.worker.runner").Runner(adapter, options)
        send_message("ready", None)
        serve(
            runner,
            items or iter(item_queue.get, None),
            lambda result: send_message("result", result),
        )
    except Exception as error:
        send_message("raised", (errors.Failure.from_exception(error), traceback.format_exc()))


if __name__ == "__main__":
    main()
