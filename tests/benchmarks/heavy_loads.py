"""The loads that isolation.py puts on a router in front of paced_worker.py. Each checks what its callers get."""

import asyncio
from collections import Counter
from functools import cache

import aiohttp
import grpc
import numpy as np
import orjson

from rolltap._wire.channels import MIB
from rolltap._wire.errors import from_rpc
from rolltap.client import AsyncClient
from rolltap.v1.generation_pb2 import GenerateRequest
from tests.benchmarks.paced_worker import FAILING_ROLLOUTS, FAILING_SEED

HELLO = [{"role": "user", "content": "Hi"}]
# Without this, the kernel and gRPC would take megabytes of a reply that its caller never reads.
NO_READ_AHEAD = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]


def generate(channel, prompts=([5],), **fields):
    request = GenerateRequest(prompts=[{"token_ids": {"ids": ids}} for ids in prompts], **fields)
    return channel.unary_stream("/rolltap.v1.GenerationService/Generate")(request.SerializeToString())


async def outcome(call):
    """Reads a call to its end. Returns "OK" or the error's reason, and the bytes that came."""
    size = 0
    try:
        async for data in call:
            size += len(data)
    except grpc.RpcError as failure:
        return from_rpc(failure, "the service").reason, size
    return "OK", size


async def post(router, path, body):
    """Returns the status and the size of the reply, which it does not keep."""

    async def pieces():
        for start in range(0, len(body), MIB):
            yield body[start : start + MIB]

    headers = {"Content-Length": str(len(body))}
    async with aiohttp.ClientSession() as http, http.post(router.url + path, data=pieces(), headers=headers) as reply:
        return reply.status, sum([len(data) async for data in reply.content.iter_any()])


async def burst(router):
    """4,000 calls at once."""
    async with grpc.aio.insecure_channel(router.address) as channel:
        calls = [generate(channel, sampling={"max_tokens": 16}) for _ in range(4000)]
        ends = Counter(reason for reason, _ in await asyncio.gather(*map(outcome, calls)))
    assert ends.keys() <= {"OK", "OVERLOADED"}, ends


async def nested_logprobs(router):
    """An HTTP chat of 32,768 tokens with k=128."""
    body = {"messages": HELLO, "max_tokens": 32_768, "logprobs": True, "top_logprobs": 128}
    status, size = await post(router, "/v1/chat/completions", orjson.dumps(body))
    assert (status, size > 32_768 * 128 * 40) == (200, True)


async def long_message(router):
    """A message of 12 MB, for a context of 262,144 tokens."""
    body = {"messages": [{"role": "user", "content": "Read this. " * 1_100_000}], "max_tokens": 1}
    assert (await post(router, "/v1/chat/completions", orjson.dumps(body)))[0] == 400


async def long_samples(router):
    """A session of 128k tokens with experts and k=128, in 16 turns. Three callers then fetch its samples over HTTP."""
    async with AsyncClient(router.address) as client:
        session, messages = await client.create_session(routed_experts=True, top_logprobs=128), [*HELLO]
        for _ in range(16):
            messages += [(await session.chat(messages, max_tokens=8192)).message, *HELLO]
        replies = await asyncio.gather(*(post(router, f"/sessions/{session.id}/samples", b"{}") for _ in range(3)))
        assert all(status == 200 and 386e6 < size < 400e6 for status, size in replies), replies
        await session.delete()


async def stalled_readers(router):
    """12 callers that each ask for 420 MB, and read none of it until no rollout runs."""
    channels = [grpc.aio.insecure_channel(router.address, NO_READ_AHEAD) for _ in range(12)]
    calls = [generate(each, n=64, sampling={"max_tokens": 6400}, outputs={"top_logprobs": 128}) for each in channels]
    async with AsyncClient(router.address) as client:
        for condition in (lambda load: load >= 12 * 64, lambda load: load < 64):
            while not condition((await client.workers())[0].load):
                await asyncio.sleep(0.05)
    ends = {reason for reason, _ in await asyncio.gather(*map(outcome, calls))}
    assert ends <= {"OK", "SLOW_READER", "OVERLOADED"}, ends
    for channel in channels:
        await channel.close()


async def large_bodies(router):
    """16 HTTP requests of 56 MiB at once. Half hold token ids, and half a text that is too long."""
    replies = await asyncio.gather(*(post(router, *request) for request in _large_requests() * 8))
    statuses = [status for status, _ in replies]
    assert 200 in statuses[::2], statuses
    assert (set(statuses[::2]) <= {200, 429}, set(statuses[1::2]) <= {400, 429}) == (True, True), statuses


@cache
def _large_requests():
    prompts = np.random.default_rng(0).integers(10_000, 49_000, (64, 56 * MIB // 6 // 64), np.int32)
    ids = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1}}
    text = {"messages": [{"role": "user", "content": "Read it " * (7 * MIB)}]}
    return [
        ("/generate", orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY)),
        ("/v1/chat/completions", orjson.dumps(text)),
    ]


async def failed_step(router):
    """One step fails the rollouts of 8 calls. The small calls must go on."""
    async with grpc.aio.insecure_channel(router.address) as channel:
        calls = [generate(channel, sampling={"seed": FAILING_SEED}) for _ in range(FAILING_ROLLOUTS)]
        assert {reason for reason, _ in await asyncio.gather(*map(outcome, calls))} == {"INTERNAL"}
        assert (await outcome(generate(channel, sampling={"max_tokens": 1})))[0] == "OK"


async def stop_strings(router, count=64):
    """64 rollouts of 8,192 tokens, with 64 stop strings of 1,024 characters that begin like ordinary words."""
    stops = [(f" {chr(97 + index % 26)}{'aeo'[index // 26]}" * 400)[index % 2 :][:1024] for index in range(count)]
    async with grpc.aio.insecure_channel(router.address) as channel:
        reason, size = await outcome(generate(channel, n=64, sampling={"max_tokens": 8192, "stop": stops}))
    assert (reason, size > 64 * 8192 * 8) == ("OK", True)


async def no_stop_strings(router):
    """The same rollouts without stop strings, to compare CPU seconds."""
    await stop_strings(router, 0)


LOADS = (
    burst,
    nested_logprobs,
    long_message,
    long_samples,
    stalled_readers,
    large_bodies,
    stop_strings,
    no_stop_strings,
    failed_step,
)
