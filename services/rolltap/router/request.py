"""The router's internal request. Every front builds a `Request`, and every engine adapter reads it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import RolltapError
from rolltap._wire.output_arrays import chosen_ids, wants_pass_arrays
from rolltap._wire.shared_tensors import Kept
from rolltap._wire.tensors import Array, to_tensor
from rolltap.router.grammar.constraint import Constraint
from rolltap.router.grammar.phases import Grammar, Phase
from rolltap.router.weight_pin import WeightPin
from rolltap.v1.chat_pb2 import Message
from rolltap.v1.generation_pb2 import Capture, Edit, Outputs, Sampling, SamplingMaskMode
from rolltap.v1.telemetry_pb2 import Link, Origin, SharedRows
from rolltap.v1.worker_pb2 import DescribeResponse

_PROMPT_OPTIONS = (
    *("sampling", "outputs", "engine_options", "cache_salt", "constraint"),
    *("shown_tokens", "keeps_stop_string", "keeps_stop_token"),
)

# Takes a reply's next character, and returns whether it is part of reasoning, or None if later ones will decide.
ReasoningTracker = Callable[[str], bool | None]


class Transcript(NamedTuple):
    """What the record of a chat's reply keeps of the conversation."""

    messages: Sequence[Message]
    read_reply: Callable[[Chunk], Message]  # takes a whole rollout as one chunk


@dataclass(frozen=True)
class Request:
    """How to sample each of a call's prompts. See GenerateRequest in generation.proto."""

    n: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    outputs: Outputs = field(default_factory=Outputs)
    capture: Capture | None = None
    stream: bool = False
    engine_options: Mapping[str, str] = field(default_factory=dict)
    cache_salt: str = ""
    edits: Sequence[Edit] = ()
    # The arrays of the edits and of the probes in `outputs`, which hold only references to them.
    arrays: Kept = field(default_factory=dict, repr=False, compare=False)
    labels: Mapping[str, str] = field(default_factory=dict)
    transcript: Transcript | None = None
    constraint: Constraint | None = None
    # In a chat, makes the phases of the whole reply, and names the field that their errors belong to.
    new_phases: tuple[Callable[[], Phase], str] | None = None
    grammar: Grammar | None = None  # the Generator compiles it from those two
    # How many of `resumed_tokens` came before the present constrained phase. None in a free phase.
    phase_start: int | None = None
    weight_pin: WeightPin | None = None
    adapter: str = ""  # the Generator sets these two, from the name that the call's model was resolved from
    unknown_name: str = ""  # a name that stands for nothing, so that the base weights serve it
    deadline: float | None = None  # on time.monotonic()
    scoring: bool = False
    shown_tokens: frozenset[str] = frozenset()  # special tokens that stay in the text
    keeps_stop_string: bool = False  # these two say whether the text keeps the stop string or token that ended it
    keeps_stop_token: bool = False
    end_token_ids: frozenset[int] = frozenset()  # stop tokens that the router adds to the caller's
    spelled_stops: Sequence[str] = ()  # the stop strings that hold a special token
    # If set, stop strings do not apply within reasoning. It makes a tracker for each rollout.
    new_reasoning_tracker: Callable[[], ReasoningTracker] | None = None
    resumed_tokens: int = 0  # tokens that earlier attempts sampled; see Submission in worker.proto
    experts_cut: int = 0  # how many leading expert rows the front drops, when indexer rows must start earlier
    # The sampling mask's mode that an HTTP caller named, or UNSPECIFIED. HTTP has one field that asks for the mask and
    # another for its mode, and a session may supply either. None on gRPC, where `outputs` holds both.
    named_mask_mode: SamplingMaskMode | None = None
    alias: str | None = None  # the caller's own name for the call, which an abort may use
    idempotency_key: str = ""  # for calls outside a session; it only lets telemetry store a repeated call once
    origin: Origin | None = None  # set if the call may be recorded
    # A cache, by worker URL, of the description that this request was checked against and the refusal, if any.
    # `replace` gives the copy an empty cache.
    refusals: dict[str, tuple[DescribeResponse, RolltapError | None]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def may_recompute(self) -> bool:
        """Whether a worker that cannot capture may sample the request, leaving another to recompute activations."""
        return self.capture is not None and self.capture.allow_recompute and not self.scoring

    @property
    def stop_token_ids(self) -> list[int]:
        """The caller's stop tokens, followed by those that the router adds."""
        return [*self.sampling.stop_token_ids, *sorted(self.end_token_ids.difference(self.sampling.stop_token_ids))]

    def after(self, tokens: int, next_pass: int) -> "Request":
        """The request for the rest of a rollout that has `tokens` more tokens, and its rows up to `next_pass`."""
        sampling, outputs = Sampling(), Outputs()
        sampling.CopyFrom(self.sampling)
        outputs.CopyFrom(self.outputs)
        if sampling.max_tokens:
            sampling.max_tokens -= tokens
        if wants_pass_arrays(outputs):
            outputs.routed_experts_start = next_pass
        if (chosen := chosen_ids(outputs)) is not None and chosen.ndim == 2:
            outputs.chosen_token_ids.CopyFrom(to_tensor(chosen[tokens:]))
        return replace(self, sampling=sampling, outputs=outputs, resumed_tokens=self.resumed_tokens + tokens)

    def with_options_of(self, other: "Request") -> "Request":
        """A copy with those of `other`'s options that may differ between the prompts of a call."""
        return replace(self, **{name: getattr(other, name) for name in _PROMPT_OPTIONS})

    @cached_property
    def derived(self) -> dict[object, Any]:
        """A cache of what other modules work out from this request. `replace` gives the copy an empty cache."""
        return {}

    @cached_property
    def uncaptured(self) -> "Request":
        return replace(self, capture=None)

    @cached_property
    def rescoring(self) -> "Request":
        """The scoring request that recomputes the activations of this request's finished rollouts."""
        return Request(
            capture=self.capture,
            cache_salt=self.cache_salt,
            edits=self.edits,
            arrays=self.arrays,
            scoring=True,
            origin=self.origin,
            adapter=self.adapter,
        )


@dataclass(frozen=True)
class Lineage:
    """A prompt's place in its session, and the activation rows that it shares with earlier turns."""

    session_id: str = ""
    turn: int = 0
    parent_request_id: str = ""
    capture_start: int = 0
    prefix: SharedRows | None = None  # points to the stored activations before capture_start
    links: Sequence[Link] = ()  # the links between earlier turns that `prefix` needs and this router has not sent


@dataclass(frozen=True)
class Prompt:
    token_ids: Array
    scored: Array | None = None  # the tokens to score, in a scoring request
    lineage: Lineage = Lineage()
    first_sample: int = 0  # the first sample's index; a prompt repeated in a call continues its earlier count
    request: Request | None = None  # the prompt's own options, if they are not the call's; see `with_options_of`
    edits_digest: bytes = b""  # of its edits, without which no worker can reuse its cached prefix


def seconds_to_explain(deadline: float) -> float:
    """How long a call can wait and still send its own error. At the deadline, gRPC gives the caller a bare one."""
    left = deadline - time.monotonic()
    return left - min(left / 5, 1.0)
