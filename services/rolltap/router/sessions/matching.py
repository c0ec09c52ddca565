"""Finds the recorded turn that a request's history continues.

A key is a digest of a history up to some message. A loose key ignores the changes that agents make to a reply, and an
exact key does not. A call key also ignores the arguments of the last reply's calls, and has their ids instead. Keys
are stored, so changing how they are computed changes the stored format.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from rolltap._wire.errors import error
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.prefill import joined
from rolltap.router.sessions.retelling import retold_replies
from rolltap.router.sessions.tree import Tree, TurnNode
from rolltap.v1.chat_pb2 import Message
from rolltap.v1.session_store_pb2 import StoredTurn


def digest(texts: Iterable[str], before: bytes = b"") -> bytes:
    joined = "".join([f"{len(text)}:{text}" for text in texts])
    return hashlib.sha256(before + joined.encode(errors="surrogatepass")).digest()[:16]


class History:
    def __init__(self, conversation: Conversation, tree: Tree) -> None:
        # A prefill is the start of the new reply, so it matches no recorded turn.
        self._prefill = conversation.messages[-1] if conversation.continues else None
        messages = self._messages = conversation.messages[:-1] if conversation.continues else conversation.messages
        self._by_id = conversation.calls_by_id
        self._loose = _loose_keys(messages, tree, by_id=self._by_id)
        self._exact = _keys(messages, self._exact_texts) if tree.stored.settings.strict_matching else None

    def find(self, tree: Tree, head: bytes) -> TurnNode | None:
        """Returns the deepest recorded turn that the history contains and whose head digest is `head`, or None."""
        for index in reversed(range(len(self._messages))):
            turns = [t for t in tree.turns_by_key.get(self._loose[index], ()) if t.exchange.stored.head_digest == head]
            if turns and (
                best := self._best(tree, turns) if self._exact is None else self._same(tree, turns, self._exact)
            ):
                return best
        return None

    def stamp(self, turn: StoredTurn, reply: Message, prefilled_content: str) -> None:
        """Sets the keys and digests by which `find` will match a new turn.

        `prefilled_content` is what the parser took for content in a prefill, which may also begin reasoning or a call.
        """
        before = self._loose[-1] if self._loose else b""
        if self._prefill is not None:
            if prefilled_content != self._prefill.content:
                turn.parsed_key = digest(_loose(joined(Message(content=prefilled_content), reply)), before)
            reply = joined(self._prefill, reply)
        turn.loose_key = digest(_loose(reply), before)
        if self._exact is not None:
            turn.exact_key = digest(self._exact_texts(reply), self._exact[-1] if self._exact else b"")
        turn.call_key = _call_key(reply, before) if reply.tool_calls else b""
        turn.reasoning_digest, turn.call_ids_digest = _reasoning(reply), _call_ids(reply)

    def _exact_texts(self, message: Message) -> list[str]:
        """Calls that are matched by id travel as JSON objects, so no agent can keep the text of their arguments."""
        return _exact(message, _canonical if self._by_id else str)

    def _best(self, tree: Tree, turns: Sequence[TurnNode]) -> TurnNode | None:
        """Of turns with the same loose key, returns the one with the most matching call ids.

        In a tie, one that awaits its agent wins, and then the latest.
        """
        scores = {}
        for turn in turns:
            pairs = [(each.stored, self._messages[each.exchange.stored.message_count]) for each in turn.lineage()]
            # An agent may drop a reply's reasoning, but a message with different reasoning is a different reply.
            if all(not m.reasoning_content.strip() or _reasoning(m) == own.reasoning_digest for own, m in pairs):
                same_ids = len(turns) > 1 and sum(_call_ids(m) == own.call_ids_digest for own, m in pairs)
                scores[turn] = same_ids, tree.awaits_its_agent(turn), turn.exchange.index
        return max(scores, key=scores.__getitem__, default=None)

    def _same(self, tree: Tree, turns: Sequence[TurnNode], keys: Sequence[bytes]) -> TurnNode:
        def differs(turn: TurnNode) -> bool:
            return turn.stored.exact_key != keys[turn.exchange.stored.message_count]

        if same := [turn for turn in turns if not differs(turn)]:
            return max(reversed(same), key=tree.awaits_its_agent)
        field = f"messages[{next(filter(differs, turns[-1].path())).exchange.stored.message_count}]"
        problem = "it, or a message since the reply before it, has been altered, and the session matches strictly"
        raise error("HISTORY_DIVERGED", f"{field}: {problem}", field=field)


def _keys(messages: Sequence[Message], texts: Callable[[Message], list[str]]) -> list[bytes]:
    return list(accumulate(messages, lambda before, message: digest(texts(message), before), initial=b""))[1:]


def _loose_keys(messages: Sequence[Message], tree: Tree, *, by_id: bool) -> list[bytes]:
    """Returns the loose keys. A recorded reply that its agent has rewritten keeps its recorded key.

    `by_id` is for Claude Code, which fills in a call's default arguments and trims others, and sends that version back.
    """
    keys, before = [], b""
    for message in messages:
        key = digest(_loose(message), before)
        if message.tool_calls:
            turns = tree.turns_by_call_key.get(_call_key(message, before)) if by_id else None
            if turns and all(turn.stored.loose_key != key for turn in turns):  # some models' ids are not unique
                key = turns[-1].stored.loose_key
        elif message.role == "assistant" and key not in tree.turns_by_key:
            key = _retold_key(message.content, before, tree) or key
        keys.append(before := key)
    return keys


def _retold_key(text: str, before: bytes, tree: Tree) -> bytes | None:
    """Returns the key of the recorded reply that `text` retells, if there is one."""
    for reply in retold_replies(text):
        if reply.tool_calls:
            keys = {turn.stored.loose_key for turn in tree.turns_by_call_key.get(_call_key(reply, before), ())}
            if len(keys) == 1:  # some models' ids are not unique
                return keys.pop()
        elif (key := digest(_loose(reply), before)) in tree.turns_by_key:
            return key
    return None


def _call_key(reply: Message, before: bytes) -> bytes:
    calls = [text for call in reply.tool_calls for text in (call.name, call.id)]
    return digest([reply.content.strip(), *calls], before)


def _loose(message: Message) -> list[str]:
    """Returns the parts of a message that agents keep intact: not its reasoning, call ids or JSON formatting."""
    role = message.role
    if role != "assistant":
        return [role, message.content, "" if role == "tool" else message.name]
    calls = [text for call in message.tool_calls for text in (call.name, _canonical(call.arguments))]
    return [role, message.content.strip(), *calls]


def _exact(message: Message, spell: Callable[[str], str]) -> list[str]:
    calls = [text for call in message.tool_calls for text in (call.id, call.name, spell(call.arguments))]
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
    """Reads a whole number as an int, because a JavaScript agent sends 1.0 back as 1."""
    value = float(text)
    return int(value) if value.is_integer() else value


_DECODER, _ENCODER = json.JSONDecoder(parse_float=_number), json.JSONEncoder(sort_keys=True)
