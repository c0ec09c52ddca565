ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS labels Map(String, String);

ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS details String DEFAULT '';

ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS has_rollout_row Bool DEFAULT false;

CREATE TABLE IF NOT EXISTS `rolltap`.rollout_rows (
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
    ) ENGINE = ReplacingMergeTree(revision) PARTITION BY toDate(request_time) ORDER BY (request_id) SETTINGS index_granularity = 2048, cleanup_delay_period = 5, max_cleanup_delay_period = 10, cleanup_delay_period_random_add = 1, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS `rolltap`.score_log (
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
    ) ENGINE = ReplacingMergeTree() PARTITION BY toDate(request_time) ORDER BY (request_id, session_id, scope, name, given_at, call_id, value, matched, request_time) SETTINGS index_granularity = 2048, cleanup_delay_period = 5, max_cleanup_delay_period = 10, cleanup_delay_period_random_add = 1, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

INSERT INTO `rolltap`.rollout_rows (request_id, request_time, model, adapter, session_id, turn, parent_request_id, sample_index, scored, group_id, prompt_length, length, finish_reason, weight_versions, mean_logprob, revision) 
    SELECT request_id, request_time, model, adapter, session_id, turn, parent_request_id, sample_index, scored,
           request_id, prompt_length, length(token_ids) - prompt_length, finish_reason,
           arrayDistinct(arrayMap(s -> s.version, arrayFilter(s -> s.start < s.end, weight_versions))),
           if(empty(logprobs), NULL, arrayAvg(logprobs)), bitShiftLeft(toUInt64(attempts), 32)
    FROM `rolltap`.requests FINAL
    WHERE NOT has_rollout_row
    ;

ALTER TABLE `rolltap`.activations MODIFY SETTING min_parts_to_merge_at_once = 100, max_bytes_to_merge_at_max_space_in_pool = 7516192768, max_parts_to_merge_at_once = 128, merge_selector_enable_heuristic_to_remove_small_parts_at_right = 0, min_merge_bytes_to_use_direct_io = 1073741824;

CREATE OR REPLACE VIEW `rolltap`.shard_vectors AS 
    SELECT request_id, hook, layer, position, model, request_time, dtype, shard_rank, shard_count, shard_axis,
           one_shape AS shape, vector, nullIf(if(stated.1 != '' OR doubtful, stated, arrayFirst(s -> position < first_pass + s.2, spans)).1, '') AS weight_version,
    if(weight_version IS NULL, NULL, if(stated.1 != '' OR doubtful, stated, arrayFirst(s -> position < first_pass + s.2, spans)).3) AS update_id,
    if(weight_version IS NULL, NULL, if(stated.1 != '' OR doubtful, stated, arrayFirst(s -> position < first_pass + s.2, spans)).4) AS update_order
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
               arrayResize(mask, length(positions)) AS counts, (CAST(weight_version, 'String'), toInt64(0), CAST(update_id, 'String'), update_order) AS stated,
    spans,
    prompt_length - (hook NOT IN ('top_token_ids', 'top_logprobs') AND NOT startsWith(hook, 'readout/')) AS first_pass,
    (attempt < length(attempt_ends) AND attempt_ends[attempt + 1] <= prompt_length)
        OR (recomputed AND length(spans) > 1) AS doubtful
        FROM `rolltap`.activations AS stored FINAL
        JOIN `rolltap`.chosen_rows AS chosen USING (request_id, hook, layer, token_start, token_end, attempt, shard_rank)
        LEFT JOIN (
    SELECT request_id, prompt_length, attempt_ends, arrayFilter((span, s) -> s.start < s.end, arrayMap(
        (s, id, number) -> (s.version, s.end, id, number), weight_versions, update_ids, update_orders
    ), weight_versions) AS spans
    FROM `rolltap`.requests FINAL
) AS recorded USING (request_id)
    ) ARRAY JOIN positions AS position, arrayResize(split, length(positions)) AS vector, counts AS counted
    WHERE counted = 1
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.rollouts AS 
    SELECT request_id, request_time, model, adapter, session_id, turn, parent_request_id, sample_index, scored, labels,
           run, step, scores, group_id, prompt, text, prompt_length, length, finish_reason, weight_versions,
           mean_logprob, readout_means, readout_maxima, edited
    FROM `rolltap`.rollout_rows FINAL
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.readouts AS 
    SELECT request_id, position, model, request_time, readout,
           if(outputs = 1, readout, concat(readout, '[', toString(i - 1), ']')) AS name, value, weight_version, update_id, update_order
    FROM (
        SELECT request_id, position, model, request_time, substring(hook, 9) AS readout,
               vector, length(vector) AS outputs, weight_version, update_id, update_order
        FROM `rolltap`.vectors WHERE startsWith(hook, 'readout/')
    ) ARRAY JOIN vector AS value, arrayEnumerate(vector) AS i
    ;
