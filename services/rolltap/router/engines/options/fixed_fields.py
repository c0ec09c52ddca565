"""Request fields of OpenAI, vLLM and SGLang that no engine can honour behind the router.

An engine gets token ids and returns token ids, so it would ignore a field about the prompt, the text or the reply's
shape. An HTTP route that honours such a field declares it. Anywhere else, `engine_options` included, the field is
accepted only with a neutral value: one that asks for nothing.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rolltap._wire.errors import unsupported


class Fixed(NamedTuple):
    """Why a field is refused, and the neutral values that are accepted. Null is always accepted."""

    reason: str
    neutral: tuple[Any, ...] = ()


def fixed(reason: str, names: Iterable[str] = (), /, **neutral: tuple[Any, ...]) -> dict[str, Fixed]:
    """Table entries that share a reason. The fields in `names` have no neutral value, and keywords give the others'."""
    return {name: Fixed(reason, neutral.get(name, ())) for name in (*names, *neutral)}


def check_fixed(values: Mapping[str, Any], table: Mapping[str, Fixed], path: str = "{}") -> None:
    """Refuses the first field in `table` that has no neutral value here. `path` formats its name for the error."""
    for name in sorted(values.keys() & table.keys()):
        if values[name] is not None and values[name] not in table[name].neutral:
            raise unsupported(path.format(name), table[name].reason)


_OFF = (False,)

_PROMPT = {
    **fixed(
        "the router makes the prompt, and does not take this field here",
        ("messages", "input", "instructions", "prompt", "prompt_embeds", "input_embeds", "input_ids", "text"),
        add_special_tokens=(),
        chat_template_kwargs=({},),
        documents=([],),
        doc_split_options=(),
        suffix=("",),
        task=(),
        tools=([],),
    ),
    **fixed("start the router with --chat-template", ["chat_template"]),
    **fixed("only a chat has a message to continue", add_generation_prompt=(True,), continue_final_message=_OFF),
    **fixed(
        "the prompt is never shortened",
        ("truncate_prompt_tokens", "truncation_side"),
        truncation=("disabled",),
        context_management=([],),
    ),
    **fixed(
        "set the chat template's own variable in chat_template_kwargs",
        ("enable_thinking", "thinking", "reasoning", "reasoning_effort"),
    ),
    **fixed("only a chat's reply is parsed for reasoning", stop_in_reasoning=(True,)),
    **fixed("send tools and tool_choice instead", functions=([],), function_call=("none", "auto")),
    **fixed(
        "responses are not stored, so send the whole history",
        ("previous_response_id", "conversation"),
        previous_input_messages=([],),
    ),
}
_TEXT = {
    **fixed(
        "the router makes the text, and does not take this field here",
        skip_special_tokens=(True,),
        no_stop_trim=_OFF,
        include_stop_str_in_output=_OFF,
    ),
    **fixed(
        "reasoning is always returned apart from the content, as it arrives",
        separate_reasoning=(True,),
        stream_reasoning=(True,),
        include_reasoning=(True,),
    ),
    **fixed("only a chat has tools", tool_choice=("auto", "none"), parallel_tool_calls=(True,)),
    **fixed("only OpenAI's routes take it; set json_schema", response_format=({"type": "text"},)),
    **fixed("set parallel_tool_calls to false for at most one call", ["max_tool_calls"]),
    **fixed("only the prompt and max_tokens decide how much the model writes", verbosity=("medium",)),
}
_REPLY = {
    **fixed(
        "this route does not take it here; the client's score gives the logprobs of given tokens",
        ("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start"),
        logprob_token_ids=([],),
        token_ids_logprob=([],),
        token_ids_logprob_rows=([],),
        token_ids_logprob_positions=([],),
        echo=_OFF,
        logprob_start_len=(-1,),
        return_flat_raw_top_logprobs=_OFF,
    ),
    **fixed("for activations, use capture", return_hidden_states=_OFF),
    **fixed("set return_meta_info, which has weight_versions", return_weight_versions=_OFF),
    **fixed("the router names each rollout itself", ("rid", "request_id")),
    **fixed(
        "the router makes the reply, and does not take this field here",
        ("max_output_tokens", "max_completion_tokens", "sampling_logprobs_mode"),
        best_of=(1,),
        include=([],),
        logprobs=(),
        top_logprobs=(0,),
        top_logprobs_num=(0,),
        routed_experts_start_len=(0,),
        routed_experts_prompt_start=(0,),
        **dict.fromkeys(
            (
                *("enable_response_messages", "return_bytes", "return_cached_tokens_details", "return_entropy"),
                *("return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask", "return_indexer_topk"),
                *("return_input_ids_in_sglext", "return_logprob", "return_meta_info", "return_output_ids_in_sglext"),
                *("return_prompt_features", "return_prompt_text", "return_prompt_token_ids", "return_routed_experts"),
                *("return_sampling_mask", "return_spec_tokens_details", "return_text_in_logprobs", "return_token_ids"),
                *("return_token_offsets", "return_tokens_as_token_ids"),
            ),
            _OFF,
        ),
    ),
}
_HOSTED = fixed(
    "only OpenAI's own service offers this",
    ("access_programs", "audio", "background_options", "image", "moderation", "prediction", "storage_routing"),
    background=_OFF,
    web_search_options=(),
)

# rolltap's own options, where a route or an engine would take them for an engine's.
OWN_FIELDS = {
    **fixed("labels go at the top of the body, or in the header X-Rolltap-Labels", labels=({},)),
    **fixed("readouts go at the top of the body, on OpenAI's routes, /generate and /sessions", readouts=([],)),
    **fixed("send edits over gRPC, in a request or in the settings of a session", edits=([],)),
}

FIXED_FIELDS: Mapping[str, Fixed] = _PROMPT | _TEXT | _REPLY | _HOSTED | OWN_FIELDS


def check_engine_options(options: Mapping[str, Any]) -> None:
    check_fixed(options, FIXED_FIELDS, "engine_options[{}]")
    if isinstance(nested := options.get("sampling_params"), dict):
        check_fixed(nested, FIXED_FIELDS, "engine_options[sampling_params].{}")
