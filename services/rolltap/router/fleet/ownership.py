"""Lets only routers of one model use a store, because all its routers follow its pause and its weight version.

The store names its model. A router of another model posts a challenge, which any running router of the stored model
answers at its next poll. If no router answers, they have all stopped, and the new router takes the store over.
"""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from pathlib import Path

from rolltap._wire.errors import RolltapError
from rolltap.router.config import RouterConfig
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.shared import SharedState
from rolltap.serving.process.startup import StartupError
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks
from rolltap.v1.fleet_store_pb2 import StoredFleet, StoredModel

log = logging.getLogger(__name__)

ANSWER_SECONDS = 5.0


class Ownership:
    def __init__(self, shared: SharedState, members: Members, config: RouterConfig, tokenizer_digest: bytes) -> None:
        self._shared = shared
        self._members = members
        self._config = config
        self._tokenizer_digest = tokenizer_digest
        self._tasks = Tasks(stops_service("the task that answers another router's challenge"))

    async def take(self) -> None:
        """Raises StartupError if a router of another model is using the store."""
        deadline = time.monotonic() + ANSWER_SECONDS

        def enter(state: StoredFleet) -> None:
            state.challenged = not _same(state.model, self._model())
            if not state.challenged:
                state.model.MergeFrom(self._model())

        def take_over(state: StoredFleet) -> None:
            if state.challenged:
                log.info("no router of %s is running, so its pause and weight version are dropped", _name(state.model))
                kept = StoredFleet(
                    added=state.added, removed=state.removed, draining=state.draining, other_models=state.other_models
                )
                state.CopyFrom(kept)
                state.reset_id = secrets.token_hex(8)
                state.model.CopyFrom(self._model())

        await self._shared.change(enter)
        while not _same((state := self._shared.state).model, self._model()):
            if not state.challenged:
                raise self._refusal(state.model)
            if time.monotonic() > deadline:
                await self._shared.change(take_over)
            await asyncio.sleep(0.05)
            await self._shared.refresh()
        self._shared.owned = True
        self._shared.listeners.append(self._state_changed)
        self._state_changed(state)

    async def close(self) -> None:
        await self._tasks.close()

    def _model(self) -> StoredModel:
        """Returns this router's model, as the store names it.

        The workers' name for it does not count if --model is set and --worker is not, because workers that were added
        through the store may belong to another router.
        """
        by_workers = self._members.named and (self._config.workers or not self._config.model)
        worker_name = self._members.model.name if by_workers else ""
        flag = _real_name(self._config.model or "")
        return StoredModel(worker_name=_real_name(worker_name), flag=flag, tokenizer_digest=self._tokenizer_digest)

    def _refusal(self, stored: StoredModel) -> StartupError:
        theirs, ours = _name(stored), _name(self._model())
        other = theirs if theirs != ours else f"{theirs} with another tokenizer"
        place, flags = (
            ("this --store", "--store and --data-dir") if self._config.store else (self._config.data_dir, "--data-dir")
        )
        return StartupError(f"a running router of {other} uses {place}: give this router of {ours} its own {flags}")

    def _state_changed(self, _before: StoredFleet) -> None:
        if self._shared.state.challenged:
            self._tasks.start(self._answer())

    async def _answer(self) -> None:
        def answer(state: StoredFleet) -> None:
            if _same(state.model, self._model()):
                state.model.MergeFrom(self._model())
                state.challenged = False

        with suppress(RolltapError):  # if the store is down, the challenging router cannot start either
            await self._shared.change(answer)


def _real_name(name: str) -> str:
    """Resolves a folder to its real path, so that two paths to one folder compare equal. Other names are unchanged."""
    with suppress(OSError):
        return name and str(Path(name).resolve(strict=True))
    return name


def _same(stored: StoredModel, own: StoredModel) -> bool:
    """Whether two routers serve the same model, or the store has none yet.

    The tokenizers must match. Then the names that the workers report decide, or --model for a router with no --worker.
    """
    if stored.tokenizer_digest != own.tokenizer_digest:
        return not stored.tokenizer_digest
    if stored.worker_name and own.worker_name:
        return stored.worker_name == own.worker_name
    return bool({stored.worker_name, stored.flag} & {own.worker_name, own.flag} - {""})


def _name(model: StoredModel) -> str:
    return repr(model.worker_name or model.flag)
