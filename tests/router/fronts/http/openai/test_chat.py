"""Chat and text completions, through the official client."""

import base64
import json

import numpy as np
import openai
import pytest

from tests.router.sessions.script import CALL, TOKENIZER, TOOLS, user
from tests.support.canned import canned_rows
from tests.support.services import eventually, run

HI = {"model": "default", "messages": [user("Hi")]}
RESULT = {"role": "tool", "content": [{"type": "text", "text": "7"}]}


def unpack(text, dtype):
    return np.frombuffer(base64.b64decode(text), dtype)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_streamed_tool_loop_in_a_session_gives_an_exact_sample(client, worker, asynchronous):
    session = client.create_session()
    settings = {"base_url": f"{client.url}/sessions/{session.id}/v1", "api_key": "none", "max_retries": 0}

    def ask(**request):
        with openai.OpenAI(**settings) as agent, agent.chat.completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0]

    async def ask_async(**request):
        async with openai.AsyncOpenAI(**settings) as agent, agent.chat.completions.stream(**request) as stream:
            return (await stream.get_final_completion()).choices[0]

    messages, choices = [user("Hi")], []
    said = [CALL, CALL.replace("Hm.", "A¦g¦a¦i¦n."), "Seven.<|im_end|>"]
    for worker.says in said:
        request = {"model": "default", "messages": messages, "tools": TOOLS, "logprobs": True}
        choices.append(run(ask_async(**request)) if asynchronous else ask(**request))
        message = choices[-1].message
        messages = [*messages, message, *({**RESULT, "tool_call_id": call.id} for call in message.tool_calls or ())]

    assert [choice.finish_reason for choice in choices] == ["tool_calls", "tool_calls", "stop"]
    assert json.loads(choices[0].message.tool_calls[0].function.arguments) == {"b": 1, "a": "é"}
    assert (choices[1].message.reasoning_content, choices[2].message.content) == ("Again.", "Seven.")
    [sample] = session.samples()
    trained, entries = sample.loss_mask == 1, [entry for choice in choices for entry in choice.logprobs.content]
    assert TOKENIZER.decode(sample.token_ids[trained]) == "".join(said).replace("¦", "")
    assert [entry.logprob for entry in entries] == sample.logprobs[trained].tolist()
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "".join(said).replace("¦", "")


@pytest.mark.parametrize("k", [20, 21, 128])
def test_candidates_are_those_of_grpc_with_no_null(client, k):
    rollout = client.chat(HI["messages"], top_logprobs=k).rollout
    reply = client.openai.chat.completions.create(
        **HI, logprobs=True, top_logprobs=k, user="u", store=True, metadata={}
    )
    nested = [[each.logprob for each in entry.top_logprobs] for entry in reply.choices[0].logprobs.content]
    assert nested == np.nan_to_num(rollout.top_logprobs, neginf=-9999).tolist()
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(rollout.prompt_token_ids), len(nested))


@pytest.mark.parametrize("stream", [False, True])
def test_flat_arrays_are_those_of_grpc_bit_for_bit(client, stream):
    rollout = client.chat(HI["messages"], top_logprobs=128).rollout
    extra = {"return_flat_raw_output_top_logprobs": True, "return_routed_experts": True, "routed_experts_start_len": 2}
    reply = client.openai.chat.completions.create(**HI, top_logprobs=128, stream=stream, extra_body=extra)
    choice = (list(reply)[-1] if stream else reply).choices[0]
    info = choice.meta_info
    assert unpack(info["output_top_logprobs_val_flat_b64"], np.float32).tobytes() == rollout.top_logprobs.tobytes()
    assert unpack(info["output_top_logprobs_idx_flat_b64"], np.int32).tobytes() == rollout.top_token_ids.tobytes()
    rows = canned_rows([*rollout.prompt_token_ids, *rollout.token_ids[:-1]])[2:]
    assert unpack(info["routed_experts"], np.int32).tobytes() == rows.tobytes()
    assert "output_top_logprobs" not in info
    assert not any(entry.top_logprobs for entry in choice.logprobs.content)


def test_replay_rows_stay_out_of_a_sessions_reply(client):
    session = client.create_session(routed_experts=True)
    reply = client.http.post(f"/sessions/{session.id}/v1/chat/completions", json={**HI, "return_meta_info": True})
    assert {"output_token_logprobs", "routed_experts"} & reply.json()["choices"][0]["meta_info"].keys() == {
        "output_token_logprobs"
    }


def test_input_ids_replace_the_template_and_one_token_means_one(client, worker):
    reply = client.openai.chat.completions.create(**HI, max_completion_tokens=1, extra_body={"input_ids": [5, 6]})
    assert np.frombuffer(worker.submissions[0].prompt_token_ids.data, np.int32).tolist() == [5, 6]
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (1, "length")
    assert [field.name for field, _ in worker.submissions[0].sampling.ListFields()] == ["max_tokens", "stop_token_ids"]


def test_reasoning_comes_back_under_either_name(client, worker):
    for name in ("reasoning_content", "reasoning"):
        client.openai.chat.completions.create(
            model="m", messages=[user("a"), {"role": "assistant", name: "Hm."}, RESULT]
        )
    prompts = [TOKENIZER.decode(np.frombuffer(each.prompt_token_ids.data, np.int32)) for each in worker.submissions]
    assert prompts[0] == prompts[1]
    assert "<think>\nHm.\n</think>" in prompts[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client discourages this route
def test_text_completions_stream_or_not(client, worker):
    worker.says = "{}釜x"
    request = {"model": "m", "prompt": ["a", "b"], "n": 2, "logprobs": 1}
    whole = client.openai.completions.create(**request)
    assert [choice.text for choice in whole.choices] == ["0釜x", "1釜x"] * 2
    logprobs = whole.choices[0].logprobs
    assert logprobs.tokens == ["0", "bytes:\\xe9", "bytes:\\x87", "bytes:\\x9c", "x"]
    assert (logprobs.text_offset[-1], logprobs.token_logprobs) == (2, client.generate("a")[0].logprobs.tolist())

    *pieces, last = client.openai.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(piece.choices[0].text for piece in pieces if piece.choices[0].index == 3) == "1釜x"
    assert last.usage == whole.usage
    assert client.openai.completions.create(model="m", prompt=[5, 6, 7]).usage.prompt_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"top_logprobs": 129}, "top_logprobs"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 1 << 40}, "max_tokens"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"return_routed_experts": True, "return_indexer_topk": True, "routed_experts_start_len": -1}, "experts_start"),
        ({"x_probe": {"a": 0}}, "x_probe"),
    ],
)
def test_a_refusal_is_a_400_that_names_the_field(client, worker, body, named, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.openai.chat.completions.create(**HI, stream=stream, extra_body=body)
    assert named in caught.value.param
    assert not worker.submissions


def test_a_sessions_errors_have_miless_statuses(serve, worker):
    client = serve(worker, history="linear")
    url = f"/sessions/{client.create_session().id}/v1/chat/completions"

    def take(messages, url=url, **fields):
        return client.http.post(url, json={"messages": messages, **fields})

    history = [user("a"), take([user("a")]).json()["choices"][0]["message"], user("b")]
    cut = take(history, max_tokens=1).json()["choices"][0]["message"]
    assert take([*history, cut, user("c")]).status_code == 409
    diverged = take([user("other")])
    assert (diverged.status_code, diverged.json()["error"]["param"]) == (400, "messages")
    assert take(history, url=f"/sessions/{'0' * 32}/v1/chat/completions").status_code == 404
    worker.tamper = lambda _, arrays: {}
    assert take(history).status_code == 502


def test_an_error_in_mid_stream_reaches_the_client(client, worker):
    worker.held = True
    stream = client.openai.chat.completions.create(**HI, stream=True)
    assert next(stream).choices[0].delta.content == "F"
    worker.tamper, worker.held = lambda _, arrays: {"token_ids": arrays["token_ids"]}, False
    with pytest.raises(openai.APIError, match="logprobs is missing"):
        list(stream)


def test_a_client_that_leaves_cancels_its_rollout(client, worker):
    worker.held = True
    with client.openai.chat.completions.create(**HI, stream=True) as stream:
        next(stream)
    with pytest.raises(openai.APITimeoutError):
        client.openai.chat.completions.create(**HI, timeout=1)
    eventually(lambda: len(worker.cancelled) == 2)
    assert len(worker.submissions) == 2
