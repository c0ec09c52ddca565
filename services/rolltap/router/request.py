"""The one request type. Every front makes it, and every engine adapter reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from rolltap._wire.errors import RolltapError
from rolltap._wire.tensors import Array
from rolltap.v1.generation_pb2 import Capture, Outputs, Sampling, SamplingMaskMode
from rolltap.v1.telemetry_pb2 import Link, Origin, SharedRows
from rolltap.v1.worker_pb2 import DescribeResponse


@dataclass(frozen=True)
class Request:
    """How to sample each of a call's prompts. See GenerateRequest in generation.proto."""

    n: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    outputs: Outputs = field(default_factory=Outputs)
    capture: Capture | None = None
    stream: bool = False
    engine_options: Mapping[str, str] = field(default_factory=dict)
    deadline: float | None = None  # on time.monotonic()
    scoring: bool = False
    shown_tokens: frozenset[str] = frozenset()  # special tokens that stay in the text
    keeps_stop_string: bool = False  # these two say whether the text includes what ended it
    keeps_stop_token: bool = False
    end_token_ids: frozenset[int] = frozenset()  # stop tokens that the router adds to the caller's
    spelled_stops: Sequence[str] = ()  # the stop strings that hold a special token
    resumed_tokens: int = 0  # in a later attempt, as in Submission
    experts_cut: int = 0  # leading expert rows that the front will drop, where indexer rows must start before them
    # HTTP names a mask's mode apart from asking for the mask, and a session may supply either. This is the mode that
    # the caller named, or UNSPECIFIED. It is None on gRPC, where `outputs` says both.
    named_mask_mode: SamplingMaskMode | None = None
    alias: str | None = None  # the caller's own name for the call, which an abort may use
    idempotency_key: str = ""  # outside a session, where it only tells telemetry that two calls are one
    origin: Origin | None = None  # set if the call may be recorded
    # By URL, each worker's answer to this request, and the description that it came from. A copy starts with none.
    refusals: dict[str, tuple[DescribeResponse, RolltapError | None]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def may_recompute(self) -> bool:
        """Whether a worker that cannot capture may sample it."""
        return self.capture is not None and self.capture.allow_recompute and not self.scoring

    @property
    def stop_token_ids(self) -> list[int]:
        """The caller's, and then the router's."""
        return [*self.sampling.stop_token_ids, *sorted(self.end_token_ids.difference(self.sampling.stop_token_ids))]

    @cached_property
    def uncaptured(self) -> "Request":
        return replace(self, capture=None)

    @cached_property
    def rescoring(self) -> "Request":
        """The request that makes the activations of this one's finished rollouts."""
        return Request(capture=self.capture, scoring=True, origin=self.origin)


@dataclass(frozen=True)
class Lineage:
    """Where a prompt stands in a session."""

    session_id: str = ""
    turn: int = 0
    parent_request_id: str = ""
    capture_start: int = 0
    prefix: SharedRows | None = None  # the way to the activations before capture_start
    links: Sequence[Link] = ()  # those on that way which this router has not sent yet


@dataclass(frozen=True)
class Prompt:
    token_ids: Array
    scored: Array | None = None  # the output, if the request is scoring
    lineage: Lineage = Lineage()
    first_sample: int = 0  # a repeat of a prompt in a call numbers its samples on from those of the earlier copies
