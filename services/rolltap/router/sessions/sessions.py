"""Creates, finds, annotates and deletes sessions, and hands out their samples."""

import asyncio
import hashlib
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress

from google.protobuf.message import Message

from rolltap._wire.errors import UnavailableError, error, invalid
from rolltap._wire.ids import new_id
from rolltap._wire.tensors import Array
from rolltap.router.config import RouterConfig
from rolltap.router.json_fields import read_json_map
from rolltap.router.request import Request
from rolltap.router.served import ServedModel, ServedModels
from rolltap.router.sessions.listing import describe
from rolltap.router.sessions.rewards import RewardSender
from rolltap.router.sessions.samples import samples
from rolltap.router.sessions.settings import new_header, with_defaults
from rolltap.router.sessions.stored_arrays import array_parts
from rolltap.router.sessions.tree import Tree
from rolltap.router.sessions.tree_cache import SESSION_ID, TreeCache
from rolltap.router.sessions.unanswered import Unanswered
from rolltap.router.shared_arrays import take_arrays
from rolltap.v1.session_pb2 import AnnotateRequest, SampleInfo, Session, SessionSettings
from rolltap.v1.session_store_pb2 import StoredEntry, StoredSession

MAX_SETTINGS_BYTES = MAX_METADATA_BYTES = 256 * 1024
_DELETES_AT_ONCE = 16  # the store commits concurrent writes together


class Sessions:
    def __init__(self, trees: TreeCache, unanswered: Unanswered, rewards: RewardSender, config: RouterConfig) -> None:
        self.trees = trees
        self.created = 0
        self._unanswered = unanswered
        self.rewards = rewards
        self._config = config

    async def create(self, model: ServedModel, asked: SessionSettings, key: str) -> Session:
        arrays = await take_arrays(asked.outputs.readouts, asked.edits)
        if asked.ByteSize() > MAX_SETTINGS_BYTES:
            raise invalid("settings", f"they take {asked.ByteSize()} bytes; the most is {MAX_SETTINGS_BYTES}")
        read_json_map(asked.metadata, "metadata")
        stored = new_header(asked, self._config)
        stored.request_digest = _digest(asked)
        stored.model, stored.tokenizer_digest = model.name, model.vocabulary.digest
        model.generator.check_defaults(with_defaults(stored.settings, Request(arrays=arrays)))
        stored.create_time.GetCurrentTime()
        # The id is derived from the idempotency key, so that a repeated call finds the session that the first created.
        session_id = hashlib.sha256(key.encode()).hexdigest()[:32] if key else new_id()
        header = await self.trees.store.create(session_id, stored.SerializeToString(), hold=not asked.evaluation)
        first = StoredSession.FromString(header)
        if first.request_digest != stored.request_digest:
            raise invalid("idempotency_key", "it was used for a session with other settings")
        # A router may die between the two writes. The caller then has no id yet, and its repeat stores the arrays.
        if arrays and not (tree := await self.trees.load(session_id)).has_arrays:
            parts = await asyncio.to_thread(array_parts, arrays)
            await self.trees.append(tree, StoredEntry(arrays=True), parts, lambda tree: None)
        self.created += first.create_time == stored.create_time
        return describe(session_id, first)

    async def get(self, session_id: str) -> Session:
        return describe(session_id, (await self.trees.load(session_id)).stored)

    async def model_of(self, session_id: str, models: ServedModels) -> ServedModel:
        """The model that the session was created on. No name that a turn sends can change it."""
        return models.resolve((await self.trees.load(session_id)).stored.settings.model, exact=True)

    async def delete(self, session_id: str, key: str) -> None:
        if not await self._delete(session_id, key):
            raise await self.trees.missing(session_id)

    async def delete_many(self, session_ids: Sequence[str], key: str) -> int:
        """Returns how many of the sessions existed."""
        deleted = 0
        for start in range(0, len(session_ids), _DELETES_AT_ONCE):
            group = session_ids[start : start + _DELETES_AT_ONCE]
            deleted += sum(await asyncio.gather(*(self._delete(session_id, key) for session_id in group)))
        return deleted

    async def _delete(self, session_id: str, key: str) -> bool:
        self.trees.forget(session_id)
        return bool(SESSION_ID.fullmatch(session_id)) and await self.trees.store.delete(session_id, key)

    async def samples(
        self, tree: Tree, *, max_length: int | None, include_retried: bool = False, release: bool = True
    ) -> AsyncGenerator[SampleInfo | dict[str, Array], None]:
        """Yields each sample's info, followed by pieces of its arrays.

        With `release`, the session counts as fetched after the last piece.
        """
        length, leaves = tree.length, tree.leaves(include_retried=include_retried)
        aborted = tree.aborted_leaves(self._unanswered.pending(tree.id))
        async with aclosing(samples(self.trees.store, tree, leaves, aborted, max_length)) as pieces:
            async for piece in pieces:
                yield piece
        if release:
            await self.release({tree.id: length})

    async def release(self, lengths: Mapping[str, int]) -> None:
        """Marks sessions as fetched, so that --session-ttl applies, unless their logs have grown past `lengths`."""
        with suppress(UnavailableError):  # the samples were delivered, and a failed release only delays expiry
            for session_id, length in lengths.items():
                await self.trees.store.release(session_id, length)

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

        tree, _ = await self.trees.append(await self.trees.load(request.session_id), entry, {}, check)
        if request.HasField("reward"):
            await self.rewards.send(tree, [request.request_id])


def _digest(message: Message) -> bytes:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()[:16]
