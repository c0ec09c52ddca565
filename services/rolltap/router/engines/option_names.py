"""The request fields that SGLang 1.0.1 and vLLM 0.36 document, by what the router does with each.

Both engines ignore a field that they do not know or that is in the wrong place. So a documented name is either put
where the engine reads it, or refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from rolltap.v1.generation_pb2 import Sampling


@dataclass(frozen=True)
class OptionNames:
    """The options that one engine reads."""

    engine: str
    body: frozenset[str]  # at the top of the request
    params: frozenset[str]  # in its `sampling_params`
    aliases: Mapping[str, str]  # other names for those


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
        "repetition_penalty",  # it differs from rolltap's, so it is not rolltap's field here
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

# rolltap sets these from its own fields, under one engine's name or the other's.
OURS = frozenset(Sampling.DESCRIPTOR.fields_by_name) | _names(
    "n max_new_tokens max_completion_tokens sampling_seed rid request_id stream stream_options output_mode detokenize",
    "input_ids text input_embeds token_ids content_parts prompt_embeds",
    "logprobs top_logprobs logprob_token_ids return_logprob logprob_start_len top_logprobs_num",
    "return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64",
    "return_sampling_mask sampling_logprobs_mode return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64",
    "return_routed_experts routed_experts_start_len routed_experts_prompt_start return_indexer_topk",
)

# No engine can honour these behind the router. Each reason has the names that it applies to.
UNAVAILABLE = {
    "the router does not pass on this part of an engine's reply": _names(
        "return_hidden_states return_entropy return_bytes return_text_in_logprobs return_flat_raw_top_logprobs",
        "token_ids_logprob token_ids_logprob_rows prompt_logprobs prompt_logprob_token_ids prompt_logprob_start",
        "flat_logprobs output_kind echo return_token_ids return_prompt_token_ids return_prompt_text",
        "return_tokens_as_token_ids return_token_offsets return_weight_versions return_prompt_features",
        "return_cached_tokens_details return_spec_tokens_details",
    ),
    "the router makes the prompt and the text, so the engine would not apply it": _names(
        "skip_special_tokens spaces_between_special_tokens no_stop_trim include_stop_str_in_output separate_reasoning",
        "truncate_prompt_tokens truncation_side add_special_tokens add_generation_prompt continue_final_message",
        "chat_template chat_template_kwargs",
    ),
    "the router asks an engine for one sample at a time": _names("use_beam_search beam_width length_penalty best_of"),
    "the route that the router calls does not read it": _names(
        "response_format guided_decoding_backend logits_processors background"
    ),
}

# The value with which an option asks for nothing, where that is not false or empty.
DEFAULTS: Mapping[str, object] = {
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens", "separate_reasoning"), True),
    **dict.fromkeys(("add_special_tokens", "add_generation_prompt", "log_metrics"), True),
    **dict.fromkeys(("beam_width", "length_penalty", "best_of"), 1),
}

# These depend on the output so far, and an engine would take the tokens of an earlier attempt for prompt.
READ_THE_OUTPUT = _names(
    "json_schema regex ebnf structural_tag structured_outputs stop_regex bad_words repetition_penalty",
    "max_thinking_tokens thinking_token_budget trace_decode_token_ids",
)
