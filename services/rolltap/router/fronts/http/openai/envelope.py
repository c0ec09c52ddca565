"""Builds the response, whole or streamed, around the choices of OpenAI's two completion routes."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Protocol

from aiohttp import web

from rolltap._wire.chunks import LENGTH, STOP, Chunk
from rolltap._wire.errors import unsupported
from rolltap._wire.ids import new_id
from rolltap.router.fronts.http.batches import cost_of, failing_on_abort, gather, prompt_token_ids
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.errors import openai_error
from rolltap.router.fronts.http.events import send_events
from rolltap.router.fronts.http.lazy_json import Later, array_of
from rolltap.router.fronts.http.openai.fields import OpenAiFields
from rolltap.router.fronts.http.prompt_scores import PromptScores
from rolltap.router.fronts.http.ranked_logprobs import CandidateCount, prompt_logprobs
from rolltap.router.fronts.http.sending import send_json
from rolltap.router.fronts.http.token_lists import Int32
from rolltap.router.fronts.http.usage import Usage
from rolltap.router.generation.generator import Batches
from rolltap.router.request import Request
from rolltap.router.served import ServedModel
from rolltap.serving.process.call_memory import kept, release

FINISH_REASONS = {STOP: "stop", LENGTH: "length"}


class CompletionFields(OpenAiFields):
    n: Int32 = 1
    max_tokens: Int32 | None = None
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: CandidateCount | None = None
    echo: bool = False

    def prompt_candidates(self, implied: int | None) -> int | None:
        """The k of the reply's `prompt_logprobs`, or None if it has none. As in vLLM, `echo` implies a k."""
        if self.stream and self.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "a stream has no place for them")
        if self.prompt_logprobs is None and self.echo and not self.stream:
            return implied
        return self.prompt_logprobs


class Form(Protocol):
    """The parts of a response that differ between chat completions and text completions."""

    id_prefix: str
    kinds: tuple[str, str]  # the "object" value of a whole response, and of a streamed piece
    id_keys: tuple[str, ...]  # the keys under which vLLM and SGLang put a choice's token ids
    # If true, the prompt's token ids and logprobs go beside the choices, where vLLM puts them.
    has_one_prompt: bool

    def choice(self, chunks: Sequence[Chunk], *, piece: bool) -> Json:
        """Formats a whole rollout as a choice, or with `piece`, the next streamed piece of the rollout."""


async def answer(
    http: web.Request,
    model: ServedModel,
    fields: CompletionFields,
    request: Request,
    batches: Batches,
    form: Form,
    scores: PromptScores | None = None,
    prompt_k: int | None = None,
) -> web.StreamResponse:
    """With a `prompt_k`, the reply has `prompt_logprobs` from `scores`."""
    batches = failing_on_abort(batches)
    head = {"id": form.id_prefix + new_id(), "created": int(time.time()), "model": model.name}
    top_logprobs, describes = request.outputs.top_logprobs, fields.wants_meta_info
    wants_prompt = fields.return_token_ids or fields.return_prompt_token_ids

    def scored(index: int) -> Json:
        if scores is None or prompt_k is None:
            return {}
        return {"prompt_logprobs": prompt_logprobs(scores.of(index), prompt_k, model.vocabulary)}

    def choice(chunks: Sequence[Chunk], *, piece: bool) -> Json:
        own = form.choice(chunks, piece=piece) | ({} if form.has_one_prompt else scored(chunks[0].index))
        # Only a choice's first piece names its turn, because clients concatenate every string across the pieces.
        if "session" in http.match_info and chunks[0].request_id:
            own["request_id"] = chunks[0].request_id
        if fields.return_token_ids:
            own |= {key: [token for chunk in chunks for token in chunk.token_ids] for key in form.id_keys}
        if wants_prompt and chunks[0].request_id:
            own["prompt_token_ids"] = prompt_token_ids(chunks)
        return own

    def envelope(kind: str, choices: object, first: Sequence[Chunk]) -> Json:
        body = {**head, "object": kind, "choices": choices, **(scored(0) if form.has_one_prompt else {})}
        if form.has_one_prompt and wants_prompt and first[0].request_id:
            body["prompt_token_ids"] = prompt_token_ids(first)
        return body

    def event(chunk: Chunk, whole: Sequence[Chunk] | None) -> Json:
        own = choice([chunk], piece=True)
        if whole:
            own |= fields.described(http, model.vocabulary, whole, top_logprobs)
        return envelope(form.kinds[1], [own], [chunk])

    def whole_choice(chunks: Sequence[Chunk]) -> Json:
        return choice(chunks, piece=False) | fields.described(http, model.vocabulary, chunks, top_logprobs)

    async def events() -> AsyncGenerator[Sequence[Json | Later], None]:
        usage = Usage(request.n)
        running: dict[int, list[Chunk]] = {}
        async with aclosing(batches):
            async for batch in batches:
                made, ended = list[Later](), list[Chunk]()
                for chunk in batch:
                    usage.add(chunk)
                    if describes:
                        running.setdefault(chunk.index, []).append(kept(chunk))
                    whole = running.pop(chunk.index, None) if chunk.finish_reason else None
                    made.append(Later(cost_of(whole or [chunk]), partial(event, chunk, whole)))
                    ended += whole or ()
                yield made
                release(ended)
        if fields.stream_options.include_usage:
            yield [{**head, "object": form.kinds[1], "choices": [], "usage": usage.counts()}]

    if fields.stream:
        return await send_events(http, events(), openai_error)
    rollouts = await gather(batches)
    usage = Usage(request.n, rollouts)
    choices = array_of(Later(cost_of(chunks), partial(whole_choice, chunks)) for chunks in rollouts)
    return await send_json(http, envelope(form.kinds[0], choices, rollouts[0]) | {"usage": usage.counts()})
