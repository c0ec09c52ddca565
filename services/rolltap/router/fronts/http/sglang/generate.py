"""SGLang's /generate and /abort_request."""

import numpy as np
from aiohttp import web

from rolltap._wire.errors import invalid
from rolltap._wire.ids import MAX_NAME_BYTES
from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.batches import gather
from rolltap.router.fronts.http.bodies import Strict, converted, read_body
from rolltap.router.fronts.http.errors import sglang_error
from rolltap.router.fronts.http.events import send_events
from rolltap.router.fronts.http.fields import token_array
from rolltap.router.fronts.http.guard import GUARD
from rolltap.router.fronts.http.sending import send_json
from rolltap.router.fronts.http.services import keyed, models_at, request_key, served
from rolltap.router.fronts.http.sglang.adapters import take_lora_path
from rolltap.router.fronts.http.sglang.body import GenerateBody
from rolltap.router.fronts.http.sglang.call import Call
from rolltap.router.fronts.http.sglang.replies import ReplyWriter
from rolltap.serving.auth.access import Role


class _Abort(Strict):
    rid: str = ""
    abort_all: bool = False


async def generate(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, GenerateBody)
    generator = (await served(http, take_lora_path(http, body) or body.model)).generator
    inputs = _inputs(body)
    call = await converted(lambda: Call(generator, body, len(inputs), body.all_labels(http)))
    several = call.request.n > 1 or not inputs.keys() & {"text", "input_ids"}
    if body.rid and (several or len(body.rid.encode()) > MAX_NAME_BYTES):
        raise invalid("rid", f"it names one rollout, in up to {MAX_NAME_BYTES} bytes; leave it out of a batch")
    call.check()
    encoded = await generator.tokenize(inputs, start_token=body.add_special_tokens)
    batches = call.run(keyed(http, call.request), encoded)

    writer = ReplyWriter(body, call, generator.vocabulary)
    if body.stream:
        return await send_events(http, writer.events(batches, several), sglang_error)
    return await send_json(http, writer.whole(await gather(batches), several))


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
