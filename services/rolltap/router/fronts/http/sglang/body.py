"""The body of SGLang's /generate."""

from dataclasses import dataclass
from typing import Annotated, Any

import pydantic

from rolltap._wire.errors import invalid
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.fields import (
    DecodingFields,
    Int64,
    ReplayFields,
    SamplingFields,
    salt_of,
)
from rolltap.router.fronts.http.labels import LabelFields
from rolltap.router.fronts.http.sampling_params import read_params
from rolltap.router.fronts.http.sglang.kept_tokens import take_option
from rolltap.router.fronts.http.token_lists import Int32, TokenList

_TokenId = Annotated[int, pydantic.Field(ge=0, lt=1 << 31)]
_PER_PROMPT = (
    *("sampling_params", "return_logprob", "logprob_start_len"),
    *("top_logprobs_num", "token_ids_logprob", "cache_salt", "extra_key"),
)


class SamplingParams(SamplingFields, DecodingFields):
    max_new_tokens: Int32 | None = None
    min_tokens: Int32 | None = pydantic.Field(
        None, validation_alias=pydantic.AliasChoices("min_new_tokens", "min_tokens")
    )
    sampling_seed: Int64 | None = None
    n: Int32 = 1


@dataclass(frozen=True)
class PromptOptions:
    params: SamplingParams
    logprobs: bool
    start: int  # the position of the first input token that the reply lists, or -1 for none
    top_logprobs: int
    chosen_ids: list[int]
    cache_salt: str
    kept_tokens: bool  # whether the reply has slime's form of the sampling mask

    @property
    def samples(self) -> bool:
        return self.params.max_new_tokens != 0


class GenerateBody(ReplayFields, LabelFields):
    model_config = pydantic.ConfigDict(extra="allow")
    token_field = "input_ids"

    model: str = ""
    text: str | list[str] | None = None
    input_ids: TokenList | list[TokenList] | None = None
    sampling_params: Json | list[Json] = pydantic.Field(default_factory=dict)
    rid: str = ""
    weight_version: str | None = None
    stream: bool = False
    # A batch may give each of these six, and `sampling_params`, as a list with an entry for each prompt.
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: Int32 | list[Int32] = 0
    token_ids_logprob: list[_TokenId] | list[list[_TokenId] | None] = pydantic.Field(default_factory=list)
    cache_salt: str | list[str] = ""
    extra_key: str | list[str] = ""
    # Chosen ids for each scored token. Miles's fork of SGLang has the second field, with a row for each input token.
    token_ids_logprob_rows: list[list[_TokenId]] | None = None
    token_ids_logprob_positions: list[list[_TokenId]] | None = None
    return_flat_raw_top_logprobs: bool = False
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    add_special_tokens: bool = True

    def prompt_options(self, count: int) -> list[PromptOptions]:
        """Returns the options of each of `count` prompts, or a single entry if they all have the same."""
        given: dict[str, Any] = {name: getattr(self, name) for name in _PER_PROMPT}
        lists = {name: value for name, value in given.items() if isinstance(value, list)}
        if all(isinstance(each, int) for each in self.token_ids_logprob):
            del lists["token_ids_logprob"]
        for name, values in lists.items():
            if len(values) != count:
                raise invalid(name, f"it has {len(values)} entries for {count} prompts")
        entries = [given | {name: values[at] for name, values in lists.items()} for at in range(count if lists else 1)]
        return [self._options(**entry) for entry in entries]

    def _options(
        self,
        sampling_params: Json,
        return_logprob: bool,
        logprob_start_len: int,
        top_logprobs_num: int,
        token_ids_logprob: list[int] | None,
        cache_salt: str,
        extra_key: str,
    ) -> PromptOptions:
        implied = top_logprobs_num or token_ids_logprob or self.return_text_in_logprobs
        if logprob_start_len != -1 and not (return_logprob or implied):
            raise invalid("logprob_start_len", "it needs return_logprob")
        sampling_params, kept_tokens = take_option(sampling_params)
        params = read_params(SamplingParams, sampling_params)
        return PromptOptions(
            params=params,
            logprobs=bool(return_logprob or implied),
            start=logprob_start_len,
            top_logprobs=top_logprobs_num,
            chosen_ids=token_ids_logprob or [],
            cache_salt=salt_of(cache_salt, extra_key),
            kept_tokens=kept_tokens and params.max_new_tokens != 0,
        )
