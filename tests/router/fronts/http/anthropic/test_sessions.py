"""Agents that use Anthropic's SDK in a session, and the samples that they leave."""

import anthropic
import numpy as np
import pytest

from tests.router.fronts.http.anthropic.harness import (
    ADD,
    CALL,
    EVERYTHING,
    HI,
    ONE_CALL,
    ask,
    last_prompt,
    results,
    tokens,
)
from tests.router.fronts.http.wire import prompt_of
from tests.support.canned import canned_arrays


def check_one_sample(session, worker, outputs):
    """The sample is the last prompt and its output, and trains on exactly what each turn sampled."""
    [sample] = session.samples()
    prompts, turns = [prompt_of(each) for each in worker.submissions], [tokens(text) for text in outputs]
    whole = prompts[-1] + turns[-1]
    mask, logprobs = np.zeros(len(whole), bool), np.zeros(len(whole), np.float32)
    for prompt, turn in zip(prompts, turns, strict=True):
        own = slice(len(prompt), len(prompt) + len(turn))
        assert whole[: own.stop] == prompt + turn
        mask[own], logprobs[own] = True, canned_arrays(prompt, 0, len(turn), 0)["logprobs"]
    assert sample.token_ids.tolist() == whole
    assert sample.loss_mask.astype(bool).tolist() == mask.tolist()
    assert sample.logprobs.tolist() == logprobs.tolist()
    return sample


def sent_back(reply, **changed):
    """The reply without its thinking, and with the input of its calls changed."""
    blocks = [block.to_dict() for block in reply.content if block.type != "thinking"]
    return {"role": "assistant", "content": [each | changed if "input" in each else each for each in blocks]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_header", [False, True])
def test_a_tool_loop_is_one_exact_sample(client, worker, stream, by_header):
    session = client.create_session(strict_matching=True)
    agent = client.agent(default_headers={"X-Session-ID": session.id}) if by_header else client.agent(session)
    history, ids = list(HI), []
    # Python reads this number as 1000.0, and sends that back.
    outputs = [EVERYTHING, CALL.replace(":2", ":1e3") + "<|im_end|>", "Four.<|im_end|>"]
    for worker.says in outputs:
        fields = {"system": "Be brief.", "messages": history, "tools": [ADD]}
        count = agent.messages.count_tokens(model="m", **fields).input_tokens
        reply = ask(agent, stream, **fields)
        assert count == reply.usage.input_tokens == len(prompt_of(worker.submissions[-1]))
        history += [{"role": "assistant", "content": reply.content}, results(reply)]
        ids.append(reply.id)
    assert (reply.stop_reason, reply.content[0].text) == ("end_turn", "Four.")
    sample = check_one_sample(session, worker, outputs)
    assert [turn.request_id for turn in sample.turns] == ids


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_own_tool_runner(client, worker, stream):
    @anthropic.beta_tool
    def add(a: int, unit: str) -> str:
        """Adds two."""
        worker.says = "Four.<|im_end|>"
        return f"{a + 2} {unit}"

    session, worker.says = client.create_session(), ONE_CALL
    run = client.agent(session).beta.messages.tool_runner
    assert (
        run(model="m", max_tokens=999, messages=HI, tools=[add], stream=stream).until_done().content[0].text == "Four."
    )
    assert "<tool_response>\n4 kg\n</tool_response>" in last_prompt(worker)
    check_one_sample(session, worker, [ONE_CALL, worker.says])


def test_the_billing_line_is_in_no_prompt(client, worker):
    session, history = client.create_session(), list(HI)
    for cch in ("aaaa1", "bbbb2"):
        texts = [f"x-anthropic-billing-header: cc_version=2.1; cch={cch};", "Be brief."]
        reply = ask(client.agent(session), system=[{"type": "text", "text": text} for text in texts], messages=history)
        history += [reply.to_param(), {"role": "user", "content": "Go on"}]
        assert last_prompt(worker).startswith("<|im_start|>system\nBe brief.<|im_end|>")
    check_one_sample(session, worker, [worker.says] * 2)


@pytest.mark.parametrize(
    "changed",
    [
        {"input": {"unit": "kg", "a": 2}},
        {"input": {"unit": "kg", "a": 2}, "id": "another"},
        {"input": {"a": 2, "unit": "kg", "exact": False}},  # Claude Code fills in defaults
    ],
)
def test_a_reply_without_its_thinking_and_with_other_input_continues_the_turn(client, worker, changed):
    session, history, worker.says = client.create_session(), list(HI), ONE_CALL
    for _ in range(3):
        reply = ask(client.agent(session), tools=[ADD], messages=history)
        history += [sent_back(reply, **changed), results(reply)]
    check_one_sample(session, worker, [ONE_CALL] * 3)


def test_a_changed_call_continues_the_turn_that_has_its_id(client, worker):
    session, worker.says = client.create_session(), ONE_CALL
    first = ask(client.agent(session), tools=[ADD])
    worker.says = ONE_CALL.replace(":2", ":3")
    retry = ask(client.agent(session), tools=[ADD])
    ask(
        client.agent(session),
        tools=[ADD],
        messages=[*HI, sent_back(first, input=retry.content[1].input), results(first)],
    )
    assert ONE_CALL in last_prompt(worker)


@pytest.mark.parametrize(
    ("changed", "question"),
    [
        ({"id": "another", "input": {"a": 9}}, "Hi"),
        ({"name": "sum", "input": {"a": 9}}, "Hi"),
        ({"input": {"a": 9}}, "Ho"),
    ],
)
def test_another_call_or_history_branches(client, worker, changed, question):
    session, worker.says = client.create_session(), ONE_CALL
    reply = ask(client.agent(session), tools=[ADD])
    history = [{"role": "user", "content": question}, sent_back(reply, **changed), results(reply)]
    ask(client.agent(session), tools=[ADD], messages=history)
    assert '{"a": 9}' in last_prompt(worker)
    assert len(session.samples()) == 2


def test_strict_matching_refuses_other_input(client, worker):
    agent, worker.says = client.agent(client.create_session(strict_matching=True)), ONE_CALL
    reply = ask(agent, tools=[ADD])
    reply.content[1].input["a"] = 9
    with pytest.raises(anthropic.BadRequestError, match="the session matches strictly"):
        ask(agent, tools=[ADD], messages=[*HI, reply.to_param(), results(reply)])


@pytest.mark.parametrize("in_result", [False, True])
def test_a_request_like_claude_codes_loads_a_tool_and_keeps_one_sample(client_for, worker, in_result):
    session = client_for("qwen3_5_think").create_session()
    agent, search = client_for("qwen3_5_think").agent(session).beta, {"name": "search", "input_schema": {}}
    fields = {
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
        "betas": ["claude-code-20250219"],
    }
    outputs = [
        f"Hm.\n</think>\n\n<tool_call>\n<function={call}</function>\n</tool_call><|im_end|>"
        for call in ("search>\n", "add>\n<parameter=a>\n2\n</parameter>\n")
    ]
    history = [*HI, {"role": "system", "content": "It is Monday.", "output_config": {"effort": "medium"}}]
    worker.says = outputs[0]
    reply = ask(agent, True, messages=history, tools=[search], **fields)
    if in_result:
        history += [reply.to_param(), results(reply, content=[{"type": "tool_reference", "tool_name": "add"}])]
    else:
        addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "add"}}
        history += [reply.to_param(), results(reply), {"role": "system", "content": [addition]}]
    worker.says = outputs[1]
    reply = ask(agent, True, messages=history, tools=[search, ADD | {"defer_loading": True}], **fields)
    assert reply.content[1].input == {"a": 2}  # only the schema says that it is a number
    before, _, after = last_prompt(worker).partition("<tool_response>")
    assert ("Adds." in before, "Adds." in after) == (False, True)
    check_one_sample(session, worker, outputs)


def test_a_repeat_with_an_idempotency_key_gets_the_same_message(client, worker):
    agent = client.agent(client.create_session(), default_headers={"Idempotency-Key": "k"})
    worker.says = EVERYTHING
    first, second = (ask(agent, stream, tools=[ADD]).model_dump(exclude_none=True) for stream in (False, True))
    assert (first, len(worker.submissions)) == (second, 1)


def test_an_unknown_session(client):
    agent = client.agent(default_headers={"X-Session-ID": "nobody"})
    for call in (lambda: ask(agent), lambda: agent.messages.count_tokens(model="m", messages=HI)):
        with pytest.raises(anthropic.NotFoundError) as refusal:
            call()
        assert refusal.value.body["error"]["type"] == "not_found_error"


def test_a_locked_session_overrides_the_agent_and_a_messages_id_takes_a_reward(client, worker):
    session = client.create_session(temperature=0.5, max_tokens=50, lock_sampling=True)
    reply = ask(client.agent(session), extra_body={"temperature": 0})
    session.annotate(reward=0.25, request_id=reply.id)
    [submission], [sample] = worker.submissions, session.samples()
    assert (submission.sampling.temperature, submission.sampling.max_tokens, sample.turns[0].reward) == (0.5, 50, 0.25)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("block", "ending", "output", "kinds"),
    [
        ({"type": "text", "text": "The sky is"}, "</think>\n\nThe sky is", " blue.", ["text"]),
        ({"type": "thinking", "thinking": "Is it"}, "<think>\nIs it", " blue.</think>Yes.", ["thinking", "text"]),
    ],
)
def test_a_prefill_is_continued_and_has_no_loss(client, worker, stream, block, ending, output, kinds):
    session, worker.says = client.create_session(), f"{output}<|im_end|>"
    agent, begun = client.agent(session), [*HI, {"role": "assistant", "content": [block]}]
    count = agent.messages.count_tokens(model="m", messages=begun).input_tokens
    reply = ask(agent, stream, messages=begun)
    assert last_prompt(worker).endswith(ending)
    assert reply.usage.input_tokens == count
    assert ([each.type for each in reply.content], getattr(reply.content[0], kinds[0])) == (kinds, " blue.")
    ask(agent, messages=[*begun, reply.to_param(), *HI])
    check_one_sample(session, worker, [worker.says] * 2)
