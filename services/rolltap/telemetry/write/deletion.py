"""Deletes requests, except for the rows that other requests share.

A deleted request first gets a note: a row in the table `deletions`. The note keeps out writes that are still on their
way. Sweeps use the notes to finish interrupted deletions, and to remove shared rows once nothing points to them. Until
then, reads of those rows take the request's `attempt_ends` from the note.
"""

import struct
import time
from collections.abc import Iterable, Mapping, Sequence, Set

from rolltap.telemetry.clickhouse import mutations, statements
from rolltap.telemetry.clickhouse.statements import id_lists, literal, nanoseconds, pages
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tables import rollouts, rowbinary, scores
from rolltap.telemetry.tables.schema import NO_LAYER
from rolltap.telemetry.tracking import names, sharing

# The tables whose rows no other request can share.
RECORD_TABLES = ("requests", rollouts.TABLE, scores.TABLE)
_NOTE_COLUMNS = ("request_id", "attempt_ends", "noted_at")
_ID_AND_TIME = f"request_id, {nanoseconds('request_time')}"


async def delete(store: Store, request_ids: Iterable[str], session_id: str = "") -> int:
    """Deletes these requests and all turns of this session. Returns the number of records that were deleted."""
    doomed = set(request_ids)
    if session_id:
        # The session is marked first, so that a turn which the next queries miss sees the mark when it is committed.
        await erase_session_scores(store, session_id, await names.note_deleted_session(store, session_id))
        turns = await store.select(f"SELECT request_id FROM requests WHERE session_id = {literal(session_id)}")
        doomed.update((request_id for (request_id,) in turns), await names.of_session(store, session_id))
    recorded = await attempt_ends(store, doomed)
    await note(store, doomed, recorded)
    await erase(store, doomed)
    return len(recorded)


async def attempt_ends(store: Store, request_ids: Set[str]) -> dict[str, list[int]]:
    """The `attempt_ends` of each of these requests that has a record."""
    found = {}
    for page in id_lists(request_ids):
        rows = await store.select(f"SELECT request_id, attempt_ends FROM requests FINAL WHERE request_id IN ({page})")
        found.update({request_id: list(ends) for request_id, ends in rows})
    return found


async def note(store: Store, request_ids: Set[str], ends: Mapping[str, Sequence[int]]) -> None:
    now = struct.pack("<q", time.time_ns())
    rows = [rowbinary.string(each) + rowbinary.numbers("q", ends.get(each, [])) + now for each in request_ids]
    await store.insert("deletions", _NOTE_COLUMNS, rows)


async def erase(store: Store, request_ids: Set[str]) -> set[str]:
    """Hides the stored data of requests that have a note. Returns the ids whose rows other requests still share."""
    # The records are hidden first, so that their own pointers do not keep any rows alive.
    for page in id_lists(request_ids):
        for table in RECORD_TABLES:
            await _hide_noted(store, table, f"request_id IN ({page})")
    shared = await sharing.reached(store, request_ids)
    for page in id_lists(request_ids - shared.keys()):
        for table in ("activations", "drops", "links"):
            await _hide_noted(store, table, f"request_id IN ({page})")
    unshared = (f"(request_id = {literal(owner)} AND NOT ({_needed(reaches)}))" for owner, reaches in shared.items())
    for conditions in pages(unshared):
        await _hide_noted(store, "activations", " OR ".join(conditions))
    # The names are hidden last, so that a try can be found by its call until all its data is gone. The row that binds
    # the id to its request time stays.
    for page in id_lists(request_ids):
        await _hide_noted(store, names.TABLE, f"request_id IN ({page}) AND kind != '{names.Kind.REQUEST}'")
    return set(shared)


async def erase_session_scores(store: Store, session_id: str, until: int) -> None:
    """Hides the scores that a session gave up to this time, in nanoseconds. Matched entries go with their turns.

    A turn that stays must keep all of its entries, since its row's revision counts them.
    """
    given = f"session_id = {literal(session_id)} AND {nanoseconds('given_at')} <= {until}"
    await hide(store, scores.TABLE, f"{given} AND NOT matched")


async def forget(store: Store, request_ids: Set[str]) -> None:
    """Removes the notes and names of requests that have been wholly erased, which frees their ids."""
    for page in id_lists(request_ids):
        await _hide_noted(store, names.TABLE, f"request_id IN ({page})")
        await hide(store, "deletions", f"request_id IN ({page})")


async def hide(store: Store, table: str, condition: str) -> None:
    """Masks rows from every query. They stay on the disk until their part is rewritten."""
    if await mutations.has_rows(store, table, condition):
        await mutations.delete_rows(store, table, condition)


async def _hide_noted(store: Store, table: str, condition: str) -> None:
    """Like `hide`, but spares a new request that has meanwhile reused a deleted id, on any replica.

    Such a request removes the note before it stores anything, and its request time differs from the old rows'.
    """
    seen = await store.select(f"SELECT DISTINCT {_ID_AND_TIME} FROM {table} WHERE {condition}")
    noted: set[str] = set()
    for page in id_lists({request_id for request_id, _ in seen}):
        noted.update(
            row[0] for row in await store.select(f"SELECT request_id FROM deletions WHERE request_id IN ({page})")
        )
    for pairs in pages(f"({literal(request_id)}, {moment})" for request_id, moment in seen if request_id in noted):
        chosen = f"({condition}) AND ({_ID_AND_TIME}) IN [{', '.join(pairs)}]"
        await mutations.delete_rows(store, table, chosen)


def _needed(reaches: Iterable[sharing.Reach]) -> str:
    """An SQL condition on `activations` that selects the rows that other requests need."""
    condition = " OR ".join(map(_reached, reaches))
    # If the condition is too long for one statement, all of the request's rows are kept until it is shorter.
    return condition if len(condition) <= statements.LIST_BYTES else "1"


def _reached(reach: sharing.Reach) -> str:
    series = f"hook IN ({', '.join(map(literal, reach.hooks))}) AND layer IN {list(reach.layers) or [NO_LAYER]}"
    return f"({series if reach.hooks else 1} AND token_start < {reach.end} AND token_end > {reach.start})"
