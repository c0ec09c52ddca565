"""Turns a reply's deltas into a response's output items, and the events that announce them."""

from dataclasses import dataclass, field
from typing import Any

from rolltap._wire.chunks import Delta
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.lazy_json import Joined, Later
from rolltap.v1.chat_pb2 import ToolCall


@dataclass
class _Draft:
    """A reasoning or message item that is still being written."""

    place: Json  # the ids and indices by which events refer to the item's only content part
    texts: list[str] = field(default_factory=list)
    logprobs: list[Later] = field(default_factory=list)


class Output:
    """Collects a response's output items and events.

    Only a message item can hold logprobs. So if logprobs are wanted, one message stays open until the end and receives
    them all.
    """

    def __init__(self, request_id: str, *, logprobs: bool) -> None:
        self.items: list[Json] = []
        self._request_id = request_id
        self._wants_logprobs = logprobs
        self._events: list[Json] = []
        self._unsent_logprobs: list[Later] = []
        self._reasoning: _Draft | None = None
        self._message: _Draft | None = None

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def add(self, delta: Delta, logprobs: list[Later]) -> None:
        self._unsent_logprobs += logprobs
        if delta.reasoning_content:
            self._think(delta.reasoning_content)
        if delta.content or delta.tool_calls:
            self._end_reasoning("completed")
        if delta.content:
            self._say(delta.content)
        for call in delta.tool_calls:
            if not self._wants_logprobs:
                self._end_message("completed")
            self._call(call)

    def end(self, status: str) -> None:
        self._end_reasoning(status)
        # Even an empty reply needs an item, to represent it in a later request's history.
        if self._unsent_logprobs or not self.items:
            self._say("")
        self._end_message(status)

    def _think(self, text: str) -> None:
        if self._reasoning is None:
            self._reasoning = self._draft("rs", {"type": "reasoning", "summary": []}, _reasoning_part(""))
        self._reasoning.texts.append(text)
        self._emit("reasoning_text.delta", **self._reasoning.place, delta=text)

    def _end_reasoning(self, status: str) -> None:
        if draft := self._reasoning:
            text, self._reasoning = "".join(draft.texts), None
            self._emit("reasoning_text.done", **draft.place, text=text)
            self._end_draft(draft, _reasoning_part(text), status)

    def _say(self, text: str) -> None:
        if self._message is None:
            self._message = self._draft("msg", {"type": "message", "role": "assistant"}, _text_part("", []))
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        self._message.texts.append(text)
        self._message.logprobs += logprobs
        self._emit("output_text.delta", **self._message.place, delta=text, logprobs=Joined(logprobs))

    def _end_message(self, status: str) -> None:
        if draft := self._message:
            text, self._message = "".join(draft.texts), None
            self._emit("output_text.done", **draft.place, text=text, logprobs=Joined(draft.logprobs))
            self._end_draft(draft, _text_part(text, draft.logprobs), status)

    def _call(self, call: ToolCall) -> None:
        place = self._begin("fc", {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""})
        self._emit("function_call_arguments.delta", **place, delta=call.arguments)
        self._emit("function_call_arguments.done", **place, name=call.name, arguments=call.arguments)
        self._finish(place, arguments=call.arguments, status="completed")

    def _draft(self, prefix: str, item: Json, part: Json) -> _Draft:
        place = {**self._begin(prefix, {**item, "content": []}), "content_index": 0}
        self._emit("content_part.added", **place, part=part)
        return _Draft(place)

    def _end_draft(self, draft: _Draft, part: Json, status: str) -> None:
        self._emit("content_part.done", **draft.place, part=part)
        self._finish(draft.place, content=[part], status=status)

    def _begin(self, prefix: str, item: Json) -> Json:
        index = len(self.items)
        item = {"id": f"{prefix}_{self._request_id}_{index}", **item, "status": "in_progress"}
        self.items.append(item)
        self._emit("output_item.added", output_index=index, item=item)
        return {"item_id": item["id"], "output_index": index}

    def _finish(self, place: Json, **final: Any) -> None:
        index = place["output_index"]
        self.items[index] = self.items[index] | final  # a new dict, since an unsent event may hold the old one
        self._emit("output_item.done", output_index=index, item=self.items[index])

    def _emit(self, name: str, /, **body: Any) -> None:
        self._events.append({"type": f"response.{name}", **body})


def _reasoning_part(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def _text_part(text: str, logprobs: list[Later]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": Joined(logprobs)}
