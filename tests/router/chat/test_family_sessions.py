"""Each family through a router, with markers that are special tokens and the model's words scripted."""

import numpy as np
import pytest
from openai import OpenAI

from rolltap.client import InvalidRequestError
from tests.router.chat.replies import added_text, parts
from tests.router.family_replies import ADD, ARGUMENTS, REPLIES, trl
from tests.router.sessions.script import user
from tests.support.canned import canned_arrays
from tests.support.models import spell

HI = [user("Hi")]


@pytest.mark.parametrize("family", REPLIES)
def test_a_call_streams_with_its_logprobs_and_its_result_makes_one_sample(serve, family):
    case = REPLIES[family]
    client, options = serve(case.source), {"tools": [ADD], "chat_template_kwargs": case.variables}
    client.says = case.output + case.end
    sampled, wanted = (
        spell(client.tokenizer, client.says),
        (case.reasoning, "", [{"name": "add", "arguments": ARGUMENTS}]),
    )

    pieces = list(client.stream_chat(HI, **options))
    assert (parts(*(piece.message for piece in pieces)), pieces[-1].rollout.finish_reason) == (wanted, "stop")
    assert np.concatenate([piece.rollout.token_ids for piece in pieces]).tolist() == sampled
    sent = canned_arrays(pieces[0].rollout.prompt_token_ids, 0, len(sampled), 0)["logprobs"]
    np.testing.assert_array_equal(np.concatenate([piece.rollout.logprobs for piece in pieces]), sent)

    session = client.create_session()
    first = session.chat(HI, **options)
    assert parts(first.message) == wanted
    result = {"role": "tool", "content": "4", "tool_call_id": first.message["tool_calls"][0]["id"]}
    assert added_text(client, first, session.chat([*HI, first.message, result], **options)) == case.join
    [sample] = session.samples()
    assert sample.token_ids[sample.loss_mask.astype(bool)].tolist() == sampled * 2


@pytest.mark.parametrize(
    ("template", "variables", "output", "join"),
    [
        (
            "gptoss",
            {},
            "<|channel|>analysis<|message|>A greeting.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Hello.<|return|>",
            "<|start|>user<|message|>%s<|end|><|start|>assistant",
        ),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, "[THINK]A greeting.[/THINK]Hello.</s>", "[INST]%s[/INST]"),
        (
            "gemma4_v5",
            {"enable_thinking": True},
            "<|channel>thought\nA greeting.\n<channel|>Hello.<turn|>",
            "\n<|turn>user\n%s<turn|>\n<|turn>model\n",
        ),
    ],
    ids=["gpt-oss", "Mistral", "Gemma 4"],
)
def test_an_answer_follows_reasoning_and_the_parsers_markers_stay_text_in_a_message(
    serve, template, variables, output, join
):
    client = serve(trl(template))
    client.says, session = output, client.create_session()
    first = session.chat(HI, chat_template_kwargs=variables)
    assert (parts(first.message), first.rollout.finish_reason) == (("A greeting.", "Hello.", []), "stop")

    def follow_up(text):
        reply = session.chat([*HI, first.message, user(text)], chat_template_kwargs=variables)
        assert added_text(client, first, reply) == join % text
        return [token for token in reply.rollout.prompt_token_ids if token in client.tokenizer.added_tokens_decoder]

    assert follow_up(output) == follow_up("More")


def test_gemma_4_reasons_on_after_a_result(serve):
    case = REPLIES["Gemma 4"]
    client, options = serve(case.source), {"tools": [ADD], "chat_template_kwargs": case.variables}
    client.says, session = case.output + case.end, client.create_session()
    first = session.chat(HI, **options).message
    client.says = "It is four.\n<channel|>Four.<turn|>"
    history = [*HI, first, {"role": "tool", "content": "4", "tool_call_id": first["tool_calls"][0]["id"]}]
    for caller in (session, client):
        assert parts(caller.chat(history, **options).message) == ("It is four.", "Four.", [])


def test_nemotron_starts_in_content_if_its_prompt_closed_reasoning(serve):
    case = REPLIES["Nemotron 3"]
    client, off = serve(case.source), {"chat_template_kwargs": {"enable_thinking": False}}
    client.says = "I will add." + case.output.partition("</think>")[2] + case.end
    call = {"name": "add", "arguments": ARGUMENTS}
    assert parts(client.chat(HI, tools=[ADD], **off).message) == ("", "I will add.", [call])
    client.says = "Close it with </think> and go on.<|im_end|>"
    assert parts(client.chat(HI, **off).message) == ("", "Close it with </think> and go on.", [])


def test_gpt_oss_keeps_its_answer_when_calls_are_not_parsed(serve):
    client, case = serve(trl("gptoss"), tool_parser="none"), REPLIES["gpt-oss"]
    client.says = case.output + case.end
    assert parts(client.chat(HI, tools=[ADD]).message) == ("Use add.", case.output.partition("<|end|>")[2], [])


def test_a_stop_on_a_closer_keeps_the_call_and_does_not_double_the_closer(serve):
    client = serve(trl("qwen3"))
    token = client.tokenizer.convert_tokens_to_ids
    client.says = f'<tool_call>\n{{"name": "add", "arguments": {ARGUMENTS}}}\n</tool_call>More'
    reply = client.chat(HI, tools=[ADD], stop_token_ids=[token("</tool_call>")])
    assert parts(reply.message) == ("", "", [{"name": "add", "arguments": ARGUMENTS}])

    client.says = "<think>\nHmm\n</think>More"
    for stop in (
        {"stop": "</think>"},
        {"stop": "\n</think>"},
        {"stop": "\n</think>M"},
        {"stop_token_ids": [token("</think>")]},
    ):
        session = client.create_session()
        first = session.chat(HI, **stop)
        assert parts(first.message) == ("Hmm", "", [])
        assert added_text(client, first, session.chat([*HI, first.message, user("Go on")])).startswith("<|im_end|>")


def test_stop_strings_may_spare_reasoning(serve):
    client = serve(trl("qwen3"), http_port=0)
    for says, stop, spared, default in [
        ("<think>\nQ: is it 4?\n</think>\n\nIt is 4.\nQ: next", "Q:", ("Q: is it 4?", "It is 4."), ("", "")),
        ("\n<think>a\nb</think>\n\nc\nd", "\n", ("a\nb", "c"), ("", "")),
        ("<think>a<tool_call>b</think>c<tool_call>d", "<tool_call>", ("a<tool_call>b", "c"), ("a", "")),
        ("<thing>", "<thi", ("", ""), ("", "")),
    ]:
        client.says = f"{says}<|im_end|>"
        assert parts(client.chat(HI, stop=stop).message)[:2] == default
        assert parts(*(p.message for p in client.stream_chat(HI, stop=stop, stop_in_reasoning=False)))[:2] == spared

    client.says = "<think>Q: a</think>b Q: c<|im_end|>"
    with OpenAI(base_url=f"http://{client.address.http}/v1", api_key="none") as agent:
        reply = agent.chat.completions.create(
            model="m", messages=HI, stop="Q:", extra_body={"stop_in_reasoning": False}
        )
    assert parts(reply.choices[0].message.model_dump(exclude_none=True)) == ("Q: a", "b", [])


def test_stop_strings_may_spare_gpt_osss_analysis(serve):
    client = serve(trl("gptoss"))
    client.says = "<|channel|>analysis<|message|>a is b<|end|><|start|>assistant<|channel|>final<|message|>c is d"
    assert parts(client.chat(HI, stop="is", stop_in_reasoning=False).message) == ("a is b", "c", [])
    case = REPLIES["gpt-oss"]
    client.says = case.output + case.end
    reply = client.chat(HI, tools=[ADD], stop="is", stop_in_reasoning=False)
    assert parts(reply.message) == ("Use add.", "", [{"name": "add", "arguments": ARGUMENTS}])


@pytest.mark.parametrize("flags", [{}, {"tool_parser": "none"}])
@pytest.mark.parametrize("template", ["deepseekv3_v5", "phi4_mini", "olmo3_think"])
def test_tools_that_the_template_would_leave_out_are_refused(serve, template, flags):
    with pytest.raises(InvalidRequestError, match="leaves tools out") as refusal:
        serve(trl(template), **flags).chat(HI, tools=[ADD])
    assert refusal.value.field == "tools"
    assert "--tool-parser" not in str(refusal.value)
