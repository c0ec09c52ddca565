"""The parts of the router that HTTP handlers call, and how a request names its model, session and idempotency key."""

from dataclasses import dataclass, replace

from aiohttp import web

from rolltap._wire.errors import invalid
from rolltap._wire.tensors import Array
from rolltap.router.catalog.catalog import Catalog
from rolltap.router.chat.conversation import Conversation
from rolltap.router.fronts.http.fields import ReplayFields
from rolltap.router.fronts.idempotency import idempotency_key
from rolltap.router.generation.generator import Batches
from rolltap.router.request import Request
from rolltap.router.served import ServedModel, ServedModels
from rolltap.router.sessions.sessions import Sessions
from rolltap.router.sessions.settings import for_turn
from rolltap.router.sessions.turns import Turns
from rolltap.v1.generation_pb2 import Sampling


@dataclass(frozen=True)
class Services:
    catalog: Catalog
    sessions: Sessions
    turns: Turns

    async def check_replay(self, http: web.Request, fields: ReplayFields, request: Request) -> None:
        """Refuses a replay field that configures an output that neither the request nor its session asks for."""
        refusal = fields.lacking(request.outputs)
        if refusal and (session_id := http.match_info.get("session")):
            tree = await self.sessions.trees.load(session_id)
            if tree.stored.settings.evaluation:  # an evaluation session ignores the replay fields by design
                return
            refusal = fields.lacking(for_turn(tree, request, keep_candidates=True).outputs)
        if refusal:
            raise refusal

    async def sampling_of(self, http: web.Request, request: Request) -> Sampling:
        """The options that a request samples with, which in a session may be the session's."""
        if (session_id := http.match_info.get("session")) is None:
            return request.sampling
        return for_turn(await self.sessions.trees.load(session_id), request, keep_candidates=True).sampling

    async def converse(
        self,
        http: web.Request,
        model: ServedModel,
        request: Request,
        conversation: Conversation,
        token_ids: Array | None = None,
    ) -> Batches:
        """Starts a chat reply, or a session's turn if the path names a session.

        Outside a session, `token_ids` replace the prompt that the chat template would render.
        """
        if (session_id := http.match_info.get("session")) is None:
            return await model.chat.reply(keyed(http, request), conversation, token_ids)
        if token_ids is not None:
            raise invalid("input_ids", "a session makes its own token ids")
        return self.turns.take(model, session_id, request_key(http), request, conversation, keep_candidates=True)


SERVICES = web.AppKey("services", Services)
MODEL_SEGMENT = "served_model"


def models_at(http: web.Request) -> ServedModels:
    """The models that a request may reach. Under /models/NAME, the router behaves as if it served only that model."""
    models = http.app[SERVICES].catalog.models
    return models.only(name) if (name := http.match_info.get(MODEL_SEGMENT)) else models


async def served(http: web.Request, name: str = "") -> ServedModel:
    """The model that answers a request whose body names `name`. A session keeps its own, whatever the name."""
    services = http.app[SERVICES]
    if session_id := http.match_info.get("session"):
        return await services.sessions.model_of(session_id, services.catalog.models)
    return models_at(http).resolve(name)


async def current(http: web.Request) -> ServedModel:
    """The model of a control route, with the changes that other replicas have stored."""
    model = await served(http)
    await model.placement.refresh()
    return model


def caller_of(http: web.Request) -> str:
    return f"http:{http.remote}"


def request_key(http: web.Request) -> str:
    key = http.headers.get("Idempotency-Key", "")
    if not key.isascii():
        raise invalid("Idempotency-Key", "must be ASCII")
    return idempotency_key(key)


def keyed(http: web.Request, request: Request) -> Request:
    """Adds the Idempotency-Key header to a request outside a session. See `idempotency_key` in generation.proto."""
    return replace(request, idempotency_key=key) if (key := request_key(http)) else request
