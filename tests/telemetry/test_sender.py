import asyncio
import threading
import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from rolltap._wire.rows import Rows, Shard
from rolltap._wire.sender import Sender
from rolltap.client import InvalidRequestError, NotFoundError, RolltapError
from rolltap.telemetry.tables import requests
from rolltap.telemetry.write.commits import Committer
from tests.support.services import eventually
from tests.telemetry.messages import HOOK, TIME, assert_same_bits, record, values


@pytest.fixture
def sender(address):
    sender = Sender(address)
    yield sender
    sender.close(0)


def rows(request_id, *pieces, start=0):
    return Rows("m", request_id, 0, TIME, start, {(HOOK, 0): pieces})


def test_pieces_and_large_rows_arrive(sender, store, name):
    large, ids = values(2500, 1024), np.arange(2500, dtype=np.int32)
    tensors = {(HOOK, 0): [large[2:900], large[900:]], ("ids", None): [ids[2:]]}
    sender.send_rows(Rows("m", name, 0, TIME, 2, tensors))
    sender.send_rows(rows(name, large[:1], large[1:2]))
    sender.send_rows(rows(name))
    sender.flush(60)
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=2500), large)
    sender.send_record(record(name, 2500, hook="ids", layers=[]))
    sender.close(60)
    assert_same_bits(store.read(name, "ids", start=2), ids[2:])
    with pytest.raises(RuntimeError, match="closed"):
        sender.send_record(record(name, 1))


def test_recomputed_rows_are_marked(sender, store, name):
    sender.send_rows(rows(name, values(2, 2)))
    sender.send_rows(replace(rows(name, values(3, 2), start=2), recomputed=True))
    sender.send_record(record(name, 5))
    assert store.recomputed(name, HOOK, 0, wait=60) == [range(2, 5)]


def test_an_item_is_unacknowledged_until_its_last_part_is(sender, store, name, monkeypatch):
    opened, commit = threading.Event(), Committer.commit

    async def hold_the_tail(self, write):
        if any(batch.segments[0].start for batch in write.request.batches):
            await asyncio.to_thread(opened.wait, 60)
        await commit(self, write)

    monkeypatch.setattr(Committer, "commit", hold_the_tail)
    assert sender.oldest_unacknowledged is None
    try:
        before = time.monotonic()
        sender.send_rows(rows(f"{name}a", values(1, 2), start=1))
        assert before <= sender.oldest_unacknowledged <= time.monotonic()
        sender.send_rows(replace(rows(name, values(2048, 1024)), since=-5.0))  # two calls
        sender.send_rows(replace(rows(name), since=-9.0))  # empty, so settled when its turn comes
        store.read(name, HOOK, 0, start=0, end=1024, wait=60)
        eventually(lambda: sender.oldest_unacknowledged == -5.0)
    finally:
        opened.set()
    sender.flush(60)
    assert sender.oldest_unacknowledged is None


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ({(HOOK, -1): [values(2, 2)]}, "no layer -1"),
        ({(HOOK, 0): [np.zeros((2, 2), bool)]}, "cannot hold bool"),
        ({(HOOK, 0): [values(1, 2), np.zeros((1, 2))]}, "float64"),
        ({(HOOK, 0): [values(2, 2)], (HOOK, 1): [values(3, 2)]}, "different lengths"),
        ({(HOOK, 0): [np.zeros((1, 17 << 20), np.float32)]}, "over 64 MiB"),
    ],
)
def test_a_refusal_is_loud_and_takes_nothing_with_it(sender, store, name, caplog, tensors, problem):
    array = values(40, 2)
    for at in range(40):
        sender.send_rows(rows(name, array[at : at + 1], start=at))
        if at == 30:
            sender.send_rows(Rows("m", "bad", 0, TIME, 0, tensors))
    with pytest.raises(InvalidRequestError, match=f"'bad' was refused.*{problem}"):
        sender.flush(60)
    assert caplog.text.count("was refused") == 1
    sender.flush(0)
    assert sender.oldest_unacknowledged is None
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=40), array)
    with pytest.raises(NotFoundError):
        store.read("bad", HOOK, 0, start=0, end=1)


def test_a_record_that_the_service_fails_on_holds_up_no_other(sender, store, name, monkeypatch):
    encode = requests.encode
    monkeypatch.setattr(requests, "encode", lambda one, path: encode(one if one.turn else None, path))
    for turn in (*range(1, 20), 0, *range(20, 40)):
        sender.send_record(record(f"{name}{turn}", 1, turn=turn))
    for turn in range(1, 40):
        assert store.request(f"{name}{turn}", wait=30).turn == turn
    monkeypatch.undo()
    sender.flush(60)
    assert store.request(f"{name}0").turn == 0


def test_shards_are_joined(sender, store, name):
    array = values(5, 6, 3)
    for rank in range(2):
        sender.send_rows(replace(rows(name, array[:, 3 * rank : 3 * rank + 3]), shard=Shard(rank, 2)))
    sender.flush(60)
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=5), array)


@pytest.mark.parametrize(("hook", "later"), [("attn_pattern", 0), ("attn_scores", -np.inf)])
def test_attention_that_widens_reads_as_a_square(sender, store, name, hook, later):
    square = np.where(np.tri(700, dtype=bool), values(4, 700, 700), np.float32(later))  # [heads, queries, keys]
    for bounds in (10, 690, 691, 692), (692, 693, 700):  # the first takes two calls
        pieces = [square[:, start:end, 10:end].swapaxes(0, 1) for start, end in pairwise(bounds)]
        sender.send_rows(Rows("m", name, 0, TIME, bounds[0], {(hook, 0): pieces}, key_start=10))
    sender.flush(60)
    assert_same_bits(store.read(name, hook, 0, start=10, end=700), square[:, 10:, 10:])


@pytest.mark.parametrize("wait", [Sender.flush, Sender.wait_for_room])
def test_a_dead_thread_fails_those_who_wait_for_it(address, name, monkeypatch, caplog, wait):
    reported = []
    monkeypatch.setattr(Sender, "_settle", lambda *_: 1 / 0)
    sender = Sender(address, max_bytes=1, on_failure=reported.append)
    sender.send_rows(rows(name, values(2, 2)))
    with pytest.raises(RolltapError, match="thread failed with ZeroDivisionError") as raised:
        wait(sender)
    with pytest.raises(RolltapError, match="thread failed"):
        assert not sender.full
    sender.close()
    assert raised.value.reason == "INTERNAL"
    assert [type(failure) for failure in reported] == [ZeroDivisionError]
    assert "in _send_until_closed" in caplog.text
