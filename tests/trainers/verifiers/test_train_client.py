"""verifiers' training client, unchanged, against the router."""

import asyncio

import numpy as np
import pytest
from renderers.configs import Qwen3RendererConfig
from verifiers.v1.clients.client import resolve_client
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.errors import ProviderError
from verifiers.v1.graph import prepare_turn
from verifiers.v1.trace import Trace
from verifiers.v1.types import SamplingConfig, ToolMessage, UserMessage

from rolltap.serving.auth.access import Access
from tests.support.reference import assert_close, solo
from tests.trainers.policy import assert_sampled, save_adapter, served

TOKEN = "a-token-for-these-tests"
QUESTION = UserMessage(content="count every token")


@pytest.fixture
def client(policy, monkeypatch):
    monkeypatch.setenv("ROLLTAP_TOKEN", TOKEN)
    with served(policy, access=Access(TOKEN)) as client:
        yield client


@pytest.fixture
def ask(policy, client):
    config = TrainClientConfig(
        base_url=f"{client.url}/v1",
        api_key_var="ROLLTAP_TOKEN",
        renderer=Qwen3RendererConfig(),
        renderer_model_name=policy,
    )

    async def ask(turn, model, sampling):
        trainer = resolve_client(config)
        try:
            return await trainer.get_response(ChatDialect(), {"model": model}, sampling, "its-own-id", turn)
        finally:
            await trainer.close()

    def turn(trace, messages, model=policy, **sampling):
        pending = prepare_turn(trace, messages)
        response = asyncio.run(ask(pending, model, SamplingConfig(**{"max_tokens": 6, "seed": 1, **sampling})))
        pending.commit(response)
        return response

    return turn


def new_trace():
    return Trace.model_construct()  # with no task or agent


def test_two_turns_make_one_exact_sample(policy, ask):
    trace, options = new_trace(), {"temperature": 0.8, "top_p": 1.0, "extra_body": {"top_k": -1, "cache_salt": "1"}}
    first = ask(trace, [QUESTION], **options)
    second = ask(trace, [QUESTION, first.message, ToolMessage(tool_call_id="a", content="42")], **options)
    assert second.tokens.bridged

    [branch] = trace.branches
    ids, sampled = branch.token_ids, np.array(branch.sampled_mask)
    assert np.array(ids)[sampled].tolist() == first.tokens.completion_ids + second.tokens.completion_ids
    expected = solo(policy, ids[:1], ids[1:]).logprobs(0.8)[np.arange(len(ids) - 1), ids[1:]]
    assert_close(np.array(branch.logprobs)[sampled], expected[sampled[1:]])


def test_a_turn_without_a_limit_ends_with_the_stop_token(policy, ask):
    response = ask(new_trace(), [QUESTION], max_tokens=None)
    tokens = response.tokens
    assert response.finish_reason in ("stop", "tool_calls") and tokens.completion_ids[-1] in (0, 2)
    assert_sampled(policy, tokens.prompt_ids, tokens.completion_ids, tokens.completion_logprobs)


def test_an_adapter(policy, client, ask, tmp_path):
    adapter, merged = save_adapter(policy, tmp_path)
    client.update_weights(adapter, version="1", adapter="tuned")
    tokens = ask(new_trace(), [QUESTION], model="tuned").tokens
    assert_sampled(merged, tokens.prompt_ids, tokens.completion_ids, tokens.completion_logprobs)


def test_a_sampling_mask(policy, ask):
    tokens = ask(new_trace(), [QUESTION], extra_body={"top_k": 5, "return_sampling_mask": True}).tokens
    best = np.argsort(-solo(policy, tokens.prompt_ids, tokens.completion_ids).logits)[:, :5]
    assert np.sort(tokens.sampling_mask.ids.reshape(-1, 5)).tolist() == np.sort(best).tolist()


def test_it_reads_the_context_length(ask):
    with pytest.raises(ProviderError, match=r"maximum context length \(8192\)"):
        ask(new_trace(), [UserMessage(content="#" * 9000)])
