"""The interface between the worker's gRPC side and the engine that runs the model, and the registry of such engines.

Only proto messages, `Chunk`s, NumPy arrays and plain numbers cross this line, so the gRPC side imports no torch and no
engine. Every backend must pass the tests in tests/worker/backends/.
"""

import importlib
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

from rolltap._wire.chunks import Chunk
from rolltap._wire.codec.weight_data import Part
from rolltap._wire.errors import RolltapError
from rolltap._wire.sender import Sender
from rolltap._wire.shared_tensors import NO_ARRAYS, SharedArrays
from rolltap.v1.fleet_pb2 import PauseMode, WeightsGroup, WeightsSource
from rolltap.v1.worker_pb2 import DescribeResponse, Submission
from rolltap.worker.config import WorkerConfig

# Each backend's name, and the module whose `open_backend` function is its `OpenBackend`.
BACKENDS: Mapping[str, str] = {name: f"rolltap.worker.backends.{name}.backend" for name in ("torch", "vllm", "sglang")}


@dataclass(slots=True)
class Report:
    """One step's output for one owner. A chunk's `index` is its rollout's key."""

    chunks: list[Chunk] = field(default_factory=list)
    # Chunks without tokens, each for all the rollouts with these keys, ahead of `chunks`. A prompt with several
    # rollouts sends its expert and indexer rows here, once, except the row of the pass that samples the first token.
    shared: list[tuple[Chunk, Sequence[int]]] = field(default_factory=list)
    # Each failure ends the rollouts with these keys, after any of their chunks above.
    failures: dict[RolltapError, list[int]] = field(default_factory=dict)


# Takes one step's reports, by owner. A backend calls it on the event loop.
Deliver: TypeAlias = Callable[[Mapping[Hashable, Report]], None]


class TokenCounts(NamedTuple):
    """How far a rollout got, for its log line and its span."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Statistics:
    """A function for each of the worker's metrics. They run on the thread that serves a scrape."""

    steps: Callable[[], int]
    output_tokens: Callable[[], int]
    prompt_tokens: Callable[[], int]
    cached_tokens: Callable[[], int]
    preemptions: Callable[[], int]
    running_rollouts: Callable[[], int]
    waiting_rollouts: Callable[[], int]
    kv_cache_usage_ratio: Callable[[], float]


class Staged(Protocol):
    """New base weights, or an adapter, that have arrived whole and passed their checks, and are not yet in use.

    The gRPC side makes one of these series of calls, and cancels none of them:

        close                               the update was dropped
        apply(None), close                  an update without a check
        apply(checker), close               the check passed
        apply(checker), revert, close       the check failed, or the update was dropped
    """

    async def apply(self, checker: Hashable | None) -> None:
        """Switches to these weights and their version between two steps, and drops all that the old weights computed.

        With a `checker`, the old weights are kept for `revert`. Until `close`, only that owner's submissions then
        advance, even in a pause, and no pause waits for them or aborts them. Other owners' rollouts stand still, and
        their `weight_version` is compared only at `close`.

        If it raises, `close` comes next, and the backend either has its old weights or reports a `problem`.
        """

    async def revert(self) -> None:
        """Goes back to the old weights and version, and drops all that the new weights computed."""

    async def close(self) -> None:
        """Frees what the update holds, and lets every rollout go on with the weights that are now loaded."""


class Group(Protocol):
    """This worker's rank in a trainer's group. After a call has raised or been cancelled, only `close` may follow."""

    async def join(self) -> None: ...

    async def receive(self, size: int, root: int) -> memoryview:
        """Takes part in one broadcast of `size` bytes."""

    def close(self) -> None: ...


class Backend(Protocol):
    """Runs the model. Every method is called on the event loop, so none may block.

    An owner stands for one router's stream, and a rollout is named by its owner and its key. Calls take effect in
    the order in which they were made. Once the engine has died, the async methods raise WORKER_LOST.
    """

    @property
    def statistics(self) -> Statistics: ...

    async def run(self, deliver: Deliver) -> None:
        """Runs steps and delivers their reports. If it returns or raises, the worker fails its streams and health."""

    def describe(self) -> DescribeResponse:
        """Returns a new message. Its `model` and `capabilities` never change."""

    def problem(self) -> str | None:
        """Says why the worker should fail its health checks, such as a stuck step or a failed device."""

    def submit(self, owner: Hashable, submission: Submission, kept: SharedArrays = NO_ARRAYS) -> None:
        """Queues a submission that has passed `check_submission`, or raises RolltapError to refuse it.

        `kept` has the arrays that it names by digest. Each is the same object for as long as the stream keeps it.
        """

    def hold(self, owner: Hashable, held: bool) -> None:
        """Flow control. While an owner is held, its rollouts that have not started wait. Running ones may go on."""

    def cancel(self, owner: Hashable, keys: Sequence[int]) -> None:
        """Drops these rollouts without a last chunk. None of them has been released, but some may have ended."""

    def abort(self, owner: Hashable, keys: Sequence[int]) -> None:
        """Like `cancel`, but each rollout that has not ended gets a last chunk, with FINISH_REASON_ABORT."""

    def release(self, owner: Hashable, key: int) -> TokenCounts:
        """Forgets a rollout. It is called once for each, after its last chunk, its failure or its cancellation."""

    async def pause(self, mode: PauseMode) -> None:
        """Holds later submissions until `resume`. Returns once no earlier rollout can advance, or at a resume."""

    async def resume(self) -> None: ...

    async def flush_cache(self) -> None:
        """Empties the prefix cache. Running rollouts compute their keys and values again."""

    async def sleep(self) -> None:
        """Frees the KV cache, and moves the weights to host memory. No rollout advances until `wake`.

        Updates still work, and use the device only while they load or are checked.
        """

    async def wake(self) -> None:
        """If it raises, as when the device has no room, the backend is still asleep."""

    async def stage(self, source: WeightsSource, parts: AsyncIterator[Part]) -> Staged:
        """Reads new weights from `source.folder`, or else from `parts`, while the old weights go on serving.

        It raises RolltapError to refuse them, naming the tensor. If it is cancelled, it must not return until its work
        has stopped, because the next update may then begin. `source.version` is opaque: the backend only puts it on
        chunks and rows, and compares it. It may change until `parts` has ended. The gRPC side runs `source.check`.
        """

    def group(self, settings: WeightsGroup) -> Group:
        """Raises RolltapError if the backend's device cannot take part in a group of this kind."""

    async def remove_adapter(self, name: str) -> None:
        """Fails the adapter's rollouts with NOT_FOUND, and frees it. No update is under way."""

    def weights(self, adapter: str) -> AsyncIterator[Part]:
        """Yields the loaded weights for another worker's `stage`, up to and including `end`, while it goes on serving.

        Each `data` has at most MAX_REPLY_BYTES. The gRPC side discards the parts if an update is applied meanwhile.
        With the name of an `adapter`, it yields that adapter, as ReadWeightsRequest describes.
        """


class OpenBackend(Protocol):
    def __call__(
        self, config: WorkerConfig, sender: Sender | None, on_first_token: Callable[[float], None]
    ) -> AbstractAsyncContextManager[Backend]:
        """Loads the model, or raises StartupError. On exit it drops every rollout and stops the engine.

        Captured rows go to `sender`, which is None without --telemetry. `on_first_token` takes the seconds from each
        rollout's arrival to its first token, and any thread may call it.
        """


def find_backend(name: str) -> OpenBackend:
    """Imports the backend, and so its engine. The other backends' engines need not be installed."""
    open_backend: OpenBackend = importlib.import_module(BACKENDS[name]).open_backend
    return open_backend
