"""Tokens per router CPU second, against smg: 256 streamed rollouts, which get a token and its logprob each per step.

The rollouts are 32 prompts with 8 samples of 320 tokens, and a canned step takes 20 ms. CPU time is that of
the router's process, in all its threads. Each side is cheapest with all rollouts in one request, so that is
`stream_vs_smg`. The other figures give smg a request for each rollout, as trainers do, and both sides one per prompt.
"""

import asyncio
import itertools
import tempfile
from functools import partial

import numpy as np
import orjson
import uvloop

from rolltap.client import AsyncClient
from tests.benchmarks.canned import spare_no_memory
from tests.benchmarks.measure import Comparison, cpu_seconds, in_turns
from tests.benchmarks.peers import smg, stand_in
from tests.benchmarks.trainers import GROUP, PROMPT, check, generate_body, http_session
from tests.support.services import process

ROLLOUTS, TOKENS = 256, 320


async def from_router(address, per_request):
    async def request():
        pieces = [[] for _ in range(per_request)]
        prompts = [PROMPT] * (per_request // GROUP)
        async for piece in client.stream(prompts, n=GROUP, max_tokens=TOKENS, ignore_eos=True):
            pieces[piece.index] += zip(piece.token_ids.tolist(), piece.logprobs.tolist(), strict=True)
        return pieces

    async with AsyncClient(address) as client:
        return await asyncio.gather(*(request() for _ in range(ROLLOUTS // per_request)))


async def from_gateway(url, per_request):
    async def request(first):
        pieces = [[] for _ in range(per_request)]
        body = generate_body(TOKENS, 0, first, min(per_request, GROUP)) | {"stream": True}
        if per_request > GROUP:
            body["input_ids"] = [PROMPT] * (per_request // GROUP)
        async with session.post("/generate", data=orjson.dumps(body)) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = orjson.loads(line[6:])
                    pieces[event["index"]] += ((row[1], row[0]) for row in event["meta_info"]["output_token_logprobs"])
        return pieces

    async with http_session(url) as session:
        return await asyncio.gather(*map(request, range(0, ROLLOUTS, per_request)))


def rate(runner, pid, read, *arguments):
    before = cpu_seconds(pid)
    requests = runner.run(read(*arguments))
    seconds = cpu_seconds(pid) - before
    check(list(map(_arrays, itertools.chain(*requests))), TOKENS, 0)
    return ROLLOUTS * TOKENS / seconds


def _arrays(pieces):
    token_ids, logprobs = zip(*pieces, strict=True)
    return {"token_ids": np.array(token_ids, np.int32), "logprobs": np.array(logprobs, np.float32)}


def run(rounds=5):
    spare_no_memory()
    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in("grpc_worker") as grpc_worker,
        stand_in("http_worker") as http_worker,
        process("router", "--worker", grpc_worker.url, "--http-port", 0, "--data-dir", folder) as router,
        smg(http_worker.url) as gateway,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        ours = partial(rate, runner, router.process.pid, from_router, router.address)
        peer = partial(rate, runner, gateway.pid, from_gateway, gateway.url)
        main = in_turns({"ours": partial(ours, ROLLOUTS), "smg": partial(peer, ROLLOUTS)}, rounds)
        sides = {("ours", size): partial(ours, size) for size in (GROUP, ROLLOUTS)}
        sides |= {("smg", size): partial(peer, size) for size in (1, GROUP)}
        others = in_turns(sides, min(rounds, 3), warm_up=False)
    compare = partial(Comparison, "tokens per CPU second")
    return {
        "stream_vs_smg": compare(main["ours"], main["smg"]),
        "stream_vs_smg_per_rollout": compare(others["ours", ROLLOUTS], others["smg", 1]),
        "stream_per_prompt_vs_smg": compare(others["ours", GROUP], others["smg", GROUP]),
    }
