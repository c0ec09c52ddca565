"""What a sender does when the service cannot keep up: block, or drop and say so."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rolltap._wire.errors import error
from rolltap._wire.rows import Rows
from rolltap._wire.sender import Sender
from rolltap.client import DeadlineError, InvalidRequestError, NotFoundError
from rolltap.telemetry.write.commits import Committer
from tests.support.services import eventually
from tests.telemetry.messages import HOOK, TIME, assert_same_bits, record, values

ARRAY = values(100, 1024)
ROW_BYTES = ARRAY[0].nbytes


def rows(request_id, start, end):
    return Rows("m", request_id, 0, TIME, start, {(HOOK, 0): [ARRAY[start:end]]})


@pytest.fixture
def gate(monkeypatch):
    """Keeps the service's `calls` waiting while `opened` is clear."""
    gate, commit = SimpleNamespace(opened=threading.Event(), calls=[]), Committer.commit

    async def held(self, write):
        gate.calls.append(write.request)
        while not gate.opened.is_set():
            await asyncio.sleep(0.01)
        await commit(self, write)

    monkeypatch.setattr(Committer, "commit", held)
    yield gate
    gate.opened.set()


@pytest.fixture
def stalled(address, gate, name, monkeypatch):
    """Makes a sender whose queue is full with rows [0, 10), and which has no call left to send what comes next."""
    senders, calls = [], 6
    monkeypatch.setattr("rolltap._wire.sender.CALLS_IN_FLIGHT", calls)

    def make(**options):
        senders.append(sender := Sender(address, 10 * ROW_BYTES, **options))
        for at in range(calls):
            sender.send_rows(rows(name, at, at + 1))
            eventually(lambda at=at: len(gate.calls) > at)
        sender.send_rows(rows(name, calls, 10))
        return sender

    yield make
    gate.opened.set()
    for sender in senders:
        sender.close(60)


def test_by_default_a_full_queue_holds_callers_back_and_drops_nothing(stalled, gate, store, name):
    sender = stalled()
    assert sender.full
    assert sender.unacknowledged_bytes >= 10 * ROW_BYTES
    with pytest.raises(DeadlineError):
        sender.wait_for_room(0)
    sender.send_rows(rows(name, 10, 20))
    gate.opened.set()
    sender.wait_for_room()
    assert not sender.full
    sender.flush(60)
    assert (sender.unacknowledged_bytes, sender.dropped_ranges, sender.dropped_bytes) == (0, 0, 0)
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=20), ARRAY[:20])


def test_a_wait_names_the_outage_and_ends_with_the_sender(caplog):
    with socket.socket() as deaf, ThreadPoolExecutor(1) as pool:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        sender = Sender(address, 1)
        try:
            sender.send_rows(rows("r", 0, 1))
            waiter = pool.submit(sender.wait_for_room)
            eventually(lambda: "resending" in caplog.text)
            with pytest.raises(DeadlineError, match=f"{address} has not acknowledged.*UNAVAILABLE"):
                sender.wait_for_room(0.1)
        finally:
            sender.close(0)
        with pytest.raises(RuntimeError, match="closed"):
            waiter.result()


def test_drops_are_counted_and_adjacent_ones_share_a_note(stalled, gate, name, caplog):
    sender, other = stalled(when_full="drop"), f"{name}b"
    for at in range(10, 20):
        sender.send_rows(rows(name, at, at + 1))
        sender.send_rows(rows(other, at, at + 1))
    sender.send_rows(replace(rows(name, 30, 35), since=-5.0))
    sender.send_rows(replace(rows(name, 35, 36), attempt=1))
    sender.send_rows(rows(name, 40, 40))
    assert (sender.dropped_ranges, sender.dropped_bytes) == (22, 26 * ROW_BYTES)
    assert not sender.full
    assert sender.oldest_unacknowledged == -5.0  # until its note is stored, a range is not accounted for
    assert caplog.text.count("dropping rows") == 1
    gate.opened.set()
    sender.flush(60)
    notes = [(note.request_id, note.attempt, note.start, note.end) for call in gate.calls for note in call.drops]
    assert notes == [(name, 0, 10, 20), (other, 0, 10, 20), (name, 0, 30, 35), (name, 1, 35, 36)]


def test_dropped_ranges_are_stored_and_the_rest_can_be_read(stalled, gate, store, name, caplog):
    sender = stalled(when_full="drop")
    sender.send_rows(rows(name, 10, 20))
    gate.opened.set()
    sender.flush(60)

    gate.opened.clear()
    sender.send_rows(rows(name, 20, 40))
    sender.send_rows(rows(name, 40, 45))
    eventually(lambda: any(note.start == 40 for call in gate.calls for note in call.drops))
    sender.send_rows(rows(name, 45, 50))  # too late to join that note
    sender.send_record(record(name, 50))
    gate.opened.set()
    sender.flush(60)

    assert caplog.text.count("dropping rows") == 2
    assert [at for dropped in store.request(name).dropped for at in dropped] == [*range(10, 20), *range(40, 50)]
    with pytest.raises(NotFoundError, match="dropped") as failure:
        store.read(name, HOOK, 0)
    assert (failure.value.metadata["start"], failure.value.metadata["end"]) == ("10", "20")
    for start, end in (0, 10), (20, 40):
        assert_same_bits(store.read(name, HOOK, 0, start=start, end=end), ARRAY[start:end])


@pytest.mark.parametrize("filler", ["notes", "records"])
def test_notes_and_records_fill_their_reserve_and_are_kept(stalled, gate, filler, name):
    sender, count = stalled(when_full="drop", reserve_bytes=2000), 0
    while not sender.full:
        count += 1
        if filler == "notes":
            sender.send_rows(rows(f"{name}{count}", 0, 1))
        else:
            sender.send_record(record(f"{name}{count}", 1))
    assert 1 < count < 10
    sender.send_rows(rows(name, 10, 11))
    sender.send_record(record(name, 11))
    gate.opened.set()
    sender.flush(60)
    assert not sender.full
    assert sum(len(call.drops) + len(call.records) for call in gate.calls) == count + 2


@pytest.mark.parametrize("option", [{"when_full": "skip"}, {"max_bytes": 0}, {"reserve_bytes": -1}])
def test_a_bad_option_is_refused(address, option):
    with pytest.raises(InvalidRequestError, match=next(iter(option))):
        Sender(address, **option)


def test_after_refusals_a_sender_resends_half_as_many_calls_at_once(address, gate, store, name, monkeypatch):
    monkeypatch.setattr("rolltap._wire.sender.CALLS_IN_FLIGHT", 12)
    monkeypatch.setattr("rolltap._wire.sender.CALL_BYTES", ROW_BYTES)
    refused, held = [], Committer.commit

    async def refusing(self, write):
        if len(refused) == 12:
            return await held(self, write)
        refused.append(write)
        while len(refused) < 12:
            await asyncio.sleep(0.01)
        raise error("OVERLOADED", "full", retry_after=1.0)

    monkeypatch.setattr(Committer, "commit", refusing)
    with closing(Sender(address)) as sender:
        try:
            sender.send_rows(rows(name, 0, 12))
            eventually(lambda: len(gate.calls) >= 4)
            time.sleep(0.1)
            assert len(gate.calls) <= 6
        finally:
            gate.opened.set()
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=12), ARRAY[:12])


@pytest.mark.parametrize(("reason", "window"), [("OVERLOADED", 7), ("STOPPING", 12)])
def test_the_window_regrows_quickly_unless_the_service_was_full(address, gate, name, monkeypatch, reason, window):
    monkeypatch.setattr("rolltap._wire.sender.CALLS_IN_FLIGHT", 12)
    monkeypatch.setattr("rolltap._wire.sender.CALL_BYTES", ROW_BYTES)
    seen, held = [], Committer.commit

    async def refuse_12_and_acknowledge_6(self, write):
        seen.append(write)
        if len(seen) <= 12:
            while len(seen) < 12:
                await asyncio.sleep(0.01)
            raise error(reason, "not now", retry_after=1.0)
        if len(seen) > 18:
            await held(self, write)

    monkeypatch.setattr(Committer, "commit", refuse_12_and_acknowledge_6)
    with closing(Sender(address)) as sender:
        try:
            for each in "ab":
                sender.send_rows(rows(name + each, 0, 12))
            eventually(lambda: len(gate.calls) >= window)
            time.sleep(0.1)
            assert len(gate.calls) == window
        finally:
            gate.opened.set()
