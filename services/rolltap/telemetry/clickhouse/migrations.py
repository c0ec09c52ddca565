"""Creates the database, or brings it up to date. Several replicas of the service may do so at once."""

from collections.abc import Iterable
from functools import partial

from clickhouse_connect.driver.client import Client

from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse.errors import outlasting_races
from rolltap.telemetry.tables import schema
from rolltap.telemetry.tables.ddl import Layout

_ENGINE_QUERY = "SELECT engine_full FROM system.tables WHERE database = {database:String} AND name = 'schema_versions'"


def migrate(client: Client, layout: Layout) -> None:
    def run(statements: Iterable[str]) -> None:
        for statement in statements:
            outlasting_races(partial(client.command, statement))

    def stored_version() -> int:
        query = f"SELECT max(version) FROM `{layout.database}`.schema_versions"
        return int(outlasting_races(lambda: client.query(query).result_rows[0][0]))

    # An up-to-date database gets no DDL, which on a cluster would wait for every node.
    if engines := client.query(_ENGINE_QUERY, {"database": layout.database}).result_rows:
        _check_layout(engines[0][0], layout)
    else:
        run([f"CREATE DATABASE IF NOT EXISTS `{layout.database}`{layout.on_cluster}"])
        run(schema.VERSIONS.statements(layout))
    while (version := stored_version()) < len(schema.MIGRATIONS):
        run(statement for step in schema.MIGRATIONS[version] for statement in step.statements(layout))
        run([f"INSERT INTO `{layout.database}`.schema_versions (version) VALUES ({version + 1})"])
    if version > len(schema.MIGRATIONS):
        raise StartupError(
            f"the stored telemetry has schema version {version}, and this rolltap knows up to "
            f"{len(schema.MIGRATIONS)}: upgrade rolltap, or choose another --data-dir or database"
        )


def _check_layout(engine: str, layout: Layout) -> None:
    """Refuses a database that was made with another --cluster: rows would go unreplicated, or escape deletion."""
    cluster = engine.split("'")[1] if engine.startswith("Distributed(") else None
    if cluster != layout.cluster:
        made = f"with --cluster {cluster}" if cluster else "without --cluster"
        raise StartupError(f"the database {layout.database} was made {made}: start so again, or choose another")
