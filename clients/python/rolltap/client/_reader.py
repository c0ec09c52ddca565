"""Reads a list of windows, here or in a helper process. The helper runs this module, so it imports no torch."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from rolltap._wire import errors
from rolltap._wire.hooks import Site
from rolltap.client._telemetry import TelemetryClient
from rolltap.client._windows import Layout, Rows, ahead, patiently, read_rows


class Window(NamedTuple):
    """The same positions of each series, and what their request's record says."""

    series: list[Rows]
    labels: Mapping[str, str]
    group_id: str


@dataclass(frozen=True)
class Reader:
    store: TelemetryClient
    layouts: Mapping[Site, Layout]
    windows: Sequence[tuple[str, range]]
    wait: float

    def here(self) -> Generator[Window, None, None]:
        return ahead(self._read, self.windows)

    def in_new_process(self) -> Generator[Window, None, None]:
        """Reads the windows in a new process.

        A forked process needs that, since gRPC can hang or crash there on the locks and threads that it inherited.
        """
        command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as child:
            assert child.stdin and child.stdout
            try:
                pickle.dump(self, child.stdin)
                child.stdin.close()
                for _ in self.windows:
                    if isinstance(reply := pickle.load(child.stdout), errors.RolltapError):
                        raise reply
                    yield reply
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                child.kill()
                raise errors.error("INTERNAL", f"the reading process ended early, with status {child.wait()}") from None
            finally:
                child.kill()

    def _read(self, item: tuple[str, range]) -> Window:
        request_id, window = item
        record = patiently(partial(self.store.request, request_id))
        token_ids = record.all_token_ids
        series = [
            read_rows(self.store, site, layout, request_id, window, token_ids, self.wait)
            for site, layout in self.layouts.items()
        ]
        return Window(series, record.labels, record.group_id)


def main() -> None:
    # The parent handles Ctrl-C. This process ends without a traceback when the parent closes the pipe.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    reader: Reader = pickle.load(sys.stdin.buffer)
    try:
        for window in reader.here():
            _reply(window)
    except errors.RolltapError as failure:
        _reply(failure)


def _reply(reply: Window | errors.RolltapError) -> None:
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.buffer.flush()
