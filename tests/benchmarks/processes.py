"""Rollouts per router CPU second with `--processes 2`, against one process.

The work is that of delivery.py, a call for each group, from eight clients with four calls in flight each. The CPU time
is that of all the router's processes. A ratio near 1 means that a second process adds a core's worth of capacity.
"""

import asyncio
import tempfile
from contextlib import AsyncExitStack, ExitStack

import psutil
import uvloop

from tests.benchmarks import trainers
from tests.benchmarks.canned import spare_no_memory
from tests.benchmarks.delivery import TOKENS, K
from tests.benchmarks.measure import Comparison, cpu_seconds, in_turns
from tests.benchmarks.peers import stand_in
from tests.support.services import process

CLIENTS, IN_FLIGHT, CALLS = 8, 4, 32


async def _rollouts_served(address):
    async def repeat(ask):
        for _ in range(CALLS):
            rollouts = await ask()
        trainers.check(rollouts, TOKENS, K)
        return CALLS * len(rollouts)

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(trainers.of_router(address, TOKENS, K)) for _ in range(CLIENTS)]
        return sum(await asyncio.gather(*map(repeat, IN_FLIGHT * clients)))


def run(rounds=5):
    spare_no_memory()
    with ExitStack() as stack:
        enter = stack.enter_context
        runner, worker = enter(asyncio.Runner(loop_factory=uvloop.new_event_loop)), enter(stand_in("grpc_worker"))

        def side(count):
            folder = enter(tempfile.TemporaryDirectory())
            router = enter(process("router", "--processes", count, "--worker", worker.url, "--data-dir", folder))
            others = [child.pid for child in psutil.Process(router.process.pid).children()]

            def rate():
                while True:  # until the kernel has given each process a share of the connections
                    before = [cpu_seconds(pid) for pid in (router.process.pid, *others)]
                    rollouts = runner.run(_rollouts_served(router.address))
                    whole, *parts = (
                        cpu_seconds(pid) - then for pid, then in zip((router.process.pid, *others), before, strict=True)
                    )
                    if all(0.2 < part / whole < 0.8 for part in parts):
                        return rollouts / whole

            return rate

        rates = in_turns({"two": side(2), "one": side(1)}, rounds)
    return {"two_processes_vs_one": Comparison("rollouts per CPU second", rates["two"], rates["one"])}
