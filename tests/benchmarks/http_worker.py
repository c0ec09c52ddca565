"""An SGLang-style worker that computes nothing: `stand_in("http_worker")`. It says what the gRPC one does.

It serves /generate with `input_ids`, `n` or a batch, top logprobs as base64 arrays or nested rows, and incremental
streams. A request for one sample takes the sample's index from its seed.
"""

import asyncio
from contextlib import asynccontextmanager
from functools import cache

import orjson
import pybase64
from aiohttp import web

from tests.benchmarks.canned import STEP_SECONDS, sampled, serve_forever
from tests.benchmarks.peers import MODEL

INFO = {
    "model_path": MODEL,
    "tokenizer_path": MODEL,
    "served_model_name": MODEL,
    "is_generation": True,
    "weight_version": "default",
    "version": "1.0.1",
    "max_req_len": 8192,
    "max_req_input_len": 8186,
    "admin_api_key": None,
    "incremental_streaming_output": True,
    "internal_states": [{"effective_max_running_requests_per_dp": 1024}],
}
SAMPLES = 8  # that differ


class HttpWorker:
    def __init__(self):
        self._stepped = asyncio.Event()

    @asynccontextmanager
    async def listening(self):
        app = web.Application()
        app.router.add_post("/generate", self._generate)
        for route in ("health", "ready", "model_info", "server_info", "get_model_info", "get_server_info"):
            app.router.add_get(f"/{route}", self._describe)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        stepping = asyncio.create_task(self._step())
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        stepping.cancel()

    async def _describe(self, request):
        return web.json_response(INFO)

    async def _step(self):
        while True:
            await asyncio.sleep(STEP_SECONDS)
            self._stepped.set()
            self._stepped.clear()

    async def _generate(self, request):
        body = orjson.loads(await request.read())
        sampling = body["sampling_params"]
        if isinstance(sampling, list):
            reply, response = _batch(body), web.StreamResponse(headers={"Content-Type": "application/json"})
            response.content_length = len(reply)  # so this reply is copied once, as aiohttp copies a cached one
            await response.prepare(request)
            await response.write(reply)
            return response
        first = sampling.get("sampling_seed", 0) % SAMPLES
        prompts = len(body["input_ids"]) if isinstance(body["input_ids"][0], list) else 1
        samples = tuple(range(first, first + sampling.get("n", 1))) * prompts
        work = (samples, sampling["max_new_tokens"], body.get("top_logprobs_num", 0))
        if not body.get("stream"):
            reply = _whole(*work, body.get("return_flat_raw_top_logprobs_b64", False))
            return web.Response(body=reply, content_type="application/json")
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        for events in _token_by_token(*work):
            await self._stepped.wait()
            for event in events:  # SGLang writes each apart
                await stream.write(event)
        await stream.write_eof(b"data: [DONE]\n\n")
        return stream


def _batch(body):
    """Each prompt has its own options, and its reply has its `rid`."""
    pieces, flat = [], body.get("return_flat_raw_top_logprobs_b64", False)
    for rid, sampling in zip(body["rid"], body["sampling_params"], strict=True):
        sample = sampling.get("sampling_seed", 0) % SAMPLES
        head, tail = _around_id(sample, sampling["max_new_tokens"], body.get("top_logprobs_num", 0), flat)
        pieces += b"," if pieces else b"[", head, orjson.dumps(rid), tail
    return b"".join([*pieces, b"]"])


@cache
def _around_id(sample, tokens, k, flat):
    head, key, tail = _whole((sample,), tokens, k, flat).partition(b'"meta_info":{')
    return head + key + b'"id":', b"," + tail


@cache
def _whole(samples, tokens, k, flat):
    outputs = [_output(sampled(sample, tokens, k), 0, tokens, flat) for sample in samples]
    return orjson.dumps(outputs if len(outputs) > 1 else outputs[0])


@cache
def _token_by_token(samples, tokens, k):
    def event(index, sample, row):
        return b"data: %b\n\n" % orjson.dumps(
            _output(sampled(sample, tokens, k), row, row + 1, False) | {"index": index}
        )

    return [[event(index, sample, row) for index, sample in enumerate(samples)] for row in range(tokens)]


def _output(arrays, start, end, flat):
    tokens = len(arrays["token_ids"])
    arrays = {name: array[start:end] for name, array in arrays.items()}
    meta = {
        "finish_reason": {"type": "length", "length": tokens} if end == tokens else None,
        "completion_tokens": end,
        "cached_tokens": 0,
        "weight_version": "default",
        "output_token_logprobs": _rows(arrays["logprobs"], arrays["token_ids"]),
    }
    if end == tokens:
        meta["weight_versions"] = [{"version": "default", "start": 0, "end": tokens}]
    if "top_logprobs" in arrays and flat:
        for key, array in {"val": arrays["top_logprobs"], "idx": arrays["top_token_ids"]}.items():
            meta[f"output_top_logprobs_{key}_flat_b64"] = pybase64.b64encode_as_string(array)
            meta[f"output_top_logprobs_{key}_flat_b64_dtype"] = array.dtype.name
        meta |= {"output_top_logprobs_shape": arrays["top_logprobs"].shape, "output_top_logprobs_null_prefix": 0}
    elif "top_logprobs" in arrays:
        meta["output_top_logprobs"] = list(map(_rows, arrays["top_logprobs"], arrays["top_token_ids"]))
    return {"text": "", "output_ids": arrays["token_ids"].tolist(), "meta_info": meta}


def _rows(logprobs, token_ids):
    return [[logprob, token_id, None] for logprob, token_id in zip(logprobs.tolist(), token_ids.tolist(), strict=True)]


if __name__ == "__main__":
    serve_forever(HttpWorker().listening())
