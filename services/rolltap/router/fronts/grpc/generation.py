"""Serves GenerationService: generating, scoring and aborting."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import replace

import numpy as np

from rolltap._wire.codec.fields import Pieces
from rolltap._wire.codec.replies import chunk_field
from rolltap._wire.errors import invalid
from rolltap._wire.tensors import Array
from rolltap.router.fronts.grpc.messages import deadline, read_pin, read_request, responses
from rolltap.router.fronts.idempotency import idempotency_key
from rolltap.router.request import Request
from rolltap.router.served import ServedModels
from rolltap.router.shared_arrays import take_arrays
from rolltap.serving.auth.access import Access, Role
from rolltap.serving.auth.roles import authorization
from rolltap.serving.rpc.handlers import Context
from rolltap.v1.generation_pb2 import AbortRequest, AbortResponse, GenerateRequest, Prompt, Sampling, ScoreRequest


class GenerationFront:
    def __init__(self, models: ServedModels, access: Access) -> None:
        self._models = models
        self._access = access

    async def generate(self, message: GenerateRequest, context: Context) -> AsyncIterator[Pieces]:
        generator = self._models.resolve(message.model, exact=True).generator
        request = await read_request(message, context)
        if message.seeds:
            if message.sampling.HasField("seed") or len(message.seeds) != len(message.prompts):
                raise invalid("seeds", f"give one for each of the {len(message.prompts)} prompts, and no sampling.seed")
            request = _seeded(request, message.seeds[0])  # so that a worker which takes no seeds refuses the call
        generator.check(request, len(message.prompts))
        given = await generator.tokenize(_contents(message.prompts, "prompts[{}]"))
        prompts = [generator.prompt(request, token_ids, field) for field, token_ids in given.items()]
        for index, seed in enumerate(message.seeds):
            prompts[index] = replace(prompts[index], request=_seeded(request, seed))
        return responses(generator.generate(request, prompts), chunk_field, measured=True)

    async def score(self, message: ScoreRequest, context: Context) -> AsyncIterator[Pieces]:
        generator = self._models.resolve(message.model, exact=True).generator
        request = Request(
            sampling=Sampling(temperature=message.temperature if message.HasField("temperature") else None),
            outputs=message.outputs,
            capture=message.capture if message.HasField("capture") else None,
            cache_salt=message.cache_salt,
            labels=message.labels,
            edits=message.edits,
            arrays=await take_arrays(message.outputs.readouts, message.edits),
            weight_pin=read_pin(message),
            deadline=deadline(context),
            scoring=True,
            idempotency_key=idempotency_key(message.idempotency_key),
        )
        generator.check(request, len(message.items))
        before = _contents((item.prompt for item in message.items), "items[{}].prompt")
        after = _contents((item.completion for item in message.items), "items[{}].completion")
        given, scored = await generator.tokenize(before), await generator.tokenize(after, continues=True)
        prompts = [
            generator.scored(generator.prompt(request, given[first], first), scored[second], second)
            for first, second in zip(given, scored, strict=True)
        ]
        for index, item in enumerate(message.items):
            if item.HasField("chosen_token_ids"):
                field = f"items[{index}].chosen_token_ids"
                prompts[index] = generator.scored_at(request, prompts[index], item.chosen_token_ids, field)
        return responses(generator.generate(request, prompts), chunk_field, measured=True)

    async def abort(self, message: AbortRequest, context: Context) -> AbortResponse:
        if bool(message.request_ids) == message.all:
            raise invalid("request_ids", "set either these or `all`")
        key, fleet = idempotency_key(message.idempotency_key), self._models.fleet(message.model, exact=True)
        if message.all:
            self._access.require(Role.ADMIN, authorization(context.invocation_metadata()), "Abort with `all`")
            await fleet.aborts.publish([], key)
        else:
            await self._models.abort(list(message.request_ids), key)
        return AbortResponse()


def _seeded(request: Request, seed: int) -> Request:
    sampling = Sampling()
    sampling.CopyFrom(request.sampling)
    sampling.seed = seed
    return replace(request, sampling=sampling)


def _contents(prompts: Iterable[Prompt], path: str) -> dict[str, str | Array]:
    """Returns each prompt's text or token ids, keyed by its field path so that an error can name the field."""
    contents: dict[str, str | Array] = {}
    for index, prompt in enumerate(prompts):
        field = path.format(index)
        if prompt.HasField("text"):
            contents[f"{field}.text"] = prompt.text
        elif prompt.HasField("token_ids"):
            contents[f"{field}.token_ids"] = np.array(prompt.token_ids.ids, np.int32)
        else:
            raise invalid(field, "it is empty: set text or token_ids")
    return contents
