"""The list of runs."""

from aiohttp import web

from rolltap.web.addresses import Address
from rolltap.web.rendering import render
from rolltap.web.scope import Scope
from rolltap.web.store import STORE

PAGE_SIZE = 100
MAX_NAMES = 1000

_RUNS = """
SELECT run, groupUniqArray(3)(model) AS models, min(step) AS first_step, max(step) AS last_step,
    countIf(NOT scored) AS sampled, countIf(scored) AS rescored, min(request_time) AS began, max(request_time) AS latest
FROM rollouts WHERE {matches} GROUP BY run ORDER BY latest DESC, run LIMIT {limit} OFFSET {offset}
"""


async def runs_page(request: web.Request) -> web.Response:
    address = Address(request, "name page")
    matches = "positionCaseInsensitiveUTF8(run, {name:String}) > 0" if address.text("name") else "1"
    query = _RUNS.format(matches=matches, limit=PAGE_SIZE + 1, offset=PAGE_SIZE * (address.page - 1))
    rows = await request.app[STORE].sql(query, {"name": address.text("name")})
    runs = [row | {"scope": Scope(row["run"], row["last_step"])} for row in rows[:PAGE_SIZE]]
    return render(request, "runs", address=address, runs=runs, more=len(rows) > PAGE_SIZE)


async def names(request: web.Request) -> web.Response:
    """The latest runs, to choose an overlay from."""
    query = f"SELECT run FROM rollouts GROUP BY run ORDER BY max(request_time) DESC LIMIT {MAX_NAMES}"
    return web.json_response([row["run"] for row in await request.app[STORE].sql(query)])
