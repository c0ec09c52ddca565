"""Stores scores in `score_log`, and keeps each request's current scores in its row of `rollout_rows`.

A score and its record may arrive in either order, at different replicas. Each writer inserts its own part first and
then looks for the other's, so at least one of them finds both, and writes the row again.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.scores import REWARD
from rolltap.telemetry.clickhouse.statements import id_lists, literal, nanoseconds, pages
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tables import rollouts, scores
from rolltap.telemetry.tables.scores import Entry, Scope
from rolltap.telemetry.tracking import names
from rolltap.telemetry.tracking.names import Claim, KnownNames
from rolltap.telemetry.write import deletion

# REWARD does not count, so that no other score can keep a session's reward out.
MAX_NAMES_PER_REQUEST = 256
MAX_QUEUED_VALUES = 2 * scores.MAX_VALUES_PER_CALL

_GIVEN = "scope, name, value, given_at, call_id"
# Of a whole session's entries only the latest is copied, since an agent may replace its reward after every turn.
_MATCH = f"""
INSERT INTO score_log (request_id, request_time, matched, session_id, {_GIVEN})
WITH held AS (SELECT DISTINCT request_id, session_id, request_time FROM rollout_rows WHERE request_id IN (%(ids)s))
SELECT request_id, request_time, true, given_by, {_GIVEN}
FROM (
    SELECT DISTINCT request_id, session_id AS given_by, {_GIVEN} FROM score_log
    WHERE request_id IN (%(ids)s) AND NOT matched
) AS early GLOBAL JOIN held USING (request_id)
UNION ALL
SELECT request_id, request_time, true, session_id, {_GIVEN}
FROM (
    SELECT session_id, {_GIVEN} FROM score_log
    WHERE scope = {Scope.SESSION} AND session_id GLOBAL IN (SELECT session_id FROM held WHERE session_id != '')
    ORDER BY given_at DESC, value LIMIT 1 BY session_id, name
) AS shared GLOBAL JOIN held USING (session_id)
"""
_KEPT = ", ".join(name for name in rollouts.COLUMNS if name != "revision")
# A session's entries have no call id, and each stands alone. The rows, whose texts may be long, must stream
# through the join and not be its hash table.
_PUBLISH = f"""
INSERT INTO rollout_rows ({_KEPT}, scores, revision)
SELECT {_KEPT}, current, revision - revision %% {rollouts.REVISIONS_PER_ATTEMPT} + seen
FROM (SELECT {_KEPT}, revision FROM rollout_rows FINAL WHERE request_id IN (%(ids)s)) AS held
GLOBAL JOIN (
    SELECT request_id, request_time, mapSort(mapFromArrays(groupArray(toString(name)), groupArray(latest))) AS current,
           sum(of_name) AS seen
    FROM (
        SELECT request_id, request_time, name, argMax(given, (scope, first_at, call_id, given)) AS latest,
               sum(tries) AS of_name
        FROM (
            SELECT request_id, request_time, name, scope, call_id, min(given_at) AS first_at,
                   argMin(value, (given_at, value)) AS given, uniqExact(given_at, value) AS tries
            FROM score_log WHERE request_id IN (%(ids)s) AND matched
            GROUP BY request_id, request_time, name, scope, call_id, if(call_id = '', {nanoseconds("given_at")}, 0)
        ) GROUP BY request_id, request_time, name
    ) GROUP BY request_id, request_time
) AS merged USING (request_id, request_time)
SETTINGS query_plan_join_swap_table = false
"""


@dataclass(eq=False)
class _Call:
    entries: Sequence[Entry]
    done: "asyncio.Future[set[str]]"


@dataclass
class _Stored:
    """What the store has for the requests and sessions of some entries. Times are in nanoseconds."""

    request_times: dict[str, int] = field(default_factory=dict)  # of those with a record
    # By request id and "", or else by "" and session id.
    names: dict[tuple[str, str], set[str]] = field(default_factory=lambda: defaultdict(set))
    latest: int = 0  # the time of the last call of WriteScores


class ScoreWriter:
    """The calls that arrive during one commit are stored together by the next."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue: list[_Call] = []
        self._queued_values = 0
        self._work = asyncio.Event()
        self._stopped = False

    async def check_names(self, entries: Sequence[Entry]) -> None:
        """Raises if sessions' scores have too many names. Call it before storing anything else of their Write."""
        counted = [entry for entry in entries if entry.name != REWARD]
        if refusal := _take_names(counted, await self._look_up(_claims(counted))):
            raise refusal

    async def write(self, entries: Sequence[Entry]) -> set[str]:
        """Returns once the scores are on disk and in their rows, with the request ids that had no record."""
        if self._stopped:
            raise _not_committing()
        if self._queued_values + len(entries) > MAX_QUEUED_VALUES:
            message = f"the scores that wait for their commit have reached {MAX_QUEUED_VALUES} values"
            raise error("OVERLOADED", message, retry_after=1.0)
        self._queued_values += len(entries)
        self._queue.append(call := _Call(entries, asyncio.get_running_loop().create_future()))
        self._work.set()
        return await call.done

    async def run(self) -> None:
        """Commits the queued scores. Once it ends, waiting and later calls fail with STOPPING."""
        group: list[_Call] = []
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                group, self._queue = self._queue, []
                try:
                    await self._commit(group)
                except Exception as failure:
                    _fail(group, failure)
                self._queued_values -= sum(len(call.entries) for call in group)
        finally:
            self._stopped = True
            _fail([*group, *self._queue], _not_committing())

    async def _commit(self, group: Sequence[_Call]) -> None:
        store = self._store
        claims = _claims(entry for call in group for entry in call.entries)
        known, stored = await names.look_up(store, claims, uses=False), await self._look_up(claims)
        rows, refusals = await asyncio.to_thread(_encode, group, known, stored)
        await store.insert(scores.TABLE, scores.COLUMNS, rows)

        turns: set[str] = set()
        for page in id_lists({claim.session_id for claim in claims if not claim.request_id}):
            turns |= await _ids(store, f"SELECT DISTINCT request_id FROM rollout_rows WHERE session_id IN ({page})")
        # A deletion may be under way, and would not hide a row that is written again behind it.
        named = {claim.request_id for claim in claims} - {""} - known.deleted.keys()
        await _run(store, _MATCH, turns | (named - stored.request_times.keys()))
        await _run(store, _PUBLISH, turns | named)

        # A deletion that ran meanwhile may have missed what was written here.
        later = await names.look_up(store, claims | {Claim(turn, 0) for turn in turns}, uses=False)
        if deleted := later.deleted.keys() - (known.deleted.keys() - turns):
            await deletion.erase(store, deleted)
        for session_id, moment in later.deleted_sessions.items() - known.deleted_sessions.items():
            await deletion.erase_session_scores(store, session_id, moment)
        for call, refusal in zip(group, refusals, strict=True):
            if refusal:
                _fail([call], refusal)
            elif not call.done.done():
                call.done.set_result({entry.request_id for entry in call.entries} - stored.request_times.keys())

    async def _look_up(self, claims: Set[Claim]) -> _Stored:
        stored, store = _Stored(), self._store
        for page in id_lists({claim.request_id for claim in claims} - {""}):
            query = f"SELECT request_id, {nanoseconds('request_time')} FROM rollout_rows WHERE request_id IN ({page})"
            stored.request_times.update((request_id, moment) for request_id, moment in await store.score_query(query))
            query = f"""
            SELECT request_id, groupUniqArray(name), maxIf({nanoseconds("given_at")}, scope = {Scope.REQUEST})
            FROM score_log WHERE request_id IN ({page}) GROUP BY request_id
            """
            for request_id, taken, moment in await store.score_query(query):
                stored.names[request_id, ""].update(taken)
                stored.latest = max(stored.latest, moment)
        for page in id_lists({claim.session_id for claim in claims if not claim.request_id}):
            query = f"SELECT DISTINCT session_id, name FROM score_log WHERE request_id = '' AND session_id IN ({page})"
            for session_id, name in await store.score_query(query):
                stored.names["", session_id].add(name)
        return stored


async def apply_early_scores(store: Store, sessions: Mapping[str, str]) -> None:
    """Gives new rows of `rollout_rows` the scores that came first. `sessions` has each request's session id, or ""."""
    scored: set[str] = set()
    texts = ((request_id, literal(request_id), literal(session_id)) for request_id, session_id in sessions.items())
    for page in pages(texts, lambda each: len(each[1]) + len(each[2])):
        condition = f"request_id IN ({', '.join(id_text for _, id_text, _ in page)})"
        query = f"SELECT DISTINCT request_id, '' FROM score_log WHERE {condition}"
        if in_play := {session_text for _, _, session_text in page} - {"''"}:
            condition = f"scope = {Scope.SESSION} AND session_id IN ({', '.join(in_play)})"
            query += f" UNION ALL SELECT DISTINCT '', session_id FROM score_log WHERE {condition}"
        found = {tuple(row) for row in await store.look(query)}
        scored.update(each for each, _, _ in page if (each, "") in found or ("", sessions[each]) in found)
    await _run(store, _MATCH, scored)
    await _run(store, _PUBLISH, scored)


def _claims(entries: Iterable[Entry]) -> set[Claim]:
    return {Claim(*key) for key in {(entry.request_id, 0, entry.session_id) for entry in entries}}


async def _ids(store: Store, query: str) -> set[str]:
    return {request_id for (request_id,) in await store.score_query(query)}


async def _run(store: Store, statement: str, request_ids: Set[str]) -> None:
    for page in id_lists(sorted(request_ids)):
        await store.insert_selected(statement % {"ids": page})


def _encode(
    group: Sequence[_Call], known: KnownNames, stored: _Stored
) -> tuple[list[bytes], list[RolltapError | None]]:
    """Returns the rows to insert, and for each call its refusal, if any."""
    rows, refusals = [], []
    # Another replica's clock may be ahead of this one's, and the later call must still win.
    for now, call in enumerate(group, max(time.time_ns(), stored.latest + 1)):
        live = [entry for entry in call.entries if not _is_deleted(entry, known)]
        # Sessions' scores have passed `check_names`, and the rest of their Write is stored by now.
        refusals.append(refusal := _take_names([entry for entry in live if not entry.session_id], stored))
        if not refusal:
            rows.append(b"".join(scores.encode(each, now, stored.request_times.get(each.request_id)) for each in live))
    return rows, refusals


def _is_deleted(entry: Entry, known: KnownNames) -> bool:
    return entry.request_id in known.deleted or (entry.given_at or 0) <= known.deleted_sessions.get(
        entry.session_id, -1
    )


def _take_names(entries: Sequence[Entry], stored: _Stored) -> RolltapError | None:
    """Adds the entries' names to `stored`, unless a request or session would then have too many."""
    wanted: dict[tuple[str, str], set[str]] = defaultdict(set)
    for entry in entries:
        wanted[entry.request_id, "" if entry.request_id else entry.session_id].add(entry.name)
    for (request_id, session_id), new in wanted.items():
        taken = stored.names.get((request_id, session_id), set())
        if new - taken - {REWARD} and (count := len((new | taken) - {REWARD})) > MAX_NAMES_PER_REQUEST:
            owner = f"request {request_id!r}" if request_id else f"session {session_id!r}"
            problem = f"{owner} would have {count} scores beside {REWARD}; the most is {MAX_NAMES_PER_REQUEST}"
            return invalid("session_scores" if entries[0].session_id else "scores", problem)
    for key, new in wanted.items():
        stored.names[key] |= new
    return None


def _fail(calls: Sequence[_Call], failure: Exception) -> None:
    for call in calls:
        if not call.done.done():
            call.done.set_exception(failure)


def _not_committing() -> RolltapError:
    return error("STOPPING", "the telemetry service has stopped committing; write again", retry_after=1.0)
