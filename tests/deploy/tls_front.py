"""Puts TLS in front of a stand-in, with the files that its container's settings name."""

import asyncio
from contextlib import asynccontextmanager, suppress

from rolltap._wire.tls import Tls, server_context


@asynccontextmanager
async def tls_front(address, cert, key, client_ca=None):
    """Yields its own address. With `client_ca`, callers need a certificate."""

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def relay(caller_reader, caller_writer):
        reader, writer = await asyncio.open_connection(*address.split(":"))
        await asyncio.gather(copy(caller_reader, writer), copy(reader, caller_writer))

    context = server_context(Tls(ca=client_ca, cert=cert, key=key))
    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
