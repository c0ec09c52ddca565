"""What the worker needs of vLLM or SGLang, on its own side of the engine's process boundary."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from rolltap.worker.backends.shared.residency import Resident
from rolltap.worker.config import WorkerConfig

_numbers = itertools.count()


def new_run_id() -> str:
    """Each is above all earlier ones, as text."""
    return f"rolltap-{next(_numbers):016x}"


@dataclass(frozen=True, slots=True)
class Run:
    """One request to the engine, for one sequence. A rollout takes several runs if the worker stops it on the way."""

    id: str  # all have the same length, and none is used twice
    token_ids: list[int]
    max_tokens: int
    stop_token_ids: Collection[int]  # the engine must stop at no other token, not even its end of text
    reusable: int | None  # at most this many leading positions may come from the prefix cache; None is any number
    plan: str  # for `PassHook.add_run` on every rank
    cache_salt: str | None = None  # runs share cached prefixes only if this is equal
    adapter: int = 0  # the number of a loaded adapter, or 0. Runs share a cached prefix only if this is equal.

    def is_complete(self, output: Sequence[int]) -> bool:
        """Whether the engine may end the run with these output tokens."""
        return len(output) >= self.max_tokens or (bool(output) and output[-1] in self.stop_token_ids)


class Engine(Protocol):
    """One thread makes every call, except that any thread may call `problem` and `kv_cache_usage`.

    The worker reads no token from the engine's own replies. They come from the `PassHook`.
    """

    @property
    def context_length(self) -> int:
        """The engine runs every request to its end whose `token_ids` and `max_tokens` add up to at most this."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model computes in."""

    @property
    def update_refusal(self) -> str | None:
        """Says why the engine cannot load new weights into this model, if it cannot."""

    @property
    def sleep_refusal(self) -> str | None:
        """Says why the engine cannot free its device's memory and keep its weights, if it cannot."""

    def start(self, runs: Sequence[Run]) -> None:
        """Queues the runs in order, and does not wait."""

    def stop(self, run_ids: Sequence[str]) -> None:
        """Aborts the runs, and does not wait. Some may have ended. What they computed stays in the prefix cache."""

    def clear_cache(self) -> None:
        """Waits for the runs to leave the engine, all of which have ended or been stopped. Empties the prefix cache."""

    def load_weights(self, folder: Path) -> None:
        """Loads a checked, whole set of safetensors files, named as in the model's checkpoint, on every rank.

        It follows `clear_cache`, so no run is in the engine. The folder holds only the files and their index.
        """

    def move_memory(self, resident: Resident) -> None:
        """A `MoveMemory`, through the engine's own sleep mode."""

    def load_adapter(self, number: int, folder: Path) -> None:
        """Loads a PEFT folder on every rank, while runs go on. If it raises, the engine does not hold the adapter."""

    def unload_adapter(self, number: int) -> None:
        """Frees an adapter whose runs have all ended or been stopped."""

    def problem(self) -> str | None:
        """Says why the engine can run nothing more, such as a process that has died."""

    def kv_cache_usage(self) -> float:
        """The share of the KV cache that runs hold, as last reported."""

    def close(self) -> None:
        """Ends the engine's processes."""


class StartEngine(Protocol):
    def __call__(self, config: WorkerConfig, hook_settings: str, on_failure: Callable[[str, str], None]) -> Engine:
        """Starts the engine and waits until it serves, or raises StartupError.

        Args:
            hook_settings: For the `PassHook` on every rank.
            on_failure: Takes a run's id and the cause, if the engine refuses the run or ends it before it
                `is_complete`. A call for a run that has been stopped is ignored. Any thread may call it.
        """
