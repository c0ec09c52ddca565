"""Serves SessionService: sessions, their turns and their samples."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from itertools import islice

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.codec.fields import Pieces
from rolltap._wire.codec.replies import chat_chunk_field
from rolltap._wire.errors import invalid
from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap._wire.tensors import Array, to_tensor
from rolltap.router.chat.conversation import read_conversation
from rolltap.router.fronts.grpc.messages import page_size, read_request, responses
from rolltap.router.fronts.idempotency import idempotency_key
from rolltap.router.served import ServedModels
from rolltap.router.sessions.listing import list_page
from rolltap.router.sessions.samples import reading_bytes
from rolltap.router.sessions.sessions import Sessions
from rolltap.router.sessions.turns import Turns
from rolltap.serving.process.call_memory import call_account
from rolltap.serving.rpc.handlers import Context
from rolltap.v1 import session_pb2 as pb

MAX_BULK_SESSIONS = 100_000


class SessionFront:
    def __init__(self, models: ServedModels, sessions: Sessions, turns: Turns) -> None:
        self._models = models
        self._sessions = sessions
        self._turns = turns

    async def create_session(self, request: pb.CreateSessionRequest, context: Context) -> pb.CreateSessionResponse:
        session = await self._sessions.create(
            self._models.resolve(request.settings.model, exact=True),
            request.settings,
            idempotency_key(request.idempotency_key),
        )
        return pb.CreateSessionResponse(session=session)

    async def get_session(self, request: pb.GetSessionRequest, context: Context) -> pb.GetSessionResponse:
        return pb.GetSessionResponse(session=await self._sessions.get(request.session_id))

    async def list_sessions(self, request: pb.ListSessionsRequest, context: Context) -> pb.ListSessionsResponse:
        store, size = self._sessions.trees.store, page_size(request.page_size)
        sessions, token = await list_page(store, request.page_token, size, request.metadata)
        return pb.ListSessionsResponse(sessions=sessions, next_page_token=token)

    async def delete_session(self, request: pb.DeleteSessionRequest, context: Context) -> pb.DeleteSessionResponse:
        await self._sessions.delete(request.session_id, idempotency_key(request.idempotency_key))
        return pb.DeleteSessionResponse()

    async def delete_sessions(self, request: pb.DeleteSessionsRequest, context: Context) -> pb.DeleteSessionsResponse:
        session_ids, key = _distinct(request.session_ids), idempotency_key(request.idempotency_key)
        return pb.DeleteSessionsResponse(deleted=await self._sessions.delete_many(session_ids, key))

    async def take_turn(self, request: pb.TakeTurnRequest, context: Context) -> AsyncIterator[Pieces]:
        chat, key = request.chat, idempotency_key(request.idempotency_key)
        model = await self._sessions.model_of(request.session_id, self._models)
        own = await read_request(chat, context)
        batches = self._turns.take(model, request.session_id, key, own, read_conversation(chat))
        return responses(batches, chat_chunk_field)

    async def list_turns(self, request: pb.ListTurnsRequest, context: Context) -> pb.ListTurnsResponse:
        token = request.page_token or "0"
        if not (token.isascii() and token.isdigit() and len(token) < 10):
            raise invalid("page_token", "it did not come from this call")
        start, end = int(token), int(token) + page_size(request.page_size)
        tree = await self._sessions.trees.load(request.session_id)
        page = [tree.describe(turn) for turn in islice(tree.turns.values(), start, end)]
        return pb.ListTurnsResponse(turns=page, next_page_token=str(end) if end < len(tree.turns) else "")

    async def annotate(self, request: pb.AnnotateRequest, context: Context) -> pb.AnnotateResponse:
        idempotency_key(request.idempotency_key)
        await self._sessions.annotate(request)
        return pb.AnnotateResponse()

    async def get_samples(self, request: pb.GetSamplesRequest, context: Context) -> AsyncIterator[bytes]:
        if request.HasField("max_seq_len") and request.max_seq_len < 1:
            raise invalid("max_seq_len", f"must be at least 1, not {request.max_seq_len}")
        if request.session_id and request.session_ids:
            raise invalid("session_ids", "set either these or session_id")
        lengths = {}
        for session_id in _distinct(request.session_ids or [request.session_id]):
            tree = await self._sessions.trees.load(session_id)
            reserved = await call_account.get().reserve(reading_bytes(tree))
            lengths[session_id] = tree.length
            pieces = self._sessions.samples(
                tree, max_length=request.max_seq_len, include_retried=request.include_retried, release=False
            )
            async with aclosing(pieces):
                async for piece in pieces:
                    for reply in _replies(piece) if isinstance(piece, dict) else [pb.GetSamplesResponse(info=piece)]:
                        yield reply.SerializeToString()
            call_account.get().release(reserved)
        await self._sessions.release(lengths)


def _distinct(session_ids: Sequence[str]) -> list[str]:
    if len(session_ids) > MAX_BULK_SESSIONS:
        raise invalid("session_ids", f"give at most {MAX_BULK_SESSIONS} in one call, not {len(session_ids)}")
    return list(dict.fromkeys(session_ids))


def _replies(arrays: dict[str, Array]) -> Iterator[pb.GetSamplesResponse]:
    """Splits the arrays over enough replies that each reply fits the size limit.

    Every reply holds a slice of every array.
    """
    count = 1 + 2 * sum(array.nbytes for array in arrays.values()) // MAX_REPLY_BYTES
    for part in range(count):
        reply = pb.GetSamplesResponse()
        for name, array in arrays.items():
            rows = array[len(array) * part // count : len(array) * (part + 1) // count]
            is_readout = name.startswith(READOUT_PREFIX)
            field = reply.readouts[name.removeprefix(READOUT_PREFIX)] if is_readout else getattr(reply, name)
            field.CopyFrom(to_tensor(rows))
        yield reply
