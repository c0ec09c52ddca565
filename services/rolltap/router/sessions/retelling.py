"""Recognises a reply that smolagents has sent back as plain text.

It writes the reply's content, then a heading, then a Python list of the calls that it ran. Its CodeAgent lists a call
of its own making there, and first puts back the stop string that closed the code.
"""

import re
from collections.abc import Iterator
from itertools import islice

from rolltap.v1.chat_pb2 import Message, ToolCall

_HEADING = "Calling tools:\n[{'id': "
_CALL = re.compile(r"\{'id': '([^']*)', 'type': 'function', 'function': \{'name': '([^']*)', 'arguments': ")
_CODE_CALL, _CODE_END = "python_interpreter", "</code>"
_MOST_CALLS = 1024


def retold_replies(text: str) -> Iterator[Message]:
    """Yields the replies that `text` may stand for. Their calls have no arguments, since smolagents alters those."""
    content = text.partition(_HEADING)[0]
    found = islice(_CALL.finditer(text, len(content)), _MOST_CALLS)
    if calls := [ToolCall(id=match[1], name=match[2]) for match in found]:
        yield Message(role="assistant", content=content, tool_calls=calls)
        if [call.name for call in calls] != [_CODE_CALL]:
            return
        yield Message(role="assistant", content=content)
    elif content != text:
        return
    if (code := content.rstrip()).endswith(_CODE_END):
        yield Message(role="assistant", content=code.removesuffix(_CODE_END))
