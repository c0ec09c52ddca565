"""Follows an output through its grammar's phases. The worker masks by the phase, and the router marks tokens by it."""

from collections.abc import Sequence

from rolltap.v1.worker_pb2 import Grammar

_HEAD_BYTES = 1024  # longer than any exit's text


class PhaseTracker:
    def __init__(self, grammar: Grammar, token_bytes: Sequence[bytes]) -> None:
        self._phases = grammar.phases
        self._token_bytes = token_bytes
        self._head = self._tail = b""  # the two ends of the phase's text
        self._enter(0)

    def feed(self, token_id: int) -> bool:
        """Returns whether the token ends the phase."""
        self.tokens += 1
        if not self._exits:
            return False
        spelled = self._token_bytes[token_id]
        self._head = (self._head + spelled).lstrip()[:_HEAD_BYTES]
        self._tail = (self._tail + spelled)[-_HEAD_BYTES:]
        for text, leading, phase in self._exits:
            if self._head.startswith(text) if leading else self._tail.endswith(text):
                self._enter(phase)
                return True
        return False

    def _enter(self, index: int) -> None:
        self.index, self.tokens = index, 0  # the present phase, and how many tokens it has had
        self.constrained = bool(self._phases[index].lark)
        self._exits = [(each.text.encode(), each.leading, each.phase) for each in self._phases[index].exits]
        self._head = self._tail = b""
