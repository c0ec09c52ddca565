"""Stores that cannot open, die, or lose a reply."""

import asyncio
import socket
import sqlite3
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from urllib.parse import urlsplit

import pytest
import redis

from rolltap.client import RolltapError
from rolltap.router.store import open_store, part_files
from rolltap.serving.process.startup import StartupError
from tests.support.balancer import balancer
from tests.support.services import eventually
from tests.support.valkey import emptied, free_port, valkey

LARGE = b"x" * (part_files.INLINE_BYTES + 1)


async def startup_error(folder, url):
    with pytest.raises(StartupError) as caught:
        async with open_store(folder, url, 600):
            pass
    assert "\n" not in str(caught.value) and "hunter2" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "bad",
    [
        "",
        "hunter2",
        "http://:hunter2@127.0.0.1:{}",
        "redis://:hunter2/x@127.0.0.1:{}",
        "redis://:hunter2#x@127.0.0.1:{}",
        "redis://:[hunter2@127.0.0.1:{}",
        "redis://127.0.0.1:{}/zero",
        "redis://127.0.0.1:{}?password=hunter2",
    ],
)
async def test_a_bad_url_is_refused_without_quoting_it(tmp_path, bad):
    assert "--store must be" in await startup_error(tmp_path, bad.format(free_port()))


@pytest.mark.parametrize("scheme", ["redis", "rediss", "valkey", "valkeys"])
async def test_no_server(tmp_path, scheme):
    address = f"127.0.0.1:{free_port()}"
    message = await startup_error(tmp_path, f"{scheme}://:hunter2@{address}")
    assert address in message and "start Valkey or Redis" in message


async def test_a_managed_server_with_a_password_and_no_config(tmp_path, caplog):
    with valkey(tmp_path / "server", "--requirepass", "a/b@c", "--rename-command", "CONFIG", "") as url:
        for login in ("", ":hunter2@"):
            assert "user and password" in await startup_error(tmp_path, url.replace("//", f"//{login}"))
        async with open_store(tmp_path, url.replace("redis://", "valkey://:a%2Fb%40c@"), 600) as store:
            assert await store.create("s", b"h") == b"h"
    assert not caplog.records


async def test_settings_that_lose_turns_get_a_warning(tmp_path, caplog):
    with valkey(tmp_path / "server") as url, redis.Redis.from_url(url) as client:
        async with open_store(tmp_path, url, 600):
            assert not caplog.records
        client.config_set("appendfsync", "everysec", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        async with open_store(tmp_path, url, 600):
            assert caplog.messages[0].endswith("set `appendfsync always`, `maxmemory-policy noeviction`")


async def test_a_data_dir_that_is_no_folder(tmp_path, url):
    (tmp_path / "file").touch()
    assert "writable folder" in await startup_error(tmp_path / "file", url)


async def test_a_damaged_sqlite_file(tmp_path):
    (tmp_path / "sessions").mkdir()
    (tmp_path / "sessions/sessions.sqlite").write_bytes(b"not a database" * 100)
    assert "backup" in await startup_error(tmp_path, None)


async def test_a_newer_format(tmp_path, url, store):
    if url is None:
        with closing(sqlite3.connect(tmp_path / "sessions/sessions.sqlite")) as db:
            db.execute("PRAGMA user_version = 3")
    else:
        with redis.Redis.from_url(url) as client:
            client.hset("rolltap:store", "format", 3)
    assert "format 3" in await startup_error(tmp_path, url)


async def test_routers_that_start_together_agree_on_a_folder(tmp_path, url):
    async with AsyncExitStack() as stack:
        await asyncio.gather(*(stack.enter_async_context(open_store(tmp_path, url, 600)) for _ in range(6)))
    assert len(list(tmp_path.glob("sessions/parts-*"))) == 1


async def test_sqlite_reuses_the_space_of_deleted_sessions(tmp_path):
    sizes = []
    for name in "abc":
        async with open_store(tmp_path, None, 600) as store:
            await store.create(name, b"")
            await store.append(name, b"", 0, LARGE, {"p": LARGE[1:]})
            await store.delete(name, "")
        sizes.append((tmp_path / "sessions/sessions.sqlite").stat().st_size)
    assert sizes == sizes[:1] * 3


async def test_a_replica_with_another_folder_is_refused(tmp_path, valkey_url):
    url = emptied(valkey_url + "/15")
    async with open_store(tmp_path / "shared", url, 600):
        assert "other routers use" in await startup_error(tmp_path / "own", url)
    assert not list(tmp_path.glob("own/sessions/*"))


async def test_a_store_leaves_the_files_of_another_alone(tmp_path, valkey_url, files, monkeypatch):
    url = emptied(valkey_url + "/15")
    async with open_store(tmp_path, url, 600) as old:
        await old.create("s", b"")
        await old.append("s", b"", 0, b"", {"p": LARGE})
        monkeypatch.setattr(part_files, "_hour", lambda: 10**9)
        async with open_store(tmp_path, emptied(url), 600) as new:
            await new.sweep()
            assert len(files()) == 1
            with pytest.raises(RolltapError, match="restart the router"):
                await old.create("t", b"")


async def test_turns_outlive_a_killed_server(tmp_path):
    port = free_port()
    with ExitStack() as server:
        url = server.enter_context(valkey(tmp_path / "server", port=port))
        async with open_store(tmp_path, url, 600) as store:
            await store.create("s", b"h")
            await store.append("s", b"h", 0, b"first", {"small": b"1", "large": LARGE})
            server.close()
            with pytest.raises(RolltapError) as caught:
                await store.append("s", b"h", 1, b"unheard", {})
            assert caught.value.reason == "STORE_UNAVAILABLE"
            server.enter_context(valkey(tmp_path / "server", port=port))
            assert await store.append("s", b"h", 1, b"second", {})
            assert await store.read("s", 0) == (b"h", [b"first", b"second"])
            assert (await store.part("s", "small"), await store.part("s", "large")) == (b"1", LARGE)


@pytest.mark.parametrize("first_call", ["read", "write"])
async def test_the_store_follows_a_failover(tmp_path, first_call):
    async def until(condition):
        await asyncio.to_thread(eventually, condition)

    with ExitStack() as stack:
        urls = [stack.enter_context(valkey(tmp_path / name, "--repl-diskless-sync-delay", 0)) for name in "ab"]
        old, new = (stack.enter_context(redis.Redis.from_url(url)) for url in urls)
        primary = [urlsplit(urls[0]).netloc]
        async with balancer(primary) as address, open_store(tmp_path, f"redis://{address}", 600) as store:
            await store.create("s", b"h")
            await asyncio.gather(*(store.read("s", 0) for _ in range(8)))  # opens several connections
            new.replicaof("127.0.0.1", urlsplit(urls[0]).port)
            await until(lambda: new.info("replication")["master_link_status"] == "up")
            new.replicaof("NO", "ONE")
            new.set("rolltap:fleet", b"paused")
            with socket.socket() as unreachable:  # the old primary is cut off, so its data stays out of date
                unreachable.bind(("127.0.0.1", 0))
                old.replicaof(*unreachable.getsockname())
                with pytest.raises(RolltapError, match="leads to the primary") as caught:
                    await store.value("fleet").get()
                assert caught.value.reason == "STORE_UNAVAILABLE"
                primary[0] = urlsplit(urls[1]).netloc
                if first_call == "read":
                    assert await asyncio.gather(*(store.value("fleet").get() for _ in range(8))) == [b"paused"] * 8
                assert await store.append("s", b"h", 0, b"first", {})
                logs = await asyncio.gather(*(store.read("s", 0) for _ in range(8)))
                assert logs == [(b"h", [b"first"])] * 8


@asynccontextmanager
async def lossy(url, losses):
    """A proxy that hangs up in place of each of the next replies that `losses` lists."""

    async def pipe(reader, writer, lose):
        with closing(writer):
            while data := await reader.read(65536):
                if lose and data == lose[0]:
                    lose.pop(0)
                    return
                writer.write(data)

    async def serve(reader, writer):
        replies, requests = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(pipe(reader, requests, []), pipe(replies, writer, losses), return_exceptions=True)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as proxy:
        yield f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}/15"


async def test_a_lost_reply_neither_repeats_a_write_nor_denies_it(tmp_path, valkey_url):
    losses, true = [], b":1\r\n"
    async with lossy(emptied(valkey_url + "/15"), losses) as url, open_store(tmp_path, url, 600) as store:
        await store.create("s", b"")
        losses.append(true)
        assert await store.append("s", b"", 0, b"resent", {})
        losses += [true, true]
        with pytest.raises(RolltapError) as caught:
            await store.append("s", b"", 1, b"never confirmed", {})
        assert caught.value.reason == "STORE_UNAVAILABLE"
        assert (await store.read("s", 0)).entries == [b"resent", b"never confirmed"]
        losses.append(true)
        assert await store.delete("s", "")
        assert not losses
