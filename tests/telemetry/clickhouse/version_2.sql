ALTER TABLE `rolltap`.activations ADD COLUMN IF NOT EXISTS weight_version LowCardinality(String) DEFAULT '';

ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS scored Bool DEFAULT false;

ALTER TABLE `rolltap`.requests ADD COLUMN IF NOT EXISTS logit_bias String DEFAULT '';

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

CREATE OR REPLACE VIEW `rolltap`.tokens AS 
    SELECT request_id, toInt64(i - 1) AS position, model, request_time, session_id, token_id,
           toBool(position >= prompt_length AND NOT scored) AS sampled, if(scored, NULL, value) AS logprob,
           weight_version, if(scored, value, NULL) AS scored_logprob
    FROM `rolltap`.requests FINAL
    ARRAY JOIN token_ids AS token_id, arrayEnumerate(token_ids) AS i,
        arrayResize(CAST(logprobs, 'Array(Nullable(Float32))'), -length(token_ids)) AS value,
        arrayResize(
            arrayFlatten(arrayMap(s -> arrayWithConstant(s.end - s.start, toNullable(s.version)), weight_versions)),
            -length(token_ids)) AS weight_version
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
    SELECT request_id, hook, layer, position, model, request_time, session_id, stored_under, dtype, shape, vector
    FROM (SELECT stored.request_id AS stored_under, hook, layer, position, dtype, shape, vector FROM `rolltap`.vectors AS stored) AS held
    JOIN `rolltap`.row_sources AS sources USING (stored_under, hook, layer, position)
    ;

CREATE VIEW IF NOT EXISTS `rolltap`.request_norms AS 
    SELECT request_id, hook, layer, position, model, request_time, session_id, stored_under, norm, nans, infs
    FROM (SELECT stored.request_id AS stored_under, hook, layer, position, norm, nans, infs FROM `rolltap`.norms AS stored) AS held
    JOIN `rolltap`.row_sources AS sources USING (stored_under, hook, layer, position)
    ;
