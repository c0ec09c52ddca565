"""What both stores promise."""

import asyncio
import os
import time

import pytest

from rolltap.client import RolltapError
from rolltap.router.store import open_store, part_files
from tests.support.services import eventually, run

LARGE = os.urandom(part_files.INLINE_BYTES + 1)


async def refusal(call):
    with pytest.raises(RolltapError) as caught:
        await call
    return caught.value


async def test_the_first_header_stays_and_the_log_only_grows(store, other):
    assert await store.read("s", 0) is None
    assert not await store.append("s", b"", 0, b"early", {})
    assert await store.create("s", b"\0\xff") == await other.create("s", b"second") == b"\0\xff"
    assert not await store.append("s", b"\0\xff", 1, b"gap", {})
    assert await store.append("s", b"\0\xff", 0, b"", {})
    assert not await store.append("s", b"\0\xff", 0, b"", {})
    assert await other.append("s", b"\0\xff", 1, b"\r\n\0", {})
    logs = [await store.read("s", start) for start in (0, 1, 2, 9)]
    assert logs == [(b"\0\xff", entries) for entries in ([b"", b"\r\n\0"], [b"\r\n\0"], [], [])]


async def test_racing_writers_each_land_once(store, other, files):
    await store.create("s", b"")

    async def write(through, name):
        own = {name: name.encode(), f"{name}-large": name.encode() + LARGE}
        while not await through.append(
            "s", b"", index := len((await through.read("s", 0)).entries), name.encode(), own
        ):
            pass
        return index

    names = [f"w{number}" for number in range(12)]
    indexes = await asyncio.gather(*map(write, [store, other] * 6, names))
    assert (await store.read("s", 0)).entries == [name.encode() for _, name in sorted(zip(indexes, names, strict=True))]
    assert len(files()) == len(names)
    for name in names:
        assert await other.part("s", name) + LARGE == await store.part("s", f"{name}-large") == name.encode() + LARGE


async def test_parts_of_any_size_outlive_the_router(tmp_path, url, files):
    sent = {"empty": b"", "like-a-file": b"@x", "limit": LARGE[:-1], "large": LARGE}
    async with open_store(tmp_path, url, 600) as store:
        await store.create("s", b"h")
        await store.append("s", b"h", 0, b"e", sent)
    async with open_store(tmp_path, url, 600) as store:
        assert {name: await store.part("s", name) for name in sent} == sent
    assert [file.read_bytes() for file in files()] == [LARGE]


async def test_a_refused_append_changes_no_part(store):
    await store.create("s", b"")
    await store.append("s", b"", 0, b"", {"small": b"1", "large": LARGE})
    assert not await store.append("s", b"", 0, b"", {"small": b"2", "large": LARGE[::-1], "new": b"3"})
    assert (await store.part("s", "small"), await store.part("s", "large")) == (b"1", LARGE)
    assert (await refusal(store.part("s", "new"))).reason == "CORRUPT_ROWS"


@pytest.mark.parametrize("damaged", [None, LARGE[:-1], LARGE[::-1]], ids=["missing", "cut", "changed"])
async def test_a_damaged_file_is_named(store, files, damaged):
    await store.create("s", b"")
    await store.append("s", b"", 0, b"", {"rows-1": LARGE})
    files()[0].unlink() if damaged is None else files()[0].write_bytes(damaged)
    failure = await refusal(store.part("s", "rows-1"))
    assert failure.reason == "CORRUPT_ROWS" and "rows-1" in str(failure)


async def test_an_entry_is_not_stored_without_its_file(store, tmp_path):
    await store.create("s", b"")
    next(tmp_path.glob("sessions/parts-*")).rmdir()
    assert (await refusal(store.append("s", b"", 0, b"", {"p": LARGE}))).reason == "STORE_UNAVAILABLE"
    assert (await store.read("s", 0)).entries == []


async def test_delete_takes_everything_and_remembers_its_key(store, other, tmp_path):
    await store.create("s", b"old")
    await store.append("s", b"old", 0, b"", {"small": b"1", "large": LARGE})
    assert [await other.delete("s", key) for key in ("k", "k", "another", "")] == [True, True, False, False]
    assert not await store.delete("t", "k")
    assert await store.read("s", 0) is None and await store.headers("", 9) == []
    assert (await refusal(store.part("s", "large"))).reason == "NOT_FOUND"
    assert not list(tmp_path.glob("sessions/parts-*/*"))
    await store.create("s", b"new")
    assert not await store.append("s", b"old", 0, b"a late turn of the deleted session", {})
    assert await store.read("s", 0) == (b"new", [])
    assert (await refusal(store.part("s", "small"))).reason == "CORRUPT_ROWS"
    assert [await store.delete("s", ""), await store.delete("s", "")] == [True, False]


async def test_pages_and_expiry_pass_over_many_expired_sessions(tmp_path, url, store, monkeypatch):
    monkeypatch.setattr("rolltap.router.store.valkey_sessions._PAGE", 7)
    monkeypatch.setattr("rolltap.router.store.durable._EXPIRY_BATCH", 7)
    ids = sorted(f"{letter}-{number}" for letter in "aB7" for number in range(20))
    alive = ids[:3] + ids[40::3]
    async with open_store(tmp_path, url, 1e-6) as brief:
        for each in reversed(ids):
            await (store if each in alive else brief).create(each, each.encode())
    pages = [await store.headers(after, 4) for after in ("", alive[3], alive[7])]
    assert pages == [[(each, each.encode()) for each in alive[start : start + 4]] for start in (0, 4, 8)]
    await store.expire()
    assert await store._database.expired(100) == []
    assert len(await store.headers("", 100)) == len(alive)


async def test_an_expired_session_is_gone_before_any_sweep(tmp_path, url, store):
    async with open_store(tmp_path, url, 0.5) as brief:
        await brief.create("s", b"old")
        assert await brief.append("s", b"old", 0, b"e", {"p": LARGE})
    while await store.headers("", 1):  # which must not count as use
        await asyncio.sleep(0.02)
    assert await store.read("s", 0) is None
    assert not await store.append("s", b"old", 1, b"", {})
    assert (await refusal(store.part("s", "p"))).reason == "NOT_FOUND"
    assert not await store.delete("s", "")
    assert await store.create("s", b"new") == b"new"
    assert await store.read("s", 0) == (b"new", [])


def test_use_keeps_a_session_and_idle_ones_lose_their_files(replica, store, files):
    brief = replica(ttl=0.7)
    for name in ("read", "appended", "idle"):
        run(brief.create(name, b""))
    assert run(store.read("read", 0)) and run(store.append("appended", b"", 0, b"", {}))
    assert run(brief.append("idle", b"", 0, b"", {"p": LARGE}))
    eventually(lambda: not files())
    assert [name for name, _ in run(store.headers("", 9))] == ["appended", "read"]


async def test_most_reads_write_nothing(store, tmp_path, url, valkey_folder):
    await store.create("s", b"")
    logs = [*tmp_path.glob("sessions/*-wal"), *(valkey_folder.rglob("*.aof") if url else ())]
    before = [log.stat().st_size for log in logs]
    for _ in range(20):
        await store.read("s", 0)
    assert logs and [log.stat().st_size for log in logs] == before


async def test_the_sweep_takes_only_old_files_that_no_entry_has(store, other, files, monkeypatch):
    await store.create("s", b"")
    with monkeypatch.context() as patch:
        patch.setattr(part_files, "_hour", lambda: int(time.time() // 3600) - 2)
        await store.append("s", b"", 0, b"", {"kept": LARGE})
        kept = files()
        await store.append("s", b"", 0, b"", {"kept": LARGE[::-1], "lost-a-race": LARGE})
        await store.append("gone", b"", 0, b"", {"p": LARGE})
    old = files()
    await store.append("s", b"", 5, b"", {"under-way": LARGE})
    young = set(files()) - set(old)
    await other.sweep()
    assert len(old) == 4 and len(young) == 1
    assert set(files()) == {*kept, *young}
