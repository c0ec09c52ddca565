"""The router's clients."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self, Unpack

from rolltap._wire.errors import invalid
from rolltap.client._chat import Choice, Reply, read_choices, read_reply
from rolltap.client._options import (
    ChatOptions,
    Options,
    Prompt,
    ScoreOptions,
    chat_request,
    prompt_messages,
    set_options,
)
from rolltap.client._rollout import Rollout, collect
from rolltap.client._transport import AsyncTransport, BlockingTransport, Transport, blocking, blocking_stream
from rolltap.v1.chat_pb2 import ChatResponse
from rolltap.v1.generation_pb2 import GenerateRequest, GenerateResponse, ScoreRequest, ScoreResponse

DEFAULT_ADDRESS = "127.0.0.1:7400"


class _Calls:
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
        return await _in_order(self._generate(prompts, options, timeout, stream=False))

    async def stream(
        self, prompts: Sequence[Prompt] | str, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Rollout, None]:
        """Like `generate`, but yields pieces as they are sampled. `index` says which rollout a piece continues.

        Closing the generator cancels what is left.
        """
        async with aclosing(collect(self._generate(prompts, options, timeout, stream=True), stream=True)) as pieces:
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
        before, after = prompt_messages(prompts), prompt_messages(completions, "completions")
        if len(before) != len(after):
            raise invalid("completions", f"there are {len(after)} for {len(before)} prompts")
        request = ScoreRequest(items=[{"prompt": p, "completion": c} for p, c in zip(before, after, strict=True)])
        set_options(request, options, ScoreOptions)
        return await _in_order(self._transport.stream("GenerationService/Score", request, ScoreResponse, timeout))

    async def chat(
        self, messages: Sequence[Mapping[str, Any]], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> Reply:
        """Samples a reply to OpenAI-style messages, through the model's chat template.

        Args:
            options: tools, tool_choice, chat_template_kwargs, and those of `generate`.
        """
        request = chat_request(messages, options, stream=False)
        return await read_reply(self._transport.stream("ChatService/Chat", request, ChatResponse, timeout))

    def stream_chat(
        self, messages: Sequence[Mapping[str, Any]], *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Choice, None]:
        """Like `chat`, but yields each addition to a message, with its tokens."""
        request = chat_request(messages, options, stream=True)
        return read_choices(self._transport.stream("ChatService/Chat", request, ChatResponse, timeout), stream=True)

    async def close(self) -> None:
        """Closes the connection, and cancels the calls under way."""
        await self._transport.close()

    def _generate(
        self, prompts: Sequence[Prompt] | str, options: Options, timeout: float | None, *, stream: bool
    ) -> AsyncGenerator[GenerateResponse, None]:
        request = GenerateRequest(prompts=prompt_messages(prompts), stream=stream)
        set_options(request, options, Options)
        return self._transport.stream("GenerationService/Generate", request, GenerateResponse, timeout)


async def _in_order(call: AsyncGenerator[Any, None]) -> list[Rollout]:
    return sorted([rollout async for rollout, _ in collect(call, stream=False)], key=lambda rollout: rollout.index)


class AsyncClient(_Calls):
    """Talks to a router from asyncio. Use it in one event loop, from as many tasks as you like."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        super().__init__(AsyncTransport(address))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client:
    """Talks to a router, and blocks. Threads may share one."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._twin = _Calls(BlockingTransport(address))

    generate = blocking(_Calls.generate)
    stream = blocking_stream(_Calls.stream)
    score = blocking(_Calls.score)
    chat = blocking(_Calls.chat)
    stream_chat = blocking_stream(_Calls.stream_chat)
    close = blocking(_Calls.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
