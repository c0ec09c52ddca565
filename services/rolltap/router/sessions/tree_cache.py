"""Caches recently used session trees, and keeps them in step with a store that other routers also write to."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from rolltap._wire.channels import MIB
from rolltap._wire.errors import RolltapError, error
from rolltap.router.sessions.tree import Tree
from rolltap.router.store.base import Store
from rolltap.v1.session_store_pb2 import StoredEntry

SESSION_ID = re.compile("[0-9a-f]{32}")


class TreeCache:
    def __init__(self, store: Store, cache_mb: int) -> None:
        self.store = store
        self.nbytes = 0
        self.stored_turns = 0
        self._limit = cache_mb * MIB
        self._cached: OrderedDict[str, tuple[Tree, int]] = OrderedDict()  # least recently used first, with sizes

    @property
    def cached(self) -> int:
        return len(self._cached)

    async def load(self, session_id: str) -> Tree:
        """Returns the up-to-date tree. It always reads the store, but only for the entries that the cache lacks."""
        if not SESSION_ID.fullmatch(session_id):
            raise await self.missing(session_id)
        tree, _ = self._cached.get(session_id, (None, 0))
        # The last cached entry is read again, to detect a store restored from a backup or a session that was recreated.
        start, overlap = (tree.length - 1, [tree.last_entry]) if tree and tree.length else (0, [])
        log = await self.store.read(session_id, start)
        if log is None:
            self.forget(session_id)
            raise await self.missing(session_id)
        if tree and (log.header != tree.header or log.entries[: len(overlap)] != overlap):
            self.forget(session_id)
            return await self.load(session_id)
        tree = tree or Tree(session_id, log.header)
        for entry in log.entries[tree.length - start :]:  # another task may have added some meanwhile
            tree.add(entry)
        self._keep(tree)
        return tree

    async def append(
        self, tree: Tree, entry: StoredEntry, parts: Mapping[str, bytes], check: Callable[[Tree], None]
    ) -> tuple[Tree, StoredEntry | None]:
        """Appends `entry` if `check` passes on the tree as it stands just before the append.

        If the entry's idempotency key is already in the log, stores nothing. Returns a tree that has the entry,
        and the earlier entry if there was one.
        """
        entry.time.GetCurrentTime()
        data = entry.SerializeToString()
        while (earlier := tree.repeated(entry)) is None:
            check(tree)
            index = tree.length
            hold, urgent = not tree.stored.settings.evaluation, entry.WhichOneof("kind") in ("unanswered", "refused")
            if await self.store.append(tree.id, tree.header, index, data, parts, hold=hold, urgent=urgent):
                self.stored_turns += len(entry.exchange.turns)
                if tree.length == index:
                    tree.add(data)
                    self._keep(tree)
                break
            header, tree = tree.header, await self.load(tree.id)
            if tree.header != header or tree.length <= index:  # the session was recreated or restored meanwhile
                raise await self.missing(tree.id)
        return tree, earlier

    async def missing(self, session_id: str) -> RolltapError:
        """The error for a session that the store does not have."""
        if SESSION_ID.fullmatch(session_id) and (expiry := await self.store.expiry(session_id)):
            when = datetime.fromtimestamp(expiry, UTC).isoformat(timespec="seconds")
            why = "it went unused for too long (--session-ttl, --unfetched-session-ttl)"
            return error("NOT_FOUND", f"session {session_id} expired at {when}: {why}", expired=when)
        return error("NOT_FOUND", f"there is no session {session_id[:64]!r}: it is unknown, or was deleted")

    def forget(self, session_id: str) -> None:
        _, size = self._cached.pop(session_id, (None, 0))
        self.nbytes -= size

    def _keep(self, tree: Tree) -> None:
        self.forget(tree.id)
        if tree.nbytes <= self._limit:
            self._cached[tree.id] = tree, tree.nbytes
            self.nbytes += tree.nbytes
        while self.nbytes > self._limit:
            self.forget(next(iter(self._cached)))
