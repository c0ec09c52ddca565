"""A relay that holds traffic back, as a slow network would."""

import asyncio
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def gate(address, is_open):
    """An address that passes data on to `address` only while `is_open()`."""

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                while not is_open():
                    await asyncio.sleep(0.02)
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*address.rsplit(":", 1))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
