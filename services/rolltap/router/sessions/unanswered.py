"""Notes a session's unanswered requests, so that an episode that was cut short is not mistaken for a complete one."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rolltap._wire.errors import ConflictError, InvalidRequestError, NotFoundError, RolltapError, UnavailableError
from rolltap.router.sessions.tree import Tree
from rolltap.router.sessions.tree_cache import TreeCache
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks
from rolltap.v1.session_store_pb2 import StoredEntry, StoredUnanswered

log = logging.getLogger(__name__)

# A request that is still running after this many seconds is noted in the store, so that other replicas see it and the
# note survives if this router is killed. A quicker request costs no extra write.
NOTE_AFTER_SECONDS = 0.25
_WAIT_SECONDS = 2.0  # how long a failing request waits for its note to be stored
_RETRY_SECONDS = 600.0  # how long a note waits for a store that is down


class Unanswered:
    def __init__(self, trees: TreeCache) -> None:
        self._trees = trees
        self._tasks = Tasks(stops_service("a task that notes an unanswered request"))
        # By session, this replica's requests that are running, or whose note is not stored yet.
        self._pending: dict[str, list[StoredUnanswered]] = {}

    def pending(self, session_id: str) -> list[StoredUnanswered]:
        return self._pending.get(session_id, [])

    @asynccontextmanager
    async def watch(self, tree: Tree, request: StoredUnanswered) -> AsyncIterator[None]:
        """Wraps the running of a request, and stores the note `request` if the request is slow or ends unanswered.

        A refused request takes its note back. A note has no effect once the request's turns are stored.
        """
        self._pending.setdefault(tree.id, []).append(request)
        writing: asyncio.Task[None] | None = None

        def write(entry: StoredEntry) -> None:
            nonlocal writing
            writing = self._tasks.start(self._store(tree, entry, writing))

        def note(running: bool) -> None:
            request.running = running
            if tree.lacks(request):
                write(StoredEntry(unanswered=request))

        timer = asyncio.get_running_loop().call_later(NOTE_AFTER_SECONDS, note, True)
        refused = False
        try:
            yield
        except (InvalidRequestError, ConflictError, NotFoundError) as failure:
            # An update, or the removal of the model or adapter, cuts the episode short as an abort does.
            refused = failure.reason != "OTHER_WEIGHTS" and (failure.reason, failure.field) != ("NOT_FOUND", "model")
            raise
        finally:
            timer.cancel()
            if not refused:
                note(False)
            elif writing:
                write(StoredEntry(refused=request))
            if writing is None:
                self._drop(tree.id, request)
            else:
                writing.add_done_callback(lambda _: self._drop(tree.id, request))
                await asyncio.wait([writing], timeout=_WAIT_SECONDS)

    async def close(self) -> None:
        await self._tasks.close()

    async def _store(self, tree: Tree, entry: StoredEntry, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        give_up = time.monotonic() + _RETRY_SECONDS
        while True:
            try:
                await self._trees.append(tree, entry, {}, lambda _: None)
                return
            except NotFoundError:  # the session was deleted
                return
            except RolltapError as failure:
                if not isinstance(failure, UnavailableError) or time.monotonic() > give_up:
                    log.error("cannot note that session %s has an unanswered request: %s", tree.id, failure)
                    return
            await asyncio.sleep(1)

    def _drop(self, session_id: str, request: StoredUnanswered) -> None:
        self._pending[session_id] = [each for each in self._pending[session_id] if each is not request]
        if not self._pending[session_id]:
            del self._pending[session_id]
