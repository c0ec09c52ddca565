"""Narrowed capture through the router, against one forward pass over the whole rollout."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rolltap.client import Capture, DeadlineError, InvalidRequestError, NotFoundError, UnavailableError
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support import reference
from tests.support.canned import CannedWorker
from tests.support.gate import gate
from tests.support.services import eventually, in_process
from tests.support.sglang import FakeSglang
from tests.support.templates import template_path
from tests.support.vllm import StandIn

PROMPT = [5, 9, 33, 12, 7, 21]
HOOKS = ["resid_post", "attn_pattern"]
OPTIONS = {"max_tokens": 5, "ignore_eos": True}
# rolltap's own worker takes no engine option, so only the other engine can sample this.
ELSEWHERE = {"max_tokens": 6, "engine_options": {"priority": 1}}


@pytest.fixture
def sglang(stack, tiny_llama):
    return stack.enter_context(in_process(FakeSglang(tiny_llama).listening()))


@pytest.fixture
def check(store, tiny_llama):
    """Checks that a rollout has exactly the rows of a solo pass that `tokens` names."""

    def check(rollout, tokens=None, dtype="float32"):
        length = len(rollout.prompt_token_ids)
        token_ids = [*rollout.prompt_token_ids.tolist(), *rollout.token_ids.tolist()][:-1]
        named = {None: slice(None), "prompt": slice(length), "output": slice(length, None)}
        window = slice(tokens.start, tokens.stop) if isinstance(tokens, range) else named[tokens]
        with torch.no_grad():
            patterns = reference.load(tiny_llama)(torch.tensor([token_ids]), output_attentions=True).attentions
        solo = reference.solo(tiny_llama, rollout.prompt_token_ids, rollout.token_ids)
        expected = solo.resid_post[1, window], patterns[1][0, :, window, window].numpy()
        assert rollout.captured
        for hook, values in zip(HOOKS, expected, strict=True):
            stored = store.read(rollout.request_id, hook, 1, wait=60)
            assert stored.dtype == dtype
            reference.assert_close(stored.astype(np.float32), values, 5e-4 if dtype == "float32" else 2e-3)

    return check


def take_turns(client, captures):
    """Goes on from the second of two choices. Yields each choice's rollout, with its turn's capture."""
    session, messages = client.create_session(extend_after_length=True), []
    for turn, (capture, options) in enumerate(captures):
        messages.append({"role": "user", "content": f"{turn}?"})
        reply = session.chat(messages, n=2, seed=turn, capture=capture, **options)
        messages.append(reply.choices[1].message)
        yield from ((choice.rollout, capture) for choice in reply.choices)


@pytest.mark.parametrize("tokens", ["prompt", "output", range(2, 8), range(7, 99)], ids=str)
def test_samples_and_scores_have_their_window(connect, torch_worker, check, tokens):
    client, capture = connect(torch_worker), Capture(HOOKS, [1], tokens=tokens)
    rollouts = client.generate([PROMPT], n=2, capture=capture, **OPTIONS)
    assert len(rollouts) == 2
    for rollout in rollouts:
        check(rollout, tokens)
    check(*client.score([PROMPT], [[8, 9, 10, 11]], capture=capture), tokens)


@pytest.mark.parametrize("tokens", ["prompt", "output"])
@pytest.mark.parametrize("scoring", [False, True])
def test_a_failover_keeps_the_window(connect, stack, torch_worker, tiny_llama, check, tokens, scoring):
    doomed = CannedWorker(tiny_llama, hooks=HOOKS, score=True)
    doomed.held, doomed.weight_version, doomed.script = True, lambda _: "default", lambda *_: [8, 9, 10, 11, 12]
    client = connect(stack.enter_context(in_process(doomed.listening())))
    capture = Capture(HOOKS, [1], tokens=tokens)
    with ThreadPoolExecutor() as pool:
        if scoring:
            call = pool.submit(client.score, [PROMPT], [[8, 9, 10, 11, 12]], capture=capture)
        else:
            call = pool.submit(client.generate, [PROMPT], n=2, capture=capture, **OPTIONS)
        eventually(lambda: doomed.running)
        client.add_worker(torch_worker)
        client.remove_worker(doomed.url)
        for rollout in call.result():
            assert (rollout.token_ids[0], len(rollout.token_ids)) == (8, 5)
            check(rollout, tokens)


@pytest.mark.parametrize(
    "turns",
    [
        ["prompt", "prompt", None, "prompt"],
        ["output", "output", None, "output"],
        [range(3, 9), range(3, 40), range(3, 12), range(3, 999), range(1, 999)],
        [None, "float16", "float16", None],
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_turn_shares_only_rows_that_earlier_turns_stored(connect, torch_worker, check, turns):
    client = connect(torch_worker, chat_template=template_path("qwen3"))
    captures = [Capture(HOOKS, [1], **{"dtype" if each == "float16" else "tokens": each}) for each in turns]
    for rollout, capture in take_turns(client, [(capture, OPTIONS) for capture in captures]):
        check(rollout, capture.tokens, capture.dtype or "float32")


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize("tokens", [None, "prompt", "output"])
def test_another_engines_rollouts_are_recomputed(
    connect, stack, torch_worker, tiny_llama, store, check, engine, tokens
):
    server = FakeSglang(tiny_llama).listening() if engine == "sglang" else StandIn(tiny_llama).serve()
    sampler = stack.enter_context(in_process(server))
    capture = Capture(HOOKS, [1], tokens=tokens, allow_recompute=True)
    rollouts = connect(sampler, torch_worker).generate([PROMPT], n=2, capture=capture, top_logprobs=2, **ELSEWHERE)
    assert len(rollouts) == 2
    for rollout in rollouts:
        check(rollout, tokens)
        positions = {None: range(11), "prompt": range(6), "output": range(6, 11)}[tokens]
        assert store.recomputed(rollout.request_id, "resid_post", 1) == [positions]
        assert store.request(rollout.request_id).workers == [sampler.url, torch_worker]
        np.testing.assert_array_equal(store.read(rollout.request_id, "top_token_ids", wait=60), rollout.top_token_ids)


def test_a_session_on_another_engine_is_recomputed(connect, sglang, torch_worker, check):
    client = connect(sglang, torch_worker, chat_template=template_path("qwen3"))
    for rollout, _ in take_turns(client, [(Capture(HOOKS, [1], allow_recompute=True), ELSEWHERE)] * 2):
        check(rollout)


def test_recomputation_is_refused_without_a_worker_for_it(connect, sglang, torch_worker):
    def refusal(client, capture):
        with pytest.raises(InvalidRequestError) as caught:
            client.generate([PROMPT], capture=capture, **ELSEWHERE)
        return caught.value.field

    assert refusal(connect(sglang), Capture(HOOKS)) == "capture"
    assert refusal(connect(sglang), Capture(HOOKS, allow_recompute=True)) == "capture.allow_recompute"
    assert refusal(connect(sglang, torch_worker), Capture(["nothing"], allow_recompute=True)) == "capture.hooks"
    sglang.version = "other"
    with pytest.raises(UnavailableError, match="no worker that captures serves its weights 'other'"):
        connect(sglang, torch_worker).generate([PROMPT], capture=Capture(HOOKS, allow_recompute=True), **ELSEWHERE)
    assert not sglang.bodies


@pytest.mark.parametrize("sampled_before", [0, 2])
def test_no_rows_come_from_other_weights(connect, sglang, torch_worker, store, caplog, sampled_before):
    client, sglang.hold_at = connect(sglang, torch_worker), sampled_before
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.generate, [PROMPT], capture=Capture(HOOKS, allow_recompute=True), **ELSEWHERE)
        eventually(lambda: [len(tokens) for tokens in sglang.running.values()] == [sampled_before])
        sglang.version, sglang.hold_at = "new", None
        [rollout] = call.result()
    with pytest.raises(NotFoundError, match="was not captured"):
        store.read(rollout.request_id, "resid_post", 1, wait=3600)
    assert store.request(rollout.request_id).workers == [sglang.url]
    assert f"{rollout.request_id} has no activations" in caplog.text


def test_only_captured_calls_wait_while_telemetry_is_down(connect, stack, tiny_llama, telemetry, check):
    opened, pool = [], stack.enter_context(ThreadPoolExecutor())
    address = stack.enter_context(in_process(gate(telemetry, lambda: opened)))
    config = WorkerConfig(tiny_llama, port=0, device="cpu", telemetry=address, capture_buffer_mb=1, max_running=2)
    client = connect(f"grpc://{stack.enter_context(in_process(serve(config))).address}", telemetry=address)
    stack.callback(opened.append, True)
    # These fill the worker's queue of rows, and then every place that the router has for the worker.
    prompts = [[first, *range(3, 90)] for first in range(3, 19)]
    blocked = pool.submit(client.generate, prompts, capture=Capture(HOOKS), **OPTIONS)
    eventually(lambda: client.workers()[0].load == 4)
    with pytest.raises(DeadlineError):
        client.generate(prompts, capture=Capture(HOOKS), timeout=1, **OPTIONS)

    rollouts = client.generate([PROMPT] * 5, **OPTIONS)
    assert len(rollouts) == 5
    for rollout in rollouts:
        expected = reference.solo(tiny_llama, PROMPT, rollout.token_ids).logprobs()
        reference.assert_logprobs(expected, rollout.token_ids, rollout.logprobs)
    assert not blocked.done()
    opened.append(True)
    for rollout in blocked.result()[::5]:
        check(rollout)
