"""The grammar of a chat's reply: free reasoning, and then the content or the calls that the request allows."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from rolltap._wire.errors import invalid, unsupported
from rolltap.router.chat.conversation import Conversation
from rolltap.router.grammar.arguments import Tool
from rolltap.router.grammar.constraint import check_depth
from rolltap.router.grammar.nodes import SPACE, Maybe, Node, Regex, chain, one_of, one_or_more
from rolltap.router.grammar.phases import Phase
from rolltap.router.parsing.formats.kinds import ChannelFormat, ReasoningFormat, ToolFormat

# The names that every format's parser reads back, and that JSON writes unchanged.
_NAME = re.compile(r"[\w.:/@+\-]+")
# Llama's calls have no opener, so its content is told from them by the first character.
_NOT_A_CALL = Regex(r"[^{<;\s][\s\S]*")


def reply_phases(
    reasoning: ReasoningFormat | None,
    tools: ToolFormat | None,
    conversation: Conversation,
    content: Node | None,
    prompt_end: str,
) -> Phase:
    """For a reply that `ReplyParser` reads. With no `content`, the model may write any."""
    must_call, calls = conversation.tool_choice.required, None
    if tools and conversation.tools and conversation.parses_calls:
        calls = _calls(tools, conversation)
    free = content is None and not must_call
    if free and tools and not tools.opener:
        content, free = _NOT_A_CALL, False
    options = [] if must_call or content is None else [content]
    if tools and calls is not None:
        options.append(chain(tools.opener, calls))

    def answer(lead: Node, *others: Node) -> Phase:
        if free and tools and calls is not None:
            return Phase().until(tools.opener, Phase(calls))
        return Phase(one_of([*others, chain(lead, one_of(options))]))

    if reasoning is None:
        return answer("")
    thinking, prompt_end = Phase().until(reasoning.closer, answer(SPACE)), prompt_end.rstrip()
    if conversation.continues:
        return thinking if conversation.continues_reasoning else answer("")
    if prompt_end.endswith(reasoning.closer):
        return answer("")
    if reasoning.starts_inside or prompt_end.endswith(reasoning.opener):
        return thinking
    return answer("", chain(Maybe("\n"), reasoning.opener)).if_starts_with(reasoning.opener, thinking)


def channel_phases(form: ChannelFormat, conversation: Conversation, content: Node | None) -> Phase:
    """For a reply that `ChannelParser` reads. Each header is constrained, since it says what its body is."""
    must_call = conversation.tool_choice.required
    options: list[Node] = []
    free_headers = [form.reasoning_header]
    if content is not None and not must_call:
        options.append(chain(one_of(form.content_headers), content, Maybe(form.closer)))
    elif not must_call:
        free_headers += form.content_headers
    if conversation.tools and conversation.parses_calls:
        call = _call(form.write_call, conversation)
        calls = one_or_more(call, form.closer + form.start) if conversation.tool_choice.parallel else call
        options.append(chain(calls, Maybe(form.closer)))
    message, body = one_of([*free_headers, *options]), Phase()
    following = chain(form.start, message)
    first, later = Phase(message), Phase(following if must_call or content is not None else Maybe(following))
    for header in free_headers:
        first.if_starts_with(header, body)
        later.if_starts_with(form.start + header, body)
    body.until(form.closer, later)
    if not conversation.continues:
        return first
    return body if content is None or conversation.continues_reasoning else Phase(chain(content, Maybe(form.closer)))


def _calls(form: ToolFormat, conversation: Conversation) -> Node:
    """From after the first opener to the reply's end."""
    call, parallel = _call(form.write_call, conversation), conversation.tool_choice.parallel
    if form.block:
        lead, between, tail = form.block
        return chain(lead, one_or_more(call, between) if parallel else call, tail, form.closer, SPACE)
    return chain(one_or_more(call, chain(SPACE, form.opener)) if parallel else call, SPACE)


def _call(write: Callable[[Tool], Node], conversation: Conversation) -> Node:
    named = conversation.tool_choice.name
    tools = [(index, tool["function"]) for index, tool in enumerate(conversation.tools)]
    return one_of(write(_tool(each, f"tools[{index}]")) for index, each in tools if named in ("", each["name"]))


def _tool(function: Mapping[str, Any], field: str) -> Tool:
    if not _NAME.fullmatch(function["name"]):
        raise unsupported(field, "a constrained call needs a name of letters, digits and the signs _ . : / @ + -")
    if not isinstance(schema := function.get("parameters") or {"properties": {}}, Mapping):
        raise invalid(field, "its parameters must be a JSON Schema, which is an object")
    check_depth(schema, field)
    return Tool(function["name"], schema, function.get("strict") is True, field)
