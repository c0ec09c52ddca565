"""Turns a rollout's chunks into a message, and into the events that stream it."""

from collections import deque

import orjson

from rolltap._wire.chunks import LENGTH, Chunk, Delta
from rolltap.router.fronts.http.anthropic.thinking import sign
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.sampling_params import stop_string
from rolltap.router.fronts.http.usage import Usage
from rolltap.router.request import Request
from rolltap.router.served import ServedModel
from rolltap.v1.chat_pb2 import ToolCall


class Reply:
    def __init__(self, model: ServedModel, name: str, request: Request, *, hides_thinking: bool) -> None:
        """`name` is the model's name in the message."""
        self.message: Json = {}  # whole after the last chunk
        self._model = model
        self._name = name
        self._request = request
        self._hides_thinking = hides_thinking
        self._usage = Usage(1)
        self._blocks: list[Json] = []  # those that have ended, so their count is the index of the next
        self._events: list[Json] = []
        self._open: str | None = None  # the type of the text or thinking block that is being written
        self._texts: list[str] = []  # of that block
        # Enough tokens to hold any stop sequence.
        self._last_tokens = deque[int](maxlen=max((len(stop.encode()) for stop in request.sampling.stop), default=0))

    def add(self, chunk: Chunk) -> list[Json]:
        """Returns the events for the rollout's next chunk."""
        self._usage.add(chunk)
        self._last_tokens.extend(chunk.token_ids)
        if not self.message:
            self._start(chunk.request_id)
        delta = chunk.delta or Delta()
        self._write("thinking", delta.reasoning_content)
        self._write("text", delta.content)
        for call in delta.tool_calls:
            self._call(call)
        if chunk.finish_reason:
            self._finish(chunk)
        events, self._events = self._events, []
        return events

    def _start(self, request_id: str) -> None:
        self.message = {
            "id": request_id,
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._counts(),
        }
        self._events.append({"type": "message_start", "message": self.message})

    def _write(self, kind: str, text: str) -> None:
        if not text:
            return
        if self._open != kind:
            self._close()
            self._open = kind
            unsigned = {"signature": ""} if kind == "thinking" else {}
            self._emit("start", content_block={"type": kind, kind: "", **unsigned})
        self._texts.append(text)
        # Hidden thinking still sends deltas, or a client would take a long thought for a stalled stream.
        shown = "" if kind == "thinking" and self._hides_thinking else text
        self._emit("delta", delta={"type": f"{kind}_delta", kind: shown})

    def _close(self) -> None:
        kind, text, self._open, self._texts = self._open, "".join(self._texts), None, []
        if kind == "thinking":
            shown, signature = ("", sign(text)) if self._hides_thinking else (text, sign(""))
            self._emit("delta", delta={"type": "signature_delta", "signature": signature})
            self._end_block({"type": "thinking", "thinking": shown, "signature": signature})
        elif kind == "text":
            self._end_block({"type": "text", "text": text})

    def _call(self, call: ToolCall) -> None:
        self._close()
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        self._emit("start", content_block=block)
        self._emit("delta", delta={"type": "input_json_delta", "partial_json": call.arguments})
        self._end_block(block | {"input": orjson.Fragment(call.arguments)})  # a number keeps the model's digits

    def _end_block(self, block: Json) -> None:
        self._emit("stop")
        self._blocks.append(block)

    def _emit(self, name: str, **body: Json) -> None:
        self._events.append({"type": f"content_block_{name}", "index": len(self._blocks), **body})

    def _finish(self, last: Chunk) -> None:
        self._close()
        reason, sequence = self._stop(last)
        ending, usage = {"stop_reason": reason, "stop_sequence": sequence}, self._counts()
        # A new dict, since an unsent event may hold the old one.
        self.message = self.message | ending | {"content": self._blocks, "usage": usage}
        self._events += [{"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]

    def _stop(self, last: Chunk) -> tuple[str, str | None]:
        """Returns the stop reason, and the stop sequence if one ended the reply."""
        if last.finish_reason == LENGTH:
            is_full = self._usage.counts()["total_tokens"] >= self._model.info.context_length
            return "model_context_window_exceeded" if is_full else "max_tokens", None
        if any(block["type"] == "tool_use" for block in self._blocks):
            return "tool_use", None
        sequence = stop_string(self._model.vocabulary, self._request, list(self._last_tokens))
        return "end_turn" if sequence is None else "stop_sequence", sequence

    def _counts(self) -> Json:
        """Unlike OpenAI's count of the prompt, `input_tokens` leaves out the cached tokens."""
        counts = self._usage.counts()
        cached = counts["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": counts["prompt_tokens"] - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": counts["completion_tokens"],
        }
