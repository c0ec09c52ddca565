"""Hands each new TCP connection to the next backend, as a Kubernetes Service does."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def balancer(backends):
    """Yields its address. `backends` is a list of addresses, which may change meanwhile."""
    turns, tasks = itertools.count(), set()

    async def connect(reader, writer):
        tasks.add(asyncio.current_task())
        host, _, port = backends[next(turns) % len(backends)].rpartition(":")
        try:
            with suppress(OSError, asyncio.CancelledError):
                back_reader, back_writer = await asyncio.open_connection(host, port)
                await asyncio.gather(_copy(reader, back_writer), _copy(back_reader, writer))
        finally:
            writer.close()

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for task in tasks:
            task.cancel()


async def _copy(reader, writer):
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()
