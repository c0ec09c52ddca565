"""Streams a response as server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import orjson
from aiohttp import web

from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.errors import ErrorShape, explain


async def send_events(
    http: web.Request, events: AsyncGenerator[list[Json], None], shape: ErrorShape, *, named: bool = False
) -> web.StreamResponse:
    """Sends each list of events in one write.

    A failure before the first list is raised, so that it gets its HTTP status. A later failure becomes the last event,
    in `shape`. With `named`, each event is named after its "type", and the stream does not end in [DONE].
    """

    def encode(batch: list[Json]) -> bytes:
        names = (f"event: {event['type']}\n".encode() if named else b"" for event in batch)
        return b"".join(b"%bdata: %b\n\n" % (name, orjson.dumps(e)) for name, e in zip(names, batch, strict=True))

    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    )
    async with aclosing(events):
        first = encode(await anext(events, []))
        with suppress(ConnectionError):  # the caller disconnected; closing `events` cancels its rollouts
            await response.prepare(http)
            await response.write(first)
            try:
                async for batch in events:
                    await response.write(encode(batch))
            except ConnectionError:
                raise
            except Exception as raised:
                await response.write(encode([shape(*explain(raised))]))
            await response.write_eof(b"" if named else b"data: [DONE]\n\n")
    return response
