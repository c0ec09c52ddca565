"""Closes the connections of callers that vanished, which cancels their rollouts."""

import asyncio
import socket
import struct
import sys
from contextlib import suppress

from aiohttp import web

from rolltap.serving.process.keepalive import KEEPALIVE, SILENT_SECONDS

# Two fields of Linux's `struct tcp_info`: tcpi_retransmits, and tcpi_last_ack_recv in milliseconds.
_TCP_INFO = struct.Struct("2xB53xI")


async def drop_silent_callers(runner: web.AppRunner) -> None:
    """The kernel probes idle connections, but resends a reply's data for 15 minutes before it gives up.

    TCP_USER_TIMEOUT would shorten that, but would also drop a caller that is there and has only stopped reading.
    """
    known: set[asyncio.Transport] = set()
    while sys.platform == "linux" and (server := runner.server):
        await asyncio.sleep(1)
        before, known = known, {each.transport for each in server.connections if each.transport}
        for transport in known:
            with suppress(OSError):  # it has just closed, or is a Unix socket
                if connection := transport.get_extra_info("socket"):
                    for option in KEEPALIVE if transport not in before else ():
                        connection.setsockopt(*option)
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                    retransmits, quiet_ms = _TCP_INFO.unpack(info)
                    if retransmits and quiet_ms >= 1000 * SILENT_SECONDS:
                        transport.abort()
