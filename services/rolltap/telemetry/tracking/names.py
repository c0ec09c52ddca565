"""The table `request_names`, and the lookup that a write makes before it is stored.

The table finds a request by its id, session or call, even if the request has no record yet. A try is one of the
attempts that a client makes at a call with one idempotency key. See Origin in telemetry.proto.
"""

import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from rolltap.telemetry.clickhouse.statements import id_lists, literal, nanoseconds, pages
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tables import rowbinary

TABLE = "request_names"
COLUMNS = ("kind", "name", "request_id", "request_time", "call_time")


class Kind(StrEnum):
    """What kind of name a row holds."""

    REQUEST = "request"  # an id that a producer chose, which is bound to `request_time`
    SESSION = "session"  # the request's session
    CALL = "call"  # the request's call; `call_time` says which try of that call
    # Rows of the next two kinds have no request id.
    STORED_TURN = "stored turn"  # a call whose session has stored the try at `call_time`
    DELETED_SESSION = "deleted session"  # a session that was deleted at `call_time`


class Claim(NamedTuple):
    """A request that a write has rows, a record, a drop or a link for. Times are in nanoseconds."""

    request_id: str  # empty for an item of WriteRequest.stored_turns
    request_time: int
    session_id: str = ""
    call_id: str = ""
    call_time: int | None = None  # None without an Origin

    @property
    def began(self) -> int:
        return self.request_time if self.call_time is None else self.call_time


@dataclass
class KnownNames:
    """What the store knows about the ids, sessions and calls of some claims. Times are in nanoseconds."""

    request_times: dict[str, int] = field(default_factory=dict)
    recorded: set[str] = field(default_factory=set)
    deleted: dict[str, int] = field(default_factory=dict)  # the time of the deletion, by request id
    deleted_sessions: dict[str, int] = field(default_factory=dict)
    # The times of each call's tries, by call id.
    tries: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    stored_turns: dict[str, int] = field(default_factory=dict)  # the time of the stored try, by call id


def encode(claim: Claim) -> bytes:
    """The claim's rows as RowBinary."""
    names = {
        Kind.REQUEST: claim.request_id if claim.call_time is None else "",
        Kind.SESSION: claim.session_id if claim.request_id else "",
        Kind.CALL if claim.request_id else Kind.STORED_TURN: claim.call_id,
    }
    return b"".join(_row(kind, name, claim) for kind, name in names.items() if name)


async def note_deleted_session(store: Store, session_id: str) -> int:
    """Returns the time of the note."""
    now = time.time_ns()
    await store.insert(TABLE, COLUMNS, [_row(Kind.DELETED_SESSION, session_id, Claim("", now))])
    return now


async def look_up(store: Store, claims: Iterable[Claim], *, uses: bool = True) -> KnownNames:
    """Looks the claims up, with one query for several hundred of them.

    With `uses=False` it is quicker, but leaves `request_times` and `recorded` incomplete.
    """
    known = KnownNames()
    texts = ((claim, literal(claim.request_id), literal(claim.session_id), literal(claim.call_id)) for claim in claims)
    for page in pages(texts, lambda each: 3 * len(each[1]) + len(each[2]) + len(each[3])):
        chosen = {id_text for claim, id_text, _, _ in page if uses and claim.call_time is None}
        ids = {id_text for _, id_text, _, _ in page}
        names = chosen | {name for _, _, session, call in page for name in (session, call)}
        query = _query(ids, names - {"''"}, chosen)
        for kind, name, moment in await store.look(query):
            _add(known, kind, name, moment)
    return known


async def of_other_tries(store: Store, calls: Mapping[str, tuple[int, bool]]) -> set[str]:
    """The request ids of these calls' earlier tries.

    Each call id maps to the time of the try to keep, and to whether the tries after that one count too.
    """
    found = set()
    for page in id_lists(calls):
        columns = f"name, request_id, {nanoseconds('call_time')}"
        query = f"SELECT {columns} FROM {TABLE} WHERE kind = '{Kind.CALL}' AND name IN ({page})"
        for call_id, request_id, moment in await store.select(query):
            kept, later_too = calls[call_id]
            if moment < kept or (later_too and moment > kept):
                found.add(request_id)
    return found


async def of_session(store: Store, session_id: str) -> set[str]:
    query = f"SELECT request_id FROM {TABLE} WHERE kind = '{Kind.SESSION}' AND name = {literal(session_id)}"
    return {request_id for (request_id,) in await store.select(query)}


def _row(kind: Kind, name: str, claim: Claim) -> bytes:
    texts = map(rowbinary.string, (kind, name, claim.request_id))
    return b"".join([*texts, struct.pack("<qq", claim.request_time, claim.began)])


def _query(ids: Set[str], names: Set[str], maybe_recorded: Set[str]) -> str:
    kinds = ", ".join(f"'{kind}'" for kind in Kind if kind != Kind.SESSION)
    parts = {
        f"SELECT 'deleted', request_id, {nanoseconds('noted_at')} FROM deletions WHERE request_id": ids,
        f"SELECT DISTINCT toString(kind), name, {nanoseconds('call_time')} FROM {TABLE} "
        f"WHERE kind IN ({kinds}) AND name": names,
        f"SELECT 'record', request_id, {nanoseconds('request_time')} FROM requests WHERE request_id": maybe_recorded,
    }
    return " UNION ALL ".join(f"{select} IN ({', '.join(wanted)})" for select, wanted in parts.items() if wanted)


def _add(known: KnownNames, kind: str, name: str, moment: int) -> None:
    if kind == Kind.CALL:
        known.tries[name].add(moment)
        return
    if kind == "record":
        known.recorded.add(name)
    latest = {
        "record": known.request_times,
        Kind.REQUEST: known.request_times,
        "deleted": known.deleted,
        Kind.DELETED_SESSION: known.deleted_sessions,
        Kind.STORED_TURN: known.stored_turns,
    }[kind]
    latest[name] = max(moment, latest.get(name, 0))
