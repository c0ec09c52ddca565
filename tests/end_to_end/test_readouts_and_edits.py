"""Labels, readouts and edits from the client to the torch worker and the store, against plain transformers."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from rolltap.cli.main import app
from rolltap.client import Ablate, Capture, Readout, Steer
from tests.support import reference
from tests.support.edited_passes import edited_pass, vector
from tests.support.reference import assert_close
from tests.support.services import eventually
from tests.support.templates import template_path

READOUTS = ["entropy", Readout("wide", "resid_post", 2, weight=vector(3, 32), bias=vector(3))]
EDITS = [
    Steer("resid_post", 1, vector=vector(32), scale=3, tokens="output"),
    Ablate("mlp_out", 0, direction=vector(32, seed=1), tokens="prompt"),
]
CAPTURE = Capture(["resid_post"], [1])
OPTIONS = {"readouts": READOUTS, "edits": EDITS, "ignore_eos": True, "seed": 1}


def assert_values(model, prompt, token_ids, logprobs, readouts, edits=EDITS):
    expected = edited_pass(model, prompt, token_ids, edits)
    reference.assert_logprobs(expected.logprobs(), token_ids, logprobs)
    for name, readout in zip(("entropy", "wide"), READOUTS, strict=True):
        assert_close(readouts[name], expected.readout(readout), 2e-3)
    return expected


def test_a_labelled_group_has_its_readouts_and_edits_in_the_reply_and_the_store(client, store, tiny_llama):
    prompt = list(range(10, 50))
    client.generate([prompt], max_tokens=1)  # caches the unedited prefix
    rollouts = client.generate([prompt], n=2, max_tokens=6, labels={"run": "e2e", "step": 3}, **OPTIONS)
    [scored] = client.score([prompt], [rollouts[0].token_ids], readouts=READOUTS, edits=EDITS)
    for rollout in (*rollouts, scored):
        assert_values(tiny_llama, prompt, rollout.token_ids, rollout.logprobs, rollout.readouts)
    for rollout in rollouts:
        record, values = store.request(rollout.request_id, wait=60), rollout.readouts["wide"]
        assert (record.labels, record.group_id) == ({"run": "e2e", "step": "3"}, rollouts[0].request_id)
        assert record.text == rollout.text
        np.testing.assert_array_equal(record.edits[0].vector, EDITS[0].vector)
        np.testing.assert_array_equal(store.read(rollout.request_id, "readout/wide", wait=60), values)
        assert_close(record.readouts["wide"].mean, values.mean(0))


@pytest.mark.slow
def test_a_rollout_that_moves_keeps_the_windows_of_its_own_prompt(workers, connect, store, tiny_llama):
    client, prompt = connect(workers[0]), [5, 6, 7, 8]
    stream = client.stream([prompt], max_tokens=400, capture=CAPTURE, **OPTIONS)
    pieces = [next(stream)]
    client.add_worker(workers[1])
    client.remove_worker(workers[0])
    pieces += stream
    token_ids, logprobs = (
        np.concatenate([getattr(each, name) for each in pieces]) for name in ("token_ids", "logprobs")
    )
    readouts = {name: np.concatenate([each.readouts[name] for each in pieces]) for name in pieces[0].readouts}
    expected = assert_values(tiny_llama, prompt, token_ids, logprobs, readouts)
    assert store.request(pieces[0].request_id, wait=60).workers == workers
    assert_close(store.read(pieces[0].request_id, "resid_post", 1, wait=60), expected.rows["resid_post", 1], 2e-3)


def test_one_forward_pass_gives_a_sessions_sample_and_its_reward_is_stored(workers, connect, store, tiny_llama):
    client, messages = connect(workers[0], chat_template=template_path("qwen3")), []
    settings = {"extend_after_length": True, "max_tokens": 4, "capture": CAPTURE, "labels": {"run": "agent"}}
    session = client.create_session(**settings, **OPTIONS)
    for question in ("One?", "Two?", "Three?"):
        messages.append({"role": "user", "content": question})
        messages.append((reply := session.chat(messages)).message)
    session.annotate(reward=0.5)
    [sample] = session.samples()
    first, sampled = sample.turns[0].start, sample.loss_mask.astype(bool)
    expected = edited_pass(tiny_llama, sample.token_ids[:first], sample.token_ids[first:], EDITS)
    own = sampled[first:]
    reference.assert_logprobs(expected.logprobs()[own], sample.token_ids[sampled], sample.logprobs[sampled])
    assert_close(sample.readouts["wide"][sampled], expected.readout(READOUTS[1])[own], 2e-3)
    assert_close(store.read_sample(sample, "resid_post", 1, wait=60), expected.rows["resid_post", 1], 2e-3)
    assert reply.rollout.cached_tokens
    eventually(lambda: store.request(reply.rollout.request_id, wait=60).scores == {"reward": 0.5})
    assert store.request(reply.rollout.request_id).messages == messages[-2:]


def test_the_command_line_labels_rollouts_and_gives_their_entropy(workers, connect, store, tiny_llama):
    flags = ["--router", connect(workers[0]).address, "--max-tokens", "4", "--label", "run=cli", "--entropy"]
    result = json.loads(CliRunner().invoke(app, ["generate", "Hello", *flags], catch_exceptions=False).stdout)
    expected = edited_pass(tiny_llama, result["prompt_token_ids"], result["token_ids"]).readout("entropy")
    assert result["readouts"] == {"entropy": pytest.approx(expected, abs=1e-3)}
    assert store.request(result["request_id"], wait=60).labels == result["options"]["labels"] == {"run": "cli"}
