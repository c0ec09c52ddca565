"""Closes keep-alive connections that are too old, and lets requests finish when the service stops."""

import asyncio
import logging
import random
import time
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.typedefs import Handler

from rolltap.serving.process.lifecycle import Calls, Lifecycle, until

log = logging.getLogger(__name__)


class Connections:
    def __init__(self, app: web.Application, lifecycle: Lifecycle) -> None:
        self.stopping = False
        self._lifecycle = lifecycle
        self._calls = Calls()
        self._expiry: WeakKeyDictionary[asyncio.Task[None], float] = WeakKeyDictionary()  # by the connection's task
        app.middlewares.insert(0, self._count)
        app.on_response_prepare.append(self._close_if_old)

    async def finish(self, runner: web.AppRunner) -> None:
        """Closes the port and waits for running requests. aiohttp's own shutdown would stop reading their bodies."""
        self.stopping = True
        for site in runner.sites:
            await site.stop()
        if not await until(lambda: not self._calls, self._lifecycle.stop_seconds):
            log.warning("cutting %d HTTP requests that outlasted --stop-seconds", len(self._calls))

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._calls.add_current()
        if age := self._lifecycle.max_connection_age:
            self._expiry.setdefault(request.task, time.monotonic() + age * random.uniform(0.9, 1.1))
        return await handler(request)

    async def _close_if_old(self, request: web.Request, response: web.StreamResponse) -> None:
        """Closes the connection after this response if it is too old or the service is stopping.

        The `Connection: close` header keeps the client from sending another request, which would be lost.
        """
        if self.stopping or (request.task in self._expiry and self._expiry[request.task] < time.monotonic()):
            response.force_close()
            response.headers["Connection"] = "close"


CONNECTIONS = web.AppKey("connections", Connections)
