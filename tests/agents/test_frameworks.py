"""Each framework calls a tool and then answers, in a session that gives one exact sample."""

import json
from functools import cache

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.agents import policy as says
from tests.agents.launch import run_agents
from tests.agents.task import Answer, add
from tests.support.models import spell
from tests.support.reference import TOLERANCE, assert_close, assert_logprobs, solo

TYPED = Answer(total=42)
PROSE = ("There are 42 apples.", [says.ADD, says.PROSE])
JSON = (TYPED, [says.ADD, says.JSON])
CALLS_ANSWER, CALLS_FINAL_RESULT = (TYPED, [says.ADD, says.CALL_ANSWER]), (TYPED, [says.ADD, says.CALL_FINAL_RESULT])

# Each program's agents, with the answer that each returns and the replies that the model gives it.
AGENTS = {
    "anthropic_sdk": {"prose": PROSE, "typed": JSON, "typed_stream": JSON},
    "openai_agents": {
        "prose": PROSE,
        **dict.fromkeys(["typed", "typed_stream", "typed_chat", "typed_chat_stream"], JSON),
    },
    "langchain": {
        "prose": PROSE,
        **dict.fromkeys(["typed", "typed_stream", "typed_responses"], CALLS_ANSWER),
        **dict.fromkeys(["typed_native", "typed_by_hand"], JSON),
    },
    "pydantic_ai": {
        "prose": PROSE,
        **dict.fromkeys(["typed", "typed_stream", "typed_responses", "typed_anthropic"], CALLS_FINAL_RESULT),
        "typed_native": JSON,
    },
    "smolagents": {
        "typed": (42, [says.ADD, says.CALL_FINAL_ANSWER]),
        "code": (42, [says.CODE_ADD, says.CODE_ANSWER]),
        "typed_code": (42, [says.JSON_CODE_ADD, says.JSON_CODE_ANSWER]),
    },
}


@pytest.fixture(scope="module")
def episodes(client, tmp_path_factory):
    """Runs a program once, with a session for each agent. Returns each agent's answer and session."""

    @cache
    def run(program):
        # Logprobs are taken before top_k, which only makes the replies certain. max_tokens ends a model that rambles.
        sessions = {name: client.create_session(top_k=1, top_logprobs=4, max_tokens=100) for name in AGENTS[program]}
        urls = {name: f"{client.url}/sessions/{session.id}" for name, session in sessions.items()}
        result = run_agents(client.url, program, urls, tmp_path_factory.mktemp("home"))
        assert result.returncode == 0, result.stderr
        answers = json.loads(result.stdout.splitlines()[-1])
        return {name: (answers[name], session) for name, session in sessions.items()}

    return run


@pytest.mark.parametrize(("program", "agent"), [(program, agent) for program in AGENTS for agent in AGENTS[program]])
def test_an_agent_gives_one_exact_sample(policy, episodes, program, agent):
    wanted, replies = AGENTS[program][agent]
    answer, session = episodes(program)[agent]
    assert answer == repr(wanted), answer
    [sample] = session.samples(include_retried=True)
    assert not sample.aborted

    tokenizer = AutoTokenizer.from_pretrained(policy)
    sampled = assert_tokens(tokenizer, sample, replies, observed=program == "smolagents")
    assert_values(policy, sample, sampled)
    assert not sample.constrained[~sampled].any()
    if agent.startswith("typed"):
        last = slice(sample.turns[-1].start, None)
        thought = sample.token_ids[last].tolist().index(tokenizer.convert_tokens_to_ids("</think>"))
        assert not sample.constrained[last][1:thought].any()  # the first token opens reasoning or the answer
        assert sample.constrained[last][thought:].any()


def assert_tokens(tokenizer, sample, replies, observed):
    """The sample is a prompt, a reply, the tool's result and a reply. Returns which of its tokens are the replies'."""
    ids, (first, second) = sample.token_ids.tolist(), (spell(tokenizer, reply) for reply in replies)
    start = sample.turns[0].start
    prompt, between = ids[:start], ids[start + len(first) : -len(second)]
    assert ids == prompt + first + between + second, "¦".join(map(tokenizer.decode, ids[start:]))
    assert prompt == tokenizer.encode(tokenizer.decode(prompt))
    assert "Adds two numbers." in tokenizer.decode(prompt)

    closing = "" if replies[0].endswith(says.END) else says.END
    result = f"<tool_response>\n{add(20, 22)}\n</tool_response>"
    if observed:
        logs = "" if replies[0] == says.ADD else "Execution logs:\nLast output from code snippet:\n"
        result = f"Observation:\n{logs}{add(20, 22)}"
    assert between == tokenizer.encode(f"{closing}\n<|im_start|>user\n{result}{says.END}\n<|im_start|>assistant\n")

    sampled = np.repeat([False, True, False, True], [len(prompt), len(first), len(between), len(second)])
    assert sample.loss_mask.tolist() == sampled.tolist()
    return sampled


def assert_values(policy, sample, sampled):
    """Compares the logprobs and the candidates with those of one plain forward pass over the whole sample."""
    assert not sample.logprobs[~sampled].any()
    start = sampled.argmax()
    plain = solo(policy, sample.token_ids[:start], sample.token_ids[start:]).logprobs()[sampled[start:]]
    arrays = [each[sampled] for each in (sample.token_ids, sample.logprobs, sample.top_token_ids, sample.top_logprobs)]
    marked = sample.constrained[sampled].astype(bool)
    assert_logprobs(plain[~marked], *(each[~marked] for each in arrays))

    # A grammar takes tokens away, which raises the logprobs of all that are left by the same amount.
    for row, token, logprob, candidates, theirs in zip(plain[marked], *(each[marked] for each in arrays), strict=True):
        rise, allowed = logprob - row[token], np.isfinite(theirs)
        assert rise > -TOLERANCE
        assert_close(theirs[allowed], row[candidates[allowed]] + rise)
        if not allowed.all():
            assert np.exp(theirs).sum() == pytest.approx(1, abs=TOLERANCE)
