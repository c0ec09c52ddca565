"""Takes over what dead routers left in the spool, and hands each capture to the model that sampled it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from rolltap.router.generation.captures import Captures
from rolltap.router.generation.record_spool import LeftCaptures, RecordSpool
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks

_ADOPT_SECONDS = 2


@asynccontextmanager
async def adopting(spool: RecordSpool, captures_of: Callable[[str], Captures | None]) -> AsyncIterator[None]:
    """`captures_of` takes a record's model. While it returns None, that model's captures wait."""

    async def keep_adopting() -> None:
        """Looks at the start and ever after, because a replica that dies may never come back."""
        waiting: dict[str, LeftCaptures] = defaultdict(list)
        while True:
            for entry, stored in await spool.adopt():
                waiting[stored.record.model].append((entry, stored))
            for model in list(waiting):
                if captures := captures_of(model):
                    captures.adopt(waiting.pop(model))
            await asyncio.sleep(_ADOPT_SECONDS)

    tasks = Tasks(stops_service("the task that takes over a dead router's records"))
    tasks.start(keep_adopting())
    try:
        yield
    finally:
        await tasks.close()
