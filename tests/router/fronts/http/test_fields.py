"""Each field that OpenAI, vLLM or SGLang documents takes effect, or is refused by name."""

from typing import get_type_hints

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from rolltap.client import InvalidRequestError
from tests.router.fronts.http.wire import ROUTES, ask, bodies_of, choices_of, prompt_of, refusal_of
from tests.router.sessions.script import TOKENIZER, TOOLS, user
from tests.support.models import spell
from tests.support.templates import template_path

OPENAI_ROUTES = ["chat", "completions", "responses"]

# A value that asks for nothing, or None if there is no such value, and one that asks for something.
REFUSED = {
    "functions": ([], [{"name": "add"}]),
    "function_call": ("none", {"name": "add"}),
    "audio": (None, {"voice": "alloy", "format": "wav"}),
    "prediction": (None, {"type": "content", "content": "Fine."}),
    "verbosity": ("medium", "low"),
    "web_search_options": (None, {}),
    "response_format": ({"type": "text"}, {"type": "json_object"}),
    "echo": (False, True),
    "best_of": (1, 3),
    "prompt_logprobs": (None, 0),
    "logprob_token_ids": ([], [5]),
    "token_ids_logprob": (None, [5]),
    "continue_final_message": (False, True),
    "add_generation_prompt": (True, False),
    "chat_template": (None, "{{ messages }}"),
    "documents": ([], [{"text": "A fact."}]),
    "truncate_prompt_tokens": (None, 1),
    "separate_reasoning": (True, False),
    "stream_reasoning": (True, False),
    "include_reasoning": (True, False),
    "thinking": (None, {"type": "disabled"}),
    "return_hidden_states": (False, True),
    "return_prompt_text": (False, True),
    "return_weight_versions": (False, True),
    "request_id": (None, "mine"),
}
HONOURED_ON = {
    "echo": ["chat", "completions"],
    "prompt_logprobs": ["chat", "completions"],
    "token_ids_logprob": ["generate"],
    "continue_final_message": ["chat", "responses"],
}


@pytest.fixture
def open_worker(canned):
    """It takes any engine option, as SGLang and vLLM do."""
    return canned(engine_options=True)


@pytest.mark.parametrize("route", ROUTES)
def test_a_field_that_no_engine_could_honour_is_refused_unless_it_asks_for_nothing(serve, open_worker, route):
    client = serve(open_worker)
    for name, (_, value) in REFUSED.items():
        if route in HONOURED_ON.get(name, ()):
            continue
        assert refusal_of(ask(client, route, **{name: value})).startswith(f"{name}: ")
    assert not open_worker.submissions
    bodies_of(ask(client, route, x_probe=[1], **{name: neutral for name, (neutral, _) in REFUSED.items()}))
    assert dict(open_worker.submissions[0].engine_options) == {"x_probe": "[1]"}


@pytest.mark.parametrize("route", ROUTES)
def test_rolltaps_own_worker_takes_the_defaults_of_the_engines_options(client, worker, route):
    defaults = {"min_tokens": 0, "use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "priority": 0}
    bodies_of(ask(client, route, **defaults, sampling_params={"min_new_tokens": 0}))
    client.generate("Hi", engine_options=defaults | {"echo": False})
    assert [dict(each.engine_options) for each in worker.submissions] == [{}, {}]
    assert "min_tokens" in refusal_of(ask(client, route, **defaults | {"min_tokens": 5}))
    nested = {"min_new_tokens": 0, "ebnf": 'root ::= "a"'}
    assert refusal_of(ask(client, "generate", sampling_params=nested)).startswith("sampling_params.ebnf: ")


def test_such_a_field_is_refused_as_an_engine_option_too(serve, open_worker):
    client = serve(open_worker)
    options = {name: value for name, (_, value) in REFUSED.items()}
    for name, value in (options | {"add_special_tokens": False, "return_token_ids": True, "tools": TOOLS}).items():
        for call in (lambda **own: client.generate("Hi", **own), client.create_session):
            with pytest.raises(InvalidRequestError) as refusal:
                call(engine_options={name: value})
            assert refusal.value.field == f"engine_options[{name}]"
    with pytest.raises(InvalidRequestError, match=r"sampling_params\]\.skip_special_tokens"):
        client.chat([user("Hi")], engine_options={"sampling_params": {"skip_special_tokens": False}})
    assert "sampling_params.echo" in refusal_of(ask(client, "generate", sampling_params={"echo": True}))
    assert not open_worker.submissions


@pytest.mark.parametrize("route", OPENAI_ROUTES)
def test_no_field_of_the_official_client_is_left_to_the_engine(serve, open_worker, route):
    client = serve(open_worker)
    types = (
        chat_create_params.CompletionCreateParamsBase,
        completion_create_params.CompletionCreateParamsBase,
        response_create_params.ResponseCreateParamsBase,
    )
    for name in {name for each in types for name in get_type_hints(each)}:
        response = ask(client, route, **{name: [[["nothing takes this"]]]})
        assert name in refusal_of(response)
    assert "modalities" in refusal_of(ask(client, route, modalities=["text", "audio"]))
    hints = {"prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}, "service_tier": "auto"}
    bodies_of(ask(client, route, modalities=["text"], stream_options={"continuous_usage_stats": False}, **hints))
    assert not open_worker.submissions[0].engine_options


def test_a_key_inside_an_object_is_checked_too(client, worker):
    said = {"role": "assistant", "content": "Hm"}
    for route, field, body in [
        ("responses", "include[1]", {"include": ["reasoning.encrypted_content", "message.output_text.logprob"]}),
        ("responses", "text.fromat", {"text": {"fromat": {"type": "json_object"}}}),
        ("responses", "reasoning.efort", {"reasoning": {"efort": "high"}}),
        ("responses", "reasoning.summary", {"reasoning": {"summary": "detailed"}}),
        ("responses", "reasoning.context", {"reasoning": {"context": "all_turns"}}),
        ("responses", "stream_options.include_usag", {"stream_options": {"include_usag": True}}),
        ("responses", "prompt_cache_options.prewarm", {"prompt_cache_options": {"prewarm": True}}),
        ("responses", "input[0].tool_calls", {"input": [said | {"tool_calls": [{"id": "c"}]}]}),
        ("responses", "input[0].contnt", {"input": [{"type": "reasoning", "contnt": "Hm"}]}),
        ("responses", "input[0].encrypted_content", {"input": [{"type": "reasoning", "encrypted_content": "x"}]}),
        ("responses", "tools[0].defer_loading", {"tools": [{"type": "function", "name": "a", "defer_loading": True}]}),
        ("chat", "tools[0].defer_loading", {"tools": [TOOLS[0] | {"defer_loading": True}]}),
        ("chat", "stream_options.include_usag", {"stream_options": {"include_usag": True}}),
        ("chat", "content[0].txt", {"messages": [user([{"type": "text", "text": "", "txt": "Hi"}])]}),
        ("completions", "stream_options.continuous_usage_stats", {"stream_options": {"continuous_usage_stats": True}}),
    ]:
        assert field in refusal_of(ask(client, route, **body))
    assert not worker.submissions

    # What agents' SDKs send by default.
    defaults = {"include": ["reasoning.encrypted_content"], "reasoning": {"effort": "medium", "summary": "auto"}}
    tool = {"type": "function", "name": "add", "parameters": {}, "strict": True}
    [response] = bodies_of(ask(client, "responses", tools=[tool], text={"format": None}, **defaults))
    assert response["tools"] == [tool | {"strict": False}]


def text_of(client, route, session=None, **fields):
    if route == "generate":
        return bodies_of(ask(client, route, stream=fields.pop("stream"), sampling_params=fields))[-1]["text"]
    if route == "responses":
        last = bodies_of(ask(client, route, session, **fields))[-1]
        return last.get("response", last)["output"][0]["content"][0]["text"]
    choices = choices_of(client, route, session, **fields)
    return "".join(c["text"] if "text" in c else (c.get("delta") or c["message"])["content"] for c in choices)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_the_text_keeps_special_tokens_and_its_stop_if_asked(client, worker, route, stream):
    worker.says = "Hi<|im_start|> the¦re<|im_end|>"
    ending = {"stop_token_ids": spell(TOKENIZER, "<|im_end|>"), "stream": stream}
    for keep in ("no_stop_trim", "include_stop_str_in_output"):
        for fields, text in (
            ({"skip_special_tokens": False}, "Hi<|im_start|> there"),
            ({"skip_special_tokens": False, keep: True}, "Hi<|im_start|> there<|im_end|>"),
            ({keep: True}, "Hi there"),
            ({keep: True, "stop": ["th"]}, "Hi th"),
            ({keep: False, "stop": ["th"]}, "Hi "),
        ):
            assert text_of(client, route, **ending, **fields) == text


def test_the_options_of_a_miles_agent_leave_the_stop_token_out_of_its_turns(client, worker):
    session, miles = client.create_session(), {"skip_special_tokens": False, "no_stop_trim": True}
    [first] = choices_of(client, "chat", session, **miles)
    assert first["message"]["content"] == "Fine."
    history = [user("Hi"), first["message"], user("Go on")]
    assert text_of(client, "chat", session, messages=history, stop="n", **miles) == "Fin"
    assert len(session.samples()) == 1
    assert text_of(client, "chat", session, stop="<|im_end|>", **miles) == "Fine."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_token_ids_are_where_vllm_and_sglang_put_them(client, worker, route, stream):
    worker.says = "Take {}<|im_end|>"
    bodies = bodies_of(ask(client, route, return_token_ids=True, n=2, stream=stream))
    prompt = prompt_of(worker.submissions[0])
    for index in range(2):
        own = [choice for body in bodies for choice in body["choices"] if choice["index"] == index]
        assert [choice["prompt_token_ids"] for choice in own if "prompt_token_ids" in choice] == [prompt]
        for key in ("token_ids", "response_token_ids") if route == "chat" else ("token_ids",):
            assert [token for choice in own for token in choice[key]] == spell(TOKENIZER, worker.says.format(index))
    assert bodies[0].get("prompt_token_ids") == (prompt if route == "chat" else None)

    first = choices_of(client, route, return_prompt_token_ids=True, stream=stream)[0]
    assert (first["prompt_token_ids"], "token_ids" in first) == (prompt, False)
    last = bodies_of(ask(client, "generate", return_prompt_token_ids=True, stream=stream))[-1]
    assert last["prompt_token_ids"] == TOKENIZER.encode("Hi")


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_enable_thinking_is_the_templates_variable(serve, client, worker, route):
    bodies_of(ask(client, route, enable_thinking=False, add_special_tokens=False))
    source = template_path("qwen3").read_text()
    assert TOKENIZER.decode(prompt_of(worker.submissions[0])) == TOKENIZER.apply_chat_template(
        [user("Hi")], chat_template=source, add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    both = {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}
    assert refusal_of(ask(client, route, **both)).startswith("enable_thinking: ")
    assert refusal_of(ask(client, route, add_special_tokens=True)).startswith("add_special_tokens: ")
    without = serve(worker, chat_template=template_path("qwen2_5"))
    assert refusal_of(ask(without, route, enable_thinking=False)).startswith("enable_thinking: ")


@pytest.mark.parametrize(
    ("template", "written", "refused"),
    [
        ("glm5_2", {"high": "Effort: High", "max": "Effort: Max"}, ["low", "medium", "bogus", "Effort"]),
        ("glm5_3", {"low": "Effort: Low", "max": "Effort: Max"}, ["medium"]),
        ("gptoss", {"medium": "Reasoning: medium", "low": "Reasoning: low"}, []),
        ("mistral_medium_3_5", {"none": '"none"', "high": '"high"'}, ["low"]),
        ("qwen3", {}, ["high"]),
    ],
)
def test_an_effort_that_the_template_would_take_for_another_is_refused(serve, worker, template, written, refused):
    client = serve(worker, chat_template=template_path(template))
    forms = {
        "reasoning_effort": lambda level: ask(client, "chat", reasoning_effort=level),
        "reasoning.effort": lambda level: ask(client, "responses", reasoning={"effort": level}),
        "chat_template_kwargs[reasoning_effort]": lambda level: ask(
            client, "chat", client.create_session(), chat_template_kwargs={"reasoning_effort": level}
        ),
    }
    for field, send in forms.items():
        for level, text in written.items():
            bodies_of(send(level))
            assert text in TOKENIZER.decode(prompt_of(worker.submissions[-1]))
        for level in refused:
            assert refusal_of(send(level)).startswith(f"{field}: ")
    for level in refused:
        with pytest.raises(InvalidRequestError, match="reasoning_effort"):
            client.chat([user("Hi")], chat_template_kwargs={"reasoning_effort": level})


@pytest.mark.parametrize("route", ROUTES)
def test_a_field_that_shapes_an_output_needs_that_output(client, worker, route):
    for name, others in (
        ("return_flat_raw_output_top_logprobs", {}),
        ("return_flat_raw_sampling_mask", {}),
        ("routed_experts_start_len", {"return_indexer_topk": True}),
    ):
        value = 1 if name.endswith("_len") else True
        assert refusal_of(ask(client, route, **{name: value}, **others)).startswith(f"{name}: ")
    assert not worker.submissions


def test_generate_gives_the_logprobs_that_its_other_fields_imply(client):
    [reply] = bodies_of(ask(client, "generate", top_logprobs_num=2))
    assert [len(row) for row in reply["meta_info"]["output_top_logprobs"]] == [2] * len(reply["output_ids"])
    for name, value in (("logprob_start_len", 0), ("return_flat_raw_top_logprobs_b64", True)):
        assert refusal_of(ask(client, "generate", **{name: value})).startswith(f"{name}: ")


def test_meta_info_has_the_candidates_and_masks_that_the_session_asked_for(client):
    session = client.create_session(top_logprobs=4, top_k=5, sampling_mask="support")
    [choice] = choices_of(client, "chat", session, return_meta_info=True)
    [sample] = session.samples()
    sampled = sample.top_token_ids[sample.loss_mask == 1].tolist()
    assert [[entry[1] for entry in row] for row in choice["meta_info"]["output_top_logprobs"]] == sampled
    flat = {"return_flat_raw_output_top_logprobs": True, "return_flat_raw_sampling_mask": True}
    [choice] = choices_of(client, "chat", session, **flat)
    assert choice["meta_info"]["output_top_logprobs_shape"] == [len(sampled), 4]
    assert "output_token_sampling_mask_flat_b64" in choice["meta_info"]


@pytest.mark.parametrize("keys", [["1_0"], ["5", "05"], ["+5"], [" 5"], ["5\n"], ["\u0665"], ["-0"], [""]], ids=ascii)
def test_a_logit_bias_key_must_be_a_plain_decimal_number(client, worker, keys):
    bias = dict.fromkeys(keys, 1.0)
    for response in (
        ask(client, "chat", logit_bias=bias),
        ask(client, "generate", sampling_params={"logit_bias": bias}),
    ):
        assert f"logit_bias: the key {keys[-1]!r}" in refusal_of(response)
    assert not worker.submissions
