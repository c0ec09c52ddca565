"""Finds the recorded turn that a history continues.

A key is a digest of a history up to some message. Keys are stored, so how they are made is part of the format.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from rolltap._wire.errors import error
from rolltap.router.sessions.tree import Tree, TurnNode
from rolltap.v1.chat_pb2 import Message
from rolltap.v1.session_store_pb2 import StoredTurn


def digest(texts: Iterable[str], before: bytes = b"") -> bytes:
    joined = "".join([f"{len(text)}:{text}" for text in texts])
    return hashlib.sha256(before + joined.encode(errors="surrogatepass")).digest()[:16]


class History:
    def __init__(self, messages: Sequence[Message], *, strict: bool) -> None:
        self._messages = messages
        self._loose = _keys(messages, _loose)
        self._exact = _keys(messages, _exact) if strict else None

    def find(self, tree: Tree, head: bytes) -> TurnNode | None:
        """The deepest turn in the history whose prompt began with `head`."""
        for index in reversed(range(len(self._messages))):
            turns = [t for t in tree.turns_by_key.get(self._loose[index], ()) if t.exchange.stored.head_digest == head]
            if turns and (best := self._best(turns) if self._exact is None else self._same(turns, self._exact)):
                return best
        return None

    def stamp(self, turn: StoredTurn, reply: Message) -> None:
        """Gives a new turn what `find` needs."""
        turn.loose_key = digest(_loose(reply), self._loose[-1])
        turn.exact_key = digest(_exact(reply), self._exact[-1]) if self._exact else b""
        turn.reasoning_digest, turn.call_ids_digest = _reasoning(reply), _call_ids(reply)

    def _best(self, turns: Sequence[TurnNode]) -> TurnNode | None:
        """Of turns that say the same, the one whose call ids the history has, and else the latest."""
        scores = {}
        for turn in turns:
            pairs = [(each.stored, self._messages[each.exchange.stored.message_count]) for each in turn.lineage()]
            # Reasoning may be dropped. If it is there and differs, the message is another.
            if all(not m.reasoning_content.strip() or _reasoning(m) == own.reasoning_digest for own, m in pairs):
                same_ids = len(turns) > 1 and sum(_call_ids(m) == own.call_ids_digest for own, m in pairs)
                scores[turn] = same_ids, turn.exchange.index
        return max(scores, key=scores.__getitem__, default=None)

    def _same(self, turns: Sequence[TurnNode], keys: Sequence[bytes]) -> TurnNode:
        def differs(turn: TurnNode) -> bool:
            return turn.stored.exact_key != keys[turn.exchange.stored.message_count]

        if same := [turn for turn in turns if not differs(turn)]:
            return same[-1]
        field = f"messages[{next(filter(differs, turns[-1].path())).exchange.stored.message_count}]"
        problem = "it, or a message since the reply before it, has been altered, and the session matches strictly"
        raise error("HISTORY_DIVERGED", f"{field}: {problem}", field=field)


def _keys(messages: Sequence[Message], texts: Callable[[Message], list[str]]) -> list[bytes]:
    return list(accumulate(messages, lambda before, message: digest(texts(message), before), initial=b""))[1:]


def _loose(message: Message) -> list[str]:
    """What is left of a message after all that agents do to one."""
    role = message.role
    if role != "assistant":
        return [role, message.content, "" if role == "tool" else message.name]
    calls = [text for call in message.tool_calls for text in (call.name, _canonical(call.arguments))]
    return [role, message.content.strip(), *calls]


def _exact(message: Message) -> list[str]:
    calls = [text for call in message.tool_calls for text in (call.id, call.name, call.arguments)]
    return [message.role, message.content, message.reasoning_content, message.name, message.tool_call_id, *calls]


def _reasoning(message: Message) -> bytes:
    return digest([message.reasoning_content.strip()])


def _call_ids(message: Message) -> bytes:
    return digest(call.id for call in message.tool_calls)


def _canonical(arguments: str) -> str:
    try:
        return _ENCODER.encode(_DECODER.decode(arguments.strip() or "{}"))
    except (ValueError, RecursionError):
        return arguments


def _number(text: str) -> float:
    """JavaScript writes 1.0 back as 1."""
    value = float(text)
    return int(value) if value.is_integer() else value


_DECODER, _ENCODER = json.JSONDecoder(parse_float=_number), json.JSONEncoder(sort_keys=True)
