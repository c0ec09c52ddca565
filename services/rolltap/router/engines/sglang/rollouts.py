"""Runs rollouts on SGLang, and keeps their expert and indexer rows through a weight update.

SGLang can flush its cache only after it has retracted the running requests. A retracted request later computes all its
rows again, with whatever weights are loaded by then. So before a retraction, a rollout that wants rows is *cut*: its
request is aborted, which returns the rows so far, and a new request continues from its last token.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rolltap._wire.chunks import ABORT, GOES_ON, Chunk
from rolltap._wire.errors import RolltapError
from rolltap._wire.output_arrays import wants_pass_arrays
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.transport import Transport
from rolltap.router.engines.sglang.reply import SglangReply
from rolltap.router.engines.sglang.request import Launch, batch_body, check_request, generate_body, max_tokens
from rolltap.v1.worker_pb2 import DescribeResponse

POLL_SECONDS = 0.1


@dataclass
class _Part:
    """One request to /generate."""

    job: Job
    launch: Launch
    cut: bool = False
    ended: bool = False

    def should_be_cut(self) -> bool:
        """Some options, such as a grammar, cannot continue in a new request."""
        if not wants_pass_arrays(self.job.request.outputs):
            return False
        try:
            check_request(self.job.request.after(1, 0), self.launch)
        except RolltapError:
            return False
        return True


class SglangRollouts:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._parts: dict[str, _Part] = {}  # by the rollout's name, which all its parts use as their rid
        self._aborted: dict[str, bool] = {}  # has an entry for each rollout that has not ended
        self._may_start = asyncio.Event()
        self._may_start.set()

    @property
    def running(self) -> bool:
        return bool(self._aborted)

    async def generate(
        self, job: Job, sample_index: int, name: str, worker: DescribeResponse, launch: Launch
    ) -> AsyncGenerator[Chunk]:
        self._aborted[name] = False
        try:
            while True:
                await self._may_start.wait()
                token_ids: list[int] = []
                part = self._parts[name] = _Part(job, launch)
                try:
                    async with aclosing(self._chunks(part, sample_index, name, worker)) as chunks:
                        async for chunk in chunks:
                            if part.cut and chunk.finish_reason == ABORT and not self._aborted[name]:
                                chunk.finish_reason = GOES_ON
                            if part.cut:
                                token_ids += chunk.token_ids
                            is_last = chunk.finish_reason != GOES_ON
                            if is_last or chunk.arrays:
                                yield chunk
                            if is_last:
                                return
                finally:
                    self._parts.pop(name).ended = True
                if not part.cut:
                    return
                if token_ids:  # the next part starts with the row of the last token, which no pass has consumed
                    prompt = np.concatenate([job.prompt.token_ids, np.array(token_ids, np.int32)])
                    request = job.request.after(len(token_ids), len(prompt) - 1)
                    job = replace(job, request=request, prompt=replace(job.prompt, token_ids=prompt))
        finally:
            del self._aborted[name]

    async def generate_batch(
        self, job: Job, sample_indices: Sequence[int], names: Sequence[str], worker: DescribeResponse, launch: Launch
    ) -> Iterator[list[Chunk]]:
        """A batch has no expert or indexer rows, so it is never cut."""
        reader = SglangReply(self._transport, job, worker, max_tokens(job, launch))
        body = batch_body(job, sample_indices, names, launch)
        self._aborted |= dict.fromkeys(names, False)
        try:
            await self._may_start.wait()
            replies = await self._transport.post("/generate", body, job.trace_context, reader.body.parse)
        finally:
            for name in names:
                del self._aborted[name]
        with self._transport.reading("meta_info"):
            if [reply["meta_info"]["id"] for reply in replies] != list(names):
                raise ValueError("the replies are not those of the samples that were sent")
        return map(reader.read_whole, replies)

    async def abort(self, name: str) -> None:
        if name in self._aborted:
            self._aborted[name] = True
        await self._transport.post("/abort_request", {"rid": name})

    @asynccontextmanager
    async def cut(self, is_paused: Callable[[], Awaitable[bool]]) -> AsyncIterator[None]:
        """Cuts the rollouts that want rows. No request starts until the block ends, so pause the server inside it.

        A paused server would not answer an abort, so nothing is cut or waited for while `is_paused()`.
        """
        self._may_start.clear()
        try:
            parts = {name: part for name, part in self._parts.items() if part.should_be_cut()}
            if parts and not await is_paused():
                for part in parts.values():
                    part.cut = True
                await asyncio.gather(*(self._transport.post("/abort_request", {"rid": name}) for name in parts))
                while not all(part.ended for part in parts.values()) and not await is_paused():
                    await asyncio.sleep(POLL_SECONDS)
            yield
        finally:
            self._may_start.set()

    async def _chunks(
        self, part: _Part, sample_index: int, name: str, worker: DescribeResponse
    ) -> AsyncGenerator[Chunk]:
        body = generate_body(part.job, sample_index, name, part.launch)
        reader = SglangReply(self._transport, part.job, worker, max_tokens(part.job, part.launch))
        async with aclosing(self._replies(body, part.job, reader)) as replies:
            async for reply in replies:
                for chunk in reader.read(reply):
                    yield chunk

    async def _replies(self, body: dict[str, Any], job: Job, reader: SglangReply) -> AsyncGenerator[Any]:
        if body["stream"]:
            async with aclosing(self._transport.events("/generate", body, job.trace_context)) as events:
                async for event in events:
                    yield event
        else:
            yield await self._transport.post("/generate", body, job.trace_context, reader.body.parse)
