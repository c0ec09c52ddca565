"""The bodies of /v1/messages and its token count, and their conversion to a `Conversation` and a `Request`."""

from dataclasses import replace
from typing import Annotated, Any

import pydantic
from aiohttp import web

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.messages import json_values
from rolltap.router.chat.conversation import Conversation, read_conversation
from rolltap.router.engines.options.fixed_fields import OWN_FIELDS, check_fixed, fixed
from rolltap.router.fronts.http.anthropic.history import History
from rolltap.router.fronts.http.anthropic.parts import CacheControl, read_part
from rolltap.router.fronts.http.anthropic.thinking import read_thinking, thinking_variables
from rolltap.router.fronts.http.anthropic.tools import Tools, read_choice
from rolltap.router.fronts.http.bodies import Json, Strict, unknown_field
from rolltap.router.fronts.http.fields import Int64
from rolltap.router.fronts.http.formats import read_format
from rolltap.router.fronts.http.labels import LabelFields
from rolltap.router.fronts.http.token_lists import Int32
from rolltap.router.grammar.constraint import only
from rolltap.router.request import Request
from rolltap.router.served import ServedModel
from rolltap.router.weight_pin import pin_for
from rolltap.v1.chat_pb2 import ChatRequest
from rolltap.v1.generation_pb2 import Sampling

_KEEP_THINKING = [{"edits": [{"type": "clear_thinking_20251015", "keep": keep}]} for keep in ("all", {"type": "all"})]
_FIXED = {
    **fixed(
        "the router never edits a history", ["compaction"], context_management=({}, {"edits": []}, *_KEEP_THINKING)
    ),
    **{name: OWN_FIELDS[name] for name in ("readouts", "edits")},
    **fixed("send the whole history instead", ["thread"]),
    **fixed(
        "only Anthropic's own service offers this",
        ("container", "diagnostics", "fallbacks", "inference_geo", "resumption"),
        mcp_servers=([],),
    ),
}
_FIXED_IN_OUTPUT = fixed("only max_tokens limits a reply", ["task_budget"])


class _OutputConfig(Strict):
    effort: str | None = None
    format: Json | None = None
    task_budget: Json | None = None


class PromptBody(Strict):
    """The fields that make the prompt."""

    model_config = pydantic.ConfigDict(extra="allow")  # for `_FIXED`; any other field is refused

    model: str = ""
    messages: list[Any]
    system: str | list[Any] = ""
    tools: list[Any] = pydantic.Field(default_factory=list)
    tool_choice: Json = pydantic.Field(default_factory=lambda: {"type": "auto"})
    thinking: Json | None = None
    output_config: Json = pydantic.Field(default_factory=dict)
    output_format: Json | None = None  # the earlier name of output_config.format
    chat_template_kwargs: Json = pydantic.Field(default_factory=dict)
    # Hints, which do not change what is sampled.
    cache_control: CacheControl | None = None
    metadata: Json = pydantic.Field(default_factory=dict)
    service_tier: str = ""
    speed: str = ""

    def conversation(self, model: ServedModel) -> Conversation:
        extra = self.model_extra or {}
        for name in sorted(extra.keys() - _FIXED.keys()):
            raise unknown_field(name)
        check_fixed(extra, _FIXED)
        output = read_part(_OutputConfig, self.output_config, "output_config")
        check_fixed(vars(output), _FIXED_IN_OUTPUT, "output_config.{}")
        if not self.messages:
            raise invalid("messages", "give at least one")
        tools = Tools(self.tools)
        choice, parallel = read_choice(self.tool_choice)
        history = History(self.system, self.messages, tools)
        # Before the texts are joined, since many references to one tool could take any amount of memory.
        model.vocabulary.check_size(history.least_characters, model.info.context_length, "messages")

        variables, sources = dict(self.chat_template_kwargs), {}
        asked = thinking_variables(model.template.source, read_thinking(self.thinking), history.effort or output.effort)
        for name, (value, source) in asked.items():
            if variables.get(name) not in (None, value):
                raise invalid(source, f"chat_template_kwargs gives {name} another value")
            variables[name], sources[name] = value, source
        messages = history.messages()
        chat = ChatRequest(
            messages=messages,
            continue_final_message=any(last.role == "assistant" and not last.tool_calls for last in messages[-1:]),
            tools=tools.shown,
            tool_choice=choice,
            parallel_tool_calls=parallel,
            chat_template_kwargs=json_values(variables),
        )
        return replace(
            read_conversation(chat), variable_fields=sources, deferred_tools=tools.deferred, calls_by_id=True
        )


class MessageBody(PromptBody, LabelFields):
    model_config = PromptBody.model_config

    max_tokens: Annotated[Int32, pydantic.Field(ge=1)] | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    # rolltap's own options
    seed: Int64 | None = None
    cache_salt: str = ""
    weight_version: str | None = None

    def conversation(self, model: ServedModel) -> Conversation:
        conversation = super().conversation(model)
        if conversation.messages[-1].tool_calls:
            problem = "a message with tool calls has ended, and cannot be continued; send their results"
            raise unsupported(f"messages[{len(self.messages) - 1}].content", problem)
        return conversation

    def request(self, http: web.Request) -> Request:
        sampling = Sampling(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed,
        )
        formats = {"output_config.format": self.output_config.get("format"), "output_format": self.output_format}
        return Request(
            sampling=sampling,
            stream=self.stream,
            cache_salt=self.cache_salt,
            labels=self.all_labels(http),
            constraint=only(*(read_format(given, field) for field, given in formats.items())),
            weight_pin=pin_for(self.weight_version),
        )
