"""Follows pointers and links to the requests that hold shared rows.

A pointer (SharedRows) says that a range of a record's series is stored under another request, its owner. A link says
that a request's rows before some position are stored under the previous request of its session.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple, TypeAlias

from rolltap.telemetry.clickhouse.statements import id_lists
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tables import requests
from rolltap.telemetry.tracking import names
from rolltap.v1.telemetry_pb2 import CheckSharingRequest, RequestRecord, Series

# For this many seconds after an ended request began, its missing record is assumed to be on its way.
_ARRIVAL_SECONDS = 3600
# For this many seconds after it began, a request without a record is assumed to be running.
_RUNNING_SECONDS = 86_400

# A subquery with a row for every pointer, whose range is cut to the bounds of its series.
POINTERS = """
(SELECT request_time, session_id, pointer.request_id AS owner, one.hook AS hook, one.layers AS layers,
        greatest(pointer.start, one.start) AS low, least(pointer.end, one.end) AS high
 FROM requests FINAL ARRAY JOIN series AS one ARRAY JOIN one.shared AS pointer WHERE low < high)
"""
_LINKS_QUERY = "SELECT request_id, start, previous_request_id FROM links FINAL WHERE session_id = {session_id:String}"

# One session's links. Each request id maps to the link's start and the previous request's id.
Links: TypeAlias = Mapping[str, tuple[int, str]]
# Positions [start, end) are stored under a request id.
Source: TypeAlias = tuple[str, int, int]


class Reach(NamedTuple):
    """A range of stored rows that another request needs. Empty `hooks` means every series."""

    hooks: tuple[str, ...]
    layers: tuple[int, ...]
    start: int
    end: int


async def links_of(store: Store, record: RequestRecord | None) -> Links:
    """The links that the record's pointers may follow."""
    if record is None or not record.session_id or not any(series.shared for series in record.series):
        return {}
    rows = await store.query(_LINKS_QUERY, {"session_id": record.session_id})
    return {request_id: (start, previous) for request_id, start, previous in rows}


def sources(request_id: str, series: Series, start: int, end: int, links: Links) -> Iterator[Source]:
    """Cuts [start, end) by the request that its rows are stored under, in order."""
    for source in requests.sources(request_id, series, start, end):
        path = [source] if source[0] == request_id else list(_follow(source, links))
        yield from ((owner, low, high) for owner, low, high in reversed(path) if low < high)


async def reached(store: Store, owners: Set[str]) -> dict[str, set[Reach]]:
    """For each of `owners` that a record or a running request depends on, the rows that are needed.

    A request depends on the owners that it points to, and on those that its links pass through.
    """
    found: dict[str, set[Reach]] = defaultdict(set)
    for page in id_lists(owners):
        linked = f"SELECT DISTINCT session_id FROM links WHERE previous_request_id IN ({page}) AND session_id != ''"
        chosen = f"(%s IN ({page}) OR session_id GLOBAL IN ({linked}))"
        by_session = defaultdict(list)
        for session_id, owner, hooks, layers, start, end in [
            *await store.select(_pointers_query(chosen % "owner")),
            *await store.select(_running_query(chosen % "previous_request_id")),
        ]:
            by_session[session_id].append((owner, Reach(tuple(sorted(hooks)), tuple(layers), start, end)))
        links = await _links_by_session(store, by_session.keys() - {""})
        for session_id, pointers in by_session.items():
            for owner, reach in _spread(pointers, links[session_id]):
                if owner in owners:
                    found[owner].add(reach)
    return found


async def with_followers(store: Store, request_ids: Set[str]) -> set[str]:
    """The requests among `request_ids` that an undeleted request links to. This is far quicker than `reached`."""
    found: set[str] = set()
    for page in id_lists(request_ids):
        query = f"""
        SELECT DISTINCT previous_request_id FROM links
        WHERE previous_request_id IN ({page}) AND request_id GLOBAL NOT IN (SELECT request_id FROM deletions)
        """
        found.update(request_id for (request_id,) in await store.select(query))
    return found


async def is_shareable(store: Store, request: CheckSharingRequest) -> bool:
    began = request.request_time.ToNanoseconds()
    claims = [names.Claim(request_id, began, request.session_id) for request_id in request.request_ids]
    known = await names.look_up(store, claims)
    if known.deleted or began <= known.deleted_sessions.get(request.session_id, 0):
        return False
    return known.recorded.issuperset(request.request_ids) or began > time.time_ns() - _ARRIVAL_SECONDS * 10**9


def _follow(source: Source, links: Links) -> Iterator[Source]:
    """Yields each request on a pointer's path, latest first. A request that holds no needed row has an empty range."""
    owner, start, end = source
    above = None  # the starts must fall, so links that form a loop end the path
    while (link := links.get(owner)) and link[0] > start and (above is None or link[0] < above):
        yield owner, link[0], end
        above, owner, end = link[0], link[1], min(end, link[0])
    yield owner, start, end


def _spread(pointers: Iterable[tuple[str, Reach]], links: Links) -> set[tuple[str, Reach]]:
    """Follows all of a session's pointers. Their paths merge, so a walk stops where it meets an earlier walk."""
    seen: set[tuple[str, Reach]] = set()
    for tip, whole in pointers:
        for owner, _, end in _follow((tip, whole.start, whole.end), links):
            if (rest := (owner, whole._replace(end=end))) in seen:
                break
            seen.add(rest)
    return seen


def _pointers_query(condition: str) -> str:
    return f"""
    SELECT session_id, owner, groupUniqArray(hook), layers, low, high FROM {POINTERS}
    WHERE {condition} GROUP BY session_id, owner, layers, low, high
    """


def _running_query(condition: str) -> str:
    """A request that has no record yet needs every series of its prefix. The columns are those of `_pointers_query`."""
    return f"""
    WITH started AS (
        SELECT session_id, request_id, previous_request_id, start FROM links FINAL
        WHERE running AND request_time > now() - {_RUNNING_SECONDS} AND {condition}
    )
    SELECT session_id, previous_request_id, emptyArrayString(), emptyArrayInt32(), 0, start FROM started
    WHERE request_id GLOBAL NOT IN (SELECT request_id FROM deletions) AND request_id GLOBAL NOT IN (
        SELECT request_id FROM requests WHERE request_id GLOBAL IN (SELECT request_id FROM started))
    """


async def _links_by_session(store: Store, session_ids: Set[str]) -> Mapping[str, Links]:
    links: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict)
    for page in id_lists(session_ids):
        query = (
            f"SELECT session_id, request_id, start, previous_request_id FROM links FINAL WHERE session_id IN ({page})"
        )
        for session_id, request_id, start, previous in await store.select(query):
            links[session_id][request_id] = start, previous
    return links
