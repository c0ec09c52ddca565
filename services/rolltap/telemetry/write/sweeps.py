"""Applies retention, and takes deleted data off the disk. Replicas may sweep at once: every step can be repeated."""

import asyncio
import logging
import time
from datetime import UTC, date, datetime, timedelta

from rolltap._wire.errors import RolltapError
from rolltap.telemetry.clickhouse.statements import id_lists, literal, pages
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tables import schema, scores
from rolltap.telemetry.tracking import names
from rolltap.telemetry.tracking.sharing import POINTERS
from rolltap.telemetry.write import deletion
from rolltap.telemetry.write.scores import apply_early_scores

log = logging.getLogger(__name__)

_TABLES = (*deletion.RECORD_TABLES, "activations", "drops", "links", names.TABLE)
_NOTES_PER_ROUND = 10_000
# The least time for which a deletion's note is kept. A producer may hold a deleted request's rows through an outage,
# and only the note keeps them out.
NOTE_SECONDS = 86_400
# Deleted rows leave the disk only in a sweep, so sweeps are this close while writes find the disk full.
_FULL_DISK_SECONDS = 5


async def keep_sweeping(store: Store, retention_days: int | None, seconds: float) -> None:
    while True:
        store.refused_for_space = False
        try:
            await add_missing_rollouts(store)
            if retention_days is not None:
                await expire(store, datetime.now(UTC).date() - timedelta(retention_days))
            await purge(store, max(seconds, NOTE_SECONDS))
        except RolltapError:
            log.warning("the sweep failed; the next is in %g seconds", seconds)
        except Exception:
            log.exception("the sweep failed; the next is in %g seconds", seconds)
        due = time.monotonic() + seconds
        while (left := due - time.monotonic()) > 0:
            await asyncio.sleep(min(left, _FULL_DISK_SECONDS))
            if store.refused_for_space:
                break


async def add_missing_rollouts(store: Store) -> None:
    """Puts in `rollouts` the records that replicas on an earlier schema version wrote after the migration."""
    for (day,) in await store.select("SELECT DISTINCT toDate(request_time) FROM requests WHERE NOT has_rollout_row"):
        of_day = f"toDate(request_time) = '{day}'"
        missing = await store.select(
            f"SELECT request_id, session_id FROM requests WHERE {of_day} AND NOT has_rollout_row "
            f"AND request_id GLOBAL NOT IN (SELECT request_id FROM rollout_rows WHERE {of_day})"
        )
        [fill] = schema.FILL_ROLLOUT_ROWS.statements(store.layout)
        for page in id_lists(request_id for request_id, _ in missing):
            await store.insert_selected(f"{fill} AND request_id IN ({page})")
        await apply_early_scores(store, {row[0]: row[1] for row in missing})


async def expire(store: Store, first_kept: date) -> None:
    """Deletes the requests from before `first_kept`. Those that later requests point to are left to `purge`."""
    stored = []
    for table in _TABLES:
        query = f"SELECT DISTINCT toDate(request_time) FROM {table} WHERE toDate(request_time) < '{first_kept}'"
        stored += [(day, table) for (day,) in await store.select(query)]
    for day in sorted({day for day, _ in stored}):
        owners = {owner for (owner,) in await store.select(_owners_query(day, first_kept))}
        await deletion.note(store, owners, await deletion.attempt_ends(store, owners))
        await _hide_early_scores(store, day)
        for table in (table for table in _TABLES if (day, table) in stored):
            await _clear_day(store, table, day, [] if table in deletion.RECORD_TABLES else sorted(owners))


async def purge(store: Store, grace_seconds: float) -> None:
    """Finishes every noted deletion. A note stays for `grace_seconds`, to catch rows that were still on their way."""
    last = ""
    while notes := await store.select(
        f"SELECT request_id, deleted_at <= now() - {int(grace_seconds)} FROM deletions FINAL "
        f"WHERE request_id > {literal(last)} ORDER BY request_id LIMIT {_NOTES_PER_ROUND}"
    ):
        last = notes[-1][0]
        request_ids = {request_id for request_id, _ in notes}
        shared = await deletion.erase(store, request_ids)
        # ClickHouse keeps a mutation until it is done, across restarts too, so there is no need to wait.
        for table in _TABLES:
            await store.command(f"ALTER TABLE {store.layout.stored(table)} APPLY DELETED MASK", mutations_sync=0)
        await deletion.forget(store, {request_id for request_id, old in notes if old} - shared)


async def _hide_early_scores(store: Store, day: date) -> None:
    """Hides the entries for a day's requests that came on a later day, though still before their records."""
    early = f"NOT matched AND toDate(request_time) > '{day}'"
    of_day = f"SELECT request_id FROM rollout_rows WHERE toDate(request_time) = '{day}'"
    query = f"SELECT DISTINCT request_id FROM {scores.TABLE} WHERE {early} AND request_id GLOBAL IN ({of_day})"
    for page in id_lists(request_id for (request_id,) in await store.select(query)):
        await deletion.hide(store, scores.TABLE, f"{early} AND request_id IN ({page})")


def _owners_query(day: date, first_kept: date) -> str:
    """Selects the requests of `day` whose rows later requests may need. `purge` then finds the exact rows."""
    kept, of_day = f"toDate(request_time) >= '{first_kept}'", f"toDate(request_time) = '{day}'"
    return f"""
    SELECT DISTINCT owner FROM (
        SELECT owner FROM {POINTERS} WHERE {kept}
        UNION ALL SELECT previous_request_id AS owner FROM links
        WHERE {kept} OR session_id GLOBAL IN (SELECT session_id FROM requests WHERE {kept} AND session_id != '')
    ) WHERE owner GLOBAL IN (
        SELECT request_id FROM activations WHERE {of_day} UNION ALL SELECT request_id FROM links WHERE {of_day})
    """


async def _clear_day(store: Store, table: str, day: date, spared: list[str]) -> None:
    """Deletes a day's rows from a table, except those of the request ids in `spared`, which must be sorted."""
    if not spared:
        statement = f"ALTER TABLE {store.layout.stored(table)} DROP PARTITION '{day}'"
        await store.command(statement, max_partition_size_to_drop=0)
        return
    of_day, last = f"toDate(request_time) = '{day}'", "''"
    for page in pages(map(literal, spared)):
        between = f"request_id > {last} AND request_id < {page[-1]} AND request_id NOT IN ({', '.join(page)})"
        await deletion.hide(store, table, f"{of_day} AND {between}")
        last = page[-1]
    await deletion.hide(store, table, f"{of_day} AND request_id > {last}")
