"""Serves an aiohttp application on a port, and stops it in order."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rolltap.serving.auth.access import Access
from rolltap.serving.auth.certificates import https_context
from rolltap.serving.http.connections import CONNECTIONS, Connections
from rolltap.serving.http.silent_callers import drop_silent_callers
from rolltap.serving.process.lifecycle import LINGER_SECONDS, Lifecycle
from rolltap.serving.process.siblings import Siblings
from rolltap.serving.process.startup import check_port
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks


def _without_request_text(record: logging.LogRecord) -> bool:
    """Removes the request's text from aiohttp's log of a malformed request, since it may hold a token or a prompt."""
    if record.exc_info and isinstance(fault := record.exc_info[1], HttpProcessingError):
        record.msg, record.args, record.exc_info = "refused malformed HTTP (%s)", (type(fault).__name__,), None
    return True


log = logging.getLogger(__name__)
log.addFilter(_without_request_text)


@asynccontextmanager
async def open_site(
    app: web.Application,
    host: str,
    port: int,
    port_flag: str,
    lifecycle: Lifecycle,
    access: Access,
    siblings: Siblings | None = None,
) -> AsyncIterator[int]:
    """Serves until the context exits, and yields the port. Port 0 takes any free port."""
    connections = app[CONNECTIONS] = Connections(app, lifecycle)
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, logger=log, shutdown_timeout=LINGER_SECONDS / 2
    )
    await runner.setup()
    tasks = Tasks(stops_service("the task that drops silent HTTP callers"))
    try:
        tasks.start(drop_silent_callers(runner))
        if siblings is None or siblings.is_first:
            check_port(host, port, port_flag)
        tls = access.listening
        context = https_context(tls) if tls else None
        await web.TCPSite(runner, host, port, backlog=4096, ssl_context=context, reuse_port=bool(siblings)).start()
        if siblings and siblings.is_first:
            await web.UnixSite(runner, siblings.first_socket).start()
        yield runner.addresses[0][1]
    finally:
        await connections.finish(runner)
        await tasks.close()
        await runner.cleanup()
