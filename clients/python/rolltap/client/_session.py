"""Handles on a session. They hold only its id, so any client of any replica can make one."""

import json
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Unpack

from rolltap._wire.codec.reply_reader import Replies, chat_chunks
from rolltap._wire.errors import converting
from rolltap._wire.messages import json_values
from rolltap.client._blocking import blocking, blocking_stream
from rolltap.client._chat import Choice, Reply, read_choices, read_reply
from rolltap.client._options import ChatOptions, chat_request, set_fields
from rolltap.client._samples import Sample, Turn, read_samples, read_turn
from rolltap.client._transport import Transport
from rolltap.v1 import session_pb2 as pb


@dataclass(frozen=True)
class SessionInfo:
    id: str
    evaluation: bool
    metadata: dict[str, Any]
    create_time: datetime
    model: str = ""
    """The name that it was created with. Empty means the default model."""


def read_info(session: pb.Session) -> SessionInfo:
    metadata = {name: json.loads(value) for name, value in session.settings.metadata.items()}
    return SessionInfo(
        session.id, session.settings.evaluation, metadata, session.create_time.ToDatetime(UTC), session.settings.model
    )


def new_key(given: str | None = None) -> str:
    return given or secrets.token_hex(16)


async def fetch_samples(transport: Transport, request: pb.GetSamplesRequest, timeout: float | None) -> list[Sample]:
    rpc = "SessionService/GetSamples"
    return await transport.retrying(
        lambda left: read_samples(transport.stream(rpc, request, pb.GetSamplesResponse.FromString, left)), timeout
    )


class AsyncSession:
    """From `AsyncClient.create_session` or `AsyncClient.session`."""

    def __init__(self, transport: Transport, session_id: str) -> None:
        self.id = session_id
        self._transport = transport

    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        """Takes a turn. Send the whole history, with earlier replies as they came.

        Args:
            idempotency_key: A repeat with the same key returns the first result. By default each call has its own.
            options: As in `Client.chat`. They replace the session's defaults.
        """
        request = self._turn(messages, options, idempotency_key, stream=False)
        return await self._transport.retrying(lambda left: read_reply(self._take(request, left)), timeout)

    def stream_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Choice, None]:
        """Like `chat`, but yields each addition to a message. The turn is stored before any choice's last piece."""
        request = self._turn(messages, options, idempotency_key, stream=True)
        return read_choices(
            self._transport.stream_retrying(lambda left: self._take(request, left), timeout), stream=True
        )

    async def samples(
        self, *, max_seq_len: int | None = None, include_retried: bool = False, timeout: float | None = None
    ) -> list[Sample]:
        """One sample for each surviving leaf, oldest first.

        Args:
            max_seq_len: Cuts each sample, in all its arrays, to this many tokens.
            include_retried: Also returns the attempts that a retry replaced. Annotated ones are always returned.
        """
        request = set_fields(
            pb.GetSamplesRequest(), session_id=self.id, max_seq_len=max_seq_len, include_retried=include_retried
        )
        return await fetch_samples(self._transport, request, timeout)

    async def annotate(
        self,
        *,
        reward: float | None = None,
        metadata: Mapping[str, Any] | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sets the reward or adds metadata: of every sample, or of those that have the turn `request_id`.

        That turn also keeps them as its own, in each sample's `turns`.
        """
        request = pb.AnnotateRequest(idempotency_key=new_key())
        set_fields(request, session_id=self.id, reward=reward, request_id=request_id)
        with converting("metadata"):
            request.metadata.update(json_values(metadata or {}))
        await self._transport.call_retrying("SessionService/Annotate", request, pb.AnnotateResponse, timeout)

    async def info(self, *, timeout: float | None = None) -> SessionInfo:
        request = set_fields(pb.GetSessionRequest(), session_id=self.id)
        reply = await self._transport.call_retrying(
            "SessionService/GetSession", request, pb.GetSessionResponse, timeout
        )
        return read_info(reply.session)

    async def turns(self, *, timeout: float | None = None) -> list[Turn]:
        """Every turn of the tree, in the order that they were stored."""
        request = set_fields(pb.ListTurnsRequest(), session_id=self.id)
        pages = self._transport.pages("SessionService/ListTurns", request, pb.ListTurnsResponse, timeout)
        return [read_turn(turn) async for page in pages for turn in page.turns]

    async def delete(self, *, timeout: float | None = None) -> None:
        request = set_fields(pb.DeleteSessionRequest(idempotency_key=new_key()), session_id=self.id)
        await self._transport.call_retrying("SessionService/DeleteSession", request, pb.DeleteSessionResponse, timeout)

    def _turn(
        self, messages: Sequence[Mapping[str, Any]], options: ChatOptions, key: str | None, *, stream: bool
    ) -> pb.TakeTurnRequest:
        request = pb.TakeTurnRequest(chat=chat_request(messages, options, stream=stream))
        return set_fields(request, session_id=self.id, idempotency_key=new_key(key))

    def _take(self, request: pb.TakeTurnRequest, timeout: float | None) -> Replies:
        return self._transport.stream("SessionService/TakeTurn", request, chat_chunks, timeout)


class Session:
    """From `Client.create_session` or `Client.session`."""

    def __init__(self, twin: AsyncSession) -> None:
        self.id = twin.id
        self._twin = twin

    chat = blocking(AsyncSession.chat)
    stream_chat = blocking_stream(AsyncSession.stream_chat)
    samples = blocking(AsyncSession.samples)
    annotate = blocking(AsyncSession.annotate)
    info = blocking(AsyncSession.info)
    turns = blocking(AsyncSession.turns)
    delete = blocking(AsyncSession.delete)
