"""The best client for each side of a benchmark. Each yields a function that fetches whole groups of rollouts."""

import asyncio
import itertools
from contextlib import asynccontextmanager
from operator import itemgetter

import aiohttp
import numpy as np
import orjson
import pybase64

from rolltap._wire.codec.worker_steps import unpack_step
from rolltap._wire.tensors import to_tensor
from rolltap.client import AsyncClient
from rolltap.v1.worker_pb2 import ServeRequest
from tests.benchmarks.canned import sampled
from tests.benchmarks.relay import open_stream

GROUP = 8
PROMPT = list(range(1000, 1064))

_LOGPROB, _TOKEN_ID = itemgetter(0), itemgetter(1)


def check(rollouts, tokens, k):
    """Of whole groups, in order."""
    assert rollouts and not len(rollouts) % GROUP
    for index, arrays in enumerate(rollouts):
        for name, expected in sampled(index % GROUP, tokens, k).items():
            np.testing.assert_array_equal(arrays[name], expected, strict=True)
            assert arrays[name].flags.writeable


@asynccontextmanager
async def of_router(address, tokens, k, groups=1):
    async def group():
        rollouts = await client.generate([PROMPT] * groups, n=GROUP, max_tokens=tokens, top_logprobs=k, ignore_eos=True)
        return list(map(vars, rollouts))

    async with AsyncClient(address) as client:
        yield group


@asynccontextmanager
async def of_relay(url, tokens, k):
    """It speaks the worker's protocol, with every group on one stream."""
    channel, call = open_stream(url)
    keys, waiting, writing = itertools.count(), {}, asyncio.Lock()

    async def group():
        rollouts = [{"key": next(keys), "sample_index": index} for index in range(GROUP)]
        submission = {
            "prompt_token_ids": to_tensor(np.array(PROMPT, np.int32)),
            "rollouts": rollouts,
            "sampling": {"max_tokens": tokens, "ignore_eos": True},
            "outputs": {"top_logprobs": k},
        }
        answers = {rollout["key"]: asyncio.Future() for rollout in rollouts}
        waiting.update(answers)
        async with writing:
            await call.write(ServeRequest(submissions=[submission]).SerializeToString())
        return [await answer for answer in answers.values()]

    async def read():
        async for data in call:
            for chunk in unpack_step(data)[0]:
                waiting.pop(chunk.index).set_result({name: array.copy() for name, array in chunk.arrays.items()})

    async with channel:
        reader = asyncio.create_task(read())
        yield group
        reader.cancel()


@asynccontextmanager
async def of_gateway(url, tokens, k, *, flat, samples_per_request):
    """For SGLang's /generate."""

    async def request(first):
        body = generate_body(tokens, k, first, samples_per_request) | forms
        async with session.post("/generate", data=orjson.dumps(body)) as response:
            reply = orjson.loads(await response.read())
        return list(map(read_output, reply if isinstance(reply, list) else [reply]))

    async def group():
        replies = await asyncio.gather(*map(request, range(0, GROUP, samples_per_request)))
        return list(itertools.chain(*replies))

    forms = {"return_flat_raw_output_top_logprobs": flat, "return_flat_raw_top_logprobs_b64": flat}
    async with http_session(url) as session:
        yield group


def http_session(url):
    connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
    return aiohttp.ClientSession(url, connector=connector, headers=headers, read_bufsize=1 << 22, raise_for_status=True)


def generate_body(tokens, k, first_sample, samples):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, "sampling_seed": first_sample, "n": samples}
    return {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": k}


def read_output(output):
    meta = output["meta_info"]
    arrays = {
        "token_ids": np.array(output["output_ids"], np.int32),
        "logprobs": np.fromiter(map(_LOGPROB, meta["output_token_logprobs"]), np.float32),
    }
    for name, key, column, dtype in (
        ("top_logprobs", "val", _LOGPROB, np.float32),
        ("top_token_ids", "idx", _TOKEN_ID, np.int32),
    ):
        if text := meta.get(f"output_top_logprobs_{key}_flat_b64"):
            data = pybase64.b64decode_as_bytearray(text, validate=True)  # validating is its fast path
            arrays[name] = np.ndarray(meta["output_top_logprobs_shape"], dtype, data)
        elif rows := meta.get("output_top_logprobs"):
            values = map(column, itertools.chain.from_iterable(rows))
            arrays[name] = np.fromiter(values, dtype, len(rows) * len(rows[0])).reshape(len(rows), -1)
    return arrays
