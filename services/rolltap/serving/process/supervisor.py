"""Stops a service when one of its background tasks or threads dies."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from rolltap._wire import errors

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class _Supervisor:
    """Cancels the task that runs a service at the first failure, unless the service is already stopping."""

    def __init__(self) -> None:
        self.failure: errors.RolltapError | None = None
        self._loop = asyncio.get_running_loop()
        self._running = asyncio.current_task()
        self._cancelled = False

    def report(self, what: str, cause: Exception) -> None:
        with suppress(RuntimeError):  # a thread may outlive the service's event loop
            self._loop.call_soon_threadsafe(self._stop, what, cause)

    def stopping(self) -> None:
        """Later failures are recorded but cancel nothing, so that they cannot cut the service's flush short."""
        if self._running and self._cancelled:
            self._running.uncancel()
        self._running = None

    def _stop(self, what: str, cause: Exception) -> None:
        if self.failure is None:
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            message = f"the service stopped because {what} failed with {type(cause).__name__}"
            log.error("%s", message)
            self.failure = errors.error("INTERNAL", f"{message}; see its log")
            self.failure.__cause__ = cause
            if self._running:
                self._cancelled = self._running.cancel()


# Set while a service starts, so every task of that service inherits it, those that answer calls included.
_current: ContextVar[_Supervisor] = ContextVar("supervisor")


def supervised(serve: Callable[P, AbstractAsyncContextManager[T]]) -> Callable[P, AbstractAsyncContextManager[T]]:
    """Decorates a service's `serve`, so that `stops_service` works inside it.

    After a failure, the body of `async with serve(...)` is cancelled, the service stops in its usual order, and the
    block raises an INTERNAL error. The command line turns that error into a non-zero exit status.
    """

    @asynccontextmanager
    @wraps(serve)
    async def run(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        supervisor = _Supervisor()
        try:
            async with AsyncExitStack() as stack:
                token = _current.set(supervisor)
                try:
                    try:
                        server = await stack.enter_async_context(serve(*args, **kwargs))
                    finally:
                        _current.reset(token)
                    if supervisor.failure:  # a library swallowed the cancellation while the service started
                        raise supervisor.failure
                    yield server
                finally:
                    supervisor.stopping()
        except asyncio.CancelledError:
            if supervisor.failure is None:
                raise
        if supervisor.failure:
            raise supervisor.failure

    return run


def stops_service(what: str) -> Callable[[Exception], None]:
    """Returns a callback that stops the current service, and that any thread may call. `what` names what died.

    The caller of the callback logs the traceback. Outside a supervised service there is nothing to stop, and the
    callback only logs.
    """
    if supervisor := _current.get(None):
        return lambda cause: supervisor.report(what, cause)
    return lambda cause: log.error("%s failed with %s", what, type(cause).__name__)
