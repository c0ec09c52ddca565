"""Pauses and resumes a vLLM server, makes it sleep and wake, and flushes its prefix cache."""

import asyncio

from rolltap.router.engines.http.transport import Transport


class PauseControl:
    def __init__(self, transport: Transport) -> None:
        self.moving = False  # whether the server is falling asleep or waking
        self._transport = transport
        self._lock = asyncio.Lock()  # keeps the short pause of a flush from being seen, or from undoing another pause
        # A pause that waits can take hours, so it blocks only a flush, which would suspend the rollouts it waits for.
        self._draining = asyncio.Lock()

    async def is_paused(self) -> bool:
        async with self._lock:
            return await self._is_paused()

    async def pause(self, mode: str) -> None:
        async with self._draining if mode == "wait" else self._lock:
            await self._pause(mode)

    async def resume(self) -> None:
        async with self._lock:
            await self._transport.post("/resume")

    async def sleep(self) -> None:
        """Level 1 keeps the weights in host memory."""
        await self._move("/sleep?level=1&mode=keep")

    async def wake(self, *, only_weights: bool) -> None:
        await self._move("/wake_up?tags=weights" if only_weights else "/wake_up")

    async def flush_cache(self) -> None:
        """Rollouts under way compute their keys and values again.

        The server is paused meanwhile. If it returns routed experts, a reset with a step in flight kills its engine.
        """
        async with self._draining, self._lock:
            was_paused = await self._is_paused()
            try:
                await self._pause("keep")
                reply = await self._transport.post(
                    "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
                )
            finally:
                if not was_paused:
                    await self._transport.post("/resume")
        with self._transport.reading("success"):
            if not reply["success"]:
                raise self._transport.unfit("could not flush its prefix cache")

    async def _move(self, path: str) -> None:
        async with self._lock:
            self.moving = True
            try:
                await self._pause("keep")
                await self._transport.post(path)
                await self._pause("keep")  # a whole wake also resumes
            finally:
                self.moving = False

    async def _pause(self, mode: str) -> None:
        await self._transport.post(f"/pause?mode={mode}&clear_cache=false")

    async def _is_paused(self) -> bool:
        with self._transport.reading("is_paused"):
            return bool((await self._transport.get("/is_paused"))["is_paused"])
