"""Runs the callers and the kills, until the time is up and enough of each has happened."""

import asyncio
import random
import time
from contextlib import suppress

from tests.benchmarks.soak.load import BURST, CALLERS

PATIENCE = 300  # seconds, for anything that busy cores may delay
_LEAST_READINGS = 8


class Storm:
    def __init__(self, cluster, watch, updates, ledger, seconds, gap, seed):
        self._cluster = cluster
        self._watch = watch
        self._updates = updates
        self._ledger = ledger
        self._seconds = seconds
        self._gap = gap
        self._seed = seed
        self._rounds = max(1, int(seconds / 100))  # scales the quotas
        self.over = asyncio.Event()
        self._began = time.monotonic()

    async def run(self, load):
        """The first fault ends it. A call that never returns is a TimeoutError."""
        async with asyncio.timeout(self._seconds + 2 * PATIENCE), asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run(self.over))
            for service in self._cluster.mortal:
                tasks.create_task(self._kill(service, random.Random(f"{self._seed} {service.name}")))
            for kind, callers in CALLERS.items():
                for number in range(callers):
                    tasks.create_task(load.repeat(kind, random.Random(f"{self._seed} {kind} {number}")))
            tasks.create_task(self._updates.run(random.Random(f"{self._seed} updates"), self.over))
            while not self._ledger.faults and self._elapsed < self._seconds:
                await asyncio.sleep(0.5)
            while not self._ledger.faults and (short := "; ".join(self._shortfalls())):
                self.say(f"going on, with only {short}")
                self._ledger.expect(self._elapsed < self._seconds + PATIENCE, f"too little happened: {short}")
                await asyncio.sleep(5)
            self.say("the load ends")
            self.over.set()
        self.say("the last call has returned")

    async def _kill(self, service, rng):
        """Sends kill -9 and restarts, again and again. Telemetry is spared after half time, to watch its memory."""
        gap = min(self._seconds / 3, self._gap)
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.over.wait(), rng.uniform(gap / 4, gap))
            if service in self._cluster.real:  # it is often idle
                await self._watch.until_busy(service, self.over)
            while service is self._updates.victim and not (service.kills or self._updates.uploading.is_set()):
                if self.over.is_set():
                    return
                await asyncio.sleep(0.1)
            spared = service is self._cluster.telemetry and self._elapsed > self._seconds / 2
            if self.over.is_set() or (spared and len(service.kills) >= self._rounds):
                return
            service.kill()
            self.say(f"killed {service.name}")
            await asyncio.sleep(rng.uniform(0, 2))
            await service.start()

    def _shortfalls(self):
        rounds, counts = self._rounds, self._ledger.counts
        quotas = {kind.replace("_", " "): max(1, callers // 2) * rounds for kind, callers in CALLERS.items()}
        del quotas["bursts"], quotas["stalled readers"]  # these rest for long before they return
        quotas |= {
            "most rollouts on workers at once": 1000,
            "rollouts that the first router moved": 50 * rounds,
            "calls cut by a router's death": rounds,
            "aborted rollouts": rounds,
            "calls in bursts": BURST * rounds,
            "slow and stalled readers refused": rounds,
            "refused updates": 4 * rounds,
            "updates whose trainer was killed": rounds,
            "updates whose router was killed": rounds,
            "repeated turns": 5 * rounds,
            "captured rollouts read during the run": 20 * rounds,
            "captured rollouts that lost their real worker": 1,
        }
        tallies = [(counts[name], least, name) for name, least in quotas.items()]
        tallies += [(len(service.kills), rounds, f"kills of {service.name}") for service in self._cluster.mortal]
        tallies += [(len(self._watch.readings(self._cluster.telemetry)), _LEAST_READINGS, "readings of memory")]
        return [f"{count} of {least} {name}" for count, least, name in tallies if count < least]

    @property
    def _elapsed(self):
        return time.monotonic() - self._began

    def say(self, news):
        print(f"{self._elapsed:5.0f} s: {news}", flush=True)
