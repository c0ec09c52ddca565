"""A session in memory, built by replaying its log. The large arrays stay in the store."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.output_arrays import readout_shapes
from rolltap._wire.tensors import Array, Shape
from rolltap.v1 import session_pb2
from rolltap.v1.session_store_pb2 import StoredEntry, StoredExchange, StoredSession, StoredTurn, StoredUnanswered

# An estimate of the memory that the objects of a tree, an entry or a turn take, beyond their serialized bytes.
_OBJECT_BYTES = 2048


@dataclass(frozen=True, eq=False, slots=True)
class Exchange:
    """One request. Its prompt added positions [start, end) to its parent's tokens."""

    stored: StoredExchange
    index: int  # in the log
    parent: "TurnNode | None"
    depth: int
    start: int
    end: int
    stored_at: float  # a Unix time

    @property
    def token_ids(self) -> Array:
        return np.frombuffer(self.stored.prompt_token_ids, np.int32)

    @property
    def first_request_id(self) -> str:
        return self.stored.turns[0].request_id


@dataclass(frozen=True, eq=False, slots=True)
class TurnNode:
    """One choice of a request. It sampled positions [exchange.end, end)."""

    stored: StoredTurn
    exchange: Exchange
    end: int

    @property
    def token_ids(self) -> Array:
        return np.frombuffer(self.stored.token_ids, np.int32)

    def lineage(self) -> Iterator["TurnNode"]:
        """Yields this turn, its parent, and so on up to a root."""
        turn: TurnNode | None = self
        while turn:
            yield turn
            turn = turn.exchange.parent

    def path(self) -> list["TurnNode"]:
        return list(self.lineage())[::-1]


def sequence(parent: TurnNode | None, added: Array) -> Array:
    """Returns all the token ids from the root to the end of `parent`, followed by `added`."""
    earlier = [ids for turn in (parent.path() if parent else ()) for ids in (turn.exchange.token_ids, turn.token_ids)]
    return np.concatenate([*earlier, added])


class Head(NamedTuple):
    """A cached result of `ChatFamily.head`, with the digest of the inputs that it was computed from."""

    inputs: bytes = b""
    digest: bytes = b""


class Tree:
    def __init__(self, session_id: str, header: bytes) -> None:
        self.id = session_id
        self.header = header
        self.stored = StoredSession.FromString(header)
        self.tokenizer_digest = self.stored.tokenizer_digest
        self.has_arrays = False  # whether the arrays of the settings are stored
        self.length = 0  # of the log
        self.last_entry = b""
        self.nbytes = 3 * len(header) + _OBJECT_BYTES
        self.token_count = 0
        self.exchanges: list[Exchange] = []
        self.turns: dict[str, TurnNode] = {}  # by request id, oldest first
        self.turns_by_key: dict[bytes, list[TurnNode]] = {}  # by `loose_key`; see matching.py
        self.turns_by_call_key: dict[bytes, list[TurnNode]] = {}
        self.annotations: list[session_pb2.AnnotateRequest] = []
        # The annotations of each turn, merged, by its request id. Those of the whole session are under "".
        self.merged_annotations: dict[str, session_pb2.AnnotateRequest] = {}
        # When each of those got its latest reward, in microseconds.
        self.reward_times: dict[str, int] = {}
        self.first_recorded: Exchange | None = None
        self.readout_shapes: dict[str, Shape] = {}  # the row shape of every readout that a turn has
        self.last_head = Head()  # cached, because most turns have the same head as the turn before
        self._entries_by_key: dict[str, StoredEntry] = {}
        self._continued: set[TurnNode | None] = set()
        self._unanswered: list[StoredUnanswered] = []  # the notes that can still mark a leaf as aborted

    def add(self, data: bytes) -> None:
        entry = StoredEntry.FromString(data)
        if entry.HasField("exchange"):
            self._add_exchange(entry.exchange, entry.time.ToMicroseconds() / 1e6)
        elif entry.HasField("unanswered"):
            self._unanswered.append(entry.unanswered)
        elif entry.HasField("refused"):
            if entry.refused in self._unanswered:
                self._unanswered.remove(entry.refused)
        elif entry.HasField("arrays"):
            self.has_arrays = True
        else:
            self.annotations.append(note := entry.annotation)
            self.merged_annotations.setdefault(note.request_id, session_pb2.AnnotateRequest()).MergeFrom(note)
            if note.HasField("reward"):
                self.reward_times[note.request_id] = self.reward_time(note.request_id, entry.time.ToMicroseconds())
        if entry.idempotency_key:
            self._entries_by_key[entry.idempotency_key] = entry
        self.nbytes += 3 * len(data) + _OBJECT_BYTES * (1 + len(entry.exchange.turns))
        self.length += 1
        self.last_entry = data

    def reward_time(self, request_id: str, clock: int) -> int:
        """The time of a new reward. It follows the last one's, even if another replica's clock was ahead."""
        return max(clock, self.reward_times.get(request_id, 0) + 1000)

    def repeated(self, entry: StoredEntry) -> StoredEntry | None:
        """Returns the stored entry with the same idempotency key, or None. Raises if its request was different."""
        earlier = self._entries_by_key.get(entry.idempotency_key)
        if earlier and earlier.request_digest != entry.request_digest:
            raise invalid("idempotency_key", "it was used for another request in this session")
        return earlier

    def describe(self, turn: TurnNode) -> session_pb2.Turn:
        note = self.merged_annotations.get(turn.stored.request_id)
        return session_pb2.Turn(
            request_id=turn.stored.request_id,
            parent_request_id=turn.exchange.stored.parent_request_id,
            start=turn.exchange.end,
            end=turn.end,
            finish_reason=turn.stored.finish_reason,
            reward=note.reward if note and note.HasField("reward") else None,
            metadata=note.metadata if note else None,
        )

    def awaits_its_agent(self, turn: TurnNode) -> bool:
        """Whether the session keeps several agents' equal turns, and no request has continued this one yet."""
        return self.stored.settings.keep_repeated_prompts and turn not in self._continued

    def leaves(self, *, include_retried: bool) -> list[TurnNode]:
        """Returns the turns that no other turn continues, oldest first.

        A turn that was retried is left out, unless `include_retried` is set, an annotation names it, or the session
        keeps repeated prompts.
        """
        include_retried |= self.stored.settings.keep_repeated_prompts
        seen_by_retries: dict[tuple[TurnNode | None, bytes], int] = {}
        for exchange in self.exchanges:
            prompt = exchange.parent, exchange.stored.prompt_token_ids
            seen_by_retries[prompt] = max(seen_by_retries.get(prompt, 0), exchange.stored.entries_seen)
        retried = {e for e in self.exchanges if e.index < seen_by_retries[e.parent, e.stored.prompt_token_ids]}
        return [
            turn
            for request_id, turn in self.turns.items()
            if turn not in self._continued
            and (include_retried or turn.exchange not in retried or request_id in self.merged_annotations)
        ]

    def aborted_leaves(self, pending: Iterable[StoredUnanswered] = ()) -> set[TurnNode]:
        """Returns the leaves whose next request has no answer, according to the stored notes and to `pending`."""
        return {turn for request in (*self._unanswered, *pending) for turn in self._cut_short_by(request)}

    def lacks(self, note: StoredUnanswered) -> bool:
        """Whether the note marks a leaf that no ended request has marked. A running request may take its mark back."""
        marked = {turn for other in self._unanswered if not other.running for turn in self._cut_short_by(other)}
        return any(turn not in marked for turn in self._cut_short_by(note))

    def _cut_short_by(self, request: StoredUnanswered) -> list[TurnNode]:
        parent = self.turns.get(request.parent_request_id)
        if parent and parent not in self._continued:
            return [parent]
        # The request was a retry, a rollback or a new root, so it continues no leaf. If no turn was stored after it
        # began, it cut the episode short at the latest turns.
        if self.exchanges and self.exchanges[-1].index < request.entries_seen:
            return [self.turns[turn.request_id] for turn in self.exchanges[-1].stored.turns]
        return []

    def _add_exchange(self, stored: StoredExchange, stored_at: float) -> None:
        parent = self.turns[stored.parent_request_id] if stored.parent_request_id else None
        depth, start = (parent.exchange.depth + 1, parent.end) if parent else (0, 0)
        end = start + len(stored.prompt_token_ids) // 4
        exchange = Exchange(stored, self.length, parent, depth, start, end, stored_at)
        self.exchanges.append(exchange)
        if not self.first_recorded and (stored.recorded or stored.HasField("capture")):
            self.first_recorded = exchange
        if stored.outputs.readouts:
            self.readout_shapes |= readout_shapes(stored.outputs)
        self._continued.add(parent)
        self.token_count += exchange.end - start
        for choice in stored.turns:
            turn = self.turns[choice.request_id] = TurnNode(choice, exchange, exchange.end + len(choice.token_ids) // 4)
            for key in {choice.loose_key, choice.parsed_key or choice.loose_key}:
                self.turns_by_key.setdefault(key, []).append(turn)
            if choice.call_key:
                self.turns_by_call_key.setdefault(choice.call_key, []).append(turn)
            self.token_count += turn.end - exchange.end
        self._unanswered = list(filter(self._cut_short_by, self._unanswered))
