"""Runs a chat request: renders its prompt, generates, and parses the replies."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from rolltap._wire.errors import unsupported
from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.deltas import ChoiceParsers
from rolltap.router.chat.families.base import ChatFamily, Parser
from rolltap.router.chat.joins import head_size
from rolltap.router.chat.prefill import ContinuationParser, check_constrained_prefill, check_prefill, prefill_text
from rolltap.router.chat.variables import check_variables, default_variables
from rolltap.router.generation.constraints import check_constraint, with_own_constraint
from rolltap.router.generation.generator import Batches, Generator, stopping_at
from rolltap.router.model.long_texts import on_thread
from rolltap.router.request import Prompt, Request, Transcript
from rolltap.v1.chat_pb2 import Message

log = logging.getLogger(__name__)

_PROMPT_END = 256  # how many of its last characters say where a prompt leaves the reply
# Within these bytes of new messages and of instructions and tools, a join takes a millisecond or two. A thread would
# add as much again.
_QUICK_ADDED, _QUICK_HEAD, _QUICK_MESSAGES = 4096, 32_768, 8


class Chat:
    def __init__(self, generator: Generator, family: ChatFamily, variables: str | None = None) -> None:
        """`variables` is --chat-template-kwargs."""
        self._variables = default_variables(family.template, variables)
        self._generator = generator
        self._family = family
        self._template = family.template
        if family.template.source:
            parsers = " and ".join(f"the {kind} parser {name}" for kind, name in family.parser_names.items())
            log.info("chat uses %s", parsers)

    def using(self, generator: Generator) -> "Chat":
        chat = copy.copy(self)
        chat._generator = generator
        return chat

    async def reply(self, request: Request, conversation: Conversation, token_ids: Array | None = None) -> Batches:
        """Returns the parsed replies. If `token_ids` is given, it is the prompt, and the template is not rendered."""
        conversation = self.with_defaults(conversation)
        self.check(request, conversation)
        if token_ids is None:
            text, token_ids = await self.tokenize(conversation)
            prompt = self._generator.prompt(request, token_ids, "messages")
        else:
            prompt = self._generator.prompt(request, token_ids, "input_ids")
            text = self._generator.vocabulary.decoder(self._family.shown_tokens).decode(
                token_ids[-32:].tolist(), last=True
            )
        request, choices = self.constrained(request, conversation, text), self.choices(conversation, text)
        return self.generate(request, prompt, choices, conversation.messages)

    def with_defaults(self, conversation: Conversation) -> Conversation:
        return replace(conversation, variables={**self._variables, **conversation.variables})

    def check(self, request: Request, conversation: Conversation) -> None:
        self._generator.check(request)
        check_variables(self._template, conversation)
        if conversation.continues:
            check_prefill(self._family, conversation)
        wants_calls = conversation.tools and conversation.parses_calls
        if wants_calls and (problem := self._family.tool_refusal(conversation.variables)):
            raise unsupported("tools", problem)
        if conversation.constrains_calls:
            if self._family.parser_names["tool"] == "none":
                raise unsupported(_calls_field(conversation), "it needs a tool format, and the router's is none")
            check_constraint(request, _calls_field(conversation))

    async def tokenize(self, conversation: Conversation) -> tuple[str, Array]:
        """Returns the prompt's text and token ids."""

        def work() -> tuple[str, Array]:
            text, encode = self._template.render(self.with_defaults(conversation)), self._template.tokens.encode
            self._generator.vocabulary.check_fits(text, self._generator.model.context_length, "messages", encode)
            return text, encode(text)

        return await on_thread(conversation.size, work)

    async def join(
        self, conversation: Conversation, reply_index: int, last_token_id: int, open_marker: str
    ) -> tuple[str, Array]:
        """Returns the text and token ids that follow a recorded reply. See `ChatFamily.join`."""
        added = conversation.messages[reply_index + 1 :]

        def work() -> tuple[str, Array]:
            text = "".join(_texts(added))
            self._generator.vocabulary.check_fits(text, self._generator.model.context_length, "messages")
            return self._family.join(conversation, reply_index, last_token_id, open_marker)

        size = sum(message.ByteSize() for message in added)
        if size <= _QUICK_ADDED and len(added) <= _QUICK_MESSAGES and head_size(conversation) <= _QUICK_HEAD:
            return work()
        return await on_thread(size, work)

    def constrained(self, request: Request, conversation: Conversation, prompt_text: str) -> Request:
        """Gives the request the grammar of a whole reply, if it or the conversation asks for a constraint."""
        request, conversation = with_own_constraint(request), _with_all_tools(conversation)
        if not (request.constraint or conversation.constrains_calls):
            return request
        if conversation.continues:
            check_constrained_prefill(self._family, conversation)
        if self._family.parser_names["tool"] == "none":
            conversation = replace(conversation, parses_calls=False)
        content, field = request.constraint[:2] if request.constraint else (None, _calls_field(conversation))
        if conversation.tool_choice.required:
            field = "tools"  # the reply has no content, so only a tool's schema can be at fault
        phases = partial(self._family.phases, conversation, content, prompt_text[-_PROMPT_END:])
        return replace(request, new_phases=(phases, field))

    def choices(self, conversation: Conversation, prompt_text: str) -> ChoiceParsers:
        conversation, prompt_end = _with_all_tools(conversation), prompt_text[-_PROMPT_END:]
        new_parser: Callable[[], Parser] = partial(self._family.parser, conversation, prompt_end)
        if conversation.continues:
            new_parser = partial(ContinuationParser, new_parser, prefill_text(conversation))
        return ChoiceParsers(new_parser, stops_in_reasoning=conversation.stops_in_reasoning)

    def generate(
        self, request: Request, prompt: Prompt, choices: ChoiceParsers, messages: Sequence[Message]
    ) -> Batches:
        """A reply that is recorded has `messages` before it in its record."""
        if not request.sampling.ignore_eos:
            # The engine stops only at the config's end tokens, and a base model's config lacks those of a template.
            request = stopping_at(request, self._family.stop_token_ids.difference(self._generator.model.eos_token_ids))
        shown = self._family.shown_tokens | request.shown_tokens
        request = replace(request, shown_tokens=shown, transcript=Transcript(messages, choices.whole_reply))
        if not choices.stops_in_reasoning:
            request = replace(request, new_reasoning_tracker=choices.new_reasoning_tracker)
        has_stops = request.sampling.stop or request.sampling.stop_token_ids
        decoder = self._generator.vocabulary.decoder(request.shown_tokens) if has_stops else None
        return choices.parse(self._generator.generate(request, [prompt]), decoder)


def _with_all_tools(conversation: Conversation) -> Conversation:
    if not conversation.deferred_tools:
        return conversation
    return replace(conversation, tools=[*conversation.tools, *conversation.deferred_tools])


def _calls_field(conversation: Conversation) -> str:
    return "tool_choice" if conversation.tool_choice.required else "parallel_tool_calls"


def _texts(messages: Sequence[Message]) -> Iterator[str]:
    """The texts that every template writes. Many leave out earlier reasoning."""
    for message in messages:
        yield message.content
        yield from (call.arguments for call in message.tool_calls)
