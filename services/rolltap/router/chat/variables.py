"""Reads the router's default template variables, and refuses a reasoning setting that the template would not follow."""

import json
import re
from dataclasses import replace
from typing import Any

from rolltap._wire.errors import RolltapError, unsupported
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.template import PROBE, ChatTemplate
from rolltap.serving.process.startup import StartupError
from rolltap.v1.chat_pb2 import Message

_EFFORT, _THINKING = "reasoning_effort", "enable_thinking"
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def default_variables(template: ChatTemplate, text: str | None) -> dict[str, Any]:
    """Reads --chat-template-kwargs, and tries it on a short conversation."""
    if text is None:
        return {}
    try:
        if not isinstance(variables := json.loads(text), dict):
            raise ValueError("give a JSON object")
        conversation = Conversation([Message(role="user", content=PROBE)], variables=variables)
        check_variables(template, conversation)
        template.render(conversation)
    except (ValueError, RolltapError) as failure:
        raise StartupError(f"cannot use --chat-template-kwargs: {failure}") from None
    return variables


def check_variables(template: ChatTemplate, conversation: Conversation) -> None:
    """Renders a short stand-in conversation under several values of each setting, and compares the prompts."""
    effort, fields = conversation.variables.get(_EFFORT), conversation.variable_fields
    if effort is None and _THINKING not in fields:
        return
    roles = dict.fromkeys([conversation.messages[0].role, "user"])
    messages = [Message(role=role, content=PROBE) for role in roles if role in ("system", "developer", "user")]
    stand_in = replace(conversation, messages=messages, tools=conversation.tools[:1], continues=False)

    def prompt(name: str, value: Any) -> str | None:
        """Returns the stand-in's prompt with one variable changed, or None if the template refuses the value."""
        try:
            return template.render(replace(stand_in, variables={**stand_in.variables, name: value}))
        except RolltapError:
            return None

    if _THINKING in fields and (text := prompt(_THINKING, True)) is not None and text == prompt(_THINKING, False):
        raise unsupported(fields[_THINKING], "the chat template has no such setting")
    if effort is None:
        return
    field, text = fields.get(_EFFORT, f"chat_template_kwargs[{_EFFORT}]"), prompt(_EFFORT, effort)
    if text is not None and text != prompt(_EFFORT, PROBE):
        return
    by_level = {level: own for level in _LEVELS if (own := prompt(_EFFORT, level)) is not None}
    if text is None and not by_level:  # the fault is elsewhere, and rendering the real prompt reports it
        return
    if text is None:
        raise unsupported(field, f"the chat template refuses this value; it takes {', '.join(by_level)}")
    if set(by_level.values()) <= {text}:
        raise unsupported(field, "it makes no difference to the chat template's prompt")
    # This value gives the same prompt as a nonsense value, so the template fell back on its default level. That is
    # correct only if the value is that default.
    known = [level for level, own in by_level.items() if own != text or _names(level, own, by_level)]
    if effort not in known:
        raise unsupported(field, f"the chat template would take this value for another; it knows {', '.join(known)}")


def _names(level: str, text: str, by_level: dict[str, str]) -> bool:
    """Whether the prompt `text` mentions `level` more often than some other level's prompt does."""
    word = re.compile(rf"\b{level}\b", re.IGNORECASE)
    return any(len(word.findall(other)) < len(word.findall(text)) for other in by_level.values())
