"""The parts of the router that HTTP handlers call, and the helpers that the dialects share for calling them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np
from aiohttp import web

from rolltap._wire.chunks import ABORT, Chunk
from rolltap._wire.errors import error, invalid
from rolltap._wire.tensors import Array
from rolltap.router.catalog.catalog import Catalog
from rolltap.router.chat.conversation import Conversation
from rolltap.router.fronts.http.fields import ReplayFields, numbers
from rolltap.router.fronts.http.lazy_json import BYTES_PER_COST, Joined
from rolltap.router.fronts.idempotency import idempotency_key
from rolltap.router.generation.generator import Batches
from rolltap.router.request import Request
from rolltap.router.served import ServedModel, ServedModels
from rolltap.router.sessions.sessions import Sessions
from rolltap.router.sessions.settings import for_turn
from rolltap.router.sessions.turns import Turns
from rolltap.serving.process.call_memory import call_account, kept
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


async def failing_on_abort(batches: Batches) -> Batches:
    """Turns an abort into an error that SDKs retry, because an agent would take a partial reply for the answer."""
    async with aclosing(batches):
        async for batch in batches:
            if any(chunk.finish_reason == ABORT for chunk in batch):
                raise error("ROLLOUT_ABORTED", "the reply was aborted; send the request again", retry_after=1)
            yield batch


async def gather(batches: Batches) -> list[list[Chunk]]:
    """Waits for every rollout, and returns each rollout's chunks, in the order of their indices."""
    rollouts: dict[int, list[Chunk]] = defaultdict(list)
    async with aclosing(batches):
        async for batch in batches:
            for chunk in batch:
                rollouts[chunk.index].append(kept(chunk, copy=not chunk.finish_reason))
    # The reply joins one rollout's arrays at a time.
    call_account.get().charge(max((sum(chunk.nbytes for chunk in chunks) for chunks in rollouts.values()), default=0))
    return [rollouts[index] for index in sorted(rollouts)]


def cost_of(chunks: Sequence[Chunk]) -> int:
    """The cost of formatting these chunks, for `Later`. It leaves out the lazy values within."""
    return 64 + sum(2 * chunk.token_count + chunk.nbytes // BYTES_PER_COST for chunk in chunks)


def prompt_token_ids(chunks: Sequence[Chunk]) -> Joined:
    name = "prompt_token_ids"
    return numbers(np.concatenate([chunk.arrays[name] for chunk in chunks if name in chunk.arrays]))
