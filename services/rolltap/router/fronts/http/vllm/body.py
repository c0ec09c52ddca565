"""The body of vLLM's /inference/v1/generate."""

from typing import Annotated, Literal

import pydantic

from rolltap.router.fronts.http.bodies import Json, Strict
from rolltap.router.fronts.http.fields import DecodingFields, Int64, SamplingFields
from rolltap.router.fronts.http.labels import LabelFields
from rolltap.router.fronts.http.ranked_logprobs import CandidateCount
from rolltap.router.fronts.http.token_lists import Int32, TokenList

_Position = Annotated[int, pydantic.Field(ge=0, lt=1 << 31)]


class SamplingParams(SamplingFields, DecodingFields):
    n: Int32 = 1
    max_tokens: Int32 | None = None
    seed: Int64 | None = None
    logprobs: CandidateCount | None = None
    logprob_token_ids: list[_Position] = pydantic.Field(default_factory=list)
    prompt_logprobs: CandidateCount | None = None
    prompt_logprob_start: _Position | None = None
    prompt_logprob_token_ids: list[list[Int32]] | None = None
    # vLLM has launch flags in place of these two fields. As there, the start alone asks for nothing.
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    routed_experts_prompt_start: _Position = 0
    detokenize: bool = True
    # Clients send these, and vLLM's route overrides them or gives the same reply for every value.
    output_kind: Literal[0, 1, 2] = 0
    flat_logprobs: bool = False
    skip_clone: bool = False
    return_token_ids: bool = False  # prime-rl sends it here, and reads only the sampled ids, which every reply has


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: Literal[False] | None = None


class GenerateBody(LabelFields):
    model_config = pydantic.ConfigDict(extra="allow")
    token_field = "token_ids"

    token_ids: TokenList
    sampling_params: Json = pydantic.Field(default_factory=dict)
    model: str = ""
    request_id: Annotated[str, pydantic.Field(max_length=256)] = ""
    weight_version: str | None = None
    cache_salt: str = ""
    output_mode: Literal["tokens"] = "tokens"
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
