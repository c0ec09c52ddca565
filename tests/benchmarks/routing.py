"""Prompts per router CPU second with 500 workers, against the same with 5.

The workers are canned, and each has a port of its own in one process. Eight calls are in flight, each with 32 distinct
prompts of 256 tokens, n=8 and 160 tokens a rollout. Both routers have default settings, so the CPU time includes the
health checks.
"""

import asyncio
import itertools
import tempfile
import time
from contextlib import ExitStack

import numpy as np
import uvloop

from rolltap.client import AsyncClient
from tests.benchmarks.canned import FIRST_PLAIN_TOKEN, spare_no_memory
from tests.benchmarks.measure import Comparison, cpu_seconds, in_turns
from tests.benchmarks.peers import VOCAB_SIZE, stand_in
from tests.benchmarks.trainers import GROUP, check
from tests.support.services import process

FEW, MANY = 5, 500
CALLS, PROMPTS, PROMPT_TOKENS, TOKENS = 8, 32, 256, 160
SECONDS = 4


async def _prompts_served(address):
    random = np.random.default_rng()

    async def repeat():
        for calls in itertools.count(1):
            prompts = random.integers(FIRST_PLAIN_TOKEN, VOCAB_SIZE, (PROMPTS, PROMPT_TOKENS)).tolist()
            rollouts = await client.generate(prompts, n=GROUP, max_tokens=TOKENS, ignore_eos=True)
            if time.perf_counter() > began + SECONDS:
                check(list(map(vars, rollouts)), TOKENS, 0)
                return calls * PROMPTS

    async with AsyncClient(address) as client:
        assert {worker.state for worker in await client.workers()} == {"serving"}
        began = time.perf_counter()
        return sum(await asyncio.gather(*(repeat() for _ in range(CALLS))))


def run(rounds=5):
    spare_no_memory()
    with ExitStack() as stack:
        enter = stack.enter_context
        runner = enter(asyncio.Runner(loop_factory=uvloop.new_event_loop))

        def side(count):
            urls = enter(stand_in("grpc_worker", "--copies", count)).url.split()
            flags = [flag for url in urls for flag in ("--worker", url)]
            router = enter(
                process("router", *flags, "--http-port", 0, "--data-dir", enter(tempfile.TemporaryDirectory()))
            )

            def rate():
                before = cpu_seconds(router.process.pid)
                prompts = runner.run(_prompts_served(router.address))
                return prompts / (cpu_seconds(router.process.pid) - before)

            return rate

        rates = in_turns({"many": side(MANY), "few": side(FEW)}, rounds)
    return {"routing_at_100x_workers": Comparison("prompts per CPU second", rates["many"], rates["few"])}
