"""What the fleet asks of an engine adapter."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import RolltapError
from rolltap.router.request import Prompt, Request
from rolltap.serving.options.seeds import prompt_seed
from rolltap.v1.fleet_pb2 import PauseMode, WeightsPart, WeightsSource
from rolltap.v1.worker_pb2 import DescribeResponse

# Failures that are the worker's, and not the request's.
MOVABLE = ("WORKER_LOST", "INTERNAL", "OVERLOADED", "STOPPING")


class Receiver(Protocol):
    """One rollout, as an engine sees it. It gets chunks until one has a finish reason, or else one failure.

    After a MOVABLE one it may go on with another worker. Any other ends its call.
    """

    request_id: str
    sample_index: int
    captured: bool

    def receive(self, chunk: Chunk) -> None: ...

    def fail(self, failure: RolltapError) -> None: ...

    def leave(self) -> None:
        """The fleet asks it to go on with another worker."""


@dataclass(frozen=True)
class Job:
    """Rollouts of one prompt that go to one worker together."""

    request: Request
    prompt: Prompt
    rollouts: Sequence[Receiver]
    request_time: Timestamp
    # These are as in Submission. A later attempt's prompt and request already allow for the tokens that it has.
    attempt: int = 0
    recomputed_end: int = 0
    weight_version: str | None = None
    trace_context: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def seed(self) -> int | None:
        """The prompt's own seed, if the request has a seed. It is the same in every attempt."""
        if not self.request.sampling.HasField("seed"):
            return None
        return prompt_seed(self.request.sampling.seed, self.prompt.token_ids, self.request.resumed_tokens)

    def sample_index(self, rollout: Receiver) -> int:
        """The index that selects a rollout's random stream, among those of its prompt and seed."""
        return self.prompt.first_sample + rollout.sample_index


class Engine(Protocol):
    """Its coroutines fail by raising a RolltapError."""

    url: str

    @property
    def kind(self) -> str:
        """As in WorkerStatus.engine."""

    @property
    def rollouts(self) -> Collection[Receiver]:
        """Those that have not ended."""

    @property
    def connected(self) -> bool:
        """Whether it can take a job. Only `check` makes it so."""

    @property
    def flushed(self) -> bool:
        """Whether its last connection ended with the worker's word that all its rows are stored."""

    async def check(self, timeout: float) -> DescribeResponse:
        """Fails unless the worker is healthy. A paused worker is healthy."""

    def check_request(self, request: Request) -> None:
        """Refuses, by field, what it cannot honour for reasons that its Capabilities do not show."""

    def submit(self, job: Job) -> None:
        """It leaves out `sampling.stop`, which the router enforces. No rollout hears anything before this returns."""

    def cancel(self, rollout: Receiver) -> None:
        """Stops it on the worker, and it hears nothing more. One that has ended is ignored."""

    def abort(self, rollout: Receiver) -> None:
        """Soon gives it the tokens that the worker can still deliver, and a last chunk. That may have no arrays."""

    def disconnect(self, why: str) -> None:
        """Fails all its rollouts with WORKER_LOST."""

    async def pause(self, mode: PauseMode) -> None: ...

    async def resume(self) -> None: ...

    async def flush_cache(self) -> None: ...

    async def check_folder(self, folder: str) -> None:
        """Refuses an update's folder for a config that is not the model's, unless the worker would do that itself."""

    async def update_weights(self, source: WeightsSource, rest: AsyncIterator[WeightsPart]) -> None:
        """Leaves the worker paused or not as it found it, with no cached prefix from the old weights."""

    async def close(self) -> None: ...
