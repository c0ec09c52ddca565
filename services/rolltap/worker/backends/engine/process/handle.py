"""The worker's handle on an engine: it starts the engine's first process, and exchanges messages with it."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

import torch

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.interface import Run
from rolltap.worker.backends.engine.messages import HookSettings, unpack
from rolltap.worker.backends.engine.process.lifetime import cause_file
from rolltap.worker.backends.engine.process.messages import (
    CacheUsage,
    ClearCache,
    Launch,
    LoadAdapter,
    LoadWeights,
    Outcome,
    Ready,
    RunFailed,
    SetResident,
    Stop,
    UnloadAdapter,
)
from rolltap.worker.backends.shared.residency import Resident
from rolltap.worker.config import WorkerConfig

_RETRY_SECONDS = 0.005
_DEFAULT_VARIABLES = {
    # Without these, the ranks listen on the machine's public address.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TQDM_DISABLE": "1",
    "PYTHONWARNINGS": "ignore",
}


class EngineProgram(NamedTuple):
    title: str  # the engine's name, in errors
    module: str  # its `main` function runs in the first process, and begins with `join_worker`
    environment: Callable[[Launch], Mapping[str, str]]  # the whole of it, for that process


class EngineProcess:
    """An `Engine`. With `program` bound, its constructor is a `StartEngine`."""

    def __init__(
        self, program: EngineProgram, config: WorkerConfig, hook_settings: str, on_failure: Callable[[str, str], None]
    ) -> None:
        self._title = program.title
        self._folder = unpack(hook_settings, HookSettings).folder
        self._on_failure = on_failure
        self._problem: str | None = None
        self._usage = 0.0
        self._answers: queue.SimpleQueue[Ready | Outcome | None] = queue.SimpleQueue()
        self._connection, theirs = Pipe()
        launch = Launch(config, hook_settings, self._folder)
        threads = {"OMP_NUM_THREADS": str(config.threads)} if config.threads else {}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {program.module} import main; main()", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                env={**_DEFAULT_VARIABLES, **program.environment(launch), **threads},
                start_new_session=True,  # Ctrl-C must reach only the worker, which then drains
            )
        self._reader = threading.Thread(target=self._read_all, name="engine-replies", daemon=True)
        self._reader.start()
        self._send(launch)
        if not isinstance(ready := self._answers.get(), Ready):
            self.close()
            raise StartupError(f"cannot serve {config.model!r}: {self._problem}")
        self.context_length = ready.context_length
        self.update_refusal, self.sleep_refusal = ready.update_refusal, ready.sleep_refusal
        self.dtype: torch.dtype = getattr(torch, ready.dtype)

    def start(self, runs: Sequence[Run]) -> None:
        self._send(list(runs))

    def stop(self, run_ids: Sequence[str]) -> None:
        self._send(Stop(run_ids))

    def clear_cache(self) -> None:
        while not self._ask(ClearCache()).success:
            time.sleep(_RETRY_SECONDS)

    def load_weights(self, folder: Path) -> None:
        self._require(LoadWeights(folder))

    def load_adapter(self, number: int, folder: Path) -> None:
        self._require(LoadAdapter(number, folder))

    def unload_adapter(self, number: int) -> None:
        self._require(UnloadAdapter(number))

    def move_memory(self, resident: Resident) -> None:
        self._require(SetResident(resident))

    def problem(self) -> str | None:
        return self._problem

    def kv_cache_usage(self) -> float:
        return self._usage

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        self._process.kill()  # the kernel then kills any rank that has not obeyed
        self._process.wait()
        self._reader.join()
        self._connection.close()

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # `problem` reports that the process has ended
            self._connection.send(message)

    def _require(self, command: object) -> None:
        if not (outcome := self._ask(command)).success:
            raise RuntimeError(outcome.message)

    def _ask(self, command: object) -> Outcome:
        self._send(command)
        if self._problem or not isinstance(outcome := self._answers.get(), Outcome):
            raise RuntimeError(self._problem)
        return outcome

    def _read_all(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                match self._connection.recv():
                    case RunFailed(run_id, cause):
                        self._on_failure(run_id, cause)
                    case CacheUsage(share):
                        self._usage = share
                    case answer:
                        self._answers.put(answer)
        file = cause_file(self._folder)
        self._problem = (file.exists() and file.read_text()) or f"a process of {self._title} has ended"
        self._answers.put(None)
