"""SGLang's /generate and /abort_request."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import pydantic
from aiohttp import web

from rolltap._wire.chunks import STOP, Chunk, join_arrays, merge
from rolltap._wire.errors import RolltapError, invalid, unsupported
from rolltap._wire.ids import MAX_NAME_BYTES
from rolltap._wire.messages import json_values
from rolltap._wire.output_arrays import PASS_ARRAYS
from rolltap._wire.tensors import Array
from rolltap.router.engines.options.translation import without_idle
from rolltap.router.fronts.http.bodies import Json, Strict, json_response, parse, read_body
from rolltap.router.fronts.http.errors import sglang_error
from rolltap.router.fronts.http.events import send_events
from rolltap.router.fronts.http.fields import (
    DecodingFields,
    Int32,
    Int64,
    ReplayFields,
    SamplingFields,
    engine_fields,
    token_array,
)
from rolltap.router.fronts.http.guard import GUARD
from rolltap.router.fronts.http.meta_info import meta_info
from rolltap.router.fronts.http.services import SERVICES, gather, keyed, request_key
from rolltap.router.generation.generator import Batches, Generator
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Request
from rolltap.serving.auth.access import Role

_BASE64_OF = {
    "return_flat_raw_top_logprobs_b64": "return_flat_raw_output_top_logprobs",
    "return_flat_raw_sampling_mask_b64": "return_flat_raw_sampling_mask",
}


class _Params(SamplingFields, DecodingFields):
    max_new_tokens: Int32 | None = None
    sampling_seed: Int64 | None = None
    n: Int32 = 1


class _Body(ReplayFields):
    text: str | list[str] | None = None
    input_ids: list[Int32] | list[list[Int32]] | None = None
    sampling_params: Json | list[Json] = pydantic.Field(default_factory=dict)
    rid: str = ""
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: Int32 = 0
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    add_special_tokens: bool = True

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.return_logprob or self.top_logprobs_num or self.return_text_in_logprobs)


class _Abort(Strict):
    rid: str = ""
    abort_all: bool = False


async def generate(http: web.Request) -> web.StreamResponse:
    generator = http.app[SERVICES].models.resolve().generator
    body = await read_body(http, _Body)
    params, inputs = _params(body), _inputs(body)
    several = params.n > 1 or not inputs.keys() & {"text", "input_ids"}
    if body.rid and (several or len(body.rid.encode()) > MAX_NAME_BYTES):
        raise invalid("rid", f"it names one rollout, in up to {MAX_NAME_BYTES} bytes; leave it out of a batch")
    request = _checked_request(generator, body, params, len(inputs))
    encoded = await generator.tokenize(inputs, start_token=body.add_special_tokens)
    prompts = [generator.prompt(request, token_ids, field) for field, token_ids in encoded.items()]

    writer = _Writer(body, request, generator.vocabulary)
    batches = generator.generate(keyed(http, request), prompts)
    if body.stream:
        return await send_events(http, writer.events(batches, several), sglang_error)
    replies = [writer.reply(chunks) for chunks in await gather(batches)]
    return json_response(replies if several else replies[0])


async def abort_request(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, _Abort)
    if not (body.rid or body.abort_all):
        raise invalid("rid", "set either this or abort_all")
    if body.abort_all:
        http.app[GUARD].require(http, Role.ADMIN, "abort_all")
    aborts = http.app[SERVICES].models.resolve().generator.aborts
    await aborts.publish([] if body.abort_all else [body.rid], request_key(http))
    return web.Response()


def _params(body: _Body) -> _Params:
    if isinstance(body.sampling_params, list):
        raise unsupported("sampling_params", "a batch shares one object; send a request for each of the list's")
    given = {name: value for name, value in body.sampling_params.items() if value is not None}
    return parse(_Params, given, "sampling_params")


def _inputs(body: _Body) -> dict[str, str | Array]:
    """Returns each prompt's text or token ids, keyed by its field path, which has an index only in a batch."""
    if (body.text is None) == (body.input_ids is None):
        raise invalid("text", "set either this or input_ids")
    if isinstance(body.text, str):
        return {"text": body.text}
    if body.text is not None:
        return {f"text[{index}]": text for index, text in enumerate(body.text)}
    items = body.input_ids or []
    batch = [item for item in items if isinstance(item, list)]
    if batch:
        return {f"input_ids[{index}]": token_array(item) for index, item in enumerate(batch)}
    return {"input_ids": token_array([item for item in items if isinstance(item, int)])}


def _checked_request(generator: Generator, body: _Body, params: _Params, prompt_count: int) -> Request:
    if body.logprob_start_len != -1:
        raise unsupported("logprob_start_len", "must be -1; for the logprobs of given tokens, use the client's score")
    for name, flat in _BASE64_OF.items():
        if getattr(body, name) and not getattr(body, flat):
            raise invalid(name, f"it needs {flat}")
    unknown = engine_fields(params, path="sampling_params.{}")
    request = Request(
        n=params.n,
        sampling=params.sampling(max_tokens=params.max_new_tokens, seed=params.sampling_seed),
        outputs=body.outputs(body.top_logprobs_num if body.wants_logprobs else None),
        stream=body.stream,
        engine_options=json_values(engine_fields(body) | ({"sampling_params": unknown} if unknown else {})),
        shown_tokens=params.shown_tokens(generator.vocabulary),
        keeps_stop_string=params.keeps_stop,
        keeps_stop_token=params.keeps_stop,
        experts_cut=body.experts_cut,
        alias=body.rid or None,
    )
    if lacking := body.lacking(request.outputs):
        raise lacking
    try:
        generator.check(request, prompt_count)
    except RolltapError as refusal:
        if unknown and refusal.field == "engine_options[sampling_params]":
            name = min(without_idle(json_values(unknown)))
            raise unsupported(f"sampling_params.{name}", "rolltap's own worker has no such option") from None
        raise
    return request


@dataclass(frozen=True)
class _Writer:
    body: _Body
    request: Request
    vocabulary: Vocabulary

    async def events(self, batches: Batches, several: bool) -> AsyncGenerator[list[Json], None]:
        """Yields the stream's events. As in SGLang, each event repeats everything that its rollout has produced."""
        running: dict[int, list[Chunk]] = defaultdict(list)
        async with aclosing(batches):
            async for batch in batches:
                for chunk in batch:
                    running[chunk.index].append(chunk.copy())
                events = []
                for index in dict.fromkeys(chunk.index for chunk in batch):
                    chunks = running.pop(index)
                    if not chunks[-1].finish_reason:
                        running[index] = merge(chunks)
                        chunks = list(map(_without_passes, running[index]))
                    events.append(self.reply(chunks) | ({"index": index} if several else {}))
                yield events

    def reply(self, chunks: Sequence[Chunk]) -> Json:
        meta = meta_info(
            chunks,
            self.body,
            self.vocabulary,
            base64_default=False,
            top_logprobs=self.request.outputs.top_logprobs,
            logprobs=self.body.wants_logprobs,
            texts=self.body.return_text_in_logprobs,
        )
        meta["id"] = self.body.rid or meta["id"]
        text = "".join(chunk.text for chunk in chunks)
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        if chunks[-1].finish_reason == STOP and token_ids:
            meta["finish_reason"]["matched"] = self._stop_string(token_ids) or token_ids[-1]
        reply = {"text": text, "output_ids": token_ids, "meta_info": meta}
        if self.body.return_prompt_token_ids:
            reply["prompt_token_ids"] = join_arrays(chunks)["prompt_token_ids"].tolist()
        return reply

    def _stop_string(self, token_ids: Sequence[int]) -> str | None:
        """The stop string that ended these tokens, if one did."""
        vocabulary, stops = self.vocabulary, self.request.sampling.stop
        # As during generation, the stop string that ends first wins, and then the longest.
        found: list[tuple[int, int, str]] = []
        for own, shown in (
            (stops, self.request.shown_tokens),
            (vocabulary.holding_special_tokens(stops), vocabulary.special_ids),
        ):
            text = vocabulary.decoder(frozenset(shown)).decode(token_ids, last=True) if own else ""
            found += [(text.find(stop) + len(stop) - len(text), -len(stop), stop) for stop in own if stop in text]
        return min(found)[2] if found else None


def _without_passes(chunk: Chunk) -> Chunk:
    """Expert and indexer rows are large, so only a rollout's last event has them."""
    return replace(chunk, arrays={name: array for name, array in chunk.arrays.items() if name not in PASS_ARRAYS})
