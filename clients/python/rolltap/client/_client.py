"""The router's clients."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from rolltap._wire.chunks import Chunk
from rolltap._wire.codec.reply_reader import Replies, chat_chunks, rollout_chunks
from rolltap._wire.credentials import Credentials
from rolltap._wire.errors import converting
from rolltap._wire.messages import json_values
from rolltap._wire.tls import Tls
from rolltap.client._blocking import blocking, blocking_stream
from rolltap.client._bulk_sessions import BulkSessionCalls
from rolltap.client._chat import Choice, Reply, read_choices, read_reply
from rolltap.client._fleet import FleetCalls
from rolltap.client._options import (
    ChatOptions,
    Options,
    Prompt,
    ScoreOptions,
    SessionOptions,
    chat_request,
    generate_request,
    score_request,
    set_fields,
    set_options,
)
from rolltap.client._rollout import Rollout, collect
from rolltap.client._session import AsyncSession, Session, new_key
from rolltap.client._transport import RETRY_SECONDS, AsyncTransport, BlockingTransport, Transport
from rolltap.v1 import session_pb2 as pb
from rolltap.v1.chat_pb2 import ChatRequest
from rolltap.v1.generation_pb2 import AbortRequest, AbortResponse, GenerateRequest, ScoreRequest

P = ParamSpec("P")
A = TypeVar("A")
B = TypeVar("B")
# Makes a call, given the time left.
_Attempt = Callable[[float | None], Replies]

DEFAULT_ADDRESS = "127.0.0.1:7400"
# Reasons that the client does not retry. The router has already used up --max-attempts, perhaps on a request that
# crashes workers.
_FINAL = ("WORKER_LOST",)


class _Calls(BulkSessionCalls, FleetCalls):
    """Every call on the router, over either transport."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def generate(
        self, prompts: Sequence[Prompt] | str, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Rollout]:
        """Samples `n` rollouts of each prompt, and returns them in prompt order.

        Args:
            prompts: Each is a string or token ids. No chat template is applied.
            timeout: Seconds for the whole call. When they pass, the rollouts stop and DeadlineError is raised.
            options: n, max_tokens, temperature, top_logprobs, capture and the others in `Options`.
        """
        return await self._whole(_in_order, self._generate(prompts, options, stream=False), timeout)

    async def stream(
        self, prompts: Sequence[Prompt] | str, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Rollout, None]:
        """Like `generate`, but yields pieces as they are sampled. `index` says which rollout a piece continues.

        Closing the generator cancels what is left.
        """
        call = self._transport.stream_retrying(self._generate(prompts, options, stream=True), timeout, _FINAL)
        async with aclosing(collect(call, stream=True)) as pieces:
            async for piece, _ in pieces:
                yield piece

    async def score(
        self,
        prompts: Sequence[Prompt] | str,
        completions: Sequence[Prompt] | str,
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> list[Rollout]:
        """Returns a rollout for each prompt, as if the model had sampled that prompt's completion."""
        request = score_request(prompts, completions, options)
        return await self._whole(_in_order, self._attempt("GenerationService/Score", request, rollout_chunks), timeout)

    async def chat(
        self, messages: Sequence[Mapping[str, Any]], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> Reply:
        """Samples a reply to OpenAI-style messages, through the model's chat template.

        Args:
            options: tools, tool_choice, chat_template_kwargs and the others in `ChatOptions`, which has those of
                `generate` too.
        """
        request = chat_request(messages, options, stream=False)
        return await self._whole(read_reply, self._attempt("ChatService/Chat", request, chat_chunks), timeout)

    def stream_chat(
        self, messages: Sequence[Mapping[str, Any]], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Choice, None]:
        """Like `chat`, but yields each addition to a message, with its tokens."""
        request = chat_request(messages, options, stream=True)
        attempt = self._attempt("ChatService/Chat", request, chat_chunks)
        return read_choices(self._transport.stream_retrying(attempt, timeout, _FINAL), stream=True)

    async def abort(self, request_ids: Sequence[str] | str, *, timeout: float | None = None) -> None:
        """Ends rollouts early, on any replica. Their calls return what they have, with finish reason "abort"."""
        with converting("request_ids"):
            request = AbortRequest(request_ids=[request_ids] if isinstance(request_ids, str) else request_ids)
        if request.request_ids:
            await self._abort(request, timeout)

    async def abort_all(self, *, model: str | None = None, timeout: float | None = None) -> None:
        """Aborts every rollout of every call on the model that has begun, whichever client made the call."""
        await self._abort(set_fields(AbortRequest(all=True), model=model), timeout)

    async def create_session(
        self,
        *,
        evaluation: bool = False,
        metadata: Mapping[str, Any] | None = None,
        strict_matching: bool = False,
        extend_after_length: bool = False,
        lock_sampling: bool = False,
        keep_repeated_prompts: bool = False,
        idempotency_key: str | None = None,
        timeout: float | None = None,
        **options: Unpack[SessionOptions],
    ) -> AsyncSession:
        """Starts a session, which turns an agent's chat into exact training samples.

        Args:
            evaluation: True turns replay outputs off, and lets the temperature vary.
            metadata: JSON values that each sample carries.
            strict_matching: Refuses a history whose earlier replies were altered at all.
            extend_after_length: Lets a turn that was cut by length be continued.
            lock_sampling: Ignores a turn's own sampling options, except its stops and a lower `max_tokens`.
            keep_repeated_prompts: Gives a sample for each turn with the same prompt, as if none were a retry.
            options: Defaults for each turn: those in `SessionOptions`.
        """
        request = set_fields(pb.CreateSessionRequest(), idempotency_key=new_key(idempotency_key))
        settings = request.settings
        set_fields(
            settings, evaluation=evaluation, strict_matching=strict_matching, extend_after_length=extend_after_length
        )
        set_fields(settings, lock_sampling=lock_sampling, keep_repeated_prompts=keep_repeated_prompts)
        set_options(settings, options, SessionOptions)
        with converting("metadata"):
            settings.metadata.update(json_values(metadata or {}))
        rpc = "SessionService/CreateSession"
        return self.session(
            (await self._transport.call_retrying(rpc, request, pb.CreateSessionResponse, timeout)).session.id
        )

    def session(self, session_id: str) -> AsyncSession:
        """A handle on an existing session. It makes no call."""
        return AsyncSession(self._transport, session_id)

    async def close(self) -> None:
        """Closes the connection, and cancels the calls under way."""
        await self._transport.close()

    async def _abort(self, request: AbortRequest, timeout: float | None) -> None:
        request.idempotency_key = new_key()
        await self._transport.call_retrying("GenerationService/Abort", request, AbortResponse, timeout)

    def _generate(self, prompts: Sequence[Prompt] | str, options: Options, *, stream: bool) -> _Attempt:
        request = generate_request(prompts, options, stream=stream)
        return self._attempt("GenerationService/Generate", request, rollout_chunks)

    def _attempt(
        self, rpc: str, request: GenerateRequest | ScoreRequest | ChatRequest, parse: Callable[[bytes], Iterator[Chunk]]
    ) -> _Attempt:
        request.idempotency_key = new_key()  # so that telemetry keeps only the last attempt
        return functools.partial(self._transport.stream, rpc, request, parse)

    async def _whole(self, read: Callable[[Replies], Awaitable[A]], attempt: _Attempt, timeout: float | None) -> A:
        """Returns all of a call's rollouts. A retry starts over, and drops what the failed attempt delivered."""
        return await self._transport.retrying(lambda left: read(attempt(left)), timeout, _FINAL)


async def _in_order(call: Replies) -> list[Rollout]:
    return sorted([rollout async for rollout, _ in collect(call, stream=False)], key=lambda rollout: rollout.index)


def _then(method: Callable[P, Awaitable[A]], convert: Callable[[A], B]) -> Callable[P, Coroutine[Any, Any, B]]:
    @functools.wraps(method)
    async def converted(*args: P.args, **kwargs: P.kwargs) -> B:
        return convert(await method(*args, **kwargs))

    return converted


class AsyncClient(_Calls):
    """Talks to a router from asyncio. Use it in one event loop, from as many tasks as you like. See `Client`."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        tls: Tls | bool | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        super().__init__(AsyncTransport(address, Credentials.of(token, tls), retry_seconds))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client:
    """Talks to a router, and blocks. Threads may share one.

    Args:
        address: HOST:PORT, or several with commas between them. Calls take turns over them.
        token: The client or admin token. None takes ROLLTAP_TOKEN, and "" sends none.
        tls: None takes ROLLTAP_TLS_*. True trusts the public authorities, and False is a plain connection.
        retry_seconds: How long a call is repeated while the service is unavailable.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        tls: Tls | bool | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self._twin = _Calls(BlockingTransport(address, Credentials.of(token, tls), retry_seconds))

    generate = blocking(_Calls.generate)
    stream = blocking_stream(_Calls.stream)
    score = blocking(_Calls.score)
    chat = blocking(_Calls.chat)
    stream_chat = blocking_stream(_Calls.stream_chat)
    create_session = blocking(_then(_Calls.create_session, Session))
    sessions = blocking_stream(_Calls.sessions)
    samples = blocking(_Calls.samples)
    delete_sessions = blocking(_Calls.delete_sessions)
    abort = blocking(_Calls.abort)
    abort_all = blocking(_Calls.abort_all)
    models = blocking(_Calls.models)
    remove_model = blocking(_Calls.remove_model)
    workers = blocking(_Calls.workers)
    add_worker = blocking(_Calls.add_worker)
    drain_worker = blocking(_Calls.drain_worker)
    remove_worker = blocking(_Calls.remove_worker)
    pause = blocking(_Calls.pause)
    resume = blocking(_Calls.resume)
    flush_cache = blocking(_Calls.flush_cache)
    sleep = blocking(_Calls.sleep)
    wake = blocking(_Calls.wake)
    update_weights = blocking(_Calls.update_weights)
    adapters = blocking(_Calls.adapters)
    remove_adapter = blocking(_Calls.remove_adapter)
    close = blocking(_Calls.close)

    def session(self, session_id: str) -> Session:
        """A handle on an existing session. It makes no call."""
        return Session(self._twin.session(session_id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
