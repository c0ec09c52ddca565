"""What the services themselves show: their load, their memory and their logs."""

import asyncio
import http.client
import json
import time
from collections import defaultdict
from contextlib import closing, suppress
from statistics import median

import psutil
from prometheus_client.parser import text_string_to_metric_families

from rolltap.client import UnavailableError

MB = 1e6
# How far resident memory may rise, from the third quarter of a process' time under load to the last.
# Allocators and ClickHouse's merges move it by themselves.
ALLOWED_MB = {"router": 30, "real worker": 30, "telemetry": 200}
# A process is still warming up in a shorter run than this, and may rise this much more.
_WARM_SECONDS, _WARMING_MB = 200, 100


class Watch:
    def __init__(self, cluster, own_clients, ledger):
        self.loads = []  # rollouts on workers, each second
        self._cluster = cluster
        self._clients = own_clients.values()
        self._ledger = ledger
        self._long_lived = [cluster.routers[0], cluster.real[0], cluster.telemetry]
        self._resident = defaultdict(list)  # by process id

    async def workers(self):
        """Each worker's status, on each router that answers."""
        statuses = []
        for client in self._clients:
            with suppress(UnavailableError):
                statuses += await client.workers()
        return statuses

    async def until_quiet(self, seconds):
        """Waits until both routers see every worker serving, with no rollout left on it."""
        deadline, count = (
            time.monotonic() + seconds,
            len(self._clients) * len(self._cluster.real + self._cluster.canned),
        )
        while (found := [(each.state, each.load) for each in await self.workers()]) != [("serving", 0)] * count:
            if not self._ledger.expect(time.monotonic() < deadline, f"with no call under way, workers are {found}"):
                return
            await asyncio.sleep(0.2)

    async def until_spool_is_empty(self, seconds):
        """Waits until the telemetry service has all that the routers owe it, the killed ones included."""
        deadline = time.monotonic() + seconds
        while left := list(self._cluster.spool.iterdir()):
            if not self._ledger.expect(time.monotonic() < deadline, f"the spool still has {left}"):
                return
            await asyncio.sleep(0.2)

    async def until_busy(self, worker, over):
        while not over.is_set():
            if any(each.load for each in await self.workers() if each.url == f"grpc://{worker.address}"):
                return
            await asyncio.sleep(0.05)

    def readings(self, service):
        """Of the memory of its present process."""
        return self._resident[service.process.pid] if service.ready else []

    async def run(self, over):
        while not over.is_set():
            for service in self._long_lived:
                if service.ready:
                    self.readings(service).append(psutil.Process(service.process.pid).memory_info().rss)
            self.loads.append(sum(status.load for status in await self.workers()))
            self._ledger.counts["most rollouts on workers at once"] = max(self.loads)
            self._ledger.counts["rollouts that the first router moved"] = await asyncio.to_thread(self._moves)
            await asyncio.sleep(1)

    def check_memory(self, seconds):
        """Returns a line for each long-lived process."""
        lines = []
        for service in self._long_lived:
            sizes = self.readings(service)
            if not self._ledger.expect(sizes, f"the {service.name} was not watched"):
                continue
            quarters = [median(sizes[len(sizes) * i // 4 : len(sizes) * (i + 1) // 4 + 1]) / MB for i in range(4)]
            lines.append(
                f"{service.name}: {', '.join(f'{each:.0f}' for each in quarters)} MB over {len(sizes)} readings"
            )
            allowed = ALLOWED_MB[service.kind] + (_WARMING_MB if seconds < _WARM_SECONDS else 0)
            self._ledger.expect(quarters[3] - quarters[2] <= allowed, f"memory grows in {lines[-1]}")
        return lines

    def check_logs(self):
        for service in self._cluster.services:
            self._ledger.expect(service.process.poll() is None, f"the {service.name} has ended: see {service.log}")
            for line in service.log.read_text().splitlines():
                with suppress(ValueError):  # libraries write plain text
                    entry = json.loads(line)
                    self._ledger.expect(entry["level"] in ("info", "warning"), f"the {service.name} logged {line}")

    def _moves(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self._cluster.metrics_port)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return int(sum(sample.value for sample in samples if sample.name == "rolltap_router_failovers_total"))
