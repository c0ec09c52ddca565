"""Creates, finds, annotates and deletes sessions, and hands out their samples."""

import hashlib
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from google.protobuf.message import Message

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.errors import UnavailableError, error, invalid
from rolltap._wire.ids import new_id
from rolltap._wire.tensors import Array
from rolltap.router.config import RouterConfig
from rolltap.router.generation.generator import read_json_map
from rolltap.router.request import Request
from rolltap.router.served import ServedModel
from rolltap.router.sessions.samples import samples
from rolltap.router.sessions.settings import new_header, with_defaults
from rolltap.router.sessions.tree import Tree
from rolltap.router.sessions.tree_cache import SESSION_ID, TreeCache
from rolltap.router.sessions.unanswered import Unanswered
from rolltap.v1.session_pb2 import AnnotateRequest, SampleInfo, Session, SessionSettings
from rolltap.v1.session_store_pb2 import StoredEntry, StoredSession

MAX_SETTINGS_BYTES = MAX_METADATA_BYTES = 256 * 1024
# How many session headers are read from the store at a time, which bounds the memory that a listing takes.
_LIST_STEP = 50


class Sessions:
    def __init__(self, trees: TreeCache, unanswered: Unanswered, config: RouterConfig) -> None:
        self.trees = trees
        self.created = 0
        self._unanswered = unanswered
        self._config = config

    async def create(self, model: ServedModel, asked: SessionSettings, key: str) -> Session:
        if asked.ByteSize() > MAX_SETTINGS_BYTES:
            raise invalid("settings", f"they take {asked.ByteSize()} bytes; the most is {MAX_SETTINGS_BYTES}")
        read_json_map(asked.metadata, "metadata")
        stored = new_header(asked, self._config)
        stored.request_digest = _digest(asked)
        stored.model, stored.tokenizer_digest = model.info.name, model.vocabulary.digest
        model.generator.check_defaults(with_defaults(stored.settings, Request()))
        stored.create_time.GetCurrentTime()
        # The id is derived from the idempotency key, so that a repeated call finds the session that the first created.
        session_id = hashlib.sha256(key.encode()).hexdigest()[:32] if key else new_id()
        header = await self.trees.store.create(session_id, stored.SerializeToString(), hold=not asked.evaluation)
        first = StoredSession.FromString(header)
        if first.request_digest != stored.request_digest:
            raise invalid("idempotency_key", "it was used for a session with other settings")
        self.created += first.create_time == stored.create_time
        return _describe(session_id, first)

    async def get(self, session_id: str) -> Session:
        return _describe(session_id, (await self.trees.load(session_id)).stored)

    async def page(self, after: str, size: int) -> tuple[list[Session], str]:
        """Returns up to `size` sessions with ids above `after`, and the next page's `after`, empty at the end."""
        if after and not SESSION_ID.fullmatch(after):
            raise invalid("page_token", "it did not come from this call")
        sessions: list[Session] = []
        room = MAX_REPLY_BYTES
        while headers := await self.trees.store.headers(after, _LIST_STEP):
            for session_id, header in headers:
                room -= len(header) + 64
                if len(sessions) == size or room < 0:
                    return sessions, after
                sessions.append(_describe(session_id, StoredSession.FromString(header)))
                after = session_id
        return sessions, ""

    async def delete(self, session_id: str, key: str) -> None:
        self.trees.forget(session_id)
        if not (SESSION_ID.fullmatch(session_id) and await self.trees.store.delete(session_id, key)):
            raise await self.trees.missing(session_id)

    async def samples(
        self, tree: Tree, *, max_length: int | None, include_retried: bool = False
    ) -> AsyncGenerator[SampleInfo | dict[str, Array], None]:
        """Yields each sample's info, followed by pieces of its arrays.

        After the last piece, the session counts as fetched, so --session-ttl applies to it.
        """
        length, leaves = tree.length, tree.leaves(include_retried=include_retried)
        aborted = tree.aborted_leaves(self._unanswered.pending(tree.id))
        async with aclosing(samples(self.trees.store, tree, leaves, aborted, max_length)) as pieces:
            async for piece in pieces:
                yield piece
        with suppress(UnavailableError):  # the samples were delivered, and a failed release only delays expiry
            await self.trees.store.release(tree.id, length)

    async def annotate(self, request: AnnotateRequest) -> None:
        if not math.isfinite(request.reward):
            raise invalid("reward", f"must be finite, not {request.reward}")
        read_json_map(request.metadata, "metadata")
        entry = StoredEntry(idempotency_key=request.idempotency_key, annotation=request)
        entry.annotation.session_id = entry.annotation.idempotency_key = ""
        entry.annotation.SetInParent()
        entry.request_digest = _digest(entry.annotation)

        def check(tree: Tree) -> None:
            if request.request_id and request.request_id not in tree.turns:
                raise error("NOT_FOUND", f"the session has no turn {request.request_id[:64]!r}", field="request_id")
            if len(tree.annotations) >= (limit := self._config.max_session_turns):
                raise error("SESSION_FULL", f"the session may have {limit} annotations (--max-session-turns)")
            notes = (*tree.annotations, request)
            if sum(AnnotateRequest(metadata=note.metadata).ByteSize() for note in notes) > MAX_METADATA_BYTES:
                raise invalid("metadata", f"a session's annotations may have {MAX_METADATA_BYTES} bytes of it in all")

        await self.trees.append(await self.trees.load(request.session_id), entry, {}, check)


def _describe(session_id: str, stored: StoredSession) -> Session:
    return Session(id=session_id, settings=stored.settings, create_time=stored.create_time)


def _digest(message: Message) -> bytes:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()[:16]
