"""Stores and formats the rewards and metadata of a session and its turns. Miles's own server has no such route."""

import json
from collections.abc import Mapping

import pydantic
from aiohttp import web

from rolltap._wire.messages import json_values
from rolltap.router.fronts.http.bodies import Json, Strict, read_body
from rolltap.router.fronts.http.services import SERVICES, request_key
from rolltap.router.sessions.tree import Tree
from rolltap.v1.session_pb2 import AnnotateRequest


class _AnnotationBody(Strict):
    # A caller whose turn id is null or empty by mistake must not reward the whole session.
    never_null = frozenset({"request_id"})

    request_id: str = pydantic.Field("", min_length=1)
    reward: float | None = None
    metadata: Json = pydantic.Field(default_factory=dict)


async def annotate(http: web.Request) -> web.Response:
    body = await read_body(http, _AnnotationBody)
    request = AnnotateRequest(
        session_id=http.match_info["session"],
        request_id=body.request_id,
        reward=body.reward,
        metadata=json_values(body.metadata),
        idempotency_key=request_key(http),
    )
    await http.app[SERVICES].sessions.annotate(request)
    return web.Response(status=204)


def annotation_of(tree: Tree, request_id: str) -> Json | None:
    """A turn's reward and metadata, or the session's if `request_id` is empty. None if it has no annotation."""
    if (note := tree.merged_annotations.get(request_id)) is None:
        return None
    return {"reward": note.reward if note.HasField("reward") else None, "metadata": shown_metadata(note.metadata)}


def shown_metadata(stored: Mapping[str, str]) -> Json:
    """Stored metadata may hold NaN, which becomes null."""
    return {name: json.loads(text, parse_constant=lambda _: None) for name, text in stored.items()}
