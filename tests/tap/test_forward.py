"""tap() around plain forward passes, and the block itself."""

import copy
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, T5Config, T5ForConditionalGeneration

from rolltap.client import Capture, DeadlineError, InvalidRequestError, NotFoundError, TelemetryClient
from rolltap.tap import tap
from tests.support.reference import assert_close
from tests.support.tapping import CAPTURE, LAYER, PROMPTS, assert_request, assert_rows, load, padded, solo


@pytest.fixture(scope="module")
def store(telemetry):
    with TelemetryClient(telemetry) as client:
        yield client


@pytest.fixture
def model(tiny_llama):
    return load(tiny_llama)


@pytest.fixture
def nobody():
    """An address that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_token_has_a_row_and_none_is_output(model, store, telemetry, tiny_llama, side):
    batch = padded(PROMPTS, side)
    with tap(model, telemetry, CAPTURE) as taken:
        model(batch["input_ids"], batch["attention_mask"])
    for request_id, prompt in zip(taken.request_ids, PROMPTS, strict=True):
        assert_request(store, tiny_llama, request_id, prompt, [], None)


def test_a_masked_column_in_the_middle_is_no_position(model, store, telemetry, tiny_llama):
    with tap(model, telemetry, CAPTURE) as taken:
        model(torch.tensor([[5, 6, 7, 8, 9]]), torch.tensor([[1, 1, 0, 1, 1]]))
    assert_request(store, tiny_llama, taken.request_ids[0], [5, 6, 8, 9], [], None, position_ids=[0, 1, 3, 4])


def test_a_pass_after_a_cached_prefix(model, store, telemetry, tiny_llama):
    cache, prompt = DynamicCache(), PROMPTS[0]
    model(torch.tensor([prompt[:4]]), past_key_values=cache)
    with tap(model, telemetry, CAPTURE) as taken:
        model(torch.tensor([prompt[4:]]), past_key_values=cache)
    assert_rows(store, tiny_llama, taken.request_ids[0], prompt, start=4)
    assert store.request(taken.request_ids[0]).prompt_token_ids.tolist() == [-1] * 4 + prompt[4:]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_are_unchanged(store, telemetry, tiny_llama, checkpointing):
    model, batch = AutoModelForCausalLM.from_pretrained(tiny_llama).train(), padded(PROMPTS, "right")
    if checkpointing:
        model.gradient_checkpointing_enable()
    gradients = []
    for block in nullcontext(), tap(model, telemetry, CAPTURE):
        with block as taken:
            gradients.append(torch.autograd.grad(model(**batch, labels=batch["input_ids"]).loss, model.parameters()))
    assert all(map(torch.equal, *gradients))
    assert_rows(store, tiny_llama, taken.request_ids[1], PROMPTS[1])


def test_a_wrapper_that_calls_forward_itself(model, store, telemetry, tiny_llama):
    class Adapter(torch.nn.Module):  # as PEFT's models do
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, **inputs):
            return self.inner.forward(**inputs, inputs_embeds=None)

        def generate(self, **inputs):
            return self.inner.generate(**inputs)

    wrapper = Adapter()
    with tap(wrapper, telemetry, CAPTURE) as taken:
        wrapper(**padded(PROMPTS[:1]))
        output = wrapper.generate(**padded(PROMPTS[1:2]), max_new_tokens=2)[0, 2:].tolist()
    assert_request(store, tiny_llama, taken.request_ids[0], PROMPTS[0], [], None)
    assert_request(store, tiny_llama, taken.request_ids[1], PROMPTS[1], output, "length")


def test_a_fraction_of_requests_has_rows_and_all_have_records(model, store, telemetry, tiny_llama):
    prompts = [[5, token] for token in range(10, 50)]
    with tap(model, telemetry, Capture(["resid_post"], [LAYER], fraction=0.5)) as taken:
        model(**padded(prompts))
    prompt_of = dict(zip(taken.request_ids, prompts, strict=True))
    chosen, other = taken.captured[-1], next(each for each in taken.request_ids if each not in taken.captured)
    assert_close(store.read(chosen, "resid_post", LAYER), solo(tiny_llama, prompt_of[chosen])[0])
    assert (store.request(other).prompt_token_ids.tolist(), store.request(other).series) == (prompt_of[other], {})
    with pytest.raises(NotFoundError):
        store.read(other, "resid_post", LAYER)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_restored(telemetry, tiny_llama, fails):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    model.forward = model.forward  # an attribute of the instance, as accelerate leaves

    def state():
        attributes = [vars(module) for module in model.modules()]
        copies = [{k: dict(v) if isinstance(v, dict) else v for k, v in each.items()} for each in attributes]
        return copies, model.config.to_dict(), model.config._attn_implementation, model.generation_config.to_dict()

    model.generate(**padded(PROMPTS), max_new_tokens=2)
    before = state()
    with pytest.raises(IndexError) if fails else nullcontext(), tap(model, telemetry, CAPTURE):
        model.generate(**padded(PROMPTS), max_new_tokens=2)
        model(torch.tensor([[10**6 if fails else 1]]))
    assert state() == before


@pytest.mark.parametrize(
    ("field", "inputs"),
    [
        ("inputs_embeds", {"input_ids": None, "inputs_embeds": torch.zeros(1, 4, 32)}),
        ("input_ids", {"input_ids": torch.tensor([1, 2])}),
        ("position_ids", {"position_ids": torch.tensor([[0, 1, 0, 1]])}),
        ("cu_seq_lens_q", {"cu_seq_lens_q": torch.tensor([0, 2, 4])}),
        ("attention_mask", {"attention_mask": torch.ones(1, 1, 4, 4)}),
        ("attention_mask", {"attention_mask": torch.ones(1, 3)}),
    ],
)
def test_a_pass_that_cannot_be_attributed_is_refused(model, telemetry, field, inputs):
    with tap(model, telemetry, CAPTURE) as taken, pytest.raises(InvalidRequestError) as refusal:
        model(**{"input_ids": torch.tensor([[1, 2, 3, 4]]), **inputs})
    assert (refusal.value.field, taken.request_ids) == (field, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"request_ids": ["a", "b", "a"]}, "'a' more than once"),
        ({"request_ids": "abc"}, "not one string"),
        ({"request_ids": ["a", "", "c"]}, r"request_ids\[1\]"),
        ({"request_ids": ["a", "b"]}, "2 ids left for a call of 3 rows"),
        ({"request_ids": [uuid.uuid4().hex for _ in range(4)]}, "4 ids, but the block ran 3 rows"),
        ({"when_full": "wait"}, "when_full"),
        ({"buffer_mb": 0}, "buffer_mb"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_options_are_refused(model, telemetry, options, message):
    with pytest.raises(InvalidRequestError, match=message), tap(model, telemetry, CAPTURE, **options):
        model(**padded(PROMPTS))


def test_models_that_cannot_be_tapped(model, telemetry):
    t5 = T5ForConditionalGeneration(T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2))
    cases = [(t5, "encoder-decoder"), (torch.nn.Identity(), "Identity"), (model, "another"), (model.model, "another")]
    with tap(model, telemetry, CAPTURE):
        for other, message in cases:
            with pytest.raises(InvalidRequestError, match=message), tap(other, telemetry, CAPTURE):
                pass


def test_a_second_call_at_once_is_refused(model, telemetry):
    def call_meanwhile(_input_ids, scores):
        with ThreadPoolExecutor() as pool, pytest.raises(InvalidRequestError, match="another thread"):
            pool.submit(model, **padded(PROMPTS)).result()
        return scores

    with tap(model, telemetry, CAPTURE) as taken:
        model.generate(**padded(PROMPTS[:1]), max_new_tokens=1, logits_processor=[call_meanwhile])
    assert len(taken.request_ids) == 1


def test_leaving_raises_if_nothing_stores_the_rows(model, nobody):
    with pytest.raises(DeadlineError, match=nobody), tap(model, nobody, CAPTURE, timeout=0.05):
        model(**padded(PROMPTS))


def test_a_full_buffer_holds_the_model_back(model, nobody):
    with pytest.raises(DeadlineError), tap(model, nobody, CAPTURE, buffer_mb=0.001, timeout=0.05):
        model(**padded(PROMPTS))
        model(**padded(PROMPTS))
        pytest.fail("the second pass did not wait for room")


def test_a_full_buffer_drops_and_counts_if_asked(model, nobody):
    options = {"when_full": "drop", "buffer_mb": 0.0001, "timeout": 0.05}
    with pytest.raises(DeadlineError), tap(model, nobody, CAPTURE, **options) as taken:
        for _ in range(4):
            model(**padded(PROMPTS[:1]))
    assert (len(taken.request_ids), taken.dropped_ranges) == (4, 3)


@pytest.mark.parametrize("options", [{}, {"logits_to_keep": 1}, {"labels": torch.tensor(PROMPTS[:1])}], ids=str)
def test_logits_of_a_pass_that_returns_a_tuple(model, store, telemetry, options):
    ids = torch.tensor(PROMPTS[:1])
    with torch.no_grad():
        expected = model(ids, return_dict=False, use_cache=False, **options)
        with tap(model, telemetry, Capture(["final_logits"])) as taken:
            output = model(ids, return_dict=False, use_cache=False, **options)
        assert_close(store.read(taken.request_ids[0], "final_logits"), model(ids).logits[0].numpy())
    assert type(output) is tuple
    torch.testing.assert_close(output, expected, rtol=0, atol=0)


def test_a_copy_that_would_run_the_original_is_refused(model, telemetry):
    with tap(model, telemetry, CAPTURE), pytest.raises(InvalidRequestError, match="outside the block"):
        copy.deepcopy(model)


def test_an_id_is_refused_while_it_is_stored_and_free_once_it_is_deleted(model, store, telemetry, tiny_llama):
    name = uuid.uuid4().hex

    def run(prompt):
        with tap(model, telemetry, CAPTURE, request_ids=[name]):
            model(torch.tensor([prompt]))

    run(PROMPTS[0])
    with pytest.raises(InvalidRequestError, match="delete it, or choose another id"):
        run(PROMPTS[1])
    assert_request(store, tiny_llama, name, PROMPTS[0], [], None)
    store.delete([name])
    run(PROMPTS[1])
    assert_request(store, tiny_llama, name, PROMPTS[1], [], None)
    assert store.sql("SELECT sampled FROM tokens WHERE request_id = {id:String}", {"id": name}).rows == [(False,)] * 2
