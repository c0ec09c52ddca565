"""The interface between the fleet and each kind of worker: Engine, and the jobs and rollouts that it takes."""

from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.chunks import Chunk
from rolltap._wire.codec.weight_data import Part
from rolltap._wire.errors import RolltapError
from rolltap.router.request import Prompt, Request
from rolltap.serving.options.seeds import prompt_seed
from rolltap.v1.fleet_pb2 import PauseMode, WeightsGroup, WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredUpdate
from rolltap.v1.worker_pb2 import CatchUp, DescribeResponse

# The reasons of failures that are the worker's fault and not the request's, so the rollout may move to another worker.
MOVABLE = ("WORKER_LOST", "INTERNAL", "OVERLOADED", "STOPPING")
# The weight version of a stock server that may hold a mix of two sets of weights.
DAMAGED = "failed-update"


class Receiver(Protocol):
    """One rollout, as an engine sees it. It gets chunks until a chunk has a finish reason, or else a single failure.

    After a failure whose reason is in MOVABLE, the rollout may continue on another worker. Any other failure ends its
    call.
    """

    request_id: str
    sample_index: int
    captured: bool

    def receive(self, chunk: Chunk) -> None: ...

    def fail(self, failure: RolltapError) -> None: ...

    def leave(self) -> None:
        """Asks the rollout to continue on another worker. The fleet calls this, not the engine."""


@dataclass(frozen=True)
class Job:
    """Rollouts of one prompt that go to one worker together."""

    request: Request
    prompt: Prompt
    rollouts: Sequence[Receiver]
    request_time: Timestamp
    # The fields below are as in Submission. In a later attempt, `prompt` includes the tokens sampled so far, and
    # `request` counts them.
    attempt: int = 0
    recomputed_end: int = 0
    weight_version: str | None = None
    trace_context: Mapping[str, str] = field(default_factory=dict)
    loaded_as: str = ""  # on a stock server, its name for the version of the request's LoRA adapter

    @cached_property
    def seed(self) -> int | None:
        """The prompt's own seed, if the request has a seed. It is the same in every attempt."""
        if not self.request.sampling.HasField("seed"):
            return None
        return prompt_seed(self.request.sampling.seed, self.prompt.token_ids, self.request.resumed_tokens)

    def sample_index(self, rollout: Receiver) -> int:
        """The index that selects a rollout's random stream, among those of its prompt and seed."""
        return self.prompt.first_sample + rollout.sample_index


class Update(Protocol):
    """One weight update on one worker. The worker serves its old weights until a `commit` succeeds."""

    async def stage(self, parts: AsyncIterator[Part]) -> bytes:
        """Gives the worker the parts that follow the source, up to `end`. Returns a folder's fingerprint, if known.

        After a `broadcast` part, it takes the next only once the worker has staged those tensors.
        """

    async def check(self) -> None:
        """Runs the source's check. The worker's rollouts then stand still until `commit` or `close`."""

    async def commit(self) -> None:
        """Switches to the new weights, after any check, and drops every cached prefix. A paused worker stays paused."""

    def close(self) -> None: ...


class Engine(Protocol):
    """The router's connection to one worker. Its coroutines raise RolltapError when they fail."""

    url: str
    stages: bool  # whether the worker holds new weights beside the old ones, and can give its weights to a peer

    @property
    def kind(self) -> str:
        """As in WorkerStatus.engine."""

    @property
    def rollouts(self) -> Collection[Receiver]:
        """The rollouts that were submitted and have not ended."""

    @property
    def connected(self) -> bool:
        """Whether the engine can take a job. Only a successful `check` makes this true."""

    @property
    def flushed(self) -> bool:
        """Whether the worker said, as the last connection ended, that all its captured rows are stored."""

    async def check(self, timeout: float) -> DescribeResponse:
        """Returns the worker's description, or fails if the worker is unhealthy. A paused worker is healthy."""

    def check_request(self, request: Request) -> None:
        """Refuses, by field name, what the worker cannot honour for a reason that Capabilities cannot express."""

    def submit(self, job: Job) -> None:
        """Starts a job, without `sampling.stop`, which the router enforces. It calls no rollout before it returns."""

    def cancel(self, rollout: Receiver) -> None:
        """Stops a rollout on the worker, and sends it nothing more. A rollout that has ended is ignored."""

    def abort(self, rollout: Receiver) -> None:
        """Ends a rollout early.

        The rollout soon gets its remaining tokens, and a last chunk that may have no arrays.
        """

    def disconnect(self, why: str) -> None:
        """Drops the connection, and fails all the engine's rollouts with WORKER_LOST."""

    async def pause(self, mode: PauseMode) -> None: ...

    async def resume(self) -> None: ...

    async def flush_cache(self) -> None: ...

    async def sleep(self) -> None:
        """Frees a paused worker's device memory, and keeps its weights in host memory."""

    async def wake(self, *, only_weights: bool = False) -> None:
        """The worker stays paused. With `only_weights`, it can load weights, and must then `sleep` or `wake` again."""

    async def check_folder(self, folder: str) -> None:
        """Refuses a folder of weights whose config differs from the model's, unless the worker checks that itself."""

    def open_update(self, source: WeightsSource, previous: StoredUpdate, catch_up: CatchUp | None = None) -> Update:
        """`previous` is the fleet's last update, for a worker that must load a folder to go back."""

    def read_weights(self, stamp: str, adapter: str = "") -> AsyncGenerator[Part]:
        """Yields the worker's weights for a peer's `Update.stage`. Only for an engine that `stages`."""

    async def join_group(self, group: WeightsGroup) -> None:
        """Joins a trainer's group, for later updates' `broadcast` parts. Only for an engine that `stages`."""

    async def leave_group(self, name: str) -> None: ...

    async def remove_adapter(self, adapter: str, stamp: str) -> None:
        """Unloads the adapter if it still has this stamp. Its rollouts fail with NOT_FOUND."""

    async def close(self) -> None: ...
