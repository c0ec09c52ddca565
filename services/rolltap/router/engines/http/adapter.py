"""The interface between HttpEngine and the adapter for each kind of stock server."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Protocol, runtime_checkable

from rolltap._wire.chunks import Chunk
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.lora import LoraRules
from rolltap.router.request import Request
from rolltap.v1.fleet_pb2 import PauseMode, WeightsSource
from rolltap.v1.worker_pb2 import DescribeResponse


class Adapter(Protocol):
    """The routes and JSON of one kind of server. A new adapter is made each time that the server comes up.

    The methods that have no docstring are as in Engine.
    """

    kind: str
    lora: LoraRules  # set by `describe`

    async def recognises(self) -> bool:
        """Whether the server is of this kind."""

    async def describe(self) -> DescribeResponse:
        """Fails unless the server is healthy. The methods below are called only after this has succeeded."""

    def check_request(self, request: Request) -> None: ...

    def generate(self, job: Job, sample_index: int, name: str) -> AsyncGenerator[Chunk]:
        """Yields one rollout's chunks, the last with a finish reason. `name` is 32 hex digits, new for each attempt."""

    async def score(self, job: Job, name: str) -> Chunk:
        """Scores the job's tokens in one request, which leaves room in the context for one more token."""

    async def abort(self, name: str) -> None:
        """Asks the server to end a rollout. If `generate` does not end soon after, the engine closes its connection."""

    async def pause(self, mode: PauseMode) -> None: ...

    async def resume(self) -> None: ...

    async def flush_cache(self) -> None: ...

    async def sleep(self) -> None: ...

    async def wake(self, *, only_weights: bool) -> None: ...

    async def check_update(self) -> None:
        """Fails, with no effect on the server, if the server would refuse any update from this router."""

    async def update_weights(self, source: WeightsSource, previous: WeightsSource | None) -> None:
        """Loads the weights in `source.folder`, which is always set.

        After a failure it loads the old weights again: from `previous` if the server had those, or from the folder of
        its launch. If it cannot, the server stays paused, with the weight version DAMAGED.
        """


@runtime_checkable
class Batching(Protocol):
    """An Adapter whose server takes several samples of a prompt in one request, and answers when all have ended."""

    def batch_size(self, job: Job) -> int:
        """The most of the job's samples that one request may carry."""

    async def generate_batch(
        self, job: Job, sample_indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[list[Chunk]]:
        """Returns each sample's chunks. If one sample's reply is bad, its `next` raises, and the others' still work."""
