"""The rollout loop's units of work.

A request is a prompt with its options, and a rollout is one sample of that prompt. A sequence is a run of tokens that
has its own keys and values.

A request starts as one sequence, its prompt, whose last logits give every rollout a first token. Each rollout that goes
on then gets its own sequence. A scoring request stays one sequence, which has its output from the start.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from rolltap._wire.output_arrays import Schema
from rolltap._wire.tensors import Array
from rolltap.tap._edits import RowEdit
from rolltap.tap._probes import RowProbe
from rolltap.worker.backends.shared.adapters import Adapter
from rolltap.worker.backends.shared.sampling.grammars import GrammarCursor
from rolltap.worker.backends.shared.sampling.sampler import SamplingOptions
from rolltap.worker.capture.options import CaptureOptions
from rolltap.worker.capture.recorder import Cursor


@dataclass(eq=False, slots=True)
class DecodeRequest:
    owner: Hashable  # the stream that gets its chunks
    prompt: Array  # int32 [P]
    resumed: list[int]  # the prompt's last tokens, which an earlier attempt sampled
    scored: Array | None  # int32 [T]: the output, if it is given and not sampled
    sampling: SamplingOptions
    arrays: Schema  # the arrays that each chunk has
    max_tokens: int  # already cut to the context
    stop_token_ids: frozenset[int]  # includes the end-of-text tokens, unless `ignore_eos` is set
    stream: bool
    capture: CaptureOptions | None
    deadline: float  # on time.monotonic(); inf for none
    weight_version: str | None = None  # if set, the request fails rather than run on other weights
    salt: bytes = b""  # a digest of the cache salt and the edits, if it has either
    # The loop empties these two once the request has ended, which frees their arrays.
    edits: tuple[RowEdit, ...] = ()
    probes: tuple[RowProbe, ...] = ()
    adapter_name: str = ""
    adapter: Adapter | None = None  # the version that it runs with, which the loop sets and replaces
    rollouts: list["DecodeRollout"] = field(default_factory=list)
    arrived: float = field(default_factory=time.monotonic)
    cached_tokens: int | None = None  # known once the prompt has been admitted

    @property
    def cache_key(self) -> bytes:
        """Requests share cached prefixes only if they have the same key."""
        return (self.adapter.number if self.adapter else 0).to_bytes(8) + self.salt


@dataclass(eq=False, slots=True)
class DecodeRollout:
    request: DecodeRequest
    key: int
    request_id: str
    noise_stream: int
    next_pass: int  # the first position whose expert and indexer rows have not been sent
    token_count: int = 0
    sequence: "DecodeSequence | None" = None  # None once it has ended


@dataclass(slots=True)
class PageTable:
    """Where a sequence's keys and values are. Only the runner's `Memory` changes it."""

    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # digests[i] hashes all tokens up to the end of page i
    published: int = 0  # how many leading pages have been offered to the prefix cache
    copy: tuple[int, int] | None = None  # (from, to): a page to copy before the next forward pass


@dataclass(eq=False, slots=True)
class DecodeSequence:
    request: DecodeRequest
    rollouts: dict[DecodeRollout, None]  # the rollouts that sample from its logits, as an ordered set
    rank: tuple[int, int]  # its place in the queue, lowest first; rank[0] is its request's arrival number
    output: list[int] = field(default_factory=list)
    computed: int = 0  # how many leading positions have keys and values; preemption resets it to 0
    cursor: Cursor | None = None  # set for as long as more of its rows are to be captured
    # A bound on a position's captured bytes: a fixed part, and a part for each key that it attends to.
    row_bytes: tuple[int, int] = (0, 0)
    table: PageTable = field(default_factory=PageTable)
    grammar: GrammarCursor | None = None  # the torch backend makes it at the first draw

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.output)

    @property
    def next_logits(self) -> int:
        """The first position whose logits are still needed."""
        return len(self.request.prompt) - 1 + next(iter(self.rollouts)).token_count

    @property
    def reusable(self) -> int:
        """How many leading positions may come from the prefix cache, since they owe no logits or captured rows."""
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
