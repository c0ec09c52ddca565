"""Decides what a write may store, so that every acknowledged row can be read and no deleted request comes back.

A commit looks its requests up twice, with one query each time: before it inserts (`admit`), and afterwards (`confirm`)
to catch a deletion that came in between. Both lookups ask the store, so replicas of the service agree. Slow work, such
as erasing rows, is done outside the commit by the write that needs it (`settle`).
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from rolltap._wire.errors import RolltapError, invalid
from rolltap._wire.ids import check_origin
from rolltap.telemetry.clickhouse.statements import id_lists
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tables import requests
from rolltap.telemetry.tables.schema import NO_LAYER
from rolltap.telemetry.tracking import names, sharing
from rolltap.telemetry.tracking.names import Claim, KnownNames
from rolltap.telemetry.write import deletion
from rolltap.v1.telemetry_pb2 import Origin, RequestRecord, Segment, WriteRequest

# A request time that is further than this ahead of the service's clock does not count as "after a deletion".
_MAX_AHEAD_NANOSECONDS = 60 * 10**9

# By request id, a stored record's header, token ids and details.
_Finished: TypeAlias = Mapping[str, tuple[RequestRecord, list[int], bytes]]


@dataclass(eq=False)
class PendingWrite:
    """One call of Write, and what has been decided about it."""

    request: WriteRequest
    claims: dict[Claim, str]  # each with the field path of the first item that makes the claim, for errors
    # The records of `deleted` requests are not stored. `discarded` is the subset whose rows are not stored either,
    # because no other request may share them.
    deleted: set[str] = field(default_factory=set)
    discarded: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, request: WriteRequest) -> "PendingWrite":
        claims: dict[Claim, str] = {}
        times: dict[str, int] = {}
        for claim, path in _claims(request):
            moment = claim.request_time
            if claim.call_time is None and times.setdefault(claim.request_id, moment) != moment:
                raise invalid(f"{path}.request_time", f"differs from another of request {claim.request_id!r}")
            claims.setdefault(claim, path)
        return cls(request, claims)

    @property
    def is_routed(self) -> bool:
        """Whether all of it comes from a router's calls."""
        return bool(self.claims) and all(claim.call_time is not None for claim in self.claims)

    @property
    def live_claims(self) -> list[Claim]:
        return [claim for claim in self.claims if claim.request_id not in self.deleted]


class Admission:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._admitting = asyncio.Lock()  # without it, two commits could each bind one id to a different request
        self._settling = asyncio.Lock()  # without it, every write of a repeated call would erase the same rows
        self._waiting: set[PendingWrite] = set()  # the writes that wait for `_settling`

    async def admit(self, group: Sequence[PendingWrite]) -> list[bool | RolltapError]:
        """Returns for each write True if it may be inserted now, False if it must `settle` first, or its refusal."""
        async with self._admitting:
            known = await names.look_up(self._store, {claim for each in group for claim in each.live_claims})
            finished = await self._records(known)
            verdicts: list[bool | RolltapError] = []
            rows: dict[bytes, None] = {}
            for pending in group:
                verdicts.append(_is_settled(pending, known) and (_misfit(pending, known, finished) or True))
                if verdicts[-1] is True:
                    rows |= dict.fromkeys(_register(claim, known) for claim in pending.live_claims)
            await self._store.insert(names.TABLE, names.COLUMNS, list(rows))
            return verdicts

    async def confirm(self, group: Sequence[PendingWrite]) -> list[bool]:
        """Returns for each inserted write True if it may be acknowledged, or False if it must `settle` first."""
        claims = {claim for each in group for claim in each.live_claims}
        known = await names.look_up(self._store, claims, uses=False)
        return [_is_settled(pending, known) and pending.deleted == pending.discarded for pending in group]

    async def settle(self, pending: PendingWrite, *, inserted: bool) -> None:
        """Carries out the deletions that a write implies, and notes what it must leave out. Raises to refuse it."""
        async with self._turn_to_settle(pending):
            store, claims = self._store, pending.live_claims
            known = await names.look_up(store, claims)
            doomed = [claim for claim in claims if _is_deleted(claim, known)]
            doomed_ids = {claim.request_id for claim in doomed}
            erased = (doomed_ids | pending.deleted) if inserted else doomed_ids - known.deleted.keys()
            if calls := _repeated_calls(claims, known):
                erased |= await names.of_other_tries(store, await self._repeated_by_waiting() | calls)
            if erased:
                await deletion.delete(store, erased)
            if inserted:
                return
            # Requests that share a deleted request's rows need to know where its attempts end.
            moved = (record for record in pending.request.records if record.attempt_ends)
            ends = {record.request_id: record.attempt_ends for record in moved if record.request_id in doomed_ids}
            await deletion.note(store, ends.keys(), ends)
            # An earlier try of this write may have inserted after the deletion, and failed before it could settle.
            await deletion.erase(store, doomed_ids - erased)
            if chosen := next((claim for claim in doomed if claim.call_time is None), None):
                problem = "was deleted; to use its id again, give a request_time after the deletion"
                raise _refusal(pending, chosen, problem)
            pending.deleted |= doomed_ids
            pending.discarded |= doomed_ids - await sharing.with_followers(store, doomed_ids)
            await self._free_ids(pending, known)

    async def _repeated_by_waiting(self) -> dict[str, tuple[int, bool]]:
        """A deletion takes as long for one try as for many, so it also covers the writes that wait for their turn.

        Those writes then have nothing to delete, and must not be held up by covering later arrivals in turn.
        """
        claims = [claim for each in self._waiting for claim in each.live_claims if claim.call_id]
        return _repeated_calls(claims, await names.look_up(self._store, claims, uses=False))

    @asynccontextmanager
    async def _turn_to_settle(self, pending: PendingWrite) -> AsyncIterator[None]:
        self._waiting.add(pending)
        try:
            async with self._settling:
                self._waiting.remove(pending)
                yield
        finally:
            self._waiting.discard(pending)

    async def _free_ids(self, pending: PendingWrite, known: KnownNames) -> None:
        reused = {claim.request_id: claim for claim in pending.live_claims if claim.request_id in known.deleted}
        if reused:
            if shared := await deletion.erase(self._store, reused.keys()):
                problem = "was deleted, but other requests still share its rows; choose another id"
                raise _refusal(pending, reused[min(shared)], problem)
            await deletion.forget(self._store, reused.keys())

    async def _records(self, known: KnownNames) -> _Finished:
        found = {}
        for page in id_lists(known.recorded):
            query = f"SELECT request_id, header, token_ids, details FROM requests FINAL WHERE request_id IN ({page})"
            for request_id, header, token_ids, details in await self._store.look(query, raw=["header", "details"]):
                found[request_id] = RequestRecord.FromString(header), list(token_ids), details
        return found


def _claims(request: WriteRequest) -> Iterator[tuple[Claim, str]]:
    def claim(item: Segment | RequestRecord, path: str, session_id: str = "") -> tuple[Claim, str]:
        bare = Claim(item.request_id, item.request_time.ToNanoseconds(), session_id)
        return _from(bare, item.origin, f"{path}.origin") if item.HasField("origin") else bare, path

    for index, batch in enumerate(request.batches):
        for number, segment in enumerate(batch.segments):
            if segment.start < segment.end:
                yield claim(segment, f"batches[{index}].segments[{number}]")
    for index, drop in enumerate(request.drops):
        yield claim(drop, f"drops[{index}]")
    for index, record in enumerate(request.records):
        yield claim(record, f"records[{index}]", record.session_id)
    for index, link in enumerate(request.links):
        if link.HasField("running"):
            bare = Claim(link.request_id, link.request_time.ToNanoseconds(), link.session_id)
            yield _from(bare, link.running, f"links[{index}].running"), f"links[{index}]"
    for index, origin in enumerate(request.stored_turns):
        turn = _from(Claim("", 0), origin, path := f"stored_turns[{index}]")
        yield turn._replace(request_time=turn.began), path


def _from(claim: Claim, origin: Origin, path: str) -> Claim:
    check_origin(origin, path)
    session_id = claim.session_id or origin.session_id
    return claim._replace(session_id=session_id, call_id=origin.call_id, call_time=origin.call_time.ToNanoseconds())


def _is_settled(pending: PendingWrite, known: KnownNames) -> bool:
    claims = pending.live_claims
    if any(claim.request_id in known.deleted or _is_deleted(claim, known) for claim in claims):
        return False
    return not _repeated_calls(claims, known)


def _is_deleted(claim: Claim, known: KnownNames) -> bool:
    """Whether the claim belongs to a deleted request, as opposed to a new request with the same id or session."""

    def is_after(moment: int) -> bool:
        return moment < claim.began <= time.time_ns() + _MAX_AHEAD_NANOSECONDS

    request_id = claim.request_id
    if not request_id:
        return False
    if claim.session_id in known.deleted_sessions and not is_after(known.deleted_sessions[claim.session_id]):
        return True
    if claim.call_time is not None:
        return request_id in known.deleted or _is_other_try(claim, known)
    if request_id in known.deleted and request_id in known.request_times:
        return claim.request_time <= known.request_times[request_id]
    return request_id in known.deleted and not is_after(known.deleted[request_id])


def _kept_try(claim: Claim, known: KnownNames) -> int | None:
    """The time of the try whose rollouts the claim's caller gets. None while a session has stored no try."""
    if not claim.call_id:
        return None
    if not claim.session_id:
        return max(claim.began, *known.tries[claim.call_id], 0)
    return max(known.stored_turns.get(claim.call_id, 0), 0 if claim.request_id else claim.began) or None


def _is_other_try(claim: Claim, known: KnownNames) -> bool:
    return _kept_try(claim, known) not in (None, claim.began)


def _repeated_calls(claims: Sequence[Claim], known: KnownNames) -> dict[str, tuple[int, bool]]:
    """For each call that has a try to delete: the try to keep, and whether the call is a session's turn."""
    return {
        claim.call_id: (kept, bool(claim.session_id))
        for claim in claims
        if (kept := _kept_try(claim, known)) is not None and known.tries[claim.call_id] - {kept}
    }


def _register(claim: Claim, known: KnownNames) -> bytes:
    """Returns the claim's rows for `request_names`, and updates `known` for the later writes of the same commit."""
    if claim.call_time is None:
        is_new = claim.request_id not in known.request_times
        known.request_times[claim.request_id] = claim.request_time
        if not is_new and not claim.session_id:
            return b""
    return names.encode(claim)


def _misfit(pending: PendingWrite, known: KnownNames, finished: _Finished) -> RolltapError | None:
    """The refusal for a write that no read could return, or None if it fits what is stored.

    Rows with an Origin may lie outside their record, because a worker can run past the end of its rollout.
    """
    for claim in pending.claims:
        if claim.call_time is None and known.request_times.get(claim.request_id) not in (None, claim.request_time):
            return _refusal(pending, claim, "is stored under another request_time; delete it, or choose another id")
    if not finished:
        return None
    latest = {request_id: header for request_id, (header, _, _) in finished.items()}
    for index, record in enumerate(pending.request.records):
        if (stored := finished.get(record.request_id)) and len(record.attempt_ends) >= len(stored[0].attempt_ends):
            if len(record.attempt_ends) == len(stored[0].attempt_ends) and not requests.extends(record, *stored):
                problem = "has another record; a new one may only add series, or attempt_ends"
                return invalid(f"records[{index}]", f"request {record.request_id!r} {problem}")
            latest[record.request_id] = record
    for index, batch in enumerate(pending.request.batches):
        for segment in batch.segments:
            if segment.start < segment.end and segment.request_id in latest and not segment.HasField("origin"):
                for number, tensor in enumerate(batch.tensors):
                    layer = tensor.layer if tensor.HasField("layer") else NO_LAYER
                    series = requests.series_of(latest[segment.request_id], tensor.hook, layer)
                    if series is None or segment.end <= series.start or series.end <= segment.start:
                        problem = "has ended, and its record lacks these rows; send them with a record that lists them"
                        return invalid(
                            f"batches[{index}].tensors[{number}]", f"request {segment.request_id!r} {problem}"
                        )
    return None


def _refusal(pending: PendingWrite, claim: Claim, problem: str) -> RolltapError:
    return invalid(f"{pending.claims[claim]}.request_id", f"request {claim.request_id!r} {problem}")
