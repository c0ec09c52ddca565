"""Runs a chat on the generator."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace

from rolltap._wire.errors import unsupported
from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.deltas import Choices
from rolltap.router.chat.template import ChatTemplate
from rolltap.router.chat.variables import check_variables
from rolltap.router.config import RouterConfig
from rolltap.router.generation.generator import Batches, Generator, stopping_at
from rolltap.router.parsing import MARKERS, ReplyParser, detect_formats
from rolltap.router.request import Prompt, Request
from rolltap.v1.chat_pb2 import Message

log = logging.getLogger(__name__)


class Chat:
    def __init__(self, generator: Generator, template: ChatTemplate, config: RouterConfig) -> None:
        self.generator = generator
        self.template = template
        reasoning, tool = detect_formats(template.source)
        self._formats = config.reasoning_parser or reasoning, config.tool_parser or tool
        self._takes_tools = config.tool_parser is not None or tool != "none"
        if template.source:
            log.info("chat uses the reasoning parser %s and the tool parser %s", *self._formats)

    async def reply(self, request: Request, conversation: Conversation, token_ids: Array | None = None) -> Batches:
        """`token_ids` replace what the template would make."""
        self.check(request, conversation)
        if token_ids is None:
            text, token_ids = await self.tokenize(conversation)
            prompt = self.generator.prompt(request, token_ids, "messages")
        else:
            prompt = self.generator.prompt(request, token_ids, "input_ids")
            text = self.generator.vocabulary.decoder(MARKERS).decode(token_ids[-32:].tolist(), last=True)
        return self.generate(request, prompt, self.choices(conversation, text))

    def check(self, request: Request, conversation: Conversation) -> None:
        self.generator.check(request)
        check_variables(self.template, conversation)
        if conversation.tools and not self._takes_tools:
            problem = "the chat template has no tool format that the router knows"
            raise unsupported("tools", f"{problem}; start it with --tool-parser (none returns calls as content)")

    def check_size(self, messages: Sequence[Message]) -> None:
        characters = sum(len(message.content) for message in messages)
        self.generator.vocabulary.check_size(characters, self.generator.model.context_length, "messages")

    async def tokenize(self, conversation: Conversation) -> tuple[str, Array]:
        """Renders and encodes, off the event loop."""

        def work() -> tuple[str, Array]:
            text = self.template.render(conversation)
            self.generator.vocabulary.check_size(len(text), self.generator.model.context_length, "messages")
            return text, self.template.tokens.encode(text)

        return await asyncio.to_thread(work)

    def choices(self, conversation: Conversation, prompt_text: str) -> Choices:
        tools, variables, ending = conversation.tools, conversation.variables, prompt_text[-256:]
        return Choices(lambda: ReplyParser(*self._formats, tools=tools, prompt=ending, template_kwargs=variables))

    def generate(self, request: Request, prompt: Prompt, choices: Choices) -> Batches:
        # A base model's config does not know the token that ends a turn in the template that it is trained on.
        end = self.template.end_of_turn
        if end is not None and end not in self.generator.model.eos_token_ids and not request.sampling.ignore_eos:
            request = stopping_at(request, [end])
        request = replace(request, shown_tokens=MARKERS | request.shown_tokens)
        return choices.parse(self.generator.generate(request, [prompt]))
