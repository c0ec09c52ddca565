"""Rollouts per second into NumPy arrays: 160 tokens, k=128, in groups of 8, with 32 groups in flight.

Client, router and canned worker are three processes, and each side sends its groups in the way that suits it best.

- Our client has 4 calls of 8 prompts. `delivery_per_group_vs_smg_flat` gives it 32 calls of one prompt instead.
- smg gets a request for each group. With nested rows it gets one for each rollout, 32 at once, which is quicker.
- The bare relay's client speaks the worker's protocol on one stream, so that side pays for no call, check or text.

Every side ends with the same writable arrays. The garbage collector is off in the client.
"""

import asyncio
import tempfile
import time
from functools import partial

import uvloop

from tests.benchmarks import trainers
from tests.benchmarks.canned import spare_no_memory
from tests.benchmarks.measure import Comparison, in_turns
from tests.benchmarks.peers import smg, stand_in
from tests.support.services import process

TOKENS, K = 160, 128
IN_FLIGHT, PROMPTS_PER_CALL = 32, 8
SECONDS = 2


async def rate(connect, in_flight=IN_FLIGHT):
    async def repeat():
        rollouts = 0
        while time.perf_counter() < began + SECONDS:
            rollouts += len(await ask())
        return rollouts

    async with connect(TOKENS, K) as ask:
        # This opens the connections too.
        for rollouts in await asyncio.gather(*(ask() for _ in range(in_flight))):
            trainers.check(rollouts, TOKENS, K)
        began = time.perf_counter()
        return sum(await asyncio.gather(*(repeat() for _ in range(in_flight)))) / (time.perf_counter() - began)


def run(rounds=7):
    spare_no_memory()
    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in("grpc_worker") as grpc_worker,
        stand_in("http_worker") as http_worker,
        stand_in("relay", grpc_worker.url) as relay,
        process("router", "--worker", grpc_worker.url, "--http-port", 0, "--data-dir", folder) as router,
        smg(http_worker.url) as gateway,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):

        def side(trainer, url, in_flight=IN_FLIGHT, **options):
            return lambda: runner.run(rate(partial(trainer, url, **options), in_flight))

        sides = {
            "smg_flat": side(trainers.of_gateway, gateway.url, flat=True, samples_per_request=trainers.GROUP),
            "ours": side(trainers.of_router, router.address, IN_FLIGHT // PROMPTS_PER_CALL, groups=PROMPTS_PER_CALL),
            "bare_relay": side(trainers.of_relay, relay.url),
            "smg_nested": side(trainers.of_gateway, gateway.url, 4, flat=False, samples_per_request=1),
            "per_group": side(trainers.of_router, router.address),
        }
        rates = in_turns(sides, rounds)
    pairs = {f"delivery_vs_{peer}": ("ours", peer) for peer in ("smg_flat", "smg_nested", "bare_relay")}
    pairs["delivery_per_group_vs_smg_flat"] = ("per_group", "smg_flat")
    return {name: Comparison("rollouts/s", rates[ours], rates[peer]) for name, (ours, peer) in pairs.items()}
