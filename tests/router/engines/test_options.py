"""An option that either engine documents reaches the place where this engine reads it, or is refused by name."""

from contextlib import ExitStack

import httpx2
import pytest

from rolltap.client import Client, InvalidRequestError, RolltapError
from tests.support import vllm
from tests.support.canned import router
from tests.support.services import in_process
from tests.support.sglang import FakeSglang
from tests.support.templates import template_path

REFUSED = "refused"
SCHEMA, SCHEMA_TEXT = {"type": "integer"}, '{"type":"integer"}'
GRAMMAR = 'root ::= "a"'


def params(**values):
    return {"sampling_params": values}


def structured(**values):
    return params(structured_outputs=values)


def constrained(**values):
    """The router applies these itself, after any reasoning."""
    return structured(**values) | {"reasoning_ended": True}


# The caller's option, and what it adds to a request to SGLang and to vLLM.
OPTIONS = [
    ({"min_tokens": 2}, params(min_new_tokens=2), params(min_tokens=2)),
    ({"min_new_tokens": 2}, params(min_new_tokens=2), params(min_tokens=2)),
    ({"regex": "a+"}, params(regex="a+"), constrained(regex="a+")),
    ({"guided_regex": "a+"}, params(regex="a+"), constrained(regex="a+")),
    ({"ebnf": GRAMMAR}, params(ebnf=GRAMMAR), structured(grammar=GRAMMAR)),
    ({"guided_grammar": GRAMMAR}, params(ebnf=GRAMMAR), structured(grammar=GRAMMAR)),
    ({"json_schema": SCHEMA_TEXT}, params(json_schema=SCHEMA_TEXT), constrained(json=SCHEMA)),
    ({"guided_json": SCHEMA}, params(json_schema=SCHEMA_TEXT), constrained(json=SCHEMA)),
    ({"guided_choice": ["a b", "c+"]}, params(regex=r"(a b|c\+)"), constrained(choice=["a b", "c+"])),
    (
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        params(json_schema=SCHEMA_TEXT),
        constrained(json=SCHEMA),
    ),
    ({"structured_outputs": {"whitespace_pattern": " "}}, REFUSED, structured(whitespace_pattern=" ")),
    ({"structured_outputs": "a+"}, REFUSED, REFUSED),
    ({"bad_words": ["a"]}, REFUSED, params(bad_words=["a"])),
    ({"allowed_token_ids": [4]}, REFUSED, params(allowed_token_ids=[4])),
    ({"vllm_xargs": {"a": 1}}, REFUSED, params(extra_args={"a": 1})),
    ({"custom_params": {"a": 1}}, params(custom_params={"a": 1}), REFUSED),
    ({"repetition_penalty": 1.5}, params(repetition_penalty=1.5), REFUSED),
    ({"lora_path": "a"}, {"lora_path": "a"}, REFUSED),
    ({"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "a"}),
    ({"min_tokens": "2"}, REFUSED, REFUSED),
    ({"max_new_tokens": 2}, REFUSED, REFUSED),
    ({"sampling_seed": 0}, REFUSED, REFUSED),
    ({"temperature": 0}, REFUSED, REFUSED),
    ({"use_beam_search": True}, REFUSED, REFUSED),
    ({"prompt_logprobs": 0}, REFUSED, REFUSED),
    ({"return_hidden_states": True}, REFUSED, REFUSED),
    ({"skip_special_tokens": False}, REFUSED, REFUSED),
    ({"skip_special_tokens": True, "use_beam_search": False, "length_penalty": 1.0, "regex": None}, {}, {}),
]


def start(stack, kind, model):
    return stack.enter_context(
        in_process(
            FakeSglang(model).listening()
            if kind == "sglang"
            else vllm.StandIn(model, logprobs_mode="processed_logprobs").serve()
        )
    )


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def fleet(request, tiny_llama):
    with ExitStack() as stack:
        server = start(stack, request.param, tiny_llama)
        address = stack.enter_context(router(server, http_port=0, chat_template=template_path("qwen3")))
        client = stack.enter_context(Client(address))
        client.http = stack.enter_context(httpx2.Client(base_url=f"http://{address.http}", trust_env=False))
        yield request.param, server, client


def added(server, client, options):
    """What `options` add to the body of a request."""
    client.generate([[5, 6, 7]], max_tokens=3)
    client.generate([[5, 6, 7]], max_tokens=3, engine_options=options)
    plain, body = server.bodies[-2:]
    nested = {name: value for name, value in body["sampling_params"].items() if name not in plain["sampling_params"]}
    return {name: value for name, value in body.items() if name not in plain} | (params(**nested) if nested else {})


@pytest.mark.parametrize(("option", "on_sglang", "on_vllm"), OPTIONS, ids=[str(each[0]) for each in OPTIONS])
def test_a_documented_option_is_translated_or_refused(fleet, option, on_sglang, on_vllm):
    kind, server, client = fleet
    expected = on_sglang if kind == "sglang" else on_vllm
    for options in (option, params(**option)):
        if expected == REFUSED:
            with pytest.raises(InvalidRequestError, match=next(iter(option))):
                added(server, client, options)
        else:
            assert added(server, client, options) == expected


def test_an_undocumented_option_stays_where_it_is(fleet):
    _, server, client = fleet
    options = {"x_probe": {"a": None}, **params(y_probe=None)}
    assert added(server, client, options) == options


def test_two_names_for_one_option_must_agree(fleet):
    _, server, client = fleet
    for options, problem in (
        ({"min_new_tokens": 1, "min_tokens": 2}, "different value"),
        ({"guided_regex": "a", "regex": "b"}, "set only one"),
    ):
        with pytest.raises(InvalidRequestError, match=problem):
            added(server, client, options)


def test_the_fields_of_the_http_routes_go_the_same_way(fleet):
    kind, server, client = fleet
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    assert client.http.post("/v1/chat/completions", json={**chat, "min_tokens": 2}).status_code == 200
    assert server.bodies[-1]["sampling_params"]["min_new_tokens" if kind == "sglang" else "min_tokens"] == 2
    for path, body, name in (
        ("/v1/chat/completions", chat, "max_new_tokens"),
        ("/generate", {"input_ids": [5]}, "max_new_tokens"),
        ("/generate", {"input_ids": [5]}, "return_hidden_states"),
        ("/generate", {"input_ids": [5]}, "token_ids_logprob"),
    ):
        reply = client.http.post(path, json={**body, name: 1})
        assert (reply.status_code, name in reply.text) == (400, True)


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
@pytest.mark.parametrize("option", [{"min_tokens": 3}, {"regex": "a+"}], ids=str)
def test_a_moved_rollout_needs_fewer_tokens_and_cannot_keep_a_grammar(stack, connect, tiny_llama, kind, option):
    servers = [start(stack, kind, tiny_llama) for _ in range(2)]
    for server in servers:
        server.hold_at = 2
    client = connect(*servers)
    stream = client.stream([[5, 6, 7]], max_tokens=4, engine_options=option)
    next(stream)
    first, second = sorted(servers, key=lambda server: not server.bodies)
    second.hold_at = None
    client.remove_worker(first.url)
    if "regex" in option:
        with pytest.raises(RolltapError, match="lost the worker"):
            list(stream)
        assert not second.bodies
    else:
        list(stream)
        [body] = second.bodies
        prompt, name = ("input_ids", "min_new_tokens") if kind == "sglang" else ("token_ids", "min_tokens")
        assert len(body[prompt]) > 3
        assert len(body[prompt]) + body["sampling_params"][name] == 3 + 3
