"""OpenAI's /v1/chat/completions and /v1/models, also under a session."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pydantic
from aiohttp import web

from rolltap._wire.chunks import STOP, Chunk, Delta, join_arrays
from rolltap._wire.errors import unsupported
from rolltap._wire.messages import assistant_dict, json_values, to_json, to_messages
from rolltap.router.chat.conversation import MAX_TOOLS, Conversation, read_conversation
from rolltap.router.fronts.http.backend import BACKEND
from rolltap.router.fronts.http.logprobs import token_entries
from rolltap.router.fronts.http.openai import FINISH_REASONS, CompletionFields, answer
from rolltap.router.fronts.http.options import Int32, token_array
from rolltap.router.fronts.http.wire import Json, errors_as, json_response, openai_error, read_body
from rolltap.router.vocabulary import Vocabulary
from rolltap.v1.chat_pb2 import ChatRequest

routes = web.RouteTableDef()


class ChatFields(CompletionFields):
    messages: list[Any] = []  # noqa: RUF012 (pydantic copies a default)
    input_ids: list[Int32] | None = None
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Int32 | None = None
    tools: list[Any] | None = pydantic.Field(None, max_length=MAX_TOOLS)
    tool_choice: str | dict[str, Any] = ""
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These have no effect. The last three are SGLang's, and here the parser decides what is text.
    service_tier: str = ""
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False

    def conversation(self, template_source: str) -> Conversation:
        if self.response_format not in (None, {"type": "text"}):
            raise unsupported("response_format", "only text is honoured: nothing constrains what is sampled")
        if self.tools and not self.parallel_tool_calls:
            raise unsupported("parallel_tool_calls", "nothing stops a model from making several calls")
        variables = dict(self.chat_template_kwargs or {})
        if self.reasoning_effort is not None:
            if "reasoning_effort" not in template_source:
                raise unsupported("reasoning_effort", "the chat template has no such setting")
            variables["reasoning_effort"] = self.reasoning_effort
        # With input_ids, no template runs, so there need be no messages.
        messages = self.messages or ([] if self.input_ids is None else [{"role": "user"}])
        chat = ChatRequest(
            messages=to_messages(messages),
            tools=map(to_json, self.tools or ()),
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else to_json(self.tool_choice),
            chat_template_kwargs=json_values(variables),
        )
        return read_conversation(chat)


class _ChatForm:
    id_prefix = "chatcmpl-"
    kinds = ("chat.completion", "chat.completion.chunk")

    def __init__(self, fields: ChatFields, vocabulary: Vocabulary) -> None:
        self._fields = fields
        self._vocabulary = vocabulary
        self._calls: Counter[int] = Counter()  # so far, by choice

    def choice(self, chunks: Sequence[Chunk], *, piece: bool) -> Json:
        fields, last = self._fields, chunks[-1]
        message = assistant_dict(Delta.join([chunk.delta for chunk in chunks if chunk.delta]))
        for call in message.get("tool_calls", ()):
            if piece:
                call["index"] = self._calls[last.index]
            self._calls[last.index] += 1
        if not chunks[0].request_id:  # clients join every string of the pieces, the role too
            del message["role"]
        logprobs = None
        if fields.logprobs or fields.top_logprobs:
            entries = token_entries(join_arrays(chunks), self._vocabulary, fields.nested(fields.top_logprobs))
            logprobs = {"content": entries}
        called = last.finish_reason == STOP and self._calls[last.index]
        return {
            "index": last.index,
            "delta" if piece else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if called else FINISH_REASONS.get(last.finish_reason),
        }


@routes.post("/v1/chat/completions")
@routes.post("/sessions/{session}/v1/chat/completions")
@errors_as(openai_error)
async def chat_completions(http: web.Request) -> web.StreamResponse:
    backend, fields = http.app[BACKEND], await read_body(http, ChatFields)
    max_tokens = fields.max_tokens if fields.max_completion_tokens is None else fields.max_completion_tokens
    request = fields.request(max_tokens=max_tokens, top_logprobs=fields.top_logprobs)
    token_ids = None if fields.input_ids is None else token_array(fields.input_ids)
    batches = await backend.converse(http, request, fields.conversation(backend.chat.template.source), token_ids)
    return await answer(http, fields, request, batches, _ChatForm(fields, backend.core.vocabulary))


@routes.get("/v1/models")
@routes.get("/sessions/{session}/v1/models")
async def models(http: web.Request) -> web.StreamResponse:
    model = http.app[BACKEND].core.model
    entry = {"id": model.name, "object": "model", "created": 0, "owned_by": "rolltap"}
    return json_response({"object": "list", "data": [{**entry, "max_model_len": model.context_length}]})
