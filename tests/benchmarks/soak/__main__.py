"""Runs mixed load on real processes, kills them at random, and checks all that was acknowledged.

The seed fixes each caller's random stream and each service's pauses between kills, but not how they interleave.
"""

import argparse
import asyncio
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

from rolltap.client import AsyncClient, TelemetryClient
from tests.benchmarks.soak.activations import Activations
from tests.benchmarks.soak.cluster import running
from tests.benchmarks.soak.ledger import Ledger
from tests.benchmarks.soak.load import Load
from tests.benchmarks.soak.records import check_records
from tests.benchmarks.soak.storm import PATIENCE, Storm
from tests.benchmarks.soak.updates import Updates
from tests.benchmarks.soak.watch import Watch

FAULTS_SHOWN = 20


async def soak(folder, logs, seconds, gap, seed):
    loop, ledger = asyncio.get_running_loop(), Ledger()
    loop.set_default_executor(ThreadPoolExecutor(16))  # its threads only wait
    loop.add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    async with AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(running(folder, logs))
        addresses = ",".join(router.address for router in cluster.routers)
        client = await stack.enter_async_context(AsyncClient(addresses, retry_seconds=PATIENCE))
        own_clients = {
            router: await stack.enter_async_context(AsyncClient(router.address, retry_seconds=0))
            for router in cluster.routers
        }
        store = stack.enter_context(TelemetryClient(cluster.telemetry.address, retry_seconds=PATIENCE))
        activations, watch = Activations(ledger, store, cluster.model), Watch(cluster, own_clients, ledger)
        stack.callback(activations.close)
        await watch.until_quiet(PATIENCE)
        print(f"Soaking for {seconds:g} s with the seed {seed}. The services' logs are in {logs}.", flush=True)
        storm = Storm(cluster, watch, Updates(cluster, ledger), ledger, seconds, gap, seed)
        await storm.run(Load(cluster, client, own_clients, ledger, activations, storm.over))

        await watch.until_quiet(PATIENCE)
        for session_id in ledger.sessions:
            await ledger.check_session(client.session(session_id))
        await watch.until_spool_is_empty(PATIENCE)
        storm.say("the spool is empty")
        await asyncio.to_thread(activations.check)
        await asyncio.to_thread(check_records, ledger, store)
        watch.check_logs()
        ledger.counts["median rollouts on workers"] = round(median(watch.loads))
        for service in cluster.mortal:
            ledger.counts[f"{service.kind} kills"] += len(service.kills)
        report(ledger, watch.check_memory(seconds))
    return ledger.faults


def report(ledger, memory):
    for name, count in sorted(ledger.counts.items()):
        print(f"{count:12,} {name}")
    print("Resident memory, by quarter:", *memory, sep="\n  ")
    print(*ledger.faults[:FAULTS_SHOWN], f"{len(ledger.faults)} faults", sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="How long the load lasts, at least.")
    parser.add_argument("--gap", type=float, default=40, help="The longest pause before a service's next kill.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, default=Path("build/soak"), help="Gets each service's log.")
    arguments = parser.parse_args()
    if not arguments.seconds >= 10:
        parser.error("--seconds must be at least 10")
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            faults = asyncio.run(soak(Path(folder), arguments.logs, arguments.seconds, arguments.gap, arguments.seed))
        except (KeyboardInterrupt, asyncio.CancelledError):
            sys.exit("The soak was interrupted.")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
