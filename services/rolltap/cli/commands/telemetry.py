"""`rolltap telemetry`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from rolltap.cli.flags.access import AccessFlags
from rolltap.cli.flags.common import ClickHouse, DataDir, Host, MemoryBudgetMb, Port, RetentionDays
from rolltap.cli.flags.lifecycle import ReplicaLifecycle
from rolltap.cli.flags.monitoring import Monitoring
from rolltap.cli.running import prepare_service, run_service
from rolltap.serving.process.private_files import GROUP_AND_OTHERS
from rolltap.serving.process.startup import StartupError, check_port
from rolltap.telemetry.config import QueryLimits, ServerConfig, TelemetryConfig


def telemetry(
    host: Host = TelemetryConfig.host,
    port: Port = TelemetryConfig.port,
    data_dir: DataDir = TelemetryConfig.data_dir,
    max_queued_mb: Annotated[
        int, typer.Option(min=1, help="The most MiB of writes that may wait for a commit.")
    ] = TelemetryConfig.max_queued_mb,
    max_reads: Annotated[
        int, typer.Option(min=1, help="The most concurrent reads and queries, including those that wait.")
    ] = TelemetryConfig.max_reads,
    memory_budget_mb: MemoryBudgetMb = TelemetryConfig.memory_budget_mb,
    max_queries: Annotated[int, typer.Option(min=1, help="The most concurrent SQL queries.")] = QueryLimits.at_once,
    max_query_seconds: Annotated[
        float, typer.Option(min=0.01, max=86_400, help="The time limit of one query, in seconds.")
    ] = QueryLimits.seconds,
    max_query_memory_mb: Annotated[
        int, typer.Option(min=1, help="The most memory, in MiB, for one query.")
    ] = QueryLimits.memory_mb,
    max_query_result_rows: Annotated[
        int, typer.Option(min=1, help="The most rows in a query's result.")
    ] = QueryLimits.result_rows,
    max_query_result_mb: Annotated[
        int, typer.Option(min=1, help="The most MiB in a query's result.")
    ] = QueryLimits.result_mb,
    clickhouse: ClickHouse = None,
    clickhouse_user: Annotated[str | None, typer.Option(help="Overrides the user in --clickhouse.")] = None,
    clickhouse_password: Annotated[str | None, typer.Option(help="Overrides the password in --clickhouse.")] = None,
    clickhouse_ca_file: Annotated[Path | None, typer.Option(help="The certificates to trust, in PEM.")] = None,
    clickhouse_server_name: Annotated[
        str | None, typer.Option(help="The name that the server's certificate must have, in place of its host.")
    ] = None,
    clickhouse_cert_file: Annotated[Path | None, typer.Option(help="A client certificate, in PEM.")] = None,
    clickhouse_key_file: Annotated[
        Path | None, typer.Option(help="The client certificate's key, if it is in a separate file.")
    ] = None,
    cluster: Annotated[str | None, typer.Option(help="Shard and replicate over this ClickHouse cluster.")] = None,
    clickhouse_shards: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT,...", help="A node of each shard, in order, to write activations straight to."),
    ] = None,
    retention_days: RetentionDays = None,
    sweep_seconds: Annotated[
        float, typer.Option(min=1, help="Seconds between removals of expired and deleted data from the disk.")
    ] = TelemetryConfig.sweep_seconds,
    *,
    monitoring: Monitoring,
    lifecycle: ReplicaLifecycle,
    access: AccessFlags,
) -> None:
    """Store activations in ClickHouse, and read them back."""
    files = (clickhouse_ca_file, clickhouse_cert_file, clickhouse_key_file)
    server = None
    if clickhouse is not None:
        login = (clickhouse, clickhouse_user, clickhouse_password)
        shards = tuple(map(str.strip, clickhouse_shards.split(","))) if clickhouse_shards else ()
        server = ServerConfig(*login, *files, cluster, clickhouse_server_name, shards)
    elif any((clickhouse_user, clickhouse_password, *files, cluster, clickhouse_server_name, clickhouse_shards)):
        raise StartupError("--cluster and the --clickhouse-* flags are for a server: give --clickhouse URL too")
    config = TelemetryConfig(
        host=host,
        access=access,
        port=port,
        lifecycle=lifecycle,
        monitoring=monitoring,
        data_dir=data_dir,
        max_queued_mb=max_queued_mb,
        max_reads=max_reads,
        memory_budget_mb=memory_budget_mb,
        queries=QueryLimits(
            max_queries, max_query_seconds, max_query_memory_mb, max_query_result_rows, max_query_result_mb
        ),
        clickhouse=server,
        retention_days=retention_days,
        sweep_seconds=sweep_seconds,
    )
    check_port(host, port)
    check_port(host, lifecycle.health_port or 0, "--health-port")
    prepare_service("telemetry", monitoring)
    os.umask(GROUP_AND_OTHERS)  # keeps the files that the embedded ClickHouse creates private
    from rolltap.telemetry.app import serve

    run_service("telemetry", serve(config))
