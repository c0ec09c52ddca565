"""What a worker keeps on its device: everything while it is awake, and while it sleeps only what an update needs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TypeAlias

from rolltap._wire.errors import error

log = logging.getLogger(__name__)


class Resident(IntEnum):
    NOTHING = 0  # the weights are in host memory, and there is no KV cache
    WEIGHTS = 1  # new weights can be loaded, but no pass can run
    EVERYTHING = 2


# Moves a backend's memory, and may be asked for what already holds. The prefix cache is empty, and no sequence is
# running. It is never asked to go from EVERYTHING to WEIGHTS.
MoveMemory: TypeAlias = Callable[[Resident], None]


class Residency:
    """Only the loop's thread calls it."""

    def __init__(self, move: MoveMemory, flush_cache: Callable[[], None]) -> None:
        self.asleep = False
        self._move = move
        self._flush_cache = flush_cache
        self._resident = Resident.EVERYTHING

    def sleep(self) -> None:
        self.asleep = True
        self.give_back()

    def wake(self) -> None:
        self.borrow(Resident.EVERYTHING)
        self.asleep = False

    def borrow(self, wanted: Resident) -> None:
        """Brings `wanted` onto the device until `give_back`. If it raises, the device holds nothing."""
        if self._resident < wanted:
            try:
                self._move(wanted)
            except Exception as failure:
                log.exception("could not wake")
                self._release()
                problem = f"the worker could not take its device's memory back, and is still asleep: {failure}"
                raise error("WORKER_FAILED", problem) from None
            self._resident = wanted

    def give_back(self) -> None:
        if self.asleep and self._resident > Resident.NOTHING:
            self._flush_cache()
            self._release()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wraps a change of the weights or of an adapter."""
        borrowed = self._resident < Resident.WEIGHTS
        self.borrow(Resident.WEIGHTS)
        try:
            yield
        finally:
            if borrowed:
                self._release()

    def _release(self) -> None:
        self._resident = Resident.NOTHING  # first, so that a release that fails halfway is followed by a whole wake
        self._move(Resident.NOTHING)
