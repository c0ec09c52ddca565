"""The process between the worker and SGLang's ranks. SGLang's processes end with it, and it ends with the worker."""

import logging
import os
import select
import shutil
import sys
import tempfile
import threading
from multiprocessing.connection import Connection

from rolltap.worker.backends.engine.hook_points import check_hook_points
from rolltap.worker.backends.sglang.hook_points import HOOK_POINTS, TESTED_VERSION
from rolltap.worker.backends.sglang.messages import Launch, end_engine


def main() -> None:
    """Its argument is the file descriptor of its connection to the worker."""
    worker = Connection(int(sys.argv[1]))
    os.set_inheritable(worker.fileno(), False)
    launch: Launch = worker.recv()
    threading.Thread(target=_end_with_worker, args=[worker, launch], daemon=True).start()
    tempfile.tempdir = str(launch.folder)  # SGLang makes its sockets there, and never removes them

    with launch.ending_on_failure(logging.INFO):
        check_hook_points("sglang", TESTED_VERSION, HOOK_POINTS)
        # Importing SGLang is slow and may fail, so it comes after the steps above.
        from rolltap.worker.backends.sglang.arguments import server_arguments
        from rolltap.worker.backends.sglang.relay import start_ranks

        relay = start_ranks(server_arguments(launch.config), launch)
    relay.serve(worker)


def _end_with_worker(worker: Connection, launch: Launch) -> None:
    poller = select.poll()
    poller.register(worker, select.POLLHUP)
    poller.poll()
    shutil.rmtree(launch.folder, ignore_errors=True)
    end_engine()
