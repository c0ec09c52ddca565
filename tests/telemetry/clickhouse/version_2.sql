ALTER TABLE `rolltap`.activations ADD COLUMN IF NOT EXISTS weight_version LowCardinality(String) DEFAULT '';

ALTER TABLE `rolltap`.activations ADD COLUMN IF NOT EXISTS update_id LowCardinality(String) DEFAULT '';

ALTER TABLE `rolltap`.activations ADD COLUMN IF NOT EXISTS update_order Int64 DEFAULT 0;

ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS update_ids Array(String) DEFAULT arrayMap(s -> '', weight_versions);

ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS update_orders Array(Int64) DEFAULT arrayMap(s -> 0, weight_versions);

ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS scored Bool DEFAULT false;

ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS logit_bias String DEFAULT '';

ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS adapter LowCardinality(String) DEFAULT '';

ALTER TABLE `rolltap`.deletions ADD COLUMN IF NOT EXISTS noted_at DateTime64(9, 'UTC') DEFAULT deleted_at;

CREATE TABLE IF NOT EXISTS `rolltap`.request_names (
    kind LowCardinality(String),
    name String,
    request_id String,
    request_time DateTime64(9, 'UTC'),
    call_time DateTime64(9, 'UTC'),
    INDEX by_name name TYPE bloom_filter(0.001) GRANULARITY 1
    ) ENGINE = ReplacingMergeTree() PARTITION BY toDate(request_time) ORDER BY (kind, name, call_time, request_id) SETTINGS index_granularity = 1024, cleanup_delay_period = 5, max_cleanup_delay_period = 10, cleanup_delay_period_random_add = 1, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS `rolltap`.links (
    session_id String,
    request_id String,
    start Int64,
    previous_request_id String,
    request_time DateTime64(9, 'UTC'),
    running Bool
    ) ENGINE = ReplacingMergeTree() PARTITION BY toDate(request_time) ORDER BY (session_id, request_id) SETTINGS index_granularity = 1024, cleanup_delay_period = 5, max_cleanup_delay_period = 10, cleanup_delay_period_random_add = 1, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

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
    prompt_length - (hook NOT IN ('top_token_ids', 'top_logprobs')) AS first_pass,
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

CREATE OR REPLACE VIEW `rolltap`.vectors AS 
    SELECT request_id, hook, layer, position, model, request_time, dtype, shape, vector, weight_version, update_id, update_order
    FROM `rolltap`.shard_vectors WHERE shard_count = 1
    UNION ALL
    SELECT request_id, hook, layer, position, model, request_time, dtype,
           arrayMap((size, i) -> if(i = shard_axis, joined, size), part_shape, arrayEnumerate(part_shape)),
           arraySort((x, run, i) -> (run, i), flat, arrayFlatten(parts.3), arrayEnumerate(flat)), weight_version, update_id, update_order
    FROM (
        SELECT request_id, hook, layer, position, model, request_time, dtype, shard_axis,
               any(shape) AS part_shape, sum(shape[shard_axis]) AS joined,
               arraySort(part -> part.1, groupArray((shard_rank, vector, arrayMap(
                   i -> toUInt32(intDiv(i, run_length)), range(length(vector)))))) AS parts,
               arrayFlatten(parts.2) AS flat, any(weight_version) AS weight_version, any(update_id) AS update_id, any(update_order) AS update_order
        FROM (
            SELECT *, greatest(toUInt32(arrayProduct(arraySlice(shape, greatest(shard_axis, 1)))), 1) AS run_length
            FROM `rolltap`.shard_vectors WHERE shard_count > 1
        ) GROUP BY request_id, hook, layer, position, model, request_time, dtype, shard_axis
    )
    ;

CREATE OR REPLACE VIEW `rolltap`.norms AS 
    SELECT request_id, hook, layer, position, model, request_time, sqrt(sum(L2SquaredNorm(vector))) AS norm,
           sum(arrayCount(x -> isNaN(x), vector)) AS nans,
           sum(arrayCount(x -> isInfinite(x), vector)) AS infs, any(weight_version) AS weight_version, any(update_id) AS update_id, any(update_order) AS update_order
    FROM `rolltap`.shard_vectors GROUP BY request_id, hook, layer, position, model, request_time
    ;

CREATE OR REPLACE VIEW `rolltap`.expert_choices AS 
    SELECT request_id, position, model, request_time, toInt32(intDiv(i - 1, k)) AS layer, toUInt32((i - 1) % k) AS slot,
           toInt32(choice) AS expert, weight_version, update_id, update_order
    FROM (
        SELECT request_id, position, model, request_time, greatest(shape[2], 1) AS k, vector, weight_version, update_id, update_order
        FROM `rolltap`.vectors WHERE hook = 'routed_experts'
    ) ARRAY JOIN vector AS choice, arrayEnumerate(vector) AS i
    WHERE choice >= 0
    ;

CREATE OR REPLACE VIEW `rolltap`.tokens AS 
    SELECT request_id, toInt64(i - 1) AS position, model, request_time, session_id, token_id,
           toBool(position >= prompt_length AND NOT scored) AS sampled, if(scored, NULL, value) AS logprob,
           weight_version, if(scored, value, NULL) AS scored_logprob, update_id, update_order
    FROM `rolltap`.requests FINAL
    ARRAY JOIN token_ids AS token_id, arrayEnumerate(token_ids) AS i,
        arrayResize(CAST(logprobs, 'Array(Nullable(Float32))'), -length(token_ids)) AS value,
        arrayResize(
            arrayFlatten(arrayMap(s -> arrayWithConstant(s.end - s.start, toNullable(s.version)), weight_versions)),
            -length(token_ids)) AS weight_version,
        arrayResize(
            arrayFlatten(arrayMap((s, x) -> arrayWithConstant(s.end - s.start, toNullable(x)), weight_versions,
                                  update_ids)), -length(token_ids)) AS update_id,
        arrayResize(
            arrayFlatten(arrayMap((s, x) -> arrayWithConstant(s.end - s.start, toNullable(x)), weight_versions,
                                  update_orders)), -length(token_ids)) AS update_order
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.row_sources AS 
    SELECT request_id, hook, layer, position, model, request_time, session_id, stored_under
    FROM (
        SELECT request_id, hook, layers, position, model, request_time, session_id, argMin(holder, rank) AS stored_under
        FROM (
            SELECT request_id, hook, layers, model, request_time, session_id, rank, low, high,
                   arrayFold(
                       (at, step) -> (if(step.2 = at.1, step.3, at.1), arrayPushBack(at.2, toUInt8(step.2 = at.1))),
                       if(own, [], steps), (pointed, emptyArrayUInt8())) AS walk,
                   arrayFilter((step, on_path) -> on_path, if(own, [], steps), walk.2) AS path,
                   arrayPushBack(path.2, walk.1) AS holders,
                   arrayPushBack(path.1, low) AS starts, arrayPushFront(path.1, high) AS ends
            FROM (
                SELECT request_id, model, request_time, session_id, one.hook AS hook, one.layers AS layers, rank,
                       rank > length(one.shared) AS own, if(own, request_id, pointer.1) AS pointed,
                       greatest(pointer.2, one.start) AS low, least(pointer.3, one.end) AS high
                FROM `rolltap`.requests FINAL ARRAY JOIN series AS one
                ARRAY JOIN arrayPushBack(CAST(one.shared, 'Array(Tuple(String, Int64, Int64))'),
                                         ('', one.start, one.end)) AS pointer,
                           range(1, length(one.shared) + 2) AS rank
            ) AS pointers
            LEFT JOIN (
                SELECT session_id, arrayReverseSort(groupArray((start, request_id, previous_request_id))) AS steps
                FROM `rolltap`.links FINAL WHERE session_id != '' GROUP BY session_id
            ) AS linked USING (session_id)
        )
        ARRAY JOIN holders AS holder, starts AS held_start, ends AS held_end
        ARRAY JOIN range(greatest(low, held_start), greatest(low, held_start, least(high, held_end))) AS position
        GROUP BY request_id, hook, layers, position, model, request_time, session_id
    ) ARRAY JOIN if(empty(layers), [toInt32(-1)], layers) AS layer
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.request_vectors AS 
    SELECT request_id, hook, layer, position, model, request_time, session_id, stored_under, dtype, shape, vector, weight_version, update_id, update_order
    FROM (SELECT stored.request_id AS stored_under, hook, layer, position, dtype, shape, vector, weight_version, update_id, update_order FROM `rolltap`.vectors AS stored) AS held
    JOIN `rolltap`.row_sources AS sources USING (stored_under, hook, layer, position)
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.request_norms AS 
    SELECT request_id, hook, layer, position, model, request_time, session_id, stored_under, norm, nans, infs, weight_version, update_id, update_order
    FROM (SELECT stored.request_id AS stored_under, hook, layer, position, norm, nans, infs, weight_version, update_id, update_order FROM `rolltap`.norms AS stored) AS held
    JOIN `rolltap`.row_sources AS sources USING (stored_under, hook, layer, position)
    ;
