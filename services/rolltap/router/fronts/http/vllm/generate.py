"""vLLM's /inference/v1/generate, which takes and returns token ids."""

from aiohttp import web

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.ids import new_id
from rolltap._wire.tensors import Array, to_tensor
from rolltap.router.fronts.http.batches import gather
from rolltap.router.fronts.http.bodies import read_body
from rolltap.router.fronts.http.errors import vllm_error
from rolltap.router.fronts.http.events import send_events
from rolltap.router.fronts.http.fields import engine_fields, token_array
from rolltap.router.fronts.http.prompt_scores import PromptScores, Wanted, padded_rows, scoring_request
from rolltap.router.fronts.http.sampling_params import check, engine_options, read_params
from rolltap.router.fronts.http.sending import send_json
from rolltap.router.fronts.http.services import keyed, served
from rolltap.router.fronts.http.vllm.body import GenerateBody, SamplingParams
from rolltap.router.fronts.http.vllm.replies import ReplyWriter
from rolltap.router.generation.generator import Generator
from rolltap.router.request import Request
from rolltap.router.weight_pin import pin_for
from rolltap.v1.generation_pb2 import SAMPLING_MASK_MODE_SELECTED, Outputs

_ROWS = "sampling_params.prompt_logprob_token_ids"


async def generate(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, GenerateBody)
    model = await served(http, body.model)
    generator, params = model.generator, read_params(SamplingParams, body.sampling_params)
    request = _checked_request(generator, body, params, body.all_labels(http))
    prompt = generator.prompt(request, token_array(body.token_ids), "token_ids")
    scores = _prompt_scores(generator, request, params, prompt.token_ids)

    writer = ReplyWriter(body, params, request, model.vocabulary)
    batches = generator.generate(keyed(http, request), [prompt])
    if body.stream:
        return await send_events(http, writer.events(batches), vllm_error)
    rollouts = await gather(scores.beside(batches) if scores else batches)
    name = body.model or model.name
    return await send_json(http, writer.reply(rollouts, name, scores.of(0) if scores else None))


def _checked_request(
    generator: Generator, body: GenerateBody, params: SamplingParams, labels: dict[str, str]
) -> Request:
    outputs = Outputs()
    if params.logprob_token_ids:
        if params.logprobs != len(params.logprob_token_ids):
            raise invalid("sampling_params.logprobs", "must be the length of logprob_token_ids")
        outputs.chosen_token_ids.CopyFrom(to_tensor(token_array(params.logprob_token_ids)))
    elif params.logprobs:
        outputs.top_logprobs = params.logprobs
    if params.return_sampling_mask:
        if params.logprob_token_ids:
            raise unsupported("sampling_params.logprob_token_ids", "set either this or return_sampling_mask")
        outputs.sampling_mask = SAMPLING_MASK_MODE_SELECTED
    if params.return_routed_experts:
        outputs.routed_experts, outputs.routed_experts_start = True, params.routed_experts_prompt_start
    request = Request(
        n=params.n,
        sampling=params.sampling(max_tokens=params.max_tokens, seed=params.seed),
        outputs=outputs,
        stream=body.stream,
        cache_salt=body.cache_salt,
        labels=labels,
        weight_pin=pin_for(body.weight_version),
        engine_options=engine_options(engine_fields(body), params),
        shown_tokens=params.shown_tokens(generator.vocabulary),
        alias=f"generate-tokens-{body.request_id or new_id()}",
    )
    check(generator, request, 1)
    return request if params.logprobs is None else generator.with_ranks(request)


def _prompt_scores(
    generator: Generator, request: Request, params: SamplingParams, token_ids: Array
) -> PromptScores | None:
    start, rows = params.prompt_logprob_start, params.prompt_logprob_token_ids
    if params.prompt_logprobs is None and rows is None:
        if start is not None:
            raise invalid("sampling_params.prompt_logprob_start", "it needs prompt_logprobs or their token ids")
        return None
    if request.stream:
        raise unsupported(_ROWS if rows else "sampling_params.prompt_logprobs", "a stream has no place for them")
    if (start := start or 0) >= len(token_ids):
        raise invalid("sampling_params.prompt_logprob_start", f"must be below the prompt's {len(token_ids)} tokens")
    scoring = scoring_request(request, Outputs(top_logprobs=params.prompt_logprobs))
    generator.check(scoring)
    scores, scoring = PromptScores(generator, request), generator.with_ranks(scoring)
    chosen = None if rows is None else padded_rows(rows, len(token_ids) - start - 1, _ROWS)
    scores.add(Wanted(token_ids, "token_ids", start, scoring.outputs, chosen), scoring, _ROWS)
    return scores
