"""Handlers that create, read and delete sessions and fetch their samples, as Miles's session server does."""

import asyncio
import json
from collections.abc import Sequence

import pydantic
from aiohttp import web

from rolltap._wire.chunks import LENGTH
from rolltap._wire.errors import PermissionDeniedError
from rolltap._wire.messages import json_values
from rolltap.router.fronts.http.bodies import Json, json_response, read_body
from rolltap.router.fronts.http.fields import Int64, ReadoutFields, SamplingFields
from rolltap.router.fronts.http.guard import GUARD
from rolltap.router.fronts.http.labels import LabelFields
from rolltap.router.fronts.http.miles.annotations import annotation_of, shown_metadata
from rolltap.router.fronts.http.miles.samples import SamplesBody, send_samples
from rolltap.router.fronts.http.queries import Query, read_query
from rolltap.router.fronts.http.services import MODEL_SEGMENT, SERVICES, models_at, request_key, served
from rolltap.router.fronts.http.token_lists import Int32
from rolltap.router.sessions.part_codec import load_part, prompt_part
from rolltap.router.sessions.tokenizers import check_tokenizer
from rolltap.router.sessions.tree import Tree, TurnNode
from rolltap.serving.auth.access import Role
from rolltap.v1.chat_pb2 import Message
from rolltap.v1.generation_pb2 import Outputs
from rolltap.v1.session_pb2 import SessionSettings


class CreateBody(SamplingFields, ReadoutFields, LabelFields):
    model_config = pydantic.ConfigDict(extra="forbid")
    never_null = frozenset(
        {"evaluation", "extend_after_length", "strict_matching", "lock_sampling", "keep_repeated_prompts"}
    )

    model: str = ""
    evaluation: bool = False
    extend_after_length: bool = False
    strict_matching: bool = False
    lock_sampling: bool = False
    keep_repeated_prompts: bool = False
    metadata: Json = pydantic.Field(default_factory=dict)
    max_tokens: Int32 | None = None
    seed: Int64 | None = None
    top_logprobs: Int32 | None = None
    weight_version: str | None = None
    extra_key: str = ""


class _Records(Query):
    all: bool = False


async def create_session(http: web.Request) -> web.Response:
    body = await read_body(http, CreateBody)
    model = models_at(http).resolve(body.model, exact=True)
    outputs = Outputs(top_logprobs=body.top_logprobs, readouts=body.readout_messages())
    settings = SessionSettings(
        model=body.model or http.match_info.get(MODEL_SEGMENT, ""),
        evaluation=body.evaluation,
        extend_after_length=body.extend_after_length,
        strict_matching=body.strict_matching,
        lock_sampling=body.lock_sampling,
        keep_repeated_prompts=body.keep_repeated_prompts,
        metadata=json_values(body.metadata),
        weight_version=body.weight_version,
        cache_salt=body.extra_key,
        sampling=body.sampling(max_tokens=body.max_tokens, seed=body.seed),
        outputs=outputs if outputs.ListFields() else None,
        labels=body.all_labels(http),
    )
    session = await http.app[SERVICES].sessions.create(model, settings, request_key(http))
    return json_response({"session_id": session.id})


async def get_session(http: web.Request) -> web.Response:
    trees = http.app[SERVICES].sessions.trees
    tree = await trees.load(http.match_info["session"])
    every = (await read_query(http, _Records)).all
    turns, records = list(tree.turns.values()), []
    for turn in turns if every or not turns else turns[-1].path():  # Miles shows the branch of the latest turn
        _, prompt = await load_part(trees.store, tree.id, prompt_part(turn.exchange.first_request_id))
        _, reply = await load_part(trees.store, tree.id, turn.stored.request_id)
        records.append(_record(turn, prompt.messages, reply.messages[0]) | _annotated(tree, turn.stored.request_id))
    metadata = shown_metadata(tree.stored.settings.metadata)
    body = {"session_id": tree.id, "records": records, "metadata": metadata, **_annotated(tree, "")}
    # Stored metadata may hold integers that are too large for orjson, so this uses json.
    return web.json_response(text=await asyncio.to_thread(json.dumps, body))


async def delete_session(http: web.Request) -> web.Response:
    await http.app[SERVICES].sessions.delete(http.match_info["session"], request_key(http))
    return web.Response(status=204)


async def get_samples(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, SamplesBody)
    services = http.app[SERVICES]
    tree = await services.sessions.trees.load(http.match_info["session"])
    vocabulary = (await served(http)).vocabulary
    # The file has each sample's text, which only the session's own tokenizer decodes correctly.
    await check_tokenizer(services.sessions.trees.store, tree, vocabulary)
    if isinstance(reward := body.metadata.get("reward"), int | float) and _may_reward(http):
        await services.sessions.rewards.send_unstored(tree, float(reward))
    spans = services.catalog.models.default.config.miles_weight_spans
    return await send_samples(http, services.sessions, tree, vocabulary, body, spans=spans)


def _may_reward(http: web.Request) -> bool:
    """An agent's API key is the client token, and it must not give itself a score."""
    try:
        http.app[GUARD].require(http, Role.ADMIN, "a reward")
    except PermissionDeniedError:
        return False
    return True


def _annotated(tree: Tree, request_id: str) -> Json:
    return {"annotation": annotation} if (annotation := annotation_of(tree, request_id)) else {}


def _record(turn: TurnNode, added: Sequence[Message], reply: Message) -> Json:
    finish_reason = "length" if turn.stored.finish_reason == LENGTH else "tool_calls" if reply.tool_calls else "stop"
    return {
        "timestamp": turn.exchange.stored_at,
        # A record has the form of a chat completion, whichever route took the turn.
        "method": "POST",
        "path": "/v1/chat/completions",
        "status_code": 200,
        "request_id": turn.stored.request_id,
        "parent_request_id": turn.exchange.stored.parent_request_id or None,
        "request": {"messages": [_message(message) for message in added]},
        "response": {"choices": [{"message": _message(reply), "finish_reason": finish_reason}]},
    }


def _message(message: Message) -> Json:
    optional = {
        "reasoning_content": message.reasoning_content,
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ],
    }
    return {"role": message.role, "content": message.content, **{k: v for k, v in optional.items() if v}}
