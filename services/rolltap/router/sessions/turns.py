"""Takes a turn: finds where it attaches, runs it, and stores it before its reply ends."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from datetime import UTC
from functools import partial

from rolltap._wire import hooks
from rolltap._wire.chunks import ABORT, LENGTH, Chunk
from rolltap._wire.errors import error, invalid
from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.joins import Joiner, head_inputs
from rolltap.router.chat.replies import Chat
from rolltap.router.chat.variables import check_variables
from rolltap.router.config import RouterConfig
from rolltap.router.generation.generator import Batches
from rolltap.router.generation.origins import turn_origin
from rolltap.router.request import Lineage, Prompt, Request
from rolltap.router.sessions import settings
from rolltap.router.sessions.exchange import add_turns, stored_chunks
from rolltap.router.sessions.matching import History
from rolltap.router.sessions.shared_rows import share_rows
from rolltap.router.sessions.tokenizers import check_tokenizer
from rolltap.router.sessions.tree import Head, Tree, Turn, sequence
from rolltap.router.sessions.tree_cache import Trees
from rolltap.router.sessions.unanswered import Unanswered
from rolltap.v1.generation_pb2 import Capture
from rolltap.v1.session_store_pb2 import StoredEntry, StoredExchange, StoredUnanswered


class Turns:
    def __init__(self, chat: Chat, trees: Trees, unanswered: Unanswered, config: RouterConfig) -> None:
        self._chat = chat
        self._joiner = Joiner(chat.template)
        self._trees = trees
        self._unanswered = unanswered
        self._config = config
        self._under_way: dict[tuple[str, str], asyncio.Event] = {}

    async def take(
        self, session_id: str, key: str, request: Request, conversation: Conversation, *, keep_candidates: bool = False
    ) -> Batches:
        """A front that cuts the reply's candidates to what its caller asked for sets `keep_candidates`."""
        if request.idempotency_key:
            raise invalid("chat.idempotency_key", "in a session, set the idempotency_key of TakeTurnRequest")
        entry = StoredEntry(idempotency_key=key, request_digest=_request_digest(request, conversation))
        async with self._alone(session_id, key):
            tree = await self._trees.load(session_id)
            await check_tokenizer(self._trees.store, tree, self._chat.generator.vocabulary)
            if (earlier := tree.repeated(entry)) is None:
                request = settings.for_turn(tree, request, keep_candidates=keep_candidates)
                async with aclosing(self._run(tree, entry, request, conversation)) as batches:
                    async for batch in batches:
                        yield batch
                return
        for index, turn in enumerate(earlier.exchange.turns):
            yield await stored_chunks(self._trees.store, tree, tree.turns[turn.request_id], index)

    @asynccontextmanager
    async def _alone(self, session_id: str, key: str) -> AsyncIterator[None]:
        """A repeat that arrives while the first call runs waits for it."""
        while key and (first := self._under_way.get((session_id, key))):
            await first.wait()
        ended = self._under_way[session_id, key] = asyncio.Event()
        try:
            yield
        finally:
            self._under_way.pop((session_id, key), None)
            ended.set()

    async def _run(self, tree: Tree, entry: StoredEntry, request: Request, conversation: Conversation) -> Batches:
        exchange = entry.exchange
        exchange.entries_seen, exchange.message_count = tree.length, len(conversation.messages)
        inputs = head_inputs(conversation)
        # A template that writes the date must write the same one all session long.
        began = tree.stored.create_time.ToDatetime(UTC)
        conversation = replace(conversation, variables={"strftime_now": began.strftime, **conversation.variables})
        history = History(conversation.messages, strict=tree.stored.settings.strict_matching)
        if tree.last_head.inputs != inputs:
            check_variables(self._chat.template, conversation)  # rendering the head would blame the messages
            tree.last_head = Head(inputs, await asyncio.to_thread(self._joiner.head, conversation))
        exchange.head_digest = tree.last_head.digest
        parent = history.find(tree, exchange.head_digest)
        exchange.parent_request_id = parent.stored.request_id if parent else ""
        note = StoredUnanswered(parent_request_id=exchange.parent_request_id, entries_seen=exchange.entries_seen)
        async with (
            self._unanswered.watch(tree, note),
            aclosing(self._answer(tree, entry, request, conversation, history, parent)) as batches,
        ):
            async for batch in batches:
                yield batch

    async def _answer(
        self,
        tree: Tree,
        entry: StoredEntry,
        request: Request,
        conversation: Conversation,
        history: History,
        parent: Turn | None,
    ) -> Batches:
        """Samples the turns that continue `parent`, and stores them before it yields their last chunks."""
        exchange = entry.exchange
        if request.capture and not hooks.is_chosen(request.capture, tree.id):
            self._chat.generator.check_defaults(request)  # a bad capture is refused in every session
            request = request.uncaptured
        if (recorder := self._chat.generator.recorder) and recorder.wants(request):
            origin = turn_origin(tree.id, tree.header, entry.idempotency_key, entry.request_digest)
            request = replace(request, origin=origin)
        self._chat.check(request, conversation)
        text, added = await self._tokenize(conversation, parent)
        request, prompt = await self._prompt(tree, request, parent, added)
        _describe(exchange, request, prompt, added)
        check = partial(self._check_fit, request, parent, len(added))
        check(tree)

        choices = self._chat.choices(conversation, text)
        chunks: list[list[Chunk]] = [[] for _ in range(request.n)]
        unsent: list[Chunk] = []
        async with aclosing(self._chat.generate(request, prompt, choices)) as batches:
            async for batch in batches:
                for chunk in batch:
                    # A view keeps its worker's whole message alive, so only the turn's very last chunk may be one.
                    is_last = chunk.finish_reason and len(unsent) == request.n - 1
                    chunks[chunk.index].append(chunk if is_last else chunk.copy())
                    if chunk.finish_reason:
                        unsent.append(chunks[chunk.index][-1])
                if ready := [chunk for chunk in batch if not chunk.finish_reason]:
                    yield ready

        if any(chunk.finish_reason == ABORT for chunk in unsent):
            # No turn is stored, so no choice may look like one that the agent can go on from.
            unsent = [replace(chunk, finish_reason=ABORT) for chunk in unsent]
        else:
            new_messages = conversation.messages[parent.exchange.stored.message_count + 1 if parent else 0 :]
            ended = [(own, choices.parsers[index].open_marker) for index, own in enumerate(chunks)]
            if await self._trees.append(tree, entry, add_turns(exchange, ended, history, new_messages), check):
                problem = "another router stored a call with this idempotency key first; call again for its result"
                raise error("DUPLICATE_CALL", problem, retry_after=0)
            if recorder:
                recorder.note_stored_turn(request, exchange.turns[0].request_id)
        yield unsent

    async def _tokenize(self, conversation: Conversation, parent: Turn | None) -> tuple[str, Array]:
        """The text and tokens that the prompt adds to `parent`."""
        if parent is None:
            return await self._chat.tokenize(conversation)
        index = parent.exchange.stored.message_count
        self._chat.check_size(conversation.messages[index + 1 :])
        last = int(parent.token_ids[-1])
        return await asyncio.to_thread(self._joiner.join, conversation, index, last, parent.stored.open_marker)

    async def _prompt(self, tree: Tree, request: Request, parent: Turn | None, added: Array) -> tuple[Request, Prompt]:
        """Asks only for rows that are new. The parent's last token has none yet, since no pass consumed it."""
        lineage = Lineage(tree.id, parent.exchange.depth + 1, parent.stored.request_id) if parent else Lineage(tree.id)
        if parent and (request.outputs.routed_experts or request.outputs.indexer_topk):
            request.outputs.routed_experts_start = parent.end - 1
        if parent and request.capture and (recorder := self._chat.generator.recorder):
            lineage = await share_rows(lineage, parent, request.capture, parent.end + len(added), recorder)
        return request, replace(
            self._chat.generator.prompt(request, sequence(parent, added), "messages"), lineage=lineage
        )

    def _check_place(self, tree: Tree, parent: Turn | None) -> None:
        if self._config.history == "linear" and tree.exchanges:
            # Either it takes the last turn's place, or it continues that turn or a sibling of it.
            places = [parent.stored.request_id, parent.exchange.stored.parent_request_id] if parent else [""]
            if tree.exchanges[-1].stored.parent_request_id not in places:
                problem = "they neither continue nor retry the last turn, and the router has --history linear"
                raise error("HISTORY_DIVERGED", f"messages: {problem}", field="messages")
        if parent and parent.stored.finish_reason == LENGTH and not tree.stored.settings.extend_after_length:
            field = f"messages[{parent.exchange.stored.message_count}]"
            advice = "retry it, or create the session with extend_after_length"
            raise error("TURN_CUT_OFF", f"{field}: this turn was cut by length; {advice}", field=field)

    def _check_fit(self, request: Request, parent: Turn | None, added_tokens: int, tree: Tree) -> None:
        """Runs again just before the append, since other turns may have been stored meanwhile."""
        self._check_place(tree, parent)
        settings.check_fixed(tree, request)
        for count, limit, unit in (
            (len(tree.turns) + request.n, self._config.max_session_turns, "turns"),
            (tree.token_count + added_tokens, self._config.max_session_tokens, "tokens"),
        ):
            if count > limit:
                raise error("SESSION_FULL", f"the session may have {limit} {unit} (--max-session-{unit}), not {count}")


def _describe(exchange: StoredExchange, request: Request, prompt: Prompt, added: Array) -> None:
    exchange.prompt_token_ids = added.tobytes()
    exchange.temperature = settings.temperature(request)
    exchange.outputs.CopyFrom(request.outputs)
    if request.capture:
        exchange.capture.CopyFrom(request.capture)
        exchange.capture_start = prompt.lineage.capture_start


def _request_digest(request: Request, conversation: Conversation) -> bytes:
    """Of all that decides the result, which streaming and the deadline do not."""
    rest = [
        request.n,
        sorted(request.engine_options.items()),
        conversation.tools,
        sorted(conversation.variables.items()),
    ]
    hasher = hashlib.sha256(ascii(rest).encode())
    for message in (request.sampling, request.outputs, request.capture or Capture(), *conversation.messages):
        data = message.SerializeToString(deterministic=True)
        hasher.update(b"%d:%b" % (len(data), data))
    return hasher.digest()[:16]
