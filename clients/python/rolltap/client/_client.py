"""The router's clients."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Self, Unpack

from rolltap.client._options import Options, Prompt, prompt_messages, set_options
from rolltap.client._rollout import Collector, Rollout, read_chunk
from rolltap.client._transport import AsyncTransport, BlockingTransport, Transport, blocking, blocking_stream
from rolltap.v1.generation_pb2 import GenerateRequest, GenerateResponse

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
        rollouts = [rollout async for rollout in self._generate(prompts, options, timeout, stream=False)]
        return sorted(rollouts, key=lambda rollout: rollout.index)

    def stream(
        self, prompts: Sequence[Prompt] | str, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Rollout, None]:
        """Like `generate`, but yields pieces as they are sampled. `index` says which rollout a piece continues.

        Closing the generator cancels what is left.
        """
        return self._generate(prompts, options, timeout, stream=True)

    async def close(self) -> None:
        """Closes the connection, and cancels the calls under way."""
        await self._transport.close()

    async def _generate(
        self, prompts: Sequence[Prompt] | str, options: Options, timeout: float | None, *, stream: bool
    ) -> AsyncGenerator[Rollout, None]:
        request = GenerateRequest(prompts=prompt_messages(prompts), stream=stream)
        set_options(request, options)
        collectors: dict[int, Collector] = defaultdict(Collector)
        call = self._transport.stream("GenerationService/Generate", request, GenerateResponse, timeout)
        async with aclosing(call) as replies:
            async for reply in replies:
                for chunk in map(read_chunk, reply.chunks):
                    collectors[chunk.index].add(chunk)
                    if chunk.finish_reason:
                        yield collectors.pop(chunk.index).take()
                    elif stream and (chunk.token_count or chunk.text):
                        yield collectors[chunk.index].take()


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
    close = blocking(_Calls.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
