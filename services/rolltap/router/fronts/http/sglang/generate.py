"""SGLang's /generate and /abort_request."""

from functools import partial

import numpy as np
from aiohttp import web

from rolltap._wire.errors import RolltapError, invalid, unsupported
from rolltap._wire.ids import MAX_NAME_BYTES
from rolltap._wire.messages import json_values
from rolltap._wire.tensors import Array
from rolltap.router.engines.options.translation import without_idle
from rolltap.router.fronts.http.bodies import Strict, parse, read_body
from rolltap.router.fronts.http.errors import sglang_error
from rolltap.router.fronts.http.events import send_events
from rolltap.router.fronts.http.fields import (
    engine_fields,
    token_array,
)
from rolltap.router.fronts.http.guard import GUARD
from rolltap.router.fronts.http.lazy_json import Later, array_of
from rolltap.router.fronts.http.sending import send_json
from rolltap.router.fronts.http.services import cost_of, gather, keyed, models_at, request_key, served
from rolltap.router.fronts.http.sglang.adapters import take_lora_path
from rolltap.router.fronts.http.sglang.body import GenerateBody, SamplingParams
from rolltap.router.fronts.http.sglang.replies import ReplyWriter
from rolltap.router.generation.generator import Generator
from rolltap.router.request import Request
from rolltap.router.weight_pin import pin_for
from rolltap.serving.auth.access import Role

_BASE64_OF = {
    "return_flat_raw_top_logprobs_b64": "return_flat_raw_output_top_logprobs",
    "return_flat_raw_sampling_mask_b64": "return_flat_raw_sampling_mask",
}


class _Abort(Strict):
    rid: str = ""
    abort_all: bool = False


async def generate(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, GenerateBody)
    generator = (await served(http, take_lora_path(http, body) or body.model)).generator
    params, inputs = _params(body), _inputs(body)
    several = params.n > 1 or not inputs.keys() & {"text", "input_ids"}
    if body.rid and (several or len(body.rid.encode()) > MAX_NAME_BYTES):
        raise invalid("rid", f"it names one rollout, in up to {MAX_NAME_BYTES} bytes; leave it out of a batch")
    request = _checked_request(generator, body, params, len(inputs))
    encoded = await generator.tokenize(inputs, start_token=body.add_special_tokens)
    prompts = [generator.prompt(request, token_ids, field) for field, token_ids in encoded.items()]

    writer = ReplyWriter(body, request, generator.vocabulary)
    batches = generator.generate(keyed(http, request), prompts)
    if body.stream:
        return await send_events(http, writer.events(batches, several), sglang_error)
    replies = [Later(cost_of(chunks), partial(writer.reply, chunks)) for chunks in await gather(batches)]
    return await send_json(http, array_of(replies) if several else replies[0])


async def abort_request(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, _Abort)
    if not (body.rid or body.abort_all):
        raise invalid("rid", "set either this or abort_all")
    if body.abort_all:
        http.app[GUARD].require(http, Role.ADMIN, "abort_all")
        await models_at(http).default.aborts.publish([], request_key(http))
    else:
        await models_at(http).abort([body.rid], request_key(http))
    return web.Response()


def _params(body: GenerateBody) -> SamplingParams:
    if isinstance(body.sampling_params, list):
        raise unsupported("sampling_params", "a batch shares one object; send a request for each of the list's")
    given = {name: value for name, value in body.sampling_params.items() if value is not None}
    return parse(SamplingParams, given, "sampling_params")


def _inputs(body: GenerateBody) -> dict[str, str | Array]:
    """Returns each prompt's text or token ids, keyed by its field path, which has an index only in a batch."""
    if (body.text is None) == (body.input_ids is None):
        raise invalid("text", "set either this or input_ids")
    if isinstance(body.text, str):
        return {"text": body.text}
    if body.text is not None:
        return {f"text[{index}]": text for index, text in enumerate(body.text)}
    if isinstance(body.input_ids, np.ndarray):
        return {"input_ids": body.input_ids}
    items = body.input_ids or []
    batch = [item for item in items if not isinstance(item, int)]
    if batch:
        return {f"input_ids[{index}]": token_array(item) for index, item in enumerate(batch)}
    return {"input_ids": token_array([item for item in items if isinstance(item, int)])}


def _checked_request(generator: Generator, body: GenerateBody, params: SamplingParams, prompt_count: int) -> Request:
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
        weight_pin=pin_for(body.weight_version),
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
