"""A group's episodes, side by side."""

import asyncio
import functools
from statistics import fmean, pstdev

from aiohttp import web

from rolltap._wire.scores import REWARD
from rolltap.client import NotFoundError, TelemetryClient
from rolltap.web import shading
from rolltap.web.addresses import Address
from rolltap.web.measures import Measure, columns, measures_in
from rolltap.web.problems import Problem
from rolltap.web.rendering import render
from rolltap.web.scope import Scope, episodes
from rolltap.web.store import STORE

PAGE_SIZE = 32
MAX_CHARACTERS = 100_000

_MEMBERS = """
SELECT *, count() OVER () AS total, groupArray({reward}) OVER () AS rewards
FROM {episodes} WHERE group_id = {{group:String}}
ORDER BY {key} {order} NULLS LAST, began, sample_index, last_id LIMIT {limit} OFFSET {offset}
"""
_TEXTS = """
SELECT request_id, leftUTF8(text, {characters}) AS reply, lengthUTF8(text) > {characters} AS longer, finish_reason,
    weight_versions, edited, prompt_length, cityHash64(prompt) AS prompt_hash,
    if(request_id = {{shown:String}}, rightUTF8(prompt, {characters}), '') AS prompt_end
FROM rollouts WHERE {condition} AND request_id IN {{ids:Array(String)}}
"""
_COLUMNS = "group_id session_id first_id last_id began sample_index turns length scores readout_means readout_maxima"


async def group_page(request: web.Request) -> web.Response:
    address, store = Address(request, "run step id sort order reward shade page"), request.app[STORE]
    scope, reward = Scope.of(address), Measure("score", address.text("reward") or REWARD)
    sort = Measure.parse(address.text("sort") or reward.key, ("length", "sample_index"))
    order = address.choice("order", ("asc", "desc"), "desc")
    parameters = scope.parameters | {"group": address.required("id")}
    query = _MEMBERS.format(
        # A session's later turns may be in other groups, so its turns are all read.
        episodes=episodes(f"{scope.condition} AND (session_id != '' OR group_id = {{group:String}})", _COLUMNS),
        reward=reward.sql(parameters),
        key=sort.sql(parameters),
        order=order,
        limit=PAGE_SIZE,
        offset=PAGE_SIZE * (address.page - 1),
    )
    if not (members := await store.sql(query, parameters)):
        advice = "A group is named by its run, step and id, and holds only sampled rollouts. Open it from its step."
        raise Problem(404, "There is no such group", advice)

    ids = {"shown": members[0]["first_id"], "ids": [row[end] for row in members for end in ("first_id", "last_id")]}
    by = address.text("shade")
    rows, values = await asyncio.gather(
        store.sql(_TEXTS.format(condition=scope.condition, characters=MAX_CHARACTERS), parameters | ids),
        asyncio.gather(*(store.read(functools.partial(_values, row["last_id"], by)) for row in members if by)),
    )
    texts = {row["request_id"]: row for row in rows}
    if not texts.keys() >= set(ids["ids"]):
        raise Problem(404, "This group has just changed", "Some of its rollouts were deleted. Reload the page.")
    shaded, scale = shading.shade(values or [None] * len(members), by)
    prompt, rewards = texts[members[0]["first_id"]], members[0]["rewards"]
    cards = [
        row | texts[row["last_id"]] | {"shaded": tokens, "prompt_hash": texts[row["first_id"]]["prompt_hash"]}
        for row, tokens in zip(members, shaded, strict=True)
    ]
    known = measures_in(members)
    return render(
        request,
        "group",
        address=address,
        scope=scope,
        cards=cards,
        prompt=prompt,
        total=members[0]["total"],
        more=members[0]["total"] > PAGE_SIZE * address.page,
        reward=reward,
        rewards={"mean": fmean(rewards), "deviation": pstdev(rewards)} if rewards else None,
        measures=[each for each in columns(known, [sort]) if each != reward],
        sorts=list(dict.fromkeys([*known, Measure("length"), Measure("sample_index"), sort])),
        sort=sort,
        order=order,
        shades=shading.choices(members, by),
        scale=scale,
    )


def _values(request_id: str, by: str, client: TelemetryClient) -> shading.Values | None:
    try:
        return shading.read_values(client, client.request(request_id), by)
    except NotFoundError:
        return None
