"""Ends all of an engine's processes together: when one fails, or when the worker has gone."""

import logging
import os
import select
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.process.messages import Launch

log = logging.getLogger(__name__)


def join_worker() -> tuple[Connection, Launch]:
    """The first step of the engine's first process, whose argument is the file descriptor of its connection."""
    worker = Connection(int(sys.argv[1]))
    os.set_inheritable(worker.fileno(), False)
    launch: Launch = worker.recv()
    threading.Thread(target=_end_with_worker, args=[worker, launch.folder], daemon=True).start()
    return worker, launch


def cause_file(folder: Path) -> Path:
    """Where a process that fails says why."""
    return folder / "cause"


@contextmanager
def ending_on_failure(title: str, folder: Path, log_level: int) -> Iterator[None]:
    """If the block raises, this records the cause for the worker and ends the engine, whose name is `title`."""
    try:
        yield
    except Exception as failure:
        log.log(log_level, "%s failed", title, exc_info=True)
        if not (file := cause_file(folder)).exists():
            source = "" if isinstance(failure, StartupError) else f"{title} raised {type(failure).__name__}: "
            file.write_text(source + " ".join(str(failure).split()))
        end_engine()
        raise


def end_engine() -> None:
    """Ends this process group. SIGTERM spares Python's resource tracker, which then frees shared memory."""
    os.killpg(0, signal.SIGTERM)


def _end_with_worker(worker: Connection, folder: Path) -> None:
    poller = select.poll()
    poller.register(worker, select.POLLHUP)
    poller.poll()
    shutil.rmtree(folder, ignore_errors=True)
    end_engine()
