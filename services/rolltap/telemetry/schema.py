"""The tables. docs/telemetry.md gives the reasons for their keys and columns."""

from clickhouse_connect.driver.client import Client

from rolltap.serving.startup import StartupError

DATABASE = "rolltap"

# The `layer` of a hook that belongs to no layer. A sorting key should not be nullable.
NO_LAYER = -1

# A merge deletes the parts that it replaces, so it must reach the disk just as an insert must.
_DURABLE = "fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1"
# By default the parts that a merge replaced may stay for minutes, at several times the size of what was written.
_TIDY = "cleanup_delay_period = 5, max_cleanup_delay_period = 10, cleanup_delay_period_random_add = 1"

_VERSIONS = f"""
CREATE TABLE IF NOT EXISTS schema_versions (version UInt32, applied_at DateTime('UTC') DEFAULT now())
ENGINE = MergeTree ORDER BY version SETTINGS {_DURABLE}
"""

_ACTIVATIONS = f"""
CREATE TABLE IF NOT EXISTS activations (
    request_id String,
    hook LowCardinality(String),
    layer Int32,
    token_start Int64,
    token_end Int64,
    attempt UInt32,
    shard_rank UInt32,
    shard_count UInt32,
    shard_axis UInt8,
    attention UInt8 DEFAULT 0,
    key_start Int64 DEFAULT 0,
    recomputed Bool DEFAULT false,
    model LowCardinality(String),
    request_time DateTime64(9, 'UTC'),
    dtype LowCardinality(String),
    shape Array(Int64),
    checksum UInt32,
    payload String CODEC(NONE)
)
ENGINE = ReplacingMergeTree
PARTITION BY toDate(request_time)
ORDER BY (request_id, hook, layer, token_start, token_end, attempt, shard_rank)
SETTINGS index_granularity = 1024, index_granularity_bytes = 1048576, {_DURABLE}, {_TIDY}
"""

_REQUESTS = f"""
CREATE TABLE IF NOT EXISTS requests (
    request_id String,
    model LowCardinality(String),
    request_time DateTime64(9, 'UTC'),
    session_id String DEFAULT '',
    turn UInt32 DEFAULT 0,
    sample_index UInt32,
    prompt_length Int64,
    token_ids Array(Int32),
    logprobs Array(Float32),
    sampling String,
    finish_reason LowCardinality(String),
    weight_versions Array(Tuple(version String, start Int64, end Int64)),
    workers Array(String),
    attempt_ends Array(Int64),
    attempts UInt32 DEFAULT length(attempt_ends) + 1,
    series Array(Tuple(
        hook String, layers Array(Int32), start Int64, end Int64,
        shared Array(Tuple(request_id String, start Int64, end Int64))
    )),
    header String,
    INDEX by_session session_id TYPE bloom_filter GRANULARITY 1
)
ENGINE = ReplacingMergeTree(attempts)
PARTITION BY toDate(request_time)
ORDER BY request_id
SETTINGS index_granularity = 1024, index_granularity_bytes = 1048576, {_DURABLE}
"""

_DROPS = f"""
CREATE TABLE IF NOT EXISTS drops (
    request_id String,
    request_time DateTime64(9, 'UTC'),
    attempt UInt32,
    token_start Int64,
    token_end Int64
)
ENGINE = ReplacingMergeTree
PARTITION BY toDate(request_time)
ORDER BY (request_id, token_start, token_end, attempt)
SETTINGS index_granularity = 1024, {_DURABLE}
"""

# Entry n takes the schema from version n to n + 1. Append, and never edit one that has shipped. Each statement must be
# safe to run twice, as the service may be killed before it notes the new version.
MIGRATIONS: tuple[tuple[str, ...], ...] = ((_ACTIVATIONS, _REQUESTS, _DROPS),)


def migrate(client: Client) -> None:
    """Creates the database or brings it up to date."""
    client.command(f"CREATE DATABASE IF NOT EXISTS {DATABASE}")
    client.database = DATABASE
    client.command(_VERSIONS)
    stored = client.query("SELECT max(version) FROM schema_versions").result_rows[0][0]
    if stored > len(MIGRATIONS):
        raise StartupError(
            f"the stored telemetry has schema version {stored}, and this rolltap knows up to {len(MIGRATIONS)}: "
            "upgrade rolltap, or choose another --data-dir"
        )
    for version, statements in enumerate(MIGRATIONS[stored:], stored + 1):
        for statement in statements:
            client.command(statement)
        client.insert("schema_versions", [[version]], ["version"])
