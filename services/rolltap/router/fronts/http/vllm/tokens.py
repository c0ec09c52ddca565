"""vLLM's /tokenize and /detokenize. The router answers them with its own copy of the model's tokenizer."""

from collections.abc import Callable
from typing import Any

import pydantic
from aiohttp import web

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.messages import json_values, to_json, to_messages
from rolltap._wire.tensors import Array
from rolltap.router.chat.conversation import Conversation, read_conversation
from rolltap.router.fronts.http.bodies import Json, Strict, converted, read_body, unknown_field
from rolltap.router.fronts.http.fields import engine_fields, token_array
from rolltap.router.fronts.http.json_arrays import numbers
from rolltap.router.fronts.http.lazy_json import Joined, in_slices
from rolltap.router.fronts.http.sending import send_json
from rolltap.router.fronts.http.services import served
from rolltap.router.fronts.http.token_lists import Int32
from rolltap.router.model.long_texts import LONG_CHARACTERS, on_thread
from rolltap.router.served import ServedModel
from rolltap.serving.options.validation import check_token_ids
from rolltap.v1.chat_pb2 import ChatRequest

_MAX_DECODED = 1 << 18  # tokens, or the context length if that is more


class TokenizeBody(Strict):
    model_config = pydantic.ConfigDict(extra="allow")  # so that a field which asks for nothing can pass

    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    messages: list[Any] | None = None
    tools: list[Json] = pydantic.Field(default_factory=list)
    chat_template_kwargs: Json = pydantic.Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        if self.add_special_tokens:
            raise unsupported("add_special_tokens", "the chat template writes any start token itself")
        if self.add_generation_prompt and self.continue_final_message:
            raise invalid("add_generation_prompt", "it cannot be true with continue_final_message")
        chat = ChatRequest(
            messages=to_messages(self.messages or []),
            tools=map(to_json, self.tools),
            chat_template_kwargs=json_values(self.chat_template_kwargs),
            continue_final_message=self.continue_final_message,
        )
        return read_conversation(chat)


class DetokenizeBody(Strict):
    model: str = ""
    tokens: list[Int32]


async def tokenize(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, TokenizeBody)
    model = await served(http, body.model)
    if unknown := engine_fields(body):
        raise unknown_field(min(unknown))
    if (body.prompt is None) == (body.messages is None):
        raise invalid("prompt", "set either this or messages")
    token_ids = await (_chat_tokens(model, body) if body.prompt is None else _text_tokens(model, body, body.prompt))

    def names(cut: slice) -> list[str]:
        return list(map(model.vocabulary.token_name, token_ids[cut].tolist()))

    reply = {"count": len(token_ids), "max_model_len": model.info.context_length, "tokens": numbers(token_ids)}
    strings = Joined(in_slices(len(token_ids), 4, names)) if body.return_token_strs else None
    return await send_json(http, reply | {"token_strs": strings})


async def detokenize(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, DetokenizeBody)
    model = await served(http, body.model)
    if len(body.tokens) > (most := max(model.info.context_length, _MAX_DECODED)):
        raise invalid("tokens", f"give at most {most}, not {len(body.tokens)}")
    check_token_ids(token_array(body.tokens), model.info, "tokens")
    text = await on_thread(len(body.tokens), lambda: model.vocabulary.decode(body.tokens))
    return await send_json(http, {"prompt": text})


async def _text_tokens(model: ServedModel, body: TokenizeBody, text: str) -> Array:
    for name in ("tools", "chat_template_kwargs", "continue_final_message"):
        if getattr(body, name):
            raise invalid(name, "it needs messages")

    def encode(piece: str) -> Array:
        return model.vocabulary.encode([piece], start_token=body.add_special_tokens is not False)[0]

    return await on_thread(len(text), lambda: _encoded(model, text, encode, "prompt"))


async def _chat_tokens(model: ServedModel, body: TokenizeBody) -> Array:
    conversation, template = model.chat.with_defaults(await converted(body.conversation)), model.template
    is_prompt = conversation.continues or body.add_generation_prompt is not False
    render = template.render if is_prompt else template.render_history
    return await on_thread(
        conversation.size, lambda: _encoded(model, render(conversation), template.tokens.encode, "messages")
    )


def _encoded(model: ServedModel, text: str, encode: Callable[[str], Array], field: str) -> Array:
    """Callers count tokens to find out whether a text fits, so only a very long text must fit the context."""
    if len(text) > LONG_CHARACTERS:
        model.vocabulary.check_fits(text, model.info.context_length, field, encode)
    return encode(text)
