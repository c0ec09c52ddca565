"""The tables. docs/reference/sql/tables.md gives the reasons for their keys and columns."""

from rolltap.telemetry.tables.ddl import KEEP_EMPTY_PARTS, Column, Fill, Setting, Step, Table
from rolltap.telemetry.tables.views import VERSION_2_VIEWS, VERSION_3_VIEWS, VIEWS

# The `layer` of a hook that belongs to no layer. A sorting key should not be nullable.
NO_LAYER = -1

# By default the parts that a merge replaced may stay for minutes, at several times the size of what was written.
_TIDY = "cleanup_delay_period = 5, max_cleanup_delay_period = 10, cleanup_delay_period_random_add = 1"
# These settings cut the cost of writing payloads, which is most of the work. A compact part has 7 files to sync where a
# wide part has 67, and merging more parts at a time rewrites each payload less often.
_BULKY = "min_bytes_for_wide_part = 134217728, merge_selector_base = 16, min_parts_to_merge_at_once = 32"
_BY_DATE = "toDate(request_time)"

VERSIONS = Table(
    "schema_versions", "version UInt32, applied_at DateTime('UTC') DEFAULT now()", "version", shard_by="version"
)

_ACTIVATIONS = Table(
    "activations",
    """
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
    payload String CODEC(NONE),
    INDEX by_request request_id TYPE bloom_filter(0.001) GRANULARITY 1
    """,
    order_by="request_id, hook, layer, token_start, token_end, attempt, shard_rank",
    partition_by=_BY_DATE,
    settings=f"index_granularity = 1024, index_granularity_bytes = 1048576, {_BULKY}, {_TIDY}",
)

_REQUESTS = Table(
    "requests",
    """
    request_id String,
    model LowCardinality(String),
    request_time DateTime64(9, 'UTC'),
    session_id String DEFAULT '',
    turn UInt32 DEFAULT 0,
    parent_request_id String DEFAULT '',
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
    """,
    order_by="request_id",
    partition_by=_BY_DATE,
    version="attempts",
    settings=f"index_granularity = 1024, index_granularity_bytes = 1048576, {_TIDY}",
)

_DROPS = Table(
    "drops",
    """
    request_id String,
    request_time DateTime64(9, 'UTC'),
    attempt UInt32,
    token_start Int64,
    token_end Int64
    """,
    order_by="request_id, token_start, token_end, attempt",
    partition_by=_BY_DATE,
)

_DELETIONS = Table(
    "deletions",
    """
    request_id String,
    attempt_ends Array(Int64),
    attempts UInt32 DEFAULT length(attempt_ends) + 1,
    deleted_at DateTime('UTC') DEFAULT now()
    """,
    order_by="request_id",
    version="attempts",
)

# Finds requests by their id, session or call before they have a record. See tracking/names.py.
_NAMES = Table(
    "request_names",
    """
    kind LowCardinality(String),
    name String,
    request_id String,
    request_time DateTime64(9, 'UTC'),
    call_time DateTime64(9, 'UTC'),
    INDEX by_name name TYPE bloom_filter(0.001) GRANULARITY 1
    """,
    order_by="kind, name, call_time, request_id",
    partition_by=_BY_DATE,
    settings=f"index_granularity = 1024, {_TIDY}",
    shard_by="name",
)

_LINKS = Table(
    "links",
    """
    session_id String,
    request_id String,
    start Int64,
    previous_request_id String,
    request_time DateTime64(9, 'UTC'),
    running Bool
    """,
    order_by="session_id, request_id",
    partition_by=_BY_DATE,
    settings=f"index_granularity = 1024, {_TIDY}",
)

_VERSION_2: tuple[Step, ...] = (
    Column("activations", "weight_version LowCardinality(String) DEFAULT ''"),
    Column("activations", "update_id LowCardinality(String) DEFAULT ''"),
    Column("activations", "update_order Int64 DEFAULT 0"),
    Column("requests", "update_ids Array(String) DEFAULT arrayMap(s -> '', weight_versions)"),
    Column("requests", "update_orders Array(Int64) DEFAULT arrayMap(s -> 0, weight_versions)"),
    Column("requests", "scored Bool DEFAULT false"),
    Column("requests", "logit_bias String DEFAULT ''"),
    Column("requests", "adapter LowCardinality(String) DEFAULT ''"),
    Column("deletions", "noted_at DateTime64(9, 'UTC') DEFAULT deleted_at"),
    *(Setting(table.name, KEEP_EMPTY_PARTS) for table in (_ACTIVATIONS, _REQUESTS, _DROPS, _DELETIONS)),
    _NAMES,
    _LINKS,
    *VERSION_2_VIEWS,
)

# What the view `rollouts` shows, so that it needs no join. write/scores.py writes a row again when its scores change.
_ROLLOUT_ROWS = Table(
    "rollout_rows",
    """
    request_id String,
    request_time DateTime64(9, 'UTC'),
    model LowCardinality(String),
    adapter LowCardinality(String),
    session_id String,
    turn UInt32,
    parent_request_id String,
    sample_index UInt32,
    scored Bool,
    labels Map(String, String),
    run LowCardinality(String),
    step Nullable(Int64),
    scores Map(String, Float64),
    group_id String,
    prompt String,
    text String,
    prompt_length Int64,
    length Int64,
    finish_reason LowCardinality(String),
    weight_versions Array(String),
    mean_logprob Nullable(Float64),
    readout_means Map(String, Float64),
    readout_maxima Map(String, Float64),
    edited Bool,
    revision UInt64,
    INDEX by_run run TYPE set(64) GRANULARITY 1,
    INDEX by_step step TYPE minmax GRANULARITY 1,
    INDEX by_group group_id TYPE bloom_filter(0.001) GRANULARITY 1,
    INDEX by_session session_id TYPE bloom_filter(0.001) GRANULARITY 1
    """,
    order_by="request_id",
    partition_by=_BY_DATE,
    version="revision",
    settings=f"index_granularity = 2048, {_TIDY}",
)

# Every score that was given, overridden or not. See tables/scores.py.
_SCORE_LOG = Table(
    "score_log",
    """
    request_id String,
    session_id String,
    scope UInt8,
    name LowCardinality(String),
    value Float64,
    given_at DateTime64(9, 'UTC'),
    call_id String,
    request_time DateTime64(9, 'UTC'),
    matched Bool,
    INDEX by_session session_id TYPE bloom_filter(0.001) GRANULARITY 1
    """,
    order_by="request_id, session_id, scope, name, given_at, call_id, value, matched, request_time",
    partition_by=_BY_DATE,
    settings=f"index_granularity = 2048, {_TIDY}",
)

# Gives rows to the records that a service of an earlier schema version wrote. Sweeps append a condition to it.
FILL_ROLLOUT_ROWS = Fill(
    "rollout_rows",
    (
        *("request_id", "request_time", "model", "adapter", "session_id", "turn", "parent_request_id", "sample_index"),
        *("scored", "group_id", "prompt_length", "length", "finish_reason", "weight_versions", "mean_logprob"),
        "revision",
    ),
    """
    SELECT request_id, request_time, model, adapter, session_id, turn, parent_request_id, sample_index, scored,
           request_id, prompt_length, length(token_ids) - prompt_length, finish_reason,
           arrayDistinct(arrayMap(s -> s.version, arrayFilter(s -> s.start < s.end, weight_versions))),
           if(empty(logprobs), NULL, arrayAvg(logprobs)), bitShiftLeft(toUInt64(attempts), 32)
    FROM {requests} FINAL
    WHERE NOT has_rollout_row
    """,
)

# A hundred full commits become one part, which is too large to be merged with another hundred.
_FEW_MERGES = ", ".join(
    (
        "min_parts_to_merge_at_once = 100",
        f"max_bytes_to_merge_at_max_space_in_pool = {7 << 30}",
        # Newer versions lower this as parts pile up, and would merge nothing once it is below the minimum above.
        "max_parts_to_merge_at_once = 128",
        # This would cut the new parts off a chosen range, and leave the old ones to be written again.
        "merge_selector_enable_heuristic_to_remove_small_parts_at_right = 0",
        # A large merge reads past the page cache, since the parts that it reads are about to be deleted.
        f"min_merge_bytes_to_use_direct_io = {1 << 30}",
    )
)

_VERSION_3: tuple[Step, ...] = (
    Column("requests", "labels Map(String, String)"),
    Column("requests", "details String DEFAULT ''"),
    Column("requests", "has_rollout_row Bool DEFAULT false"),
    _ROLLOUT_ROWS,
    _SCORE_LOG,
    FILL_ROLLOUT_ROWS,
    Setting("activations", _FEW_MERGES, every_layout=True),
    *VERSION_3_VIEWS,
)

# Entry n takes the schema from version n to n + 1. Append entries, and never edit one that has shipped. Steps must only
# add, and be safe to run twice or late: the service may be killed before it records the new version, and its replicas
# take no lock.
MIGRATIONS: tuple[tuple[Step, ...], ...] = (
    (_ACTIVATIONS, _REQUESTS, _DROPS, _DELETIONS, *VIEWS),
    _VERSION_2,
    _VERSION_3,
)
