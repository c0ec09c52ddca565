"""Builds the statements that create tables and views, on one engine or sharded and replicated over a cluster."""

import re
from dataclasses import dataclass

# A merge deletes the parts that it replaces, so it must reach the disk just as an insert must.
_DURABLE = "fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1"
# With `select_sequential_consistency`, a replica refuses every read of a table while it lacks the part that was last
# inserted into any partition. So a part must stay even when a deletion has emptied it.
KEEP_EMPTY_PARTS = "remove_empty_parts = 0"
# The function of a table's `shard_by` that chooses a row's shard.
SHARD_HASH = "cityHash64"


@dataclass(frozen=True)
class Layout:
    """Where the tables are. `database` and `cluster` go into SQL unescaped, so the caller must check them."""

    database: str = "rolltap"
    cluster: str | None = None
    # Settings that every table gets in addition to its own.
    settings: tuple[str, ...] = ()
    # Whether the database has the engine Replicated, which copies DDL to its replicas and gives tables their paths.
    replicated_database: bool = False

    @property
    def is_replicated(self) -> bool:
        return bool(self.cluster) or self.replicated_database

    @property
    def on_cluster(self) -> str:
        return f" ON CLUSTER '{self.cluster}'" if self.cluster else ""

    def stored(self, table: str) -> str:
        """The name, for DDL, of the table that holds the rows. On a cluster that is each node's local table."""
        return f"`{self.database}`.{table}{'_local' if self.cluster else ''}{self.on_cluster}"

    def distributed(self, table: str) -> str:
        """The name, for DDL, of the table that spans a cluster's shards."""
        return f"`{self.database}`.{table}{self.on_cluster}"


@dataclass(frozen=True)
class Table:
    """Creates a ReplacingMergeTree. Among rows with equal keys it keeps the highest `version`, and then the latest."""

    name: str
    columns: str
    order_by: str
    partition_by: str = "tuple()"
    version: str | None = None
    settings: str = "index_granularity = 1024"
    # This column must be part of the key, because rows replace each other only within a shard.
    shard_by: str = "request_id"

    def statements(self, layout: Layout) -> list[str]:
        engine, settings = "ReplacingMergeTree", ", ".join((self.settings, _DURABLE, *layout.settings))
        arguments = [self.version] if self.version else []
        if layout.is_replicated:
            engine = f"Replicated{engine}"
        if layout.cluster:
            path = f"/clickhouse/tables/{layout.cluster}/{{shard}}/{layout.database}/{self.name}"
            arguments = [f"'{path}'", "'{replica}'", *arguments]
        stored = (
            f"CREATE TABLE IF NOT EXISTS {layout.stored(self.name)} ({self.columns}) "
            f"ENGINE = {engine}({', '.join(arguments)}) "
            f"PARTITION BY {self.partition_by} ORDER BY ({self.order_by}) SETTINGS {settings}"
        )
        return [stored, _spanning(layout, self.name, self.shard_by)] if layout.cluster else [stored]


@dataclass(frozen=True)
class Column:
    """Adds a column. Stored rows read as its default."""

    table: str
    definition: str

    def statements(self, layout: Layout) -> list[str]:
        tables = [layout.stored(self.table), *([layout.distributed(self.table)] if layout.cluster else [])]
        return [f"ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {self.definition}" for table in tables]


@dataclass(frozen=True)
class Setting:
    """Gives an existing table a setting, if it is for `every_layout` or the layout gives it to new tables."""

    table: str
    setting: str
    every_layout: bool = False

    def statements(self, layout: Layout) -> list[str]:
        modified = f"ALTER TABLE {layout.stored(self.table)} MODIFY SETTING {self.setting}"
        return [modified] if self.every_layout or self.setting in layout.settings else []


@dataclass(frozen=True)
class View:
    """Creates a view. `select` names each table or view as `{name}`.

    On a cluster each shard answers from its own rows, so `select` may join rows only within a request. A view that
    is `across_requests` has no such rule, as it reads the tables and views that span the shards.
    """

    name: str
    select: str
    across_requests: bool = False
    # Whether it takes the place of an earlier migration's view of the same name.
    replaces: bool = False

    def statements(self, layout: Layout) -> list[str]:
        per_shard = layout.cluster and not self.across_requests
        select = re.sub(r"\{(\w+)\}", rf"`{layout.database}`.\1{'_local' if per_shard else ''}", self.select)
        name = layout.stored(self.name) if per_shard else layout.distributed(self.name)
        created = f"{_create('VIEW', self.replaces)} {name} AS {select}"
        return [created, _spanning(layout, self.name, "request_id", self.replaces)] if per_shard else [created]


@dataclass(frozen=True)
class Fill:
    """Inserts rows that are made from stored ones. `select` names each table as `{name}`."""

    table: str
    columns: tuple[str, ...]
    select: str

    def statements(self, layout: Layout) -> list[str]:
        select = re.sub(r"\{(\w+)\}", rf"`{layout.database}`.\1", self.select)
        return [f"INSERT INTO `{layout.database}`.{self.table} ({', '.join(self.columns)}) {select}"]


def _create(kind: str, replaces: bool) -> str:
    return f"CREATE OR REPLACE {kind}" if replaces else f"CREATE {kind} IF NOT EXISTS"


def _spanning(layout: Layout, name: str, shard_by: str, replaces: bool = False) -> str:
    return (
        f"{_create('TABLE', replaces)} {layout.distributed(name)} AS `{layout.database}`.{name}_local "
        f"ENGINE = Distributed('{layout.cluster}', '{layout.database}', '{name}_local', {SHARD_HASH}({shard_by}))"
    )


Step = Table | Column | Setting | View | Fill
