"""A step's groups."""

import asyncio
from typing import Any

from aiohttp import web

from rolltap._wire.scores import REWARD
from rolltap.web.addresses import Address
from rolltap.web.measures import Measure, columns, measures_in
from rolltap.web.rendering import render
from rolltap.web.scope import Scope, episodes
from rolltap.web.store import STORE, Row

PAGE_SIZE = 50
MAX_BARS = 64

# The groups are chosen first, by the sort key alone, so that only one page of them has its other columns made.
_ORDERED = """
SELECT group_id, count() OVER () AS total FROM {episodes} GROUP BY group_id
ORDER BY {key} {order} NULLS LAST, group_id LIMIT {limit} OFFSET {offset}
"""
_GROUPS = """
SELECT group_id, count() AS size, argMin(first_id, (began, sample_index)) AS prompt_id, avg(length) AS mean_length,
    sum(cut) AS cuts, stddevPopStable({reward}) AS deviation, groupArray({bars})({reward}) AS rewards,
    avgMap(scores) AS all_scores, avgMap(readout_means) AS means, avgMap(readout_maxima) AS maxima
FROM {episodes} WHERE has({{groups:Array(String)}}, group_id) GROUP BY group_id
"""
_PROMPTS = """
SELECT request_id, rightUTF8(prompt, 4000) AS prompt_end
FROM rollouts WHERE {condition} AND request_id IN {{ids:Array(String)}}
"""
_NEIGHBOURS = """
SELECT maxIf(step, step < {step:Int64}) AS before, minIf(step, step > {step:Int64}) AS after
FROM rollouts WHERE run = {run:String} AND NOT scored
"""
_COLUMNS = "group_id first_id began sample_index length cut scores readout_means readout_maxima"


async def step_page(request: web.Request) -> web.Response:
    address, store = Address(request, "run step sort order reward page"), request.app[STORE]
    scope, reward = Scope.of(address), Measure("score", address.text("reward") or REWARD)
    sort = Measure.parse(address.text("sort") or "time", ("time", "size", "spread", "length", "cut"))
    order = address.choice("order", ("asc", "desc"), "desc")
    parameters = scope.parameters
    rewards = reward.sql(parameters)
    own_keys = {"time": "min(began)", "size": "count()", "spread": f"stddevPopStable({rewards})", "cut": "sum(cut)"}
    ordered = _ORDERED.format(
        episodes=(every := episodes(scope.condition, _COLUMNS)),
        key=own_keys.get(sort.key) or f"avg({sort.sql(parameters)})",
        order=order,
        limit=PAGE_SIZE,
        offset=PAGE_SIZE * (address.page - 1),
    )

    async def neighbours() -> dict[str, Any]:
        return {} if scope.step is None else (await store.sql(_NEIGHBOURS, parameters))[0]

    chosen, beside = await asyncio.gather(store.sql(ordered, parameters), neighbours())
    groups: list[Row] = []
    if ids := [row["group_id"] for row in chosen]:
        rows = await store.sql(
            _GROUPS.format(episodes=every, reward=rewards, bars=MAX_BARS), parameters | {"groups": ids}
        )
        prompt_ids = {"ids": [row["prompt_id"] for row in rows]}
        found = await store.sql(_PROMPTS.format(condition=scope.condition), parameters | prompt_ids)
        prompts = {row["request_id"]: row for row in found}
        for row in sorted(rows, key=lambda row: ids.index(row["group_id"])):
            maps = {"scores": row["all_scores"], "readout_means": row["means"], "readout_maxima": row["maxima"]}
            groups.append(row | maps | {"prompt": prompts.get(row["prompt_id"])})

    drawn = [value for group in groups for value in group["rewards"]]
    total = chosen[0]["total"] if chosen else 0
    return render(
        request,
        "step",
        address=address,
        scope=scope,
        groups=groups,
        total=total,
        more=total > PAGE_SIZE * address.page,
        measures=columns(measures_in(groups), [sort]),
        reward=reward,
        span=(min(drawn), max(drawn)) if drawn else None,
        sort=sort,
        order=order,
        beside=beside,
    )
