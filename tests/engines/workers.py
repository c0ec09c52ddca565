"""Starts `rolltap worker` on a real engine."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from multiprocessing.connection import Listener
from pathlib import Path

from tests.engines.processes import running

# The options that split a model over two ranks.
TWO_RANKS = {"vllm": {"tensor_parallel_size": 2}, "sglang": {"tp_size": 2}}


def ready_address(process):
    return process.wait_for(lambda: re.search(r"rolltap worker is ready on (\S+)\n", process.output()))[1]


@contextmanager
def worker_with_sink(engine, sink, log, **settings):
    """Yields the address of a worker with these WorkerConfig fields, which sends its captured rows to `sink`."""
    with Listener() as listener:
        threading.Thread(target=_serve_sink, args=[listener, sink], daemon=True).start()
        config = json.dumps({"backend": engine, "port": 0, "threads": 1, **settings})
        command = ["python", "-P", Path(__file__).with_name("sink_worker.py"), listener.address, config]
        with running(engine, command, log) as process:
            yield ready_address(process)


def _serve_sink(listener, sink):
    with suppress(EOFError, OSError), listener.accept() as connection:
        while True:
            name, arguments = connection.recv()
            found = getattr(sink, name)
            connection.send(found(*arguments) if callable(found) else found)
