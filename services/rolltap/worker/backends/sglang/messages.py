"""What the worker, the launcher and the ranks tell each other."""

import logging
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rolltap.serving.process.startup import StartupError
from rolltap.worker.config import WorkerConfig

log = logging.getLogger(__name__)

# The keys of a request's `custom_params`, which SGLang passes to every rank.
PLAN, REUSABLE = "rolltap_plan", "rolltap_reusable"


@dataclass(frozen=True)
class Launch:
    """The worker's first message. The launcher passes it to every rank."""

    config: WorkerConfig
    hook_settings: str
    folder: Path  # private to this engine, for its sockets and files

    @property
    def load_file(self) -> Path:
        """Where the first rank keeps its load statistics."""
        return self.folder / "load"

    @property
    def cause_file(self) -> Path:
        """Where a process that fails says why."""
        return self.folder / "cause"

    @contextmanager
    def ending_on_failure(self, log_level: int) -> Iterator[None]:
        """If the block raises, this records the cause for the worker and ends all of the engine's processes."""
        try:
            yield
        except Exception as failure:
            log.log(log_level, "SGLang failed", exc_info=True)
            if not self.cause_file.exists():
                self.cause_file.write_text(self._describe(failure))
            end_engine()
            raise

    def _describe(self, failure: Exception) -> str:
        text = " ".join(str(failure).split())
        return text if isinstance(failure, StartupError) else f"SGLang raised {type(failure).__name__}: {text}"


def end_engine() -> None:
    """Ends the launcher's process group. SIGTERM spares Python's resource tracker, which then frees shared memory."""
    os.killpg(0, signal.SIGTERM)


# After `Launch`, the worker sends lists of runs and these commands.


class Stop(NamedTuple):
    run_ids: Sequence[str]


class ClearCache(NamedTuple):
    """Answered with an `Outcome`. It fails while a run is in the engine."""


class LoadWeights(NamedTuple):
    """Answered with an `Outcome`."""

    folder: Path


# The launcher's messages.


class Ready(NamedTuple):
    context_length: int
    dtype: str


class Outcome(NamedTuple):
    success: bool
    message: str


class RunFailed(NamedTuple):
    run_id: str
    cause: str


class CacheUsage(NamedTuple):
    share: float
