"""A session as a conversation along one branch, with the way to each of the others."""

import asyncio
import functools
from typing import Any

from aiohttp import web

from rolltap.client import TelemetryClient
from rolltap.web import shading
from rolltap.web.addresses import Address
from rolltap.web.measures import MAX_COLUMNS, measures_in
from rolltap.web.problems import Problem
from rolltap.web.rendering import render
from rolltap.web.scope import Scope
from rolltap.web.store import STORE, Row
from rolltap.web.turn_tree import TurnTree

PAGE_SIZE = 32
MAX_TURNS = 10_000
MAX_BRANCHES = 200

_TURNS = f"""
SELECT request_id, parent_request_id, turn, request_time, model, run, step, group_id, scores, prompt_length, length,
    finish_reason, weight_versions, edited, leftUTF8(text, 80) AS opening
FROM rollouts WHERE session_id = {{session:String}} ORDER BY turn, request_time, request_id LIMIT {MAX_TURNS + 1}
"""
_READOUTS = """
SELECT request_id, readout_means, readout_maxima FROM rollouts
WHERE session_id = {session:String} AND request_id IN {ids:Array(String)}
"""


async def session_page(request: web.Request) -> web.Response:
    address, store = Address(request, "id turn shade page"), request.app[STORE]
    parameters, by = {"session": address.required("id")}, address.text("shade")
    if not (rows := await store.sql(_TURNS, parameters)):
        advice = "A session's turns are recorded if they have labels or a capture, or the router has --record-all."
        raise Problem(404, "The store has no turn of this session", advice)
    tree = TurnTree(rows[:MAX_TURNS])
    if (chosen := address.text("turn") or None) and chosen not in tree.turns:
        raise Problem(
            404, "This session has no such turn", "Leave `turn` out of the address to see its deepest branch."
        )
    path = tree.path(tree.leaf(chosen))
    page = address.page
    if chosen and not address.text("page"):
        page = 1 + path.index(tree.turns[chosen]) // PAGE_SIZE
    shown = path[PAGE_SIZE * (page - 1) : PAGE_SIZE * page]

    readouts, contents = await asyncio.gather(
        store.sql(_READOUTS, parameters | {"ids": [turn["request_id"] for turn in shown]}),
        asyncio.gather(
            *(store.read(functools.partial(_content, turn, tree.parent(turn["request_id"]), by)) for turn in shown)
        ),
    )
    of_turn = {row["request_id"]: row for row in readouts}
    shaded, scale = shading.shade([content["values"] for content in contents], by)
    turns = [
        {"readout_means": {}, "readout_maxima": {}, **turn, **of_turn.get(turn["request_id"], {}), **content}
        | {"shaded": tokens, "siblings": tree.siblings(turn["request_id"])}
        for turn, content, tokens in zip(shown, contents, shaded, strict=True)
    ]
    branches = tree.branches()
    return render(
        request,
        "session",
        address=address,
        scope=Scope(rows[0]["run"], rows[0]["step"]),
        root=rows[0],
        path=path,
        turns=turns,
        page=page,
        more=len(path) > PAGE_SIZE * page,
        total=len(tree.turns),
        cut=len(rows) > MAX_TURNS,
        branches=branches[:MAX_BRANCHES],
        branch_count=len(branches),
        measures=measures_in(turns)[:MAX_COLUMNS],
        shades=shading.choices(turns, by),
        scale=scale,
    )


def _content(turn: Row, parent: Row | None, by: str, client: TelemetryClient) -> dict[str, Any]:
    """A turn's new messages and its reply. A turn that was given tokens or text has them as one message."""
    record = client.request(turn["request_id"])
    if not (messages := list(record.messages)):
        first, length = parent["prompt_length"] + parent["length"] if parent else 0, len(record.prompt_token_ids)
        if record.token_texts:
            prompt, reply = "".join(record.token_texts[first:length]), record.text
        else:
            prompt, reply = (
                " ".join(f"#{each}" for each in ids) for ids in (record.prompt_token_ids[first:], record.token_ids)
            )
        messages = [{"role": "prompt", "content": prompt}] * bool(prompt) + [{"role": "output", "content": reply}]
    values = shading.read_values(client, record, by) if by else None
    return {"asked": messages[:-1], "reply": messages[-1], "values": values}
