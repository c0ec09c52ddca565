"""Runs programs from the venvs that `make engines` builds, each of which has a real vLLM or SGLang for the CPU."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ENGINES = ("vllm", "sglang")

_VENVS = Path(__file__).parents[2] / "build" / "engines"
_LOG_LINES = 80
_STOP_SECONDS = 20


def needs(engine):
    """The marks for a test, a module's `pytestmark` or a parameter that runs `engine`.

    `make test-engines` runs all of one engine's tests in one pytest process, so they can share a fixture's server.
    """
    return [pytest.mark.engines, pytest.mark.xdist_group(engine)]


def program(engine, name):
    """The path of a program in the engine's venv, such as `python` or `rolltap`."""
    if not (_VENVS / engine / "ready").exists():
        raise RuntimeError(f"{_VENVS / engine} is not built: run `make engines`")
    return str(_VENVS / engine / "bin" / name)


def environment(engine, **variables):
    """The environment for the engine's programs. Its venv's cpu.pth adds the variables that the CPU set-up needs."""
    path = f"{_VENVS / engine / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", **variables}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class EngineProcess:
    """A program from an engine's venv, with the processes that it starts. All their output goes to the file `log`."""

    def __init__(self, engine, command, log, **variables):
        self.log = Path(log)
        with self.log.open("wb") as output:
            self.process = subprocess.Popen(
                [program(engine, command[0]), *map(str, command[1:])],
                stdin=subprocess.PIPE,  # kept open, for a `rolltap` service that stops when its input closes
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                env=environment(engine, **variables),
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def log_tail(self):
        return "\n".join([f"The end of {self.log}:", *self.output().splitlines()[-_LOG_LINES:]])

    def wait_for(self, condition):
        """Returns the first true value of `condition()`. If the program ends before that, it fails with the log."""
        while not (value := condition()):
            if self.process.poll() is not None:
                raise RuntimeError(f"the engine ended with status {self.process.returncode}. {self.log_tail()}")
            time.sleep(0.2)
        return value

    def stop(self, seconds=_STOP_SECONDS):
        """Gives the program `seconds` to stop by itself, and then kills whatever is left of its process tree."""
        descendants = []
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                descendants = psutil.Process(self.process.pid).children(recursive=True)
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(seconds)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for descendant in descendants:  # one may have left the process group
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        self.process.wait()
        self.process.stdin.close()


_running = []


@contextmanager
def running(engine, command, log, stop_seconds=_STOP_SECONDS, **variables):
    """Runs `command`, whose first word is a program in the engine's venv, and yields its EngineProcess."""
    _running.append(process := EngineProcess(engine, command, log, **variables))
    try:
        yield process
    finally:
        _running.remove(process)
        process.stop(stop_seconds)


def log_tails():
    """The end of each running engine's log. tests/conftest.py adds these to the report of a failed test."""
    return [process.log_tail() for process in _running]
