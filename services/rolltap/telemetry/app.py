"""Builds the telemetry service from its config, and starts and stops it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rolltap.serving.monitoring.monitor import monitoring
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.process.startup import check_port
from rolltap.serving.process.supervisor import stops_service, supervised
from rolltap.serving.process.tasks import Tasks
from rolltap.serving.server import Server, listen
from rolltap.telemetry.clickhouse.embedded import open_embedded
from rolltap.telemetry.clickhouse.remote import open_server
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.config import TelemetryConfig
from rolltap.telemetry.service import TelemetryService
from rolltap.telemetry.sql.queries import Queries
from rolltap.telemetry.tracking.arrivals import Arrivals
from rolltap.telemetry.write.commits import Committer
from rolltap.telemetry.write.metrics import IngestMetrics
from rolltap.telemetry.write.sweeps import keep_sweeping
from rolltap.v1 import telemetry_pb2

SERVICE = telemetry_pb2.DESCRIPTOR.services_by_name["TelemetryService"]


@supervised
@asynccontextmanager
async def serve(config: TelemetryConfig) -> AsyncIterator[Server]:
    """Serves until the block ends. With the embedded engine, a process can run only one service at a time."""
    check_port(config.host, config.port)
    async with monitoring("telemetry", config.host, config.monitoring) as monitor:
        with (
            open_server(config.clickhouse)
            if config.clickhouse
            else open_embedded(config.data_dir / "telemetry") as store
        ):
            arrivals = Arrivals()
            monitor.metrics.read_budget(budget := MemoryBudget(config.memory_budget_mb))
            committer = Committer(store, arrivals, config.max_queued_mb, IngestMetrics(monitor.metrics))
            queries = Queries(store.connect, store.layout.database, config.queries, embedded=not config.clickhouse)
            service = TelemetryService(store, committer, arrivals, config.max_reads, queries)
            background = Tasks(stops_service("the commit task or the sweep task"))
            background.start(_commit_and_sweep(committer, store, config))
            try:
                async with listen(
                    config.host,
                    config.port,
                    {SERVICE: service},
                    monitor=monitor,
                    lifecycle=config.lifecycle,
                    access=config.access,
                    budget=budget,
                ) as server:
                    try:
                        yield server
                    finally:
                        arrivals.stop()
            finally:
                await background.close()
                queries.close()


async def _commit_and_sweep(committer: Committer, store: Store, config: TelemetryConfig) -> None:
    """Runs until it is cancelled. If either task dies, the other is cancelled and the waiting writes fail."""
    async with asyncio.TaskGroup() as group:
        group.create_task(committer.run())
        group.create_task(keep_sweeping(store, config.retention_days, config.sweep_seconds))
