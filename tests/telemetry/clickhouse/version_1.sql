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
    payload String CODEC(NONE),
    INDEX by_request request_id TYPE bloom_filter(0.001) GRANULARITY 1
    ) ENGINE = ReplacingMergeTree() PARTITION BY toDate(request_time) ORDER BY (request_id, hook, layer, token_start, token_end, attempt, shard_rank) SETTINGS index_granularity = 1024, index_granularity_bytes = 1048576, min_bytes_for_wide_part = 134217728, merge_selector_base = 16, min_parts_to_merge_at_once = 32, cleanup_delay_period = 5, max_cleanup_delay_period = 10, cleanup_delay_period_random_add = 1, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS `rolltap`.requests (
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

CREATE VIEW IF NOT EXISTS `rolltap`.chosen_rows AS 
    SELECT request_id, hook, layer, copy.3 AS token_start, copy.4 AS token_end, copy.1 AS attempt, copy.2 AS shard_rank,
           groupArrayInsertAt(toUInt8(1), toUInt32(position - copy.3)) AS mask
    FROM (
        SELECT request_id, hook, layer, position,
               arraySort(groupArray((attempt, shard_rank, token_start, token_end, shard_count))) AS copies,
               arrayFilter((c, i) -> i = 1, copies, arrayEnumerateUniq(copies.1, copies.2)) AS shards,
               arrayFilter(c -> countEqual(shards.1, c.1) = c.5, shards) AS whole
        FROM (
            SELECT request_id, hook, layer, attempt, shard_rank, shard_count, token_start, token_end,
                   arrayFirst(s -> s.1 = hook AND if(empty(s.2), layer = -1, has(s.2, layer)), bounds) AS own,
                   greatest(token_start, own.3) AS low,
                   least(token_end, if(recorded, own.4, token_end),
                         if(attempt < length(ends), ends[attempt + 1], token_end)) AS high
            FROM `rolltap`.activations AS stored FINAL
            LEFT JOIN (
                SELECT request_id, max(is_record) AS recorded, argMax(attempt_ends, is_record) AS ends,
                       argMax(spans, is_record) AS bounds
                FROM (
                    SELECT request_id, 1 AS is_record, attempt_ends,
                           arrayZip(series.hook, series.layers, series.start, series.end) AS spans
                    FROM `rolltap`.requests FINAL
                    UNION ALL SELECT request_id, 0, attempt_ends, [] FROM `rolltap`.deletions FINAL
                ) GROUP BY request_id
            ) AS known USING (request_id)
            WHERE attention = 0
        ) ARRAY JOIN range(low, greatest(low, high)) AS position
        GROUP BY request_id, hook, layer, position
    ) ARRAY JOIN arrayFilter(c -> c.1 = whole[1].1, whole) AS copy
    GROUP BY request_id, hook, layer, token_start, token_end, attempt, shard_rank
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.shard_vectors AS 
    SELECT request_id, hook, layer, position, model, request_time, dtype, shard_rank, shard_count, shard_axis,
           one_shape AS shape, vector
    FROM (
        SELECT request_id, hook, layer, model, request_time, dtype, shard_rank, shard_count, shard_axis,
               arrayPopFront(shape) AS one_shape, toUInt32(arrayProduct(shape) / shape[1]) AS width,
               arrayConcat(arrayMap(h -> if(h < 32768, 1, -1) * multiIf(
    bitAnd(bitShiftRight(h, 10), 31) = 31, if(toUInt64(bitAnd(h, 1023)) = 0, inf, nan),
    bitAnd(bitShiftRight(h, 10), 31) = 0, toUInt64(bitAnd(h, 1023)) / 16777216,
    bitShiftLeft(1024 + toUInt64(bitAnd(h, 1023)), toUInt8(greatest(bitAnd(bitShiftRight(h, 10), 31), 1) - 1)) / 16777216), reinterpret(if(dtype = 'float16', payload, ''), 'Array(UInt16)')),
CAST(reinterpret(if(dtype = 'float32', payload, ''), 'Array(Float32)'), 'Array(Float64)'),
CAST(reinterpret(if(dtype = 'bfloat16', payload, ''), 'Array(BFloat16)'), 'Array(Float64)'),
CAST(reinterpret(if(dtype = 'float64', payload, ''), 'Array(Float64)'), 'Array(Float64)'),
CAST(reinterpret(if(dtype = 'int32', payload, ''), 'Array(Int32)'), 'Array(Float64)'),
CAST(reinterpret(if(dtype = 'int64', payload, ''), 'Array(Int64)'), 'Array(Float64)')) AS flat,
               arraySplit((x, i) -> (i - 1) % greatest(width, 1) = 0, flat, arrayEnumerate(flat)) AS split,
               range(token_start, token_end) AS positions,
               arrayResize(mask, length(positions)) AS counts
        FROM `rolltap`.activations AS stored FINAL
        JOIN `rolltap`.chosen_rows AS chosen USING (request_id, hook, layer, token_start, token_end, attempt, shard_rank)
        
    ) ARRAY JOIN positions AS position, arrayResize(split, length(positions)) AS vector, counts AS counted
    WHERE counted = 1
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.vectors AS 
    SELECT request_id, hook, layer, position, model, request_time, dtype, shape, vector
    FROM `rolltap`.shard_vectors WHERE shard_count = 1
    UNION ALL
    SELECT request_id, hook, layer, position, model, request_time, dtype,
           arrayMap((size, i) -> if(i = shard_axis, joined, size), part_shape, arrayEnumerate(part_shape)),
           arraySort((x, run, i) -> (run, i), flat, arrayFlatten(parts.3), arrayEnumerate(flat))
    FROM (
        SELECT request_id, hook, layer, position, model, request_time, dtype, shard_axis,
               any(shape) AS part_shape, sum(shape[shard_axis]) AS joined,
               arraySort(part -> part.1, groupArray((shard_rank, vector, arrayMap(
                   i -> toUInt32(intDiv(i, run_length)), range(length(vector)))))) AS parts,
               arrayFlatten(parts.2) AS flat
        FROM (
            SELECT *, greatest(toUInt32(arrayProduct(arraySlice(shape, greatest(shard_axis, 1)))), 1) AS run_length
            FROM `rolltap`.shard_vectors WHERE shard_count > 1
        ) GROUP BY request_id, hook, layer, position, model, request_time, dtype, shard_axis
    )
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.norms AS 
    SELECT request_id, hook, layer, position, model, request_time, sqrt(sum(L2SquaredNorm(vector))) AS norm,
           sum(arrayCount(x -> isNaN(x), vector)) AS nans,
           sum(arrayCount(x -> isInfinite(x), vector)) AS infs
    FROM `rolltap`.shard_vectors GROUP BY request_id, hook, layer, position, model, request_time
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.expert_choices AS 
    SELECT request_id, position, model, request_time, toInt32(intDiv(i - 1, k)) AS layer, toUInt32((i - 1) % k) AS slot,
           toInt32(choice) AS expert
    FROM (
        SELECT request_id, position, model, request_time, greatest(shape[2], 1) AS k, vector
        FROM `rolltap`.vectors WHERE hook = 'routed_experts'
    ) ARRAY JOIN vector AS choice, arrayEnumerate(vector) AS i
    WHERE choice >= 0
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.tokens AS 
    SELECT request_id, toInt64(i - 1) AS position, model, request_time, session_id, token_id,
           toBool(position >= prompt_length) AS sampled, logprob, weight_version
    FROM `rolltap`.requests FINAL
    ARRAY JOIN token_ids AS token_id, arrayEnumerate(token_ids) AS i,
        arrayResize(CAST(logprobs, 'Array(Nullable(Float32))'), -length(token_ids)) AS logprob,
        arrayResize(
            arrayFlatten(arrayMap(s -> arrayWithConstant(s.end - s.start, toNullable(s.version)), weight_versions)),
            -length(token_ids)) AS weight_version
    ;
