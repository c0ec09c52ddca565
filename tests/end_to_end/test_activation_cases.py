"""Faults that put the right metadata on the wrong values. Each runs on three models."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rolltap._wire import gather
from rolltap._wire.sender import Sender
from rolltap.client import Capture, Client, NotFoundError
from rolltap.tap import tap
from rolltap.worker import app
from rolltap.worker.backends.torch import backend
from rolltap.worker.backends.torch.build import build_decode_loop
from rolltap.worker.config import WorkerConfig
from tests.support import reference
from tests.support.activations import MODELS, assert_same, assert_stored, hooked_model, solo_activations
from tests.support.canned import router
from tests.support.services import in_process
from tests.worker.harness import prompt

# Each place that values are taken from: the ids, an argument, an output, attention, the router and the logits.
HOOKS = ["token_ids", "embed", "resid_pre", "k", "attn_pattern", "resid_post", "final_logits"]
LAYER = 2


@contextmanager
def serving(model, telemetry, **settings):
    """A router and a worker. `passes` has the (prompt, start, end) of each sequence in each forward pass."""
    fleet = SimpleNamespace(passes=[])

    def build(*arguments):
        fleet.engine = engine = build_decode_loop(*arguments)
        run = engine._run

        def noted(spans):
            fleet.passes.append([([*span.sequence.request.prompt], span.start, span.end) for span in spans])
            run(spans)

        engine._run = noted
        return engine

    config = WorkerConfig(model, port=0, device="cpu", telemetry=telemetry, kv_cache_mb=1, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "build_decode_loop", build)
        with (
            in_process(app.serve(config)) as worker,
            router(f"grpc://{worker.address}", telemetry=telemetry, health_interval=1) as address,
            Client(address) as fleet.client,
        ):
            patch.undo()
            yield fleet


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return hooked_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def hooks(model):
    return HOOKS + ["router_experts"] * ("moe" in reference.load(model).config.model_type)


@pytest.fixture(scope="module")
def shared_fleet(model, telemetry):
    with serving(model, telemetry, max_running=2, max_step_tokens=4) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.passes.clear()
    return shared_fleet


@pytest.fixture
def generate(fleet, hooks, monkeypatch):
    def together(prompts, **options):
        """The engine sees none of the prompts until it can see all."""
        held, submit = [], fleet.engine.submit

        def hold(request):
            held.append(request)
            if len(held) == len(prompts):
                for each in held:
                    submit(each)

        with monkeypatch.context() as patch:
            patch.setattr(fleet.engine, "submit", hold)
            return fleet.client.generate(prompts, **{"capture": Capture(hooks, [LAYER]), "ignore_eos": True, **options})

    return together


@pytest.fixture
def check(store, model, hooks):
    def compare(request_id, token_ids):
        assert_stored(store, request_id, model, token_ids, hooks, [LAYER])

    return compare


def consumed(rollout):
    return [*rollout.prompt_token_ids, *rollout.token_ids[:-1]]


def test_c_takes_the_slot_of_a_while_b_decodes(fleet, generate, check):
    a, b, c = prompts = [prompt(2, seed) for seed in range(3)]
    options = {"max_tokens": 8, "temperature": 0}
    first, *others = (rollout.token_ids.tolist() for rollout in generate(prompts, capture=None, **options))
    stop = next(token for token in first[1:6] if token not in [first[0], *others[0], *others[1]])
    fleet.passes.clear()
    rollouts = generate(prompts, stop_token_ids=[stop], **options)
    end = len(consumed(rollouts[0]))
    assert fleet.passes[end - 2 : end] == [[(a, end - 1, end), (b, end - 1, end)], [(b, end, end + 1), (c, 0, 2)]]
    for rollout in rollouts:
        check(rollout.request_id, consumed(rollout))


def test_the_same_long_prompt_twice_with_prefix_reuse(fleet, generate, check):
    rollouts = [generate([prompt(50)], max_tokens=3, seed=seed)[0] for seed in (1, 2)]
    for rollout in rollouts:
        check(rollout.request_id, consumed(rollout))
    fleet.passes.clear()
    generate([prompt(50)], max_tokens=1, capture=None)
    assert fleet.passes == [[(prompt(50), 48, 50)]]  # the prefix was there to be reused


def test_prompts_of_five_and_three_tokens_at_four_a_step(fleet, generate, check):
    five, three = prompt(5), prompt(3)
    rollouts = generate([five, three], max_tokens=1)
    assert fleet.passes == [[(five, 0, 4)], [(five, 4, 5), (three, 0, 3)]]
    check(rollouts[0].request_id, five)
    check(rollouts[1].request_id, three)


def test_lengths_one_and_two_in_a_left_padded_batch(model, telemetry, hooks, check):
    module = AutoModelForCausalLM.from_pretrained(model)
    ids = torch.tensor([[0, 7], [8, 9]])
    with tap(module, telemetry, Capture(hooks, [LAYER])) as taken:
        options = {"min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0}
        short, long = module.generate(input_ids=ids, attention_mask=(ids != 0).long(), **options).tolist()
    check(taken.request_ids[0], short[1:-1])
    check(taken.request_ids[1], long[:-1])


@contextmanager
def overwriting(module):
    """Once the output head has run, changes in place every tensor that went into or came out of another module."""
    seen, head = [], module.get_output_embeddings()

    def note(own, inputs, output):
        if own is head:
            assert seen
            while seen:
                seen.pop().fill_(1)
        else:
            seen.extend(each for each in (*inputs, output) if isinstance(each, torch.Tensor))

    handles = [each.register_forward_hook(note) for each in [*module.base_model.modules(), head]]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def test_a_tensor_changed_in_place_before_the_worker_flushes(fleet, generate, check):
    with overwriting(fleet.engine.model):
        (rollout,) = generate([prompt(3, seed=1)], max_tokens=1)
    check(rollout.request_id, prompt(3, seed=1))


def test_a_tensor_changed_in_place_before_the_tap_flushes(model, telemetry, hooks, check):
    module = AutoModelForCausalLM.from_pretrained(model)
    with torch.no_grad(), overwriting(module), tap(module, telemetry, Capture(hooks, [LAYER])) as taken:
        module(torch.tensor([prompt(6)])).logits.zero_()
    check(taken.request_ids[0], prompt(6))


def test_a_prompt_without_a_bos_token(model, generate, store, check):
    text = "The quick fox"
    ids = AutoTokenizer.from_pretrained(model).encode(text, add_special_tokens=False)
    rollouts = generate([text, ids], max_tokens=2)
    assert len(rollouts) == 2
    for rollout in rollouts:
        assert rollout.prompt_token_ids.tolist() == ids
        assert store.read(rollout.request_id, "token_ids", wait=60).tolist() == [*ids, rollout.token_ids[0]]
        check(rollout.request_id, consumed(rollout))


def test_reading_across_a_gap_names_its_position(model, generate, store, monkeypatch):
    send = Sender.send_rows
    monkeypatch.setattr(gather, "_SERIES_BYTES", 0)  # so each pass is sent alone
    monkeypatch.setattr(Sender, "send_rows", lambda sender, rows: rows.start == 2 or send(sender, rows))
    (rollout,) = generate([prompt(2, seed=9)], max_tokens=3)
    store.request(rollout.request_id, wait=60)
    solo = solo_activations(model, consumed(rollout))["resid_post", LAYER]
    for start, end in [(0, 2), (3, 4)]:
        assert_same(store.read(rollout.request_id, "resid_post", LAYER, start=start, end=end, wait=60), solo[start:end])
    for hook, layer in [("resid_post", LAYER), ("attn_pattern", LAYER), ("token_ids", None)]:
        for start, end in [(0, 2), (3, 4)]:
            store.read(rollout.request_id, hook, layer, start=start, end=end, wait=60)
        with pytest.raises(NotFoundError, match=r"positions \[2, 3\) are missing"):
            store.read(rollout.request_id, hook, layer)


def test_a_worker_that_may_drop_goes_on_and_says_what_it_dropped(model, telemetry, store, monkeypatch):
    opened, next_call = threading.Event(), Sender._next_call
    monkeypatch.setattr(Sender, "_next_call", lambda sender: opened.wait() and next_call(sender))
    with serving(model, telemetry, when_full="drop", capture_buffer_mb=2048 / 2**20) as fleet:
        try:
            capture = Capture(["resid_post"], [LAYER])
            (rollout,) = fleet.client.generate([prompt(4)], max_tokens=40, ignore_eos=True, capture=capture)
        finally:
            opened.set()
    assert len(rollout.token_ids) == 40
    (dropped,) = store.request(rollout.request_id, wait=60).dropped
    assert 0 < dropped.start < dropped.stop == 43
    kept = store.read(rollout.request_id, "resid_post", LAYER, end=dropped.start)
    assert_same(kept, solo_activations(model, consumed(rollout))["resid_post", LAYER][: dropped.start])
    with pytest.raises(NotFoundError, match=rf"\[{dropped.start}, 43\).*dropped"):
        store.read(rollout.request_id, "resid_post", LAYER)
