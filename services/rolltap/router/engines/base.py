"""What the fleet asks of an engine adapter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import RolltapError
from rolltap.router.request import Prompt, Request
from rolltap.v1.worker_pb2 import DescribeResponse


class Receiver(Protocol):
    """One rollout, as an engine sees it. It gets chunks until one has a finish reason, or else one failure."""

    request_id: str
    sample_index: int

    def receive(self, chunk: Chunk) -> None: ...

    def fail(self, failure: RolltapError) -> None: ...


@dataclass(frozen=True)
class Job:
    """Rollouts of one prompt that go to one worker together."""

    request: Request
    prompt: Prompt
    rollouts: Sequence[Receiver]
    request_time: Timestamp


class Engine(Protocol):
    url: str

    @property
    def load(self) -> int:
        """How many rollouts it has that have not ended."""

    @property
    def connected(self) -> bool:
        """Whether it can take a job. Only `check` makes it so."""

    async def check(self, timeout: float) -> DescribeResponse:
        """Raises a RolltapError unless the worker is healthy."""

    def submit(self, job: Job) -> None: ...

    def cancel(self, rollout: Receiver) -> None:
        """The rollout hears nothing more. One that has ended is ignored."""

    def disconnect(self, why: str) -> None:
        """Fails all its rollouts with WORKER_LOST."""

    async def close(self) -> None: ...
