"""Deletes requests, but for the rows that other requests share.

A deleted request is first noted in the table `deletions`. From that note a sweep finishes what a failure cut short,
and removes shared rows once nothing points to them. Until then it gives reads the request's `attempt_ends`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set

from rolltap.telemetry.schema import NO_LAYER
from rolltap.telemetry.store import Store

# Of the lists in one statement. A server takes 256 KiB and 50,000 syntax nodes.
_LIST_BYTES = 64 * 1024

# Every pointer to shared rows, cut to its series.
POINTERS = """
(SELECT request_time, pointer.request_id AS owner, one.hook AS hook, one.layers AS layers,
        greatest(pointer.start, one.start) AS low, least(pointer.end, one.end) AS high
 FROM requests FINAL ARRAY JOIN series AS one ARRAY JOIN one.shared AS pointer WHERE low < high)
"""


async def delete(store: Store, request_ids: Iterable[str], session_id: str) -> int:
    """Returns the number of records that it deleted."""
    doomed = set(request_ids)
    if session_id:
        turns = await store.select(f"SELECT request_id FROM requests WHERE session_id = {literal(session_id)}")
        doomed.update(request_id for (request_id,) in turns)
    recorded = await attempt_ends(store, doomed)
    await note(store, doomed, recorded)
    await erase(store, doomed)
    return len(recorded)


async def attempt_ends(store: Store, request_ids: Set[str]) -> dict[str, list[int]]:
    """Of those that have a record."""
    found = {}
    for page in _id_lists(request_ids):
        rows = await store.select(f"SELECT request_id, attempt_ends FROM requests FINAL WHERE request_id IN ({page})")
        found.update({request_id: list(ends) for request_id, ends in rows})
    return found


async def note(store: Store, request_ids: Set[str], ends: dict[str, list[int]]) -> None:
    for page in pages(f"({literal(request_id)}, {ends.get(request_id, [])})" for request_id in request_ids):
        await store.command(f"INSERT INTO deletions (request_id, attempt_ends) VALUES {', '.join(page)}")


async def erase(store: Store, request_ids: Set[str]) -> set[str]:
    """Hides what noted requests have stored. Returns those of which other requests share rows."""
    # The records go first, so that their own pointers keep nothing.
    for page in _id_lists(request_ids):
        await hide(store, "requests", f"request_id IN ({page})")
    shared = await _shared_rows(store, request_ids)
    for page in _id_lists(request_ids - shared.keys()):
        for table in ("activations", "drops"):
            await hide(store, table, f"request_id IN ({page})")
    unshared = (f"(request_id = {literal(owner)} AND NOT ({condition}))" for owner, condition in shared.items())
    for conditions in pages(unshared):
        await hide(store, "activations", " OR ".join(conditions))
    return set(shared)


async def hide(store: Store, table: str, condition: str) -> None:
    """Masks rows from every query. They stay on the disk until their part is rewritten."""
    if await store.select(f"SELECT 1 FROM {table} WHERE {condition} LIMIT 1"):
        await store.command(f"DELETE FROM {store.layout.stored(table)} WHERE {condition}")


def literal(text: str) -> str:
    """A string in SQL. Parameters would not do, as a mutation is kept as text and sent on to a cluster's nodes."""
    return "'" + re.sub(rb"[^\w-]", lambda byte: b"\\x%02x" % byte[0][0], text.encode()).decode() + "'"


def pages(items: Iterable[str]) -> Iterator[list[str]]:
    """Cuts pieces of SQL into lists that fit in a statement."""
    page: list[str] = []
    size = 0
    for item in items:
        if page and size + len(item) > _LIST_BYTES:
            yield page
            page, size = [], 0
        page.append(item)
        size += len(item) + len(" OR ")
    if page:
        yield page


def _id_lists(request_ids: Iterable[str]) -> Iterator[str]:
    return (", ".join(page) for page in pages(map(literal, request_ids)))


async def _shared_rows(store: Store, request_ids: Set[str]) -> dict[str, str]:
    """For each request that a record points to, a condition on `activations` that holds for the rows it reaches."""
    reached = defaultdict(list)
    for page in _id_lists(request_ids):
        query = f"""
        SELECT owner, groupUniqArray(hook), layers, low, high FROM {POINTERS}
        WHERE owner IN ({page}) GROUP BY owner, layers, low, high
        """
        for owner, hooks, layers, low, high in await store.select(query):
            reached[owner].append(_reached(hooks, layers, low, high))
    conditions = {owner: " OR ".join(each) for owner, each in reached.items()}
    # A request with too many different pointers for one statement keeps all its rows, until there are fewer.
    return {owner: condition if len(condition) <= _LIST_BYTES else "1" for owner, condition in conditions.items()}


def _reached(hooks: Sequence[str], layers: Sequence[int], start: int, end: int) -> str:
    return (
        f"(hook IN ({', '.join(map(literal, hooks))}) AND layer IN {list(layers) or [NO_LAYER]} "
        f"AND token_start < {end} AND token_end > {start})"
    )
