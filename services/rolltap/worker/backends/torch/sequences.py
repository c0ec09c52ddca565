"""What the engine knows of its work. A request is a prompt, a rollout is one sample of it, and a sequence is a run of
tokens with keys and values of its own.

A request starts as one sequence, its prompt, whose last logits give every rollout a first token. Each rollout that
goes on then gets its own sequence. A request that scores is one sequence throughout, with its output already there.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from rolltap._wire.output_arrays import Schema
from rolltap._wire.tensors import Array
from rolltap.worker.backends.torch.sampling.sampler import SamplingOptions
from rolltap.worker.capture.options import CaptureOptions
from rolltap.worker.capture.recorder import Cursor


@dataclass(eq=False, slots=True)
class DecodeRequest:
    owner: Hashable  # whom the outputs are for
    prompt: Array  # int32 [P]
    resumed: list[int]  # the prompt's last tokens, which an earlier attempt sampled
    scored: Array | None  # int32 [T]: the output, if it is given and not sampled
    sampling: SamplingOptions
    arrays: Schema  # the arrays that each chunk has
    max_tokens: int  # already cut to the context
    stop_token_ids: frozenset[int]  # with the end-of-text tokens, unless those are ignored
    stream: bool
    capture: CaptureOptions | None
    deadline: float  # on time.monotonic(); inf for none
    weight_version: str | None = None  # if it may run on no other
    rollouts: list["DecodeRollout"] = field(default_factory=list)
    arrived: float = field(default_factory=time.monotonic)
    cached_tokens: int | None = None  # known once the prompt has been admitted


@dataclass(eq=False, slots=True)
class DecodeRollout:
    request: DecodeRequest
    key: int
    request_id: str
    noise_stream: int
    next_pass: int  # the first position whose expert and indexer rows it has yet to get
    token_count: int = 0
    sequence: "DecodeSequence | None" = None  # None once it has ended


@dataclass(slots=True)
class PageTable:
    """Where a sequence's keys and values are. Only KVMemory changes it."""

    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # digests[i] names all the tokens up to the end of page i
    published: int = 0  # leading pages already offered to the prefix cache
    copy: tuple[int, int] | None = None  # (from, to): a page to copy before the next forward pass


@dataclass(eq=False, slots=True)
class DecodeSequence:
    request: DecodeRequest
    rollouts: dict[DecodeRollout, None]  # those that sample from its logits, as an ordered set
    rank: tuple[int, int]  # lower is older; the first is its request's number, in order of arrival
    output: list[int] = field(default_factory=list)
    computed: int = 0  # leading positions that have keys and values; 0 again after preemption
    cursor: Cursor | None = None  # set for as long as more of its rows are to be captured
    row_bytes: tuple[int, int] = (0, 0)  # the most that capture takes for a position, and for each key that it sees
    table: PageTable = field(default_factory=PageTable)

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.output)

    @property
    def next_logits(self) -> int:
        """The first position whose logits are still needed."""
        return len(self.request.prompt) - 1 + next(iter(self.rollouts)).token_count

    @property
    def reusable(self) -> int:
        """How many leading positions need no forward pass if they are cached."""
        return min(self.cursor.position, self.next_logits) if self.cursor else self.next_logits

    def tokens(self, start: int, end: int) -> list[int]:
        prompt = self.request.prompt
        head: list[int] = prompt[start:end].tolist()
        return head + self.output[max(start - len(prompt), 0) : max(end - len(prompt), 0)]


@dataclass(frozen=True, slots=True)
class TokenSpan:
    """Positions [start, end) of a sequence, consumed in one step."""

    sequence: DecodeSequence
    start: int
    end: int
    logits: int  # how many of its last positions need logits: 0, 1 to sample the next token, or more to score

    def __len__(self) -> int:
        return self.end - self.start
