"""Rollouts, searched by text, and sorted and filtered by any score or readout."""

import asyncio
import re
from typing import Any

from aiohttp import web

from rolltap.web import filters
from rolltap.web.addresses import Address
from rolltap.web.filters import COLUMNS, MAX_FILTERS, Bound
from rolltap.web.measures import Measure, columns, measures_in
from rolltap.web.rendering import question, render
from rolltap.web.scope import Scope
from rolltap.web.store import QUERIES_AT_ONCE, STORE, Row, Store

PAGE_SIZE = 50
MAX_NAMES = 2000

_EXCERPT, _BEFORE_MATCH = 320, 60
_PARAMETERS = "q in run step label kind finish where high low sort order page by sign value"

# The rollouts are chosen first, so that only one page of them has its text read.
_CHOSEN = """
SELECT request_id FROM rollouts WHERE {condition}
ORDER BY {key} {order} NULLS LAST, request_id LIMIT {limit} OFFSET {offset}
"""
_ROLLOUTS = """
SELECT request_id, request_time, run, step, group_id, session_id, turn, scored, edited, length, finish_reason,
    mean_logprob, scores, readout_means, readout_maxima, greatest(1, {match} - {before}) AS offset,
    substringUTF8(text, offset, {characters}) AS excerpt, {prompt} AS prompt_excerpt
FROM rollouts WHERE request_id IN {{ids:Array(String)}}
"""
_NAMES = f"""
SELECT groupUniqArrayArray({MAX_NAMES})(mapKeys(scores)) AS score_names,
    groupUniqArrayArray({MAX_NAMES})(mapKeys(readout_means)) AS readout_names
FROM rollouts WHERE """


async def search_page(request: web.Request) -> web.Response:
    address, store = Address(request, _PARAMETERS), request.app[STORE]
    if address.text("value"):  # the form's fields for one more filter
        added = address.text("by") + address.text("sign") + address.text("value")
        filters.parse_bound(added)
        destination = address.but(where=[*address.every("where", MAX_FILTERS), added], by=None, sign=None, value=None)
        return web.Response(status=303, headers={"Location": destination})

    parameters: dict[str, Any] = {}
    scope = filters.scope_condition(address, parameters)
    sort = Measure.parse(address.text("sort") or "time", (*COLUMNS, "time"))
    order = address.choice("order", ("asc", "desc"), "desc")
    bounds = [("where", text, filters.parse_bound(text)) for text in address.every("where", MAX_FILTERS)]
    terms = [scope, *filters.text_conditions(address, parameters)]
    bounds += await _quartiles(store, address, scope, parameters)
    terms += [bound.sql(parameters) for _, _, bound in bounds]
    query = _CHOSEN.format(
        condition=" AND ".join(terms),
        key="request_time" if sort.key == "time" else sort.sql(parameters),
        order=order,
        limit=PAGE_SIZE + 1,
        offset=PAGE_SIZE * (address.page - 1),
    )
    chosen = await store.sql(query, parameters)
    rollouts = await _rollouts(store, chosen[:PAGE_SIZE], address)
    measures = columns(measures_in(rollouts), [sort, *(bound.measure for _, _, bound in bounds)])
    return render(
        request,
        "search",
        address=address,
        rollouts=rollouts,
        more=len(chosen) > PAGE_SIZE,
        measures=[*measures, Measure("length"), Measure("mean_logprob")],
        bounds=bounds,
        sort=sort,
        order=order,
        filters=filters,
    )


async def names(request: web.Request) -> web.Response:
    """Every score and readout in a search's scope, for its menus. The page itself knows only those of its rows."""
    parameters: dict[str, Any] = {}
    query = _NAMES + filters.scope_condition(Address(request, _PARAMETERS), parameters)
    [found] = await request.app[STORE].sql(query, parameters)
    measures = measures_in([{"scores": found["score_names"], "readout_means": found["readout_names"]}])
    return web.json_response([[each.key, each.title] for each in measures])


async def _quartiles(
    store: Store, address: Address, scope: str, parameters: dict[str, Any]
) -> list[tuple[str, str, Bound]]:
    """The bound of each `high` and `low`: the top or bottom quarter, but never the value at the other extreme.

    So where few rewards are 1 and the rest 0, "high" gives those few.
    """
    asked = [(side, key) for side in ("high", "low") for key in address.every(side, MAX_FILTERS)]
    measures = [Measure.parse(key, COLUMNS) for _, key in asked]
    if not asked:
        return []
    selected = ", ".join(
        f"quantilesExact(0, 0.25, 0.75, 1)(toFloat64({measure.sql(parameters)})) AS q{index}"
        for index, measure in enumerate(measures)
    )
    [row] = await store.sql(f"SELECT {selected} FROM rollouts WHERE {scope}", parameters)
    bounds = []
    for (side, key), measure, quantiles in zip(asked, measures, row.values(), strict=True):
        least, low, high, most = quantiles or [float("nan")] * 4
        if side == "high":
            bounds.append((side, key, Bound(measure, ">" if high == least else ">=", high)))
        else:
            bounds.append((side, key, Bound(measure, "<" if low == most else "<=", low)))
    return bounds


async def _rollouts(store: Store, chosen: list[Row], address: Address) -> list[Row]:
    if not chosen:
        return []
    words, ids = address.text("q"), [row["request_id"] for row in chosen]
    match = "toInt64(positionCaseInsensitiveUTF8(%s, {words:String}))"
    prompt = "rightUTF8(prompt, 4000)"
    if in_prompt := words and address.text("in") in ("prompt", "both"):
        prompt = f"substringUTF8(prompt, greatest(1, {match % 'prompt'} - {_BEFORE_MATCH}), {160 + len(words)})"
    query = _ROLLOUTS.format(
        match=match % "text", before=_BEFORE_MATCH, characters=_EXCERPT + len(words), prompt=prompt
    )
    # Each id may cost a block of texts to decompress, so the ids are shared among the queries that may run at once.
    size = -(-len(ids) // QUERIES_AT_ONCE)
    shares = [sorted(ids)[start : start + size] for start in range(0, len(ids), size)]
    found = await asyncio.gather(*(store.sql(query, {"words": words, "ids": share}) for share in shares))
    rows = [row for each in found for row in each]
    return [
        row
        | {"scope": Scope(row["run"], row["step"])}
        | {"excerpt": _marked(row["excerpt"], words)}
        | {"prompt_excerpt": _marked(row["prompt_excerpt"], words) if in_prompt else [question(row["prompt_excerpt"])]}
        for row in sorted(rows, key=lambda row: ids.index(row["request_id"]))
    ]


def _marked(text: str | bytes, words: str) -> list[str]:
    """The text in pieces, of which every second is a match."""
    text = text if isinstance(text, str) else text.decode(errors="replace")
    return re.split(f"({re.escape(words)})", text, flags=re.IGNORECASE) if words else [text]
