"""Streams a response as server-sent events."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import cast

from aiohttp import web

from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.errors import ErrorShape, explain
from rolltap.router.fronts.http.lazy_json import Encoder, Later, Parts
from rolltap.router.fronts.http.sending import sending, write_parts


async def send_events(
    http: web.Request, events: AsyncGenerator[Sequence[Json | Later], None], shape: ErrorShape, *, named: bool = False
) -> web.StreamResponse:
    """Sends each list of events in one write, or in pieces if it has large lazy values.

    A failure before the first list is raised, so that it gets its HTTP status. A later failure becomes the last event,
    in `shape`. With `named`, each event is named after its "type", and the stream does not end in [DONE].
    """

    def encode(batch: Sequence[Json | Later]) -> Parts:
        encoder, parts = Encoder(), Parts()
        for event in batch:
            opening = f"event: {cast(Json, event)['type']}\ndata: ".encode() if named else b"data: "
            parts += [opening, *encoder.encode(event), b"\n\n"]
        return parts

    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    )
    async with aclosing(events):
        first = encode(await anext(events, ()))
        async with sending(http, response):  # if the caller disconnects, closing `events` cancels its rollouts
            await write_parts(response, first)
            while True:
                try:
                    batch = await anext(events)
                except StopAsyncIteration:
                    break
                except Exception as raised:
                    await write_parts(response, encode([shape(*explain(raised))]))
                    break
                await write_parts(response, encode(batch))
            if not named:
                await write_parts(response, [b"data: [DONE]\n\n"])
    return response
