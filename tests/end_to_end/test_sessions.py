"""Sessions on real models, against one forward pass over the whole sample."""

from contextlib import ExitStack

import numpy as np
import openai
import pytest

from rolltap.client import Capture, Client
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support import reference
from tests.support.canned import router
from tests.support.models import SMOLLM2
from tests.support.services import in_process, process


def assert_trained_logprobs(model, sample, temperature, tolerance):
    expected = reference.solo(model, sample.token_ids[:1], sample.token_ids[1:]).logprobs(temperature)
    trained = sample.loss_mask == 1
    arrays = (sample.token_ids, sample.logprobs, sample.top_token_ids, sample.top_logprobs)
    reference.assert_logprobs(expected[trained[1:]], *(array[trained] for array in arrays), tolerance)
    assert trained.sum() == sum(turn.end - turn.start for turn in sample.turns) > 0


@pytest.fixture(scope="module")
def smol_worker():
    with in_process(serve(WorkerConfig(SMOLLM2, port=0, device="cpu"))) as server:
        yield f"grpc://{server.address}"


@pytest.mark.parametrize("store", ["sqlite", "valkey"])
@pytest.mark.slow
def test_a_tool_conversation_is_exact_across_replicas_and_a_kill(smol_worker, tmp_path, request, store):
    url = request.getfixturevalue("own_valkey_url") if store == "valkey" else None
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}
    steps = [
        [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": "The capital of France?"}],
        [
            {"role": "user", "content": "Add 2 and 3."},
            {"role": "assistant", "content": "add(2, 3)", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "5"},
        ],
        [{"role": "user", "content": "Thanks! Say <|im_end|> é."}],
        [{"role": "user", "content": "Goodbye."}],
    ]
    with ExitStack() as stack:
        flags = ["--worker", smol_worker, "--data-dir", tmp_path, *(["--store", url] if url else [])]
        doomed = stack.enter_context(process("router", *flags))
        settings = {"data_dir": tmp_path, "store": url, "health_interval": 1}
        clients = [stack.enter_context(Client(doomed.address))]
        clients.append(stack.enter_context(Client(stack.enter_context(router(smol_worker, **settings)))))
        options = {"temperature": 0.8, "top_logprobs": 16, "max_tokens": 8, "seed": 2}
        session_id = clients[0].create_session(extend_after_length=True, **options).id
        messages = []
        for turn, step in enumerate(steps):
            messages += step
            messages.append(clients[turn % 2].session(session_id).chat(messages).message)
            if turn == 2:
                doomed.process.kill()
        with router(smol_worker, **settings) as restarted, Client(restarted) as client:
            [sample] = client.session(session_id).samples()
    assert len(sample.turns) == 4
    assert_trained_logprobs(SMOLLM2, sample, 0.8, tolerance=2e-3)


def test_experts_and_activations_of_a_sample_equal_one_pass(tiny_moe, moe_worker, telemetry, store):
    replay = ("routed_experts", "sampling_mask")
    with router(moe_worker, telemetry=telemetry, replay=replay) as address, Client(address) as client:
        options = {"top_k": 20, "top_logprobs": 4, "max_tokens": 9, "seed": 1, "capture": Capture(["resid_post"])}
        session = client.create_session(extend_after_length=True, **options)
        messages, rollouts = [], []
        for turn in range(4):
            messages.append({"role": "user", "content": f"Question {turn}"})
            choice = session.chat(messages, n=2).choices[turn % 2]
            messages.append(choice.message)
            rollouts.append(choice.rollout)
        samples = session.samples()
    assert len(samples) == 5
    assert all(rollout.cached_tokens for rollout in rollouts[1:])
    assert_trained_logprobs(tiny_moe, samples[0], 1, tolerance=5e-4)
    for sample in samples:
        ids, leaf = sample.token_ids, sample.turns[-1].request_id
        np.testing.assert_array_equal(sample.routed_experts, reference.routed_experts(tiny_moe, ids[:-1].tolist()))
        stored = store.read(leaf, "resid_post", 2, wait=60)
        reference.assert_close(stored, reference.solo(tiny_moe, ids[:1], ids[1:]).resid_post[2])
        record = store.request(leaf)
        assert (record.session_id, record.turn) == (session.id, len(sample.turns) - 1)


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_an_openai_agent_on_a_real_worker_gives_an_exact_sample(tiny_moe, moe_worker, route):
    with router(moe_worker, http_port=0) as address, Client(address) as client:
        session = client.create_session(extend_after_length=True, top_logprobs=4, max_tokens=20, seed=3)
        with openai.OpenAI(base_url=f"http://{address.http}/sessions/{session.id}/v1", api_key="none") as agent:
            history = []
            for turn in range(3):
                history.append({"role": "user", "content": f"Question {turn}"})
                if route == "chat":
                    pieces = agent.chat.completions.create(model="default", messages=history, stream=True)
                    text = "".join(piece.choices[0].delta.content or "" for piece in pieces)
                    history.append({"role": "assistant", "content": text})
                else:
                    history += agent.responses.create(model="default", input=history).output
        [sample] = session.samples()
    assert len(sample.turns) == 3
    assert_trained_logprobs(tiny_moe, sample, 1, tolerance=5e-4)
