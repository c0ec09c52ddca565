"""CPU time for each GB stored, with two replicas of the telemetry service and two shards, against one of each.

Two cores cannot show a speed-up, so this shows that spreading the work adds little to it. Each side has a real
ClickHouse cluster without replication, `--clickhouse-shards`, and a sender for each replica of the service. Every
sender takes turns over all the replicas. A round gives each sender 60 requests of ingest.py's shape, 531 MB. That is
too little to start a merge of activations. ZooKeeper's CPU time is left out.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from rolltap._wire.sender import Sender
from rolltap.client import TelemetryClient
from rolltap.serving.process.allocator import reuse_buffers
from tests.benchmarks.ingest import HOOK, TOKENS, scratch, send
from tests.benchmarks.measure import Comparison, cpu_seconds, in_turns
from tests.support.clickhouse_servers import CLUSTER, cluster
from tests.support.services import process

REQUESTS = 60
PARTS = ("sender", "service", "clickhouse")


@contextmanager
def _side(size, layers):
    """Yields a function that runs a round, and returns the CPU seconds for each GB of each of PARTS."""
    with ExitStack() as stack:
        enter = stack.enter_context
        nodes = [node for [node] in enter(cluster(enter(scratch()), shards=size, replicas=1))]
        shards = ",".join(f"127.0.0.1:{node.port}" for node in nodes)
        flags = "--cluster", CLUSTER, "--clickhouse-shards", shards
        replicas = [enter(process("telemetry", "--clickhouse", node.url(), *flags)) for node in nodes]
        address = "ipv4:" + ",".join(replica.address for replica in replicas)
        senders = [enter(closing(Sender(address))) for _ in replicas]
        store, threads = enter(TelemetryClient(address)), enter(ThreadPoolExecutor(size))

        def used():
            others = (sum(cpu_seconds(each.process.pid) for each in group) for group in (replicas, nodes))
            return np.array([sum(os.times()[:2]), *others])

        def fill(sender):
            request_ids = [send(sender, layers) for _ in range(REQUESTS)]
            sender.flush()
            return request_ids[-1]

        def cost():
            before = used()
            last_ids = list(threads.map(fill, senders))
            seconds = used() - before
            assert all(store.read(each, HOOK, 0).tobytes() == layers[0].tobytes() for each in last_ids)
            return seconds / (size * REQUESTS * layers.nbytes / 1e9)

        yield cost


def run(rounds=3):
    reuse_buffers()  # as the sender's process does when it is a worker
    layers = np.random.default_rng(0).standard_normal((30, TOKENS, 576), np.float32)
    with _side(1, layers) as small, _side(2, layers) as large:
        one, two = map(np.array, in_turns({1: small, 2: large}, rounds).values())
    figures = {
        f"{part}_cpu_with_{name}": Comparison("s/GB", list(costs[:, index]))
        for name, costs in (("one_shard", one), ("two_shards", two))
        for index, part in enumerate(PARTS)
    }
    rates = (list(1000 / costs.sum(axis=1)) for costs in (two, one))
    return {"ingest_cpu_at_2x_shards": Comparison("MB/CPU s", *rates), **figures}
