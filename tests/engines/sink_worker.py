"""A worker for an engine's venv, whose telemetry sender is a stand-in that lives in the test's process.

Its arguments are the socket on which the test serves that stand-in, and the WorkerConfig's fields as JSON.
"""

import json
import sys
import threading
from multiprocessing.connection import Client

from rolltap.cli.running import prepare_service, run_service
from rolltap.worker.config import WorkerConfig


class RemoteSink:
    def __init__(self, address):
        self._connection, self._lock = Client(address), threading.Lock()

    def _ask(self, name, *arguments):
        with self._lock:
            self._connection.send((name, arguments))
            return self._connection.recv()

    full = property(lambda self: self._ask("full"))
    oldest_unacknowledged = None

    def send_rows(self, rows):
        self._ask("send_rows", rows)

    def close(self, timeout):
        self._ask("close", timeout)


def main():
    config = WorkerConfig(**json.loads(sys.argv[2]))
    prepare_service("worker", config.monitoring)
    from rolltap.worker import app

    app.Sender = lambda *_, **__: RemoteSink(sys.argv[1])
    run_service("worker", app.serve(config))


if __name__ == "__main__":
    main()
