"""Services as child processes that cannot outlive their parent."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO

from rolltap.cli.running import STOP_WITH_STDIN, ready_prefix
from rolltap.serving.process.lifecycle import FLUSH_SECONDS, Lifecycle

# Seconds that a service gets to exit, beyond those for its work and for flushing, before it is killed.
_EXIT_SECONDS = 10


class ChildFailed(Exception):
    """A service ended before it was ready. It has said why on its standard error."""


class Child:
    """Runs `rolltap NAME ARGUMENTS...`."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[object],
        environment: Mapping[str, str] | None = None,
        stderr: IO[str] | None = None,
    ) -> None:
        self.name = name
        self.announced = ""
        # In a session of its own it misses the terminal's Ctrl-C, so the parent chooses the order of stopping.
        # Its standard input closes when the parent dies, even by kill -9, and then it stops by itself.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rolltap.cli", name, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
            env={**(environment or {}), **os.environ, STOP_WITH_STDIN: "1"},
        )

    def wait_until_ready(self) -> str:
        """Returns the address that it listens on. `announced` gets the lines that it has printed."""
        for line in self.process.stdout or ():
            self.announced += line
            if line.startswith(ready_prefix(self.name)):
                return line.split()[-1]
        raise ChildFailed(f"the {self.name} ended with status {self.process.wait()}")

    def stop(self, stop_seconds: float = Lifecycle.stop_seconds) -> None:
        self.process.terminate()
        try:
            self.process.wait(stop_seconds + FLUSH_SECONDS + _EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            if pipe:
                pipe.close()
