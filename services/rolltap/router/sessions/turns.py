"""Takes a turn in a session: replays a repeated call, or else samples the turn and stores it before the reply ends."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial

from rolltap._wire import hooks
from rolltap._wire.chunks import ABORT, Chunk
from rolltap._wire.errors import error, invalid
from rolltap.router.chat.conversation import Conversation
from rolltap.router.config import RouterConfig
from rolltap.router.generation.generator import Batches
from rolltap.router.generation.origins import turn_origin
from rolltap.router.request import Request
from rolltap.router.served import ServedModel
from rolltap.router.sessions import settings
from rolltap.router.sessions.attachment import attach
from rolltap.router.sessions.exchange import add_turns, stored_chunks
from rolltap.router.sessions.rewards import RewardSender
from rolltap.router.sessions.stored_arrays import StoredArrays
from rolltap.router.sessions.tokenizers import check_tokenizer
from rolltap.router.sessions.tree import Tree
from rolltap.router.sessions.tree_cache import TreeCache
from rolltap.router.sessions.turn_checks import check_fit
from rolltap.router.sessions.turn_prompt import build_prompt
from rolltap.router.sessions.unanswered import Unanswered
from rolltap.serving.process.call_memory import kept
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.generation_pb2 import Capture
from rolltap.v1.session_store_pb2 import StoredEntry, StoredUnanswered


class Turns:
    def __init__(self, trees: TreeCache, unanswered: Unanswered, rewards: RewardSender, config: RouterConfig) -> None:
        self._trees = trees
        self._unanswered = unanswered
        self._rewards = rewards
        self._arrays = StoredArrays(trees.store)
        self._config = config
        self._under_way: dict[tuple[str, str], asyncio.Event] = {}

    async def take(
        self,
        model: ServedModel,
        session_id: str,
        key: str,
        request: Request,
        conversation: Conversation,
        *,
        keep_candidates: bool = False,
    ) -> Batches:
        """Yields the turn's chunks. `key` is the call's idempotency key, or empty.

        With `keep_candidates`, the turn gets at least the session's default number of top logprobs, and the front must
        cut them to the number that its caller asked for.
        """
        if request.idempotency_key:
            raise invalid("chat.idempotency_key", "in a session, set the idempotency_key of TakeTurnRequest")
        entry = StoredEntry(idempotency_key=key, request_digest=_request_digest(request, conversation) if key else b"")
        async with self._alone(session_id, key):
            tree = await self._trees.load(session_id)
            await check_tokenizer(self._trees.store, tree, model.vocabulary)
            if (earlier := tree.repeated(entry)) is None:
                own_edits = bool(request.edits)
                request = settings.for_turn(tree, request, keep_candidates=keep_candidates)
                if request.edits or request.outputs.readouts:
                    request = await self._arrays.supply(tree.id, request)
                async with aclosing(self._run(model, tree, entry, request, conversation, own_edits)) as batches:
                    async for batch in batches:
                        yield batch
                return
        await self._note_stored(model, tree, earlier)  # the router that stored the turn may have died before it said so
        for index, turn in enumerate(earlier.exchange.turns):
            yield await stored_chunks(self._trees.store, tree, tree.turns[turn.request_id], index)

    @asynccontextmanager
    async def _alone(self, session_id: str, key: str) -> AsyncIterator[None]:
        """Runs calls with the same session and idempotency key one at a time, so that a repeat waits for the first."""
        while key and (first := self._under_way.get((session_id, key))):
            await first.wait()
        ended = self._under_way[session_id, key] = asyncio.Event()
        try:
            yield
        finally:
            self._under_way.pop((session_id, key), None)
            ended.set()

    async def _run(
        self,
        model: ServedModel,
        tree: Tree,
        entry: StoredEntry,
        request: Request,
        conversation: Conversation,
        own_edits: bool,
    ) -> Batches:
        """Streams a new turn. Each choice's last chunk is held back until the turn is stored."""
        exchange = entry.exchange
        exchange.entries_seen, exchange.message_count = tree.length, len(conversation.messages) - conversation.continues
        attachment = await attach(model, tree, conversation)
        exchange.head_digest = attachment.head_digest
        exchange.parent_request_id = attachment.parent.stored.request_id if attachment.parent else ""
        note = StoredUnanswered(parent_request_id=exchange.parent_request_id, entries_seen=exchange.entries_seen)
        async with self._unanswered.watch(tree, note):
            request = _with_recording(model, tree, entry, request)
            if request.origin and request.origin.call_id:
                entry.origin.CopyFrom(request.origin)
            model.chat.check(request, attachment.conversation)
            turn = await build_prompt(model, tree.id, request, attachment, own_edits=own_edits)
            turn.describe(exchange)
            check = partial(check_fit, self._config, turn.request, attachment.parent, len(turn.added_ids))
            check(tree)

            choices, replies = model.chat.choices(attachment.conversation, turn.added_text), _Replies(request.n)
            request = model.chat.constrained(turn.request, attachment.conversation, turn.added_text)
            async with aclosing(model.chat.generate(request, turn.prompt, choices, attachment.new_messages)) as batches:
                async for batch in batches:
                    if ready := replies.add(batch):
                        yield ready

            if any(chunk.finish_reason == ABORT for chunk in replies.last_chunks):
                # No turn is stored, so every choice is marked as aborted: the agent cannot continue from any of them.
                yield [replace(chunk, finish_reason=ABORT) for chunk in replies.last_chunks]
                return
            ended = [(own, choices.parsers[index]) for index, own in enumerate(replies.chunks)]
            parts = add_turns(exchange, ended, attachment.history, attachment.new_messages)
            turn.describe_edits(exchange)
            storing = self._commit(model, tree, entry, parts, check)
            # Only the first recorded turn sends the earlier rewards, so a cancellation must not cut it short.
            await (run_to_end(storing) if tree.reward_times and not tree.first_recorded else storing)
            yield replies.last_chunks

    async def _commit(
        self,
        model: ServedModel,
        tree: Tree,
        entry: StoredEntry,
        parts: Mapping[str, bytes],
        check: Callable[[Tree], None],
    ) -> None:
        tree, earlier = await self._trees.append(tree, entry, parts, check)
        if earlier:
            problem = "another router stored a call with this idempotency key first; call again for its result"
            raise error("DUPLICATE_CALL", problem, retry_after=0)
        await self._note_stored(model, tree, entry)

    async def _note_stored(self, model: ServedModel, tree: Tree, entry: StoredEntry) -> None:
        """Tells the telemetry service of a stored turn, and of any rewards from before the session was recorded."""
        request_id = entry.exchange.turns[0].request_id
        if (recorder := model.generator.recorder) and entry.HasField("origin"):
            await recorder.note_stored_turn(entry.origin, request_id)
        if tree.first_recorded and tree.first_recorded.first_request_id == request_id:
            await self._rewards.send(tree, tree.reward_times)


class _Replies:
    """Keeps the chunks of a turn's choices, so that the turn can be stored when they have all ended."""

    def __init__(self, n: int) -> None:
        self.chunks: list[list[Chunk]] = [[] for _ in range(n)]  # by choice
        self.last_chunks: list[Chunk] = []  # of the choices that have ended

    def add(self, batch: list[Chunk]) -> list[Chunk]:
        """Keeps a batch, and returns the chunks that can be sent before the turn is stored."""
        chunks, last_chunks = self.chunks, self.last_chunks
        for chunk in batch:
            # A chunk's arrays keep the worker's whole message in memory, so all but the turn's final chunk are copied.
            is_final = chunk.finish_reason and len(last_chunks) == len(chunks) - 1
            chunks[chunk.index].append(kept(chunk, copy=not is_final))
            if chunk.finish_reason:
                last_chunks.append(chunks[chunk.index][-1])
        return [chunk for chunk in batch if not chunk.finish_reason]


def _with_recording(model: ServedModel, tree: Tree, entry: StoredEntry, request: Request) -> Request:
    """Drops a capture whose sampling leaves this session out, and sets the origin of a request that is recorded."""
    if request.capture and not hooks.is_chosen(request.capture, tree.id):
        model.generator.check_defaults(request)  # an invalid capture is refused even in a session that is left out
        request = request.uncaptured
    if (recorder := model.generator.recorder) and recorder.wants(request):
        return replace(request, origin=turn_origin(tree.id, tree.header, entry.idempotency_key, entry.request_digest))
    return request


def _request_digest(request: Request, conversation: Conversation) -> bytes:
    """Returns a digest that tells a repeated call from another with the same key.

    It omits what does not affect the tokens, such as `stream`, `cache_salt` and the deadline.
    """
    rest = [
        request.n,
        sorted(request.engine_options.items()),
        conversation.tools,
        sorted(conversation.variables.items()),
        *([request.weight_pin.wanted] if request.weight_pin else []),  # stored digests of other turns stay valid
        *([("deferred", conversation.deferred_tools)] if conversation.deferred_tools else []),
        *([] if conversation.parses_calls else ["no calls"]),
        *(["continues"] if conversation.continues else []),
        *([] if conversation.stops_in_reasoning else ["no stops in reasoning"]),
        *([request.constraint.digest] if request.constraint else []),
        *([tuple(conversation.tool_choice)] if conversation.constrains_calls else []),
        *([("labels", sorted(request.labels.items()))] if request.labels else []),
        *(edit.SerializeToString(deterministic=True) for edit in request.edits),
    ]
    hasher = hashlib.sha256(ascii(rest).encode())
    for message in (request.sampling, request.outputs, request.capture or Capture(), *conversation.messages):
        data = message.SerializeToString(deterministic=True)
        hasher.update(b"%d:%b" % (len(data), data))
    return hasher.digest()[:16]
