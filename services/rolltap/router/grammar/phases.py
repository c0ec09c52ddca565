"""A whole output's grammar: the phases that it passes through, of which some are free. See Grammar in worker.proto."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rolltap._wire.errors import converting, invalid, unsupported
from rolltap.router.grammar import lark
from rolltap.router.grammar.nodes import Node
from rolltap.serving.options.phases import PhaseTracker
from rolltap.v1 import worker_pb2

MAX_LARK_CHARACTERS = 16 << 20


class Tokens(Protocol):
    """What a grammar needs of a `Vocabulary`."""

    token_bytes: list[bytes]
    added_ids: dict[str, int]
    special_ids: dict[str, int]


class Exit(NamedTuple):
    text: str
    phase: "Phase"
    leading: bool


@dataclass(eq=False)
class Phase:
    node: Node | None = None  # None lets the model write anything
    exits: list[Exit] = field(default_factory=list)

    def if_starts_with(self, marker: str, then: "Phase") -> "Phase":
        self.exits.append(Exit(marker.lstrip(), then, leading=True))
        return self

    def until(self, marker: str, then: "Phase") -> "Phase":
        """Ends a free phase at `marker`.

        If the marker comes in several tokens, its last token could run on into text that `then` does not allow, as
        `>{` would. No token joins a letter to the signs after it, so the marker's last signs are a phase of their own.
        """
        self.exits.append(Exit(marker, then, leading=False))
        if found := re.fullmatch(r"(.*\w)(\W+)", marker):
            self.exits.append(Exit(found[1], Phase(found[2]).if_starts_with(found[2], then), leading=False))
        return self


class Grammar:
    """Making one blocks, and raises an error that names `field` if llguidance cannot apply it."""

    def __init__(self, first: Phase, field: str, vocabulary: Tokens) -> None:
        self.field = field
        self.added_ids = vocabulary.added_ids
        self._token_bytes = vocabulary.token_bytes
        self.phases = [first]
        for phase in self.phases:
            self.phases += dict.fromkeys(each.phase for each in phase.exits if each.phase not in self.phases)
        self.message = worker_pb2.Grammar()
        for phase in self.phases:
            with converting(field):
                text = "" if phase.node is None else lark.to_lark(phase.node, vocabulary.special_ids)
                own = self.message.phases.add(lark=text)
            if len(text) > MAX_LARK_CHARACTERS:
                raise invalid(field, f"its grammar has {len(text)} characters; the most is {MAX_LARK_CHARACTERS}")
            if text and (problem := lark.problem(text)):
                raise unsupported(field, f"it cannot be enforced: {problem}")
            for way_out in phase.exits:
                own.exits.add(text=way_out.text, leading=way_out.leading, phase=self.phases.index(way_out.phase))

    def tracker(self) -> PhaseTracker:
        return PhaseTracker(self.message, self._token_bytes)
