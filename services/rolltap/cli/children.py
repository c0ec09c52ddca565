"""Runs services as child processes that cannot outlive their parent."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

from rolltap.cli.running import PATIENT, STOP_WITH_STDIN, ready_prefix
from rolltap.serving.process.lifecycle import FLUSH_SECONDS, Lifecycle

# Seconds that a service gets to exit, beyond those for its work and for flushing, before it is killed.
_EXIT_SECONDS = 10
# Seconds to wait for a stopped child's last output. A process that the child started may keep the pipe open.
_LAST_OUTPUT_SECONDS = 2
# A longer line of output is passed on in pieces of this size.
_MAX_LINE_BYTES = 1 << 16
_READY_LINE = re.compile(ready_prefix(r"(\w+)") + r"(\S+)\n")


class ChildFailed(Exception):
    """A service ended before it was ready. The service has printed the cause on its standard error."""


class Child:
    """Runs `rolltap NAME ARGUMENTS...`.

    A thread reads the child's standard output for as long as the child runs, so that a full pipe never blocks it.
    Ready lines go into `addresses`. All other output goes where the child's standard error goes.
    """

    def __init__(
        self,
        name: str,
        arguments: Sequence[object],
        environment: Mapping[str, str] | None = None,
        stderr: IO[str] | None = None,
    ) -> None:
        self.name = name
        self.addresses: dict[str, str] = {}  # by the name in the ready line, such as "router" or "http"
        self._output_ended = False
        self._changed = threading.Condition()  # guards the two attributes above
        # In its own session the child does not get the terminal's Ctrl-C, so the parent chooses the order of stopping.
        # The child stops by itself when its standard input closes, which happens even if the parent gets kill -9.
        self.process = subprocess.Popen(
            [*self._program(), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
            env={PATIENT: "1", **(environment or {}), **os.environ, STOP_WITH_STDIN: "1"},
        )
        log = os.dup(stderr.fileno() if stderr else 2)  # a copy, since the caller may close its file
        self._reader = threading.Thread(target=self._read_output, args=(log,), name=f"{name} output", daemon=True)
        self._reader.start()

    def wait_until_ready(self, service: str | None = None) -> str:
        """Waits for the ready line of `service`, by default the child's own, and returns the address in it."""
        service = service or self.name
        with self._changed:
            self._changed.wait_for(lambda: service in self.addresses or self._output_ended)
        if service not in self.addresses:
            raise ChildFailed(f"the {self.name} ended with status {self.process.wait()}")
        return self.addresses[service]

    def stop(self, stop_seconds: float = Lifecycle.stop_seconds) -> None:
        self.process.terminate()
        self.wait_for_exit(stop_seconds)

    def wait_for_exit(self, stop_seconds: float = Lifecycle.stop_seconds) -> None:
        """Waits for a child that has been told to stop, and kills it if it takes too long."""
        try:
            self.process.wait(stop_seconds + FLUSH_SECONDS + _EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()
        self._reader.join(_LAST_OUTPUT_SECONDS)

    def _program(self) -> list[str]:
        return [sys.executable, "-P", "-m", "rolltap.cli", self.name]

    def _read_output(self, log: int) -> None:
        try:
            assert self.process.stdout is not None
            with self.process.stdout as output:
                while line := output.readline(_MAX_LINE_BYTES):
                    self._take(line, log)
        except BaseException:
            self.process.terminate()  # nothing reads the child's output any more, and its owner sees it end
            raise
        finally:
            os.close(log)
            with self._changed:
                self._output_ended = True
                self._changed.notify_all()

    def _take(self, line: bytes, log: int) -> None:
        if ready := _READY_LINE.fullmatch(line.decode(errors="replace")):
            with self._changed:
                self.addresses[ready[1]] = ready[2]
                self._changed.notify_all()
            return
        with suppress(OSError):  # a closed or full log must not stop the service
            while line:
                line = line[os.write(log, line) :]
