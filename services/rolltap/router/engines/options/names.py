"""The request fields that SGLang 1.0.1 and vLLM 0.36 document, grouped by what the router does with them.

Both engines ignore a field that they do not know or that is in the wrong place. So a documented name is either put
where the engine reads it, or refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from rolltap.router.engines.options.fixed_fields import FIXED_FIELDS, fixed
from rolltap.v1.generation_pb2 import Sampling


@dataclass(frozen=True)
class OptionNames:
    """The options that one engine reads."""

    engine: str
    body: frozenset[str]  # at the top of the request
    params: frozenset[str]  # in its `sampling_params`
    aliases: Mapping[str, str]  # maps another name for an option to this engine's name


def _names(*lines: str) -> frozenset[str]:
    return frozenset(name for line in lines for name in line.split())


SGLANG = OptionNames(
    "SGLang",
    body=_names(
        "priority cache_salt extra_key kv_hints lora_path lora_id session_id session_params conversation_id",
        "custom_logit_processor require_reasoning max_thinking_tokens positional_embed_overrides bidir_prefix_len",
        "bootstrap_host bootstrap_port bootstrap_room bootstrap_pair_key decode_tp_size",
        "routed_dp_rank disagg_prefill_dp_rank routing_key log_metrics no_logs custom_labels external_trace_header",
        "image_data video_data audio_data modalities use_audio_in_video images_config video_config mm_processor_kwargs",
        "mm_hashes max_dynamic_patch min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch",
    ),
    params=_names(
        "min_new_tokens json_schema regex ebnf structural_tag stop_regex custom_params watermark stream_interval",
        # SGLang's rules for these differ from rolltap's, so as engine options they ask for SGLang's rule.
        "repetition_penalty top_p",
    ),
    aliases={"min_tokens": "min_new_tokens"},
)

VLLM = OptionNames(
    "vLLM",
    body=_names(
        "priority cache_salt kv_transfer_params ec_transfer_params reasoning_ended reasoning_parser_kwargs",
        "features mm_processor_kwargs media_io_kwargs",
    ),
    params=_names(
        "min_tokens structured_outputs allowed_token_ids bad_words thinking_token_budget repetition_detection",
        "extra_args skip_reading_prefix_cache stream_interval trace_decode_token_ids watermarking",
    ),
    aliases={"min_new_tokens": "min_tokens", "vllm_xargs": "extra_args"},
)

# The options that rolltap sets from its own fields, under SGLang's and vLLM's names.
OURS = frozenset(Sampling.DESCRIPTOR.fields_by_name) | _names(
    "n max_new_tokens sampling_seed stream stream_options output_mode detokenize token_ids content_parts",
    "return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64",
)

_NOT_READ = "the route that the router calls does not read it"
# The options that no engine can honour behind the router.
UNAVAILABLE = {
    **FIXED_FIELDS,
    **fixed(
        "the router asks an engine for one sample at a time",
        use_beam_search=(False,),
        beam_width=(1,),
        length_penalty=(1,),
    ),
    **fixed(_NOT_READ, ("guided_decoding_backend", "output_kind"), logits_processors=([],), flat_logprobs=(False,)),
    **fixed("the router makes the text", spaces_between_special_tokens=(True, False)),  # neither value changes the text
}

# For each documented option, the values that ask for nothing. Clients send such values by default, so every kind of
# worker accepts them.
IDLE: Mapping[str, tuple[object, ...]] = {
    **{name: entry.neutral for name, entry in UNAVAILABLE.items()},
    **dict.fromkeys(("min_tokens", "min_new_tokens", "priority"), (0,)),
    **dict.fromkeys(("no_logs", "require_reasoning", "use_audio_in_video", "skip_reading_prefix_cache"), (False,)),
    **dict.fromkeys(("bad_words", "stop_regex", "image_data", "video_data", "audio_data"), ([],)),
    **dict.fromkeys(("custom_params", "extra_args", "vllm_xargs", "mm_processor_kwargs", "media_io_kwargs"), ({},)),
    "log_metrics": (True,),
    "stream_interval": (1,),
    "watermarking": (False,),
}

# The options that depend on the output so far. They cannot move with a rollout, since the next engine would treat the
# earlier attempt's tokens as prompt.
READ_THE_OUTPUT = _names(
    "json_schema regex ebnf structural_tag structured_outputs stop_regex bad_words repetition_penalty",
    "max_thinking_tokens thinking_token_budget trace_decode_token_ids",
)
