"""OpenAI's Responses API."""

import time
from bisect import bisect_left
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import accumulate, count

from aiohttp import web

from rolltap._wire.chunks import LENGTH, STOP, Chunk, Delta
from rolltap._wire.errors import RolltapError
from rolltap.router.fronts.http.batches import failing_on_abort
from rolltap.router.fronts.http.bodies import Json, converted, read_body
from rolltap.router.fronts.http.errors import openai_error
from rolltap.router.fronts.http.events import send_events
from rolltap.router.fronts.http.lazy_json import Later
from rolltap.router.fronts.http.openai.logprobs import token_entries
from rolltap.router.fronts.http.openai.responses_input import ResponseFields, translate
from rolltap.router.fronts.http.openai.responses_output import Output
from rolltap.router.fronts.http.sending import send_json
from rolltap.router.fronts.http.services import SERVICES, served
from rolltap.router.generation.generator import Batches
from rolltap.router.served import ServedModel
from rolltap.serving.options.validation import temperature_of
from rolltap.serving.process.call_memory import kept
from rolltap.v1.generation_pb2 import Sampling


async def create_response(http: web.Request) -> web.StreamResponse:
    services = http.app[SERVICES]
    fields = await read_body(http, ResponseFields)
    model = await served(http, fields.model)
    request = await fields.request(http, model, max_tokens=fields.max_output_tokens, top_logprobs=fields.top_logprobs)
    conversation = await converted(lambda: translate(fields, model))
    reply = _Reply(http, model, fields, await services.sampling_of(http, request))
    batches = await services.converse(http, model, request, conversation, fields.token_ids)
    events = reply.events(failing_on_abort(batches))
    if fields.stream:
        return await send_events(http, events, reply.error_event, named=True)
    async for batch in events:
        last = batch[-1:]
    return await send_json(http, last[0]["response"])


class _Reply:
    """Builds one response as a stream of events. The last event holds the whole response."""

    def __init__(self, http: web.Request, model: ServedModel, fields: ResponseFields, sampling: Sampling) -> None:
        self._http = http
        self._fields = fields
        self._sampling = sampling
        self._model = fields.model or model.name
        self._vocabulary = model.vocabulary
        self._created_at = int(time.time())
        self._numbers = count()
        self._chunks: list[Chunk] = []

    async def events(self, batches: Batches) -> AsyncGenerator[list[Json], None]:
        """Yields the events. It yields none before the first chunk, so that a refusal still gets its HTTP status."""
        output = None
        async with aclosing(batches):
            async for batch in batches:
                batch = list(map(kept, batch))  # lazy logprobs refer to these chunks until the end
                self._chunks += batch
                events: list[Json] = []
                if output is None:
                    output = Output(batch[0].request_id, logprobs=self._fields.wants_logprobs)
                    begun = self._response("in_progress")
                    events += [{"type": f"response.{name}", "response": begun} for name in ("created", "in_progress")]
                for chunk in batch:
                    output.add(chunk.delta or Delta(), self._logprobs(chunk))
                events += self._last_events(output) if batch[-1].finish_reason else output.take_events()
                yield [{**event, "sequence_number": next(self._numbers)} for event in events]

    def error_event(self, failure: RolltapError, status: int) -> Json:
        """Returns an error event that has its fields both at the top level and under "error".

        The API defines the first form, but the official client raises only on the second.
        """
        body = openai_error(failure, status)
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}

    def _logprobs(self, chunk: Chunk) -> list[Later]:
        fields = self._fields
        k = fields.nested(fields.top_logprobs)
        return token_entries(chunk.arrays, self._vocabulary, k) if fields.wants_logprobs else []

    def _last_events(self, output: Output) -> list[Json]:
        fields, reason = self._fields, self._chunks[-1].finish_reason
        status = "completed" if reason == STOP else "incomplete"
        output.end(status)
        response = self._response(status) | {"output": output.items, "usage": self._usage()}
        if reason == LENGTH:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response |= fields.described(self._http, self._vocabulary, self._chunks, fields.top_logprobs)
        return [*output.take_events(), {"type": f"response.{status}", "response": response}]

    def _response(self, status: str) -> Json:
        fields = self._fields
        constrained = fields.tool_choice not in ("auto", "none") or not fields.parallel_tool_calls
        echoed = ("instructions", "metadata", "tool_choice")
        return {
            "id": self._chunks[0].request_id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "max_output_tokens": self._sampling.max_tokens or None,
            "temperature": temperature_of(self._sampling),
            "top_p": self._sampling.top_p or 1.0,
            "parallel_tool_calls": self._fields.parallel_tool_calls,
            # `strict` reports whether a tool's schema was enforced, which it is only in a constrained call.
            "tools": [tool | {"strict": constrained and tool.get("strict") is True} for tool in fields.tools],
            "text": {"format": fields.text.get("format") or {"type": "text"}},
            **{name: getattr(self._fields, name) for name in echoed},
        }

    def _usage(self) -> Json:
        prompt = sum(len(chunk.arrays.get("prompt_token_ids", ())) for chunk in self._chunks)
        sampled = sum(chunk.token_count for chunk in self._chunks)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self._chunks[-1].cached_tokens, "cache_write_tokens": 0},
            "output_tokens": sampled,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": prompt + sampled,
        }

    def _reasoning_tokens(self) -> int:
        """Counts the tokens up to the end of the reasoning.

        It counts by bytes, because one chunk may hold both reasoning and content.
        """
        thought = "".join(chunk.delta.reasoning_content for chunk in self._chunks if chunk.delta).encode()
        if not thought:
            return 0
        token_ids = (token for chunk in self._chunks for token in chunk.token_ids)
        pieces = [self._vocabulary.token_bytes[token] for token in token_ids]
        end = max(b"".join(pieces).find(thought), 0) + len(thought)
        return min(bisect_left(list(accumulate(map(len, pieces))), end) + 1, len(pieces))
