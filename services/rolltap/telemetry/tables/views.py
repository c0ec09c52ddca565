"""The views, which docs/reference/sql.md describes.

They choose rows as read/row_selection.py does, so SQL and reads agree.

The views use only GROUP BY and equi-joins, because ClickHouse pushes a filter down to the tables' keys through those.
No lambda captures a payload or an array of positions, because ClickHouse copies the capture for each element.
"""

from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap.telemetry.tables.ddl import View

# In these series and in readouts, a position's row comes from the pass that chose that position's token. In any other
# series, the row comes from the pass that chose the next token.
CANDIDATE_HOOKS = ("top_token_ids", "top_logprobs")


def is_of_output_tokens(hook: str) -> bool:
    return hook in CANDIDATE_HOOKS or hook.startswith(READOUT_PREFIX)


# Decodes a float16 from its bits `h`, because ClickHouse has no Float16. Every step is exact in Float64.
_EXPONENT, _FRACTION = "bitAnd(bitShiftRight(h, 10), 31)", "toUInt64(bitAnd(h, 1023))"
_FLOAT16 = f"""if(h < 32768, 1, -1) * multiIf(
    {_EXPONENT} = 31, if({_FRACTION} = 0, inf, nan),
    {_EXPONENT} = 0, {_FRACTION} / 16777216,
    bitShiftLeft(1024 + {_FRACTION}, toUInt8(greatest({_EXPONENT}, 1) - 1)) / 16777216)"""


def _read(dtype: str, element: str) -> str:
    """SQL that reads a payload of this dtype as an array. The array is empty for a row of another dtype."""
    return f"reinterpret(if(dtype = '{dtype}', payload, ''), 'Array({element})')"


_ELEMENTS = {"float32": "Float32", "bfloat16": "BFloat16", "float64": "Float64", "int32": "Int32", "int64": "Int64"}
_DECODED = ",\n".join(
    [
        f"arrayMap(h -> {_FLOAT16}, {_read('float16', 'UInt16')})",
        *(f"CAST({_read(dtype, element)}, 'Array(Float64)')" for dtype, element in _ELEMENTS.items()),
    ]
)

# Lists the stored rows that a read would use. `mask` has a 1 for each position used, counting from `token_start`.
_CHOSEN_ROWS = View(
    "chosen_rows",
    """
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
            FROM {activations} AS stored FINAL
            LEFT JOIN (
                SELECT request_id, max(is_record) AS recorded, argMax(attempt_ends, is_record) AS ends,
                       argMax(spans, is_record) AS bounds
                FROM (
                    SELECT request_id, 1 AS is_record, attempt_ends,
                           arrayZip(series.hook, series.layers, series.start, series.end) AS spans
                    FROM {requests} FINAL
                    UNION ALL SELECT request_id, 0, attempt_ends, [] FROM {deletions} FINAL
                ) GROUP BY request_id
            ) AS known USING (request_id)
            WHERE attention = 0
        ) ARRAY JOIN range(low, greatest(low, high)) AS position
        GROUP BY request_id, hook, layer, position
    ) ARRAY JOIN arrayFilter(c -> c.1 = whole[1].1, whole) AS copy
    GROUP BY request_id, hook, layer, token_start, token_end, attempt, shard_rank
    """,
)

# A row's weight version, as in read/versions.py: the stored version, or else the one that the record implies.
_MADE_BY = "if(stated.1 != '' OR doubtful, stated, arrayFirst(s -> position < first_pass + s.2, spans))"
_ROW_VERSION = f""", nullIf({_MADE_BY}.1, '') AS weight_version,
    if(weight_version IS NULL, NULL, {_MADE_BY}.3) AS update_id,
    if(weight_version IS NULL, NULL, {_MADE_BY}.4) AS update_order"""
_VERSION_COLUMNS = "weight_version, update_id, update_order"
# `stated` and each of `spans` are (name, end, update id, update order).
_VERSION_FACTS = """, (CAST(weight_version, 'String'), toInt64(0), CAST(update_id, 'String'), update_order) AS stated,
    spans,
    prompt_length - (%s) AS first_pass,
    (attempt < length(attempt_ends) AND attempt_ends[attempt + 1] <= prompt_length)
        OR (recomputed AND length(spans) > 1) AS doubtful"""
_VERSION_JOIN = """LEFT JOIN (
    SELECT request_id, prompt_length, attempt_ends, arrayFilter((span, s) -> s.start < s.end, arrayMap(
        (s, id, number) -> (s.version, s.end, id, number), weight_versions, update_ids, update_orders
    ), weight_versions) AS spans
    FROM {requests} FINAL
) AS recorded USING (request_id)"""


def _value_views(*, versioned: bool, of_passes: str = f"hook NOT IN {CANDIDATE_HOOKS}") -> tuple[View, ...]:
    """Schema version 1 made these views, and version 2 replaced them with ones that have `weight_version`.

    `of_passes` is the condition that a row belongs to the pass that consumed its position.
    """

    def added(text: str) -> str:
        return text if versioned else ""

    version = added(f", {_VERSION_COLUMNS}")
    of_shards = added("".join(f", any({name}) AS {name}" for name in _VERSION_COLUMNS.split(", ")))
    shard_vectors = f"""
    SELECT request_id, hook, layer, position, model, request_time, dtype, shard_rank, shard_count, shard_axis,
           one_shape AS shape, vector{added(_ROW_VERSION)}
    FROM (
        SELECT request_id, hook, layer, model, request_time, dtype, shard_rank, shard_count, shard_axis,
               arrayPopFront(shape) AS one_shape, toUInt32(arrayProduct(shape) / shape[1]) AS width,
               arrayConcat({_DECODED}) AS flat,
               arraySplit((x, i) -> (i - 1) % greatest(width, 1) = 0, flat, arrayEnumerate(flat)) AS split,
               range(token_start, token_end) AS positions,
               arrayResize(mask, length(positions)) AS counts{added(_VERSION_FACTS % of_passes)}
        FROM {{activations}} AS stored FINAL
        JOIN {{chosen_rows}} AS chosen USING (request_id, hook, layer, token_start, token_end, attempt, shard_rank)
        {added(_VERSION_JOIN)}
    ) ARRAY JOIN positions AS position, arrayResize(split, length(positions)) AS vector, counts AS counted
    WHERE counted = 1
    """
    # Unsharded rows skip the GROUP BY, which would hold them all in memory. A shard consists of runs of values, one run
    # for each index of the axes before the shard axis. Joining the shards interleaves their runs.
    vectors = f"""
    SELECT request_id, hook, layer, position, model, request_time, dtype, shape, vector{version}
    FROM {{shard_vectors}} WHERE shard_count = 1
    UNION ALL
    SELECT request_id, hook, layer, position, model, request_time, dtype,
           arrayMap((size, i) -> if(i = shard_axis, joined, size), part_shape, arrayEnumerate(part_shape)),
           arraySort((x, run, i) -> (run, i), flat, arrayFlatten(parts.3), arrayEnumerate(flat)){version}
    FROM (
        SELECT request_id, hook, layer, position, model, request_time, dtype, shard_axis,
               any(shape) AS part_shape, sum(shape[shard_axis]) AS joined,
               arraySort(part -> part.1, groupArray((shard_rank, vector, arrayMap(
                   i -> toUInt32(intDiv(i, run_length)), range(length(vector)))))) AS parts,
               arrayFlatten(parts.2) AS flat{of_shards}
        FROM (
            SELECT *, greatest(toUInt32(arrayProduct(arraySlice(shape, greatest(shard_axis, 1)))), 1) AS run_length
            FROM {{shard_vectors}} WHERE shard_count > 1
        ) GROUP BY request_id, hook, layer, position, model, request_time, dtype, shard_axis
    )
    """
    norms = f"""
    SELECT request_id, hook, layer, position, model, request_time, sqrt(sum(L2SquaredNorm(vector))) AS norm,
           sum(arrayCount(x -> isNaN(x), vector)) AS nans,
           sum(arrayCount(x -> isInfinite(x), vector)) AS infs{of_shards}
    FROM {{shard_vectors}} GROUP BY request_id, hook, layer, position, model, request_time
    """
    expert_choices = f"""
    SELECT request_id, position, model, request_time, toInt32(intDiv(i - 1, k)) AS layer, toUInt32((i - 1) % k) AS slot,
           toInt32(choice) AS expert{version}
    FROM (
        SELECT request_id, position, model, request_time, greatest(shape[2], 1) AS k, vector{version}
        FROM {{vectors}} WHERE hook = 'routed_experts'
    ) ARRAY JOIN vector AS choice, arrayEnumerate(vector) AS i
    WHERE choice >= 0
    """
    selects = {"shard_vectors": shard_vectors, "vectors": vectors, "norms": norms, "expert_choices": expert_choices}
    return tuple(View(name, select, replaces=versioned) for name, select in selects.items())


_TOKENS = View(
    "tokens",
    """
    SELECT request_id, toInt64(i - 1) AS position, model, request_time, session_id, token_id,
           toBool(position >= prompt_length) AS sampled, logprob, weight_version
    FROM {requests} FINAL
    ARRAY JOIN token_ids AS token_id, arrayEnumerate(token_ids) AS i,
        arrayResize(CAST(logprobs, 'Array(Nullable(Float32))'), -length(token_ids)) AS logprob,
        arrayResize(
            arrayFlatten(arrayMap(s -> arrayWithConstant(s.end - s.start, toNullable(s.version)), weight_versions)),
            -length(token_ids)) AS weight_version
    """,
)

VIEWS = (_CHOSEN_ROWS, *_value_views(versioned=False), _TOKENS)

# A scored request's output was not sampled, so its logprobs have a column of their own, and stay out of means.
_TOKENS_2 = View(
    "tokens",
    """
    SELECT request_id, toInt64(i - 1) AS position, model, request_time, session_id, token_id,
           toBool(position >= prompt_length AND NOT scored) AS sampled, if(scored, NULL, value) AS logprob,
           weight_version, if(scored, value, NULL) AS scored_logprob, update_id, update_order
    FROM {requests} FINAL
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
    """,
    replaces=True,
)

# Resolves pointers as tracking/sharing.py does. A series' own rows count as its last pointer, and for each position the
# first pointer wins. `steps` are the session's links as (start, request, previous), latest first. `walk` passes over
# them once, and ends as (the first request on the pointer's path, a 1 for each step on that path).
_ROW_SOURCES = View(
    "row_sources",
    """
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
                FROM {requests} FINAL ARRAY JOIN series AS one
                ARRAY JOIN arrayPushBack(CAST(one.shared, 'Array(Tuple(String, Int64, Int64))'),
                                         ('', one.start, one.end)) AS pointer,
                           range(1, length(one.shared) + 2) AS rank
            ) AS pointers
            LEFT JOIN (
                SELECT session_id, arrayReverseSort(groupArray((start, request_id, previous_request_id))) AS steps
                FROM {links} FINAL WHERE session_id != '' GROUP BY session_id
            ) AS linked USING (session_id)
        )
        ARRAY JOIN holders AS holder, starts AS held_start, ends AS held_end
        ARRAY JOIN range(greatest(low, held_start), greatest(low, held_start, least(high, held_end))) AS position
        GROUP BY request_id, hook, layers, position, model, request_time, session_id
    ) ARRAY JOIN if(empty(layers), [toInt32(-1)], layers) AS layer
    """,
    across_requests=True,
)


def _per_request(view: str, columns: str) -> View:
    """Makes a copy of `view` in which each request also has the rows that it shares, under its own id."""
    select = f"""
    SELECT request_id, hook, layer, position, model, request_time, session_id, stored_under, {columns}
    FROM (SELECT stored.request_id AS stored_under, hook, layer, position, {columns} FROM {{{view}}} AS stored) AS held
    JOIN {{row_sources}} AS sources USING (stored_under, hook, layer, position)
    """
    return View(f"request_{view}", select, across_requests=True)


VERSION_2_VIEWS = (
    *_value_views(versioned=True),
    _TOKENS_2,
    _ROW_SOURCES,
    _per_request("vectors", f"dtype, shape, vector, {_VERSION_COLUMNS}"),
    _per_request("norms", f"norm, nans, infs, {_VERSION_COLUMNS}"),
)

_ROLLOUTS = View(
    "rollouts",
    """
    SELECT request_id, request_time, model, adapter, session_id, turn, parent_request_id, sample_index, scored, labels,
           run, step, scores, group_id, prompt, text, prompt_length, length, finish_reason, weight_versions,
           mean_logprob, readout_means, readout_maxima, edited
    FROM {rollout_rows} FINAL
    """,
)

_READOUTS = View(
    "readouts",
    f"""
    SELECT request_id, position, model, request_time, readout,
           if(outputs = 1, readout, concat(readout, '[', toString(i - 1), ']')) AS name, value, {_VERSION_COLUMNS}
    FROM (
        SELECT request_id, position, model, request_time, substring(hook, {len(READOUT_PREFIX) + 1}) AS readout,
               vector, length(vector) AS outputs, {_VERSION_COLUMNS}
        FROM {{vectors}} WHERE startsWith(hook, '{READOUT_PREFIX}')
    ) ARRAY JOIN vector AS value, arrayEnumerate(vector) AS i
    """,
)

_OF_PASSES = f"hook NOT IN {CANDIDATE_HOOKS} AND NOT startsWith(hook, '{READOUT_PREFIX}')"
_SHARD_VECTORS_3, *_ = _value_views(versioned=True, of_passes=_OF_PASSES)

VERSION_3_VIEWS = (_SHARD_VECTORS_3, _ROLLOUTS, _READOUTS)
