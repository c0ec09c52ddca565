"""What the worker and the engine's first process tell each other."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rolltap.worker.backends.shared.residency import Resident
from rolltap.worker.config import WorkerConfig


class Launch(NamedTuple):
    """The worker's first message."""

    config: WorkerConfig
    hook_settings: str
    folder: Path  # private to the worker and its engine, for their sockets and files


# After `Launch`, the worker sends lists of runs and these commands.


class Stop(NamedTuple):
    run_ids: Sequence[str]


class ClearCache(NamedTuple):
    """Answered with an `Outcome`. It may fail while a run is in the engine, and is then sent again."""


class LoadWeights(NamedTuple):
    """Answered with an `Outcome`."""

    folder: Path


class SetResident(NamedTuple):
    """Answered with an `Outcome`."""

    resident: Resident


class LoadAdapter(NamedTuple):
    """Answered with an `Outcome`."""

    number: int
    folder: Path


class UnloadAdapter(NamedTuple):
    """Answered with an `Outcome`."""

    number: int


# The engine's messages.


class Ready(NamedTuple):
    context_length: int
    dtype: str
    update_refusal: str | None = None
    sleep_refusal: str | None = None


class Outcome(NamedTuple):
    success: bool
    message: str = ""


class RunFailed(NamedTuple):
    run_id: str
    cause: str


class CacheUsage(NamedTuple):
    share: float
