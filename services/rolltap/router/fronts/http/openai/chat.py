"""OpenAI's /v1/chat/completions, also under a session."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from rolltap._wire.chunks import STOP, Chunk, Delta, join_arrays
from rolltap._wire.errors import unsupported
from rolltap._wire.messages import assistant_dict
from rolltap.router.fronts.http.bodies import Json, converted, read_body
from rolltap.router.fronts.http.lazy_json import Joined
from rolltap.router.fronts.http.openai.conversation import ConversationFields
from rolltap.router.fronts.http.openai.envelope import FINISH_REASONS, CompletionFields, answer
from rolltap.router.fronts.http.openai.logprobs import token_entries
from rolltap.router.fronts.http.ranked_logprobs import ranked_scores
from rolltap.router.fronts.http.services import SERVICES, served
from rolltap.router.fronts.http.token_lists import Int32
from rolltap.router.model.vocabulary import Vocabulary


class ChatFields(CompletionFields, ConversationFields):
    messages: list[Any] = []  # noqa: RUF012 (pydantic copies a default)
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    return_logprob: bool = False  # the same, by its name on SGLang's /generate, which Miles's agents pass on
    top_logprobs: Int32 | None = None
    reasoning_effort: str | None = None


class _ChatForm:
    id_prefix = "chatcmpl-"
    kinds = ("chat.completion", "chat.completion.chunk")
    id_keys: tuple[str, ...] = ("token_ids", "response_token_ids")
    has_one_prompt = True

    def __init__(self, fields: ChatFields, vocabulary: Vocabulary, echoed: str) -> None:
        self._echoed = echoed
        self._fields = fields
        self._vocabulary = vocabulary
        self._calls: Counter[int] = Counter()  # the tool calls sent so far, by the choice's index

    def choice(self, chunks: Sequence[Chunk], *, piece: bool) -> Json:
        fields, last = self._fields, chunks[-1]
        message = assistant_dict(Delta.join([chunk.delta for chunk in chunks if chunk.delta]))
        for call in message.get("tool_calls", ()):
            if piece:
                call["index"] = self._calls[last.index]
            self._calls[last.index] += 1
        # Only the first piece has the role, because clients concatenate every string across the pieces.
        if not chunks[0].request_id:
            del message["role"]
        elif self._echoed:
            message["content"] = self._echoed + (message.get("content") or "")
        logprobs = None
        if fields.logprobs or fields.return_logprob or fields.top_logprobs:
            k, by_id = fields.nested(fields.top_logprobs), fields.return_tokens_as_token_ids
            logprobs = {"content": Joined(token_entries(join_arrays(chunks), self._vocabulary, k, by_id=by_id))}
        called = last.finish_reason == STOP and self._calls[last.index]
        return {
            "index": last.index,
            "delta" if piece else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if called else FINISH_REASONS.get(last.finish_reason),
        }


async def chat_completions(http: web.Request) -> web.StreamResponse:
    services, fields = http.app[SERVICES], await read_body(http, ChatFields)
    model = await served(http, fields.model)
    max_tokens = fields.max_tokens if fields.max_completion_tokens is None else fields.max_completion_tokens
    request = await fields.request(http, model, n=fields.n, max_tokens=max_tokens, top_logprobs=fields.top_logprobs)
    # With input_ids, no template runs, so there need be no messages.
    messages = fields.messages or ([] if fields.input_ids is None else [{"role": "user"}])
    conversation = await converted(
        lambda: fields.conversation(model, messages, fields.tools, fields.reasoning_effort, "reasoning_effort")
    )
    if "session" in http.match_info and (fields.echo or fields.prompt_logprobs is not None):
        raise unsupported("echo" if fields.echo else "prompt_logprobs", "a session's turn returns only its reply")
    prompt_k, last = fields.prompt_candidates(fields.top_logprobs or 0), conversation.messages[-1]
    form = _ChatForm(fields, model.vocabulary, last.content if fields.echo and last.role == "assistant" else "")
    batches = await services.converse(http, model, request, conversation, fields.token_ids)
    if prompt_k is None:
        return await answer(http, model, fields, request, batches, form)
    if (token_ids := fields.token_ids) is None:
        _, token_ids = await model.chat.tokenize(conversation)
    scores = ranked_scores(model.generator, request, {"messages": token_ids}, prompt_k)
    return await answer(http, model, fields, request, scores.beside(batches), form, scores, prompt_k)
