"""Chooses which positions of which sequences each step runs. It knows nothing of the model."""

from bisect import insort
from collections.abc import Hashable

from rolltap.worker.backends.shared.queues import RANK, SequenceQueues, discard
from rolltap.worker.backends.shared.sequences import DecodeSequence, TokenSpan
from rolltap.worker.backends.torch.runners.kv_pages import PAGE_TOKENS, Memory

# The most rows of logits in a step, beyond one for each sequence. Without this limit, scoring would need memory for the
# number of tokens times the vocabulary.
_SCORED_ROWS = 128


class Scheduler(SequenceQueues):
    """Runs the oldest sequences first.

    The oldest sequence may preempt any other, and always fits in the cache alone, so some sequence always advances.
    """

    def __init__(self, memory: Memory, max_running: int, max_step_tokens: int, max_capture_bytes: int) -> None:
        """A step captures at most about `max_capture_bytes`, plus one position of each sequence."""
        super().__init__()
        self.memory = memory
        self._max_running = max_running
        self._max_step_tokens = max_step_tokens
        self._max_capture_bytes = max_capture_bytes
        self._hold_capture = False
        self._scored_room = self._capture_room = 0

    @property
    def cache_usage(self) -> float:
        return 1 - self.memory.available / self.memory.page_count

    def remove(self, sequence: DecodeSequence, *, keep_cached: bool = True) -> None:
        if discard(self.running, sequence):
            self.memory.release(sequence, keep=keep_cached)
        else:
            discard(self.waiting, sequence)

    def flush_cache(self) -> None:
        for sequence in list(self.running):
            self._preempt(sequence)
        self.memory.clear()

    def plan(self, hold_capture: bool, arrived_before: float, owner: Hashable | None = None) -> list[TokenSpan]:
        """Returns the spans of the next step.

        With `hold_capture`, sequences that capture do not advance, and are preempted if another sequence needs their
        place. Requests whose arrival number is `arrived_before` or later are not admitted. With an `owner`, no other
        owner's requests are admitted.
        """
        self._hold_capture = hold_capture
        self._scored_room, self._capture_room = _SCORED_ROWS, self._max_capture_bytes
        crowded = self._grow()
        room = self._max_step_tokens
        spans = []
        # Decoding goes first, so that a long prompt does not delay other rollouts' next tokens.
        for sequence in sorted(self.running, key=lambda s: s.length - s.computed > 1):
            if room and not self._held(sequence):
                spans.append(self._next_span(sequence, room))
                room -= len(spans[-1])
        return spans if crowded else spans + self._admit(room, arrived_before, owner)

    def _grow(self) -> bool:
        """Finds pages for the tokens that the last step sampled. Returns whether that preempted a sequence."""
        crowded = False
        for sequence in list(self.running):
            while sequence.table.pages and not self._held(sequence) and not self.memory.extend(sequence):
                self._preempt(self._newest_held() or self.running[-1])
                crowded = True
        return crowded

    def _admit(self, room: int, arrived_before: float, owner: Hashable | None) -> list[TokenSpan]:
        spans = []
        index = 0
        # A prompt takes a seat for each of its rollouts. Otherwise it would be prefilled long before they could run.
        seats = sum(len(sequence.rollouts) for sequence in self.running)
        prefilling = {sequence.request for sequence in self.running if _prefilling(sequence)}
        while room and index < len(self.waiting) and self.waiting[index].rank[0] < arrived_before:
            sequence = self.waiting[index]
            barred = sequence.request.owner in self.held_owners or owner not in (None, sequence.request.owner)
            if self._held(sequence) or sequence.request in prefilling or barred:
                index += 1
            # A spare page for each running sequence keeps a newcomer from being preempted at once.
            elif seats < self._max_running and self.memory.admit(sequence, spare=len(self.running)):
                insort(self.running, self.waiting.pop(index), key=RANK)
                seats += len(sequence.rollouts)
                if _prefilling(sequence):
                    prefilling.add(sequence.request)
                self.count_prompt(sequence.request, sequence.computed)
                spans.append(self._next_span(sequence, room))
                room -= len(spans[-1])
            elif held := self._newest_held():
                seats -= len(held.rollouts)
                self._preempt(held)
            else:
                break
        return spans

    def _next_span(self, sequence: DecodeSequence, room: int) -> TokenSpan:
        first = sequence.next_logits
        end = min(sequence.length, sequence.computed + room, first + 1 + self._scored_room)
        if sequence.cursor and end > (captured := sequence.cursor.position):
            fixed, per_key = sequence.row_bytes
            row_bytes = fixed + per_key * end
            end = min(end, captured + max(self._capture_room // row_bytes, 1))
            self._capture_room -= (end - captured) * row_bytes
        self._scored_room -= max(end - first - 1, 0)
        return TokenSpan(sequence, sequence.computed, end, logits=max(end - first, 0))

    def _preempt(self, sequence: DecodeSequence) -> None:
        self.preemptions += 1
        self.requeue(sequence)

    def _held(self, sequence: DecodeSequence) -> bool:
        return self._hold_capture and sequence.cursor is not None

    def _newest_held(self) -> DecodeSequence | None:
        return next(filter(self._held, reversed(self.running)), None) if self._hold_capture else None


def _prefilling(sequence: DecodeSequence) -> bool:
    """Whether the sequence still has a page of its prompt to compute. Its siblings wait, to share that page."""
    return len(sequence.request.prompt) - sequence.computed >= PAGE_TOKENS
