"""The worker's handle on SGLang: it starts the launcher process, and exchanges messages with it."""

import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

import torch

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.interface import Run
from rolltap.worker.backends.sglang.messages import (
    CacheUsage,
    ClearCache,
    Launch,
    LoadWeights,
    Outcome,
    Ready,
    RunFailed,
    Stop,
)
from rolltap.worker.config import WorkerConfig

_LAUNCHER = "from rolltap.worker.backends.sglang.launcher import main; main()"
_RETRY_SECONDS = 0.005


class SglangEngine:
    """An `Engine`, whose constructor is its `StartEngine`."""

    def __init__(self, config: WorkerConfig, hook_settings: str, on_failure: Callable[[str, str], None]) -> None:
        self._launch = Launch(config, hook_settings, Path(tempfile.mkdtemp(prefix="rolltap-")))
        self._on_failure = on_failure
        self._problem: str | None = None
        self._usage = 0.0
        self._answers: queue.SimpleQueue[Ready | Outcome | None] = queue.SimpleQueue()
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _LAUNCHER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                env=_environment(self._launch),
                start_new_session=True,  # Ctrl-C must reach only the worker, which then drains
            )
        self._reader = threading.Thread(target=self._read_all, name="sglang-replies", daemon=True)
        self._reader.start()
        self._send(self._launch)
        if not isinstance(ready := self._answers.get(), Ready):
            self.close()
            raise StartupError(f"cannot serve {config.model!r}: {self._problem}")
        self.context_length = ready.context_length
        self.dtype: torch.dtype = getattr(torch, ready.dtype)

    def start(self, runs: Sequence[Run]) -> None:
        self._send(list(runs))

    def stop(self, run_ids: Sequence[str]) -> None:
        self._send(Stop(run_ids))

    def clear_cache(self) -> None:
        # SGLang can wait for its last pass by itself, but it may then sleep for a second before it answers.
        while not self._ask(ClearCache()).success:
            time.sleep(_RETRY_SECONDS)

    def load_weights(self, folder: Path) -> None:
        if not (outcome := self._ask(LoadWeights(folder))).success:
            raise RuntimeError(outcome.message)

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
        shutil.rmtree(self._launch.folder, ignore_errors=True)

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # `problem` reports that the launcher has ended
            self._connection.send(message)

    def _ask(self, command: ClearCache | LoadWeights) -> Outcome:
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
        file = self._launch.cause_file
        self._problem = (file.exists() and file.read_text()) or "a process of SGLang has ended"
        self._answers.put(None)


def _environment(launch: Launch) -> dict[str, str]:
    defaults = {
        # Without these, SGLang and its ranks listen on the machine's public address.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (launch.folder / "ranks").as_uri(),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TQDM_DELAY": "inf",  # SGLang overrides TQDM_DISABLE
        "PYTHONWARNINGS": "ignore",
    }
    fixed = {"SGLANG_FORCE_STREAM_INTERVAL": str(sys.maxsize)}  # so that a run's only reply is its last
    if launch.config.threads:
        fixed["OMP_NUM_THREADS"] = str(launch.config.threads)
    return {**defaults, **os.environ, **fixed}
