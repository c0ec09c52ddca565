"""The body fields that OpenAI's three generating routes share, and their conversion to a `Request`."""

from collections.abc import Sequence

import pydantic
from aiohttp import web

from rolltap._wire.chunks import Chunk
from rolltap._wire.messages import json_values
from rolltap._wire.output_arrays import PASS_ARRAYS
from rolltap.router.engines.options.fixed_fields import FIXED_FIELDS, check_fixed, fixed
from rolltap.router.fronts.http.bodies import Json, Strict
from rolltap.router.fronts.http.fields import (
    DecodingFields,
    Int64,
    ReplayFields,
    SamplingFields,
    engine_fields,
    salt_of,
)
from rolltap.router.fronts.http.formats import read_format
from rolltap.router.fronts.http.labels import LabelFields
from rolltap.router.fronts.http.meta_info import meta_info, wanted
from rolltap.router.fronts.http.services import SERVICES
from rolltap.router.grammar.constraint import Constraint
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Request
from rolltap.router.served import ServedModel
from rolltap.router.weight_pin import pin_for

# The media options are refused only here. /generate passes them on, because only that route can carry media.
_FIXED = {
    **FIXED_FIELDS,
    **fixed(
        "this route takes and gives only text",
        ("images_config", "max_dynamic_patch", "min_dynamic_patch", "video_config"),
        media_io_kwargs=({},),
        mm_payload=("tensors",),
        mm_processor_kwargs=({},),
        modalities=(["text"],),
        return_mm_kwargs=(False, True),
        use_audio_in_video=(False,),
    ),
    **fixed("this route gives one reply, of up to max_output_tokens", ["max_tokens"], n=(1,)),
}
_FIXED_IN_STREAMS = fixed(
    "a stream has only the reply, and its usage at the end",
    continuous_usage_stats=(False,),
    include_internal_content=(False,),
)
_FIXED_IN_CACHING = fixed("every request samples a reply", prewarm=(False,))


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None
    include_internal_content: bool | None = None


class _CacheOptions(Strict):
    comparison_response_id: str | None = None
    mode: str | None = None
    prewarm: bool | None = None
    ttl: str | None = None


class OpenAiFields(SamplingFields, DecodingFields, ReplayFields, LabelFields):
    model_config = pydantic.ConfigDict(extra="allow")

    seed: Int64 | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Json | None = None
    return_meta_info: bool = False
    model: str = ""
    weight_version: str | None = None
    cache_salt: str = ""
    extra_key: str = ""
    # Hints that clients send. They are accepted, and do not change what is sampled.
    user: str = ""
    safety_identifier: str = ""
    metadata: Json = pydantic.Field(default_factory=dict)
    store: bool = False
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: _CacheOptions = _CacheOptions()

    async def request(
        self, http: web.Request, model: ServedModel, *, n: int = 1, max_tokens: int | None, top_logprobs: int | None
    ) -> Request:
        services = http.app[SERVICES]
        check_fixed(vars(self.stream_options), _FIXED_IN_STREAMS, "stream_options.{}")
        check_fixed(vars(self.prompt_cache_options), _FIXED_IN_CACHING, "prompt_cache_options.{}")
        # Miles's agents send no_stop_trim, and count on its session server to keep the stop token out of the content.
        in_session = "session" in http.match_info
        request = Request(
            n,
            self.sampling(max_tokens=max_tokens, seed=self.seed),
            self.outputs(top_logprobs),
            stream=self.stream,
            cache_salt=salt_of(self.cache_salt, self.extra_key),
            labels=self.all_labels(http),
            constraint=self.constraint(),
            weight_pin=pin_for(self.weight_version),
            engine_options=json_values(engine_fields(self, _FIXED)),
            shown_tokens=self.shown_tokens(model.vocabulary),
            keeps_stop_string=self.keeps_stop,
            keeps_stop_token=self.include_stop_str_in_output if in_session else self.keeps_stop,
            experts_cut=self.experts_cut,
            named_mask_mode=self.named_mask_mode,
        )
        await services.check_replay(http, self, request)
        return request

    def constraint(self) -> Constraint | None:
        return read_format(self.response_format, "response_format")

    def nested(self, top_logprobs: int | None) -> int:
        """Returns how many candidates go in OpenAI's nested logprobs: none if the flat form was asked for."""
        return 0 if self.return_flat_raw_output_top_logprobs else top_logprobs or 0

    def described(
        self, http: web.Request, vocabulary: Vocabulary, chunks: Sequence[Chunk], top_logprobs: int | None
    ) -> Json:
        """Returns {"meta_info": ...} for a rollout, or {} if the request does not ask for it."""
        if not self.wants_meta_info:
            return {}
        info = meta_info(chunks, self, vocabulary, base64_default=True, top_logprobs=top_logprobs)
        # A session keeps the expert and indexer rows for its samples, and the agent has no use for them.
        hidden = PASS_ARRAYS if "session" in http.match_info else ()
        return {"meta_info": {key: value for key, value in info.items() if key not in hidden}}

    @property
    def wants_meta_info(self) -> bool:
        return self.return_meta_info or wanted(self)
