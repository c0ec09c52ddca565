"""What OpenAI's two completion routes share: their fields, and their envelope of choices, streamed or not."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from aiohttp import web

from rolltap._wire.chunks import LENGTH, PASS_ARRAYS, STOP, Chunk
from rolltap._wire.ids import new_id
from rolltap.router.core import Batches
from rolltap.router.fronts.http.backend import BACKEND, failing_on_abort, gather
from rolltap.router.fronts.http.meta_info import meta_info, wanted
from rolltap.router.fronts.http.options import Int32, Int64, ReplayFields, SamplingFields, engine_options
from rolltap.router.fronts.http.wire import Json, Strict, json_response, openai_error, send_events
from rolltap.router.request import Request

FINISH_REASONS = {STOP: "stop", LENGTH: "length"}


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class CompletionFields(SamplingFields, ReplayFields):
    n: Int32 = 1
    max_tokens: Int32 | None = None
    seed: Int64 | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_meta_info: bool = False
    # These have no effect. The router has one model, under any name.
    model: str = ""
    user: str = ""
    metadata: dict[str, Any] | None = None
    store: bool = False

    def request(self, *, max_tokens: int | None, top_logprobs: int | None) -> Request:
        sampling = self.sampling(max_tokens=max_tokens, seed=self.seed)
        outputs = self.outputs(top_logprobs)
        options = engine_options(self)
        return Request(
            self.n,
            sampling,
            outputs,
            stream=self.stream,
            engine_options=options,
            experts_cut=self.experts_cut,
            named_mask_mode=self.named_mask_mode,
        )

    def nested(self, top_logprobs: int | None) -> int:
        """How many candidates go in nested rows."""
        return 0 if self.return_flat_raw_output_top_logprobs else top_logprobs or 0


class Form(Protocol):
    """One route's own part of a reply."""

    id_prefix: str
    kinds: tuple[str, str]  # the "object" of a whole reply, and of a streamed piece

    def choice(self, chunks: Sequence[Chunk], *, piece: bool) -> Json:
        """For a whole rollout, or for the next piece of one."""


async def answer(
    http: web.Request, fields: CompletionFields, request: Request, batches: Batches, form: Form
) -> web.StreamResponse:
    core, batches = http.app[BACKEND].core, failing_on_abort(batches)
    head = {"id": form.id_prefix + new_id(), "created": int(time.time()), "model": core.model.name}
    describes = fields.return_meta_info or wanted(fields)

    def described(chunks: Sequence[Chunk]) -> Json:
        if not describes:
            return {}
        k = request.outputs.top_logprobs
        info = meta_info(chunks, fields, core.vocabulary, base64_default=True, top_logprobs=k)
        # A session keeps these rows for its samples, and the agent has no use for them.
        hidden = PASS_ARRAYS if "session" in http.match_info else ()
        return {"meta_info": {key: value for key, value in info.items() if key not in hidden}}

    async def events() -> AsyncGenerator[list[Json], None]:
        usage = _Usage(request.n)
        kept: dict[int, list[Chunk]] = {}
        async with aclosing(batches):
            async for batch in batches:
                choices = []
                for chunk in batch:
                    usage.add(chunk)
                    choices.append(form.choice([chunk], piece=True))
                    if describes:
                        kept.setdefault(chunk.index, []).append(chunk.copy())
                        choices[-1] |= described(kept.pop(chunk.index)) if chunk.finish_reason else {}
                yield [{**head, "object": form.kinds[1], "choices": [choice]} for choice in choices]
        if fields.stream_options.include_usage:
            yield [{**head, "object": form.kinds[1], "choices": [], "usage": usage.counts()}]

    if fields.stream:
        return await send_events(http, events(), openai_error)
    rollouts, usage = await gather(batches), _Usage(request.n)
    for chunk in (chunk for chunks in rollouts for chunk in chunks):
        usage.add(chunk)
    choices = [form.choice(chunks, piece=False) | described(chunks) for chunks in rollouts]
    return json_response({**head, "object": form.kinds[0], "choices": choices, "usage": usage.counts()})


class _Usage:
    """A prompt counts once, whatever its n."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._prompt = self._cached = self._output = 0

    def add(self, chunk: Chunk) -> None:
        self._output += chunk.token_count
        if chunk.index % self._n == 0:
            self._prompt += len(chunk.arrays.get("prompt_token_ids", ()))
            self._cached += chunk.cached_tokens if chunk.finish_reason else 0

    def counts(self) -> Json:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._output,
            "total_tokens": self._prompt + self._output,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
