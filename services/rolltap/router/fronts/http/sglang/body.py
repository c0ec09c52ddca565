"""The body of SGLang's /generate."""

import pydantic

from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.fields import (
    DecodingFields,
    Int64,
    ReplayFields,
    SamplingFields,
)
from rolltap.router.fronts.http.token_lists import Int32, TokenList


class SamplingParams(SamplingFields, DecodingFields):
    max_new_tokens: Int32 | None = None
    sampling_seed: Int64 | None = None
    n: Int32 = 1


class GenerateBody(ReplayFields):
    token_field = "input_ids"

    model: str = ""
    text: str | list[str] | None = None
    input_ids: TokenList | list[TokenList] | None = None
    sampling_params: Json | list[Json] = pydantic.Field(default_factory=dict)
    rid: str = ""
    weight_version: str | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: Int32 = 0
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    add_special_tokens: bool = True

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.return_logprob or self.top_logprobs_num or self.return_text_in_logprobs)
