"""HTTP on either side of the router. These have no goals.

Delivery is the work of delivery.py, with the router and smg in front of the same SGLang-style worker, which answers
in base64 arrays. We are read once with our client, and once through our own /generate with the peer's client. The
router asks for a prompt's samples in one batch, and decodes and checks their arrays; smg forwards the bytes. The peer
gets a request for each rollout, or one for each prompt, and the better of the two counts in each round.

Session turns are those of agents.py, by the clock: 16 agents at once take 10 turns each on the OpenAI route.
"""

import asyncio
import tempfile
import time
from functools import partial

import numpy as np
import uvloop

from tests.benchmarks.agents import Agent, agents, http_url
from tests.benchmarks.canned import sampled, spare_no_memory
from tests.benchmarks.delivery import IN_FLIGHT, SECONDS, TOKENS, K
from tests.benchmarks.measure import Comparison, in_turns
from tests.benchmarks.peers import smg, stand_in
from tests.benchmarks.trainers import GROUP, of_gateway, of_router
from tests.support.services import process

AGENTS, TURNS = 16, 10


def run(rounds=7):
    spare_no_memory()
    return _delivery(rounds) | _session_turns(rounds)


def _delivery(rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in("http_worker") as worker,
        process("router", "--worker", worker.url, "--http-port", 0, "--data-dir", folder) as router,
        smg(worker.url) as gateway,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        over_http = partial(of_gateway, tokens=TOKENS, k=K, flat=True)
        trainers = {
            "grpc": partial(of_router, router.address, TOKENS, K),
            "http": partial(over_http, http_url(router), samples_per_request=GROUP),
            "apart": partial(over_http, gateway.url, samples_per_request=1),
            "grouped": partial(over_http, gateway.url, samples_per_request=GROUP),
        }
        rates = in_turns({name: lambda each=each: runner.run(_rate(each)) for name, each in trainers.items()}, rounds)
    peer = list(map(max, rates["apart"], rates["grouped"]))
    return {
        "sglang_delivery_vs_smg": Comparison("rollouts/s", rates["grpc"], peer),
        "sglang_http_delivery_vs_smg": Comparison("rollouts/s", rates["http"], peer),
    }


async def _rate(trainer):
    async def read():
        count = 0
        while time.perf_counter() < began + SECONDS:
            count += len(await group())
        return count

    async with trainer() as group:
        for rollouts in await asyncio.gather(*(group() for _ in range(IN_FLIGHT))):
            _check(rollouts)
        began = time.perf_counter()
        counts = await asyncio.gather(*(read() for _ in range(IN_FLIGHT)))
        return sum(counts) / (time.perf_counter() - began)


def _check(group):
    """The worker picks a sample by its seed, and the router derives its own seeds. So any of them will do."""
    samples = {arrays["logprobs"][0]: arrays for arrays in (sampled(index, TOKENS, K) for index in range(GROUP))}
    assert len(group) == GROUP
    for arrays in group:
        for name, expected in samples[arrays["logprobs"][0]].items():
            np.testing.assert_array_equal(arrays[name], expected, strict=True)


def _session_turns(rounds):
    def rate():
        group = crowd.start(AGENTS)
        began = time.perf_counter()
        crowd.each(group, Agent.go_on, TURNS, Agent.over_http)
        seconds = time.perf_counter() - began
        crowd.each(group[:1], Agent.sample)
        crowd.end(group)
        return AGENTS * TURNS / seconds

    with agents() as crowd:
        return {"http_session_turns": Comparison("turns/s", in_turns({"ours": rate}, rounds)["ours"])}
