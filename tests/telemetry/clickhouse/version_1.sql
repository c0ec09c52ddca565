CREATE TABLE IF NOT EXISTS `rolltap`.activations (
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
    ) ENGINE = ReplacingMergeTree() PARTITION BY toDate(request_time) ORDER BY (request_id, hook, layer, token_start, token_end, attempt, shard_rank) SETTINGS index_granularity = 1024, index_granularity_bytes = 1048576, cleanup_delay_period = 5, max_cleanup_delay_period = 10, cleanup_delay_period_random_add = 1, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS `rolltap`.requests (
    request_id String,
    model LowCardinality(String),
    request_time DateTime64(9, 'UTC'),
    session_id String DEFAULT '',
    turn UInt32 DEFAULT 0,
    parent_id String DEFAULT '',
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
    ) ENGINE = ReplacingMergeTree(attempts) PARTITION BY toDate(request_time) ORDER BY (request_id) SETTINGS index_granularity = 1024, index_granularity_bytes = 1048576, cleanup_delay_period = 5, max_cleanup_delay_period = 10, cleanup_delay_period_random_add = 1, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS `rolltap`.drops (
    request_id String,
    request_time DateTime64(9, 'UTC'),
    attempt UInt32,
    token_start Int64,
    token_end Int64
    ) ENGINE = ReplacingMergeTree() PARTITION BY toDate(request_time) ORDER BY (request_id, token_start, token_end, attempt) SETTINGS index_granularity = 1024, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS `rolltap`.deletions (
    request_id String,
    attempt_ends Array(Int64),
    attempts UInt32 DEFAULT length(attempt_ends) + 1,
    deleted_at DateTime('UTC') DEFAULT now()
    ) ENGINE = ReplacingMergeTree(attempts) PARTITION BY tuple() ORDER BY (request_id) SETTINGS index_granularity = 1024, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
