"""Which request and position each row of generate() goes to."""

import copy
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer, CompileConfig, DynamicCache, GenerationConfig, TopKLogitsWarper

from rolltap.client import Capture, InvalidRequestError, TelemetryClient
from rolltap.tap import tap
from tests.support import reference
from tests.support.models import tiny_model
from tests.support.tapping import CAPTURE, LAYER, PROMPTS, assert_request, assert_rows, load, padded, solo

WIDTH = max(map(len, PROMPTS))
ENDLESS = {"max_new_tokens": 5, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(scope="module")
def store(telemetry):
    with TelemetryClient(telemetry) as client:
        yield client


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def folder(request, tiny_llama, tmp_path_factory):
    return tiny_llama if request.param == "llama" else tiny_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture
def generate(telemetry):
    """Returns the request ids and the new tokens, having checked that the tap changes no token."""

    def run(folder, batch, capture=CAPTURE, **options):
        model, options = load(folder), {**ENDLESS, **options}
        torch.manual_seed(1)
        plain = model.generate(**batch, **copy.deepcopy(options))
        torch.manual_seed(1)
        with tap(model, telemetry, capture) as taken:
            tapped = model.generate(**batch, **options)
        assert torch.equal(tapped, plain)
        return taken.request_ids, tapped[:, batch["input_ids"].shape[1] :].tolist()

    return run


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 4}],
    ids=["dynamic", "no cache", "static", "chunked"],
)
def test_left_padding_with_any_cache(generate, store, folder, options):
    ids, outputs = generate(folder, padded(PROMPTS), **options)
    for request_id, prompt, output in zip(ids, PROMPTS, outputs, strict=True):
        assert_request(store, folder, request_id, prompt, output, "length")


@pytest.mark.parametrize("use_cache", [True, False])
def test_positions_skip_right_padding(generate, store, tiny_llama, use_cache):
    batch = padded(PROMPTS, "right")
    position_ids = batch["attention_mask"].cumsum(1) - 1  # so that the output goes on from the prompt's last position
    ids, outputs = generate(tiny_llama, {**batch, "position_ids": position_ids}, use_cache=use_cache)
    for request_id, prompt, output in zip(ids, PROMPTS, outputs, strict=True):
        assert_request(store, tiny_llama, request_id, prompt, output, "length")


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"max_new_tokens": 1}])
def test_one_token_prompt_without_a_mask(generate, store, tiny_llama, options):
    [request_id], [output] = generate(tiny_llama, {"input_ids": torch.tensor([[7]])}, **options)
    assert_request(store, tiny_llama, request_id, [7], output, "length")


def test_mask_that_generate_infers_from_the_pad_token(generate, store, tiny_llama):
    ids, outputs = generate(tiny_llama, {"input_ids": padded(PROMPTS, pad=2)["input_ids"]}, pad_token_id=2)
    assert_request(store, tiny_llama, ids[1], PROMPTS[1], outputs[1], "length")


@pytest.mark.parametrize("whole_prompt", [True, False])
def test_series_starts_after_a_cached_prefix(store, telemetry, tiny_llama, whole_prompt):
    model, batch, cache = load(tiny_llama), padded(PROMPTS), DynamicCache()
    mask = batch["attention_mask"]
    position_ids = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        model(batch["input_ids"][:, :3], mask[:, :3], position_ids[:, :3], cache)
    input_ids = batch["input_ids"] if whole_prompt else batch["input_ids"][:, 3:]
    with tap(model, telemetry, CAPTURE) as taken:
        outputs = model.generate(input_ids, attention_mask=mask, past_key_values=cache, **ENDLESS)[:, -5:].tolist()
    for request_id, prompt, output, cached in zip(taken.request_ids, PROMPTS, outputs, [3, 0, 1], strict=True):
        assert_rows(store, tiny_llama, request_id, prompt + output[:-1], start=cached)
        known = prompt if whole_prompt else [-1] * cached + prompt[cached:]
        assert store.request(request_id).prompt_token_ids.tolist() == known


def test_rows_end_at_any_end_token_which_may_also_pad_and_be_in_the_prompt(generate, store, folder):
    options = {"do_sample": True, "temperature": 5.0}
    _, free = generate(folder, padded(PROMPTS), **options)
    ends = [free[0][0], free[1][2], PROMPTS[2][1]]
    ids, _ = generate(folder, padded(PROMPTS, pad=ends[0]), eos_token_id=ends, pad_token_id=ends[0], **options)
    for request_id, prompt, output, length in zip(ids, PROMPTS, free, [1, 3, 5], strict=True):
        assert_request(store, folder, request_id, prompt, output[:length], "stop" if length < 5 else "length")


def test_rows_end_by_the_callers_criterion(generate, store, tiny_llama):
    def second_row_after_two(input_ids, _scores):
        return torch.tensor([False, input_ids.shape[1] == WIDTH + 2, False])

    ids, outputs = generate(tiny_llama, padded(PROMPTS), stopping_criteria=[second_row_after_two])
    assert_request(store, tiny_llama, ids[1], PROMPTS[1], outputs[1][:2], "stop")
    assert_request(store, tiny_llama, ids[2], PROMPTS[2], outputs[2], "length")


def test_rows_end_at_a_stop_string(generate, store, tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    script = [tokenizer.convert_tokens_to_ids(list(text)) for text in ("abcde", "vwxyz", "abxyq")]

    def scripted(row, token_ids):
        return [script[row][len(token_ids) - WIDTH]]

    options = {"prefix_allowed_tokens_fn": scripted, "stop_strings": "xy", "tokenizer": tokenizer, "eos_token_id": 0}
    ids, _ = generate(tiny_llama, padded(PROMPTS), **options)
    assert_request(store, tiny_llama, ids[0], PROMPTS[0], script[0], "length")
    assert_request(store, tiny_llama, ids[1], PROMPTS[1], script[1][:4], "stop")


def test_each_returned_sequence_is_a_request_with_logprobs_before_filtering(generate, store, tiny_llama):
    options = {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.9, "num_return_sequences": 2}
    ids, outputs = generate(tiny_llama, padded(PROMPTS[:2]), **options)
    assert len({tuple(output) for output in outputs}) == 4
    for row, (request_id, output) in enumerate(zip(ids, outputs, strict=True)):
        assert_request(store, tiny_llama, request_id, PROMPTS[row // 2], output, "length")
        record = store.request(request_id)
        assert (record.sample_index, record.model) == (row % 2, tiny_llama)
        assert record.sampling == {"max_tokens": 5, "temperature": 0.7, "top_k": 9, "top_p": 0.9}
        expected = reference.solo(tiny_llama, PROMPTS[row // 2], output).logprobs(0.7)
        reference.assert_logprobs(expected, output, record.logprobs)


def test_logprobs_are_unset_if_a_filter_comes_before_the_temperature(generate, store, tiny_llama):
    options = {"do_sample": True, "temperature": 0.7, "logits_processor": [TopKLogitsWarper(3)]}
    [request_id], _ = generate(tiny_llama, padded(PROMPTS[:1]), **options)
    assert store.request(request_id).logprobs is None


@pytest.mark.parametrize(("tokens", "start", "end"), [("prompt", 0, 4), ("output", 4, 8), (range(2, 6), 2, 6)])
def test_token_windows(generate, store, tiny_llama, tokens, start, end):
    ids, outputs = generate(tiny_llama, padded(PROMPTS), Capture(CAPTURE.hooks, [LAYER], tokens=tokens))
    assert_rows(store, tiny_llama, ids[2], (PROMPTS[2] + outputs[2])[:end], start)


def test_logits_are_bit_identical_and_nothing_is_compiled(store, telemetry, folder):
    model = load(folder)
    options = {**padded(PROMPTS), **ENDLESS, "return_dict_in_generate": True, "output_logits": True}
    compiling = CompileConfig()
    compiling._compile_all_devices = True
    plain = model.generate(**options, cache_implementation="static")
    with tap(model, telemetry, Capture([*CAPTURE.hooks, "final_logits"])):
        tapped = model.generate(**options, cache_implementation="static", compile_config=compiling)
    assert torch.equal(torch.stack(tapped.logits), torch.stack(plain.logits))
    assert not hasattr(model, "_compiled_call")


def test_calls_append_and_take_the_callers_ids_also_from_a_thread(store, telemetry, tiny_llama):
    model, names = load(tiny_llama), [uuid.uuid4().hex for _ in PROMPTS]
    with tap(model, telemetry, CAPTURE, request_ids=names, model_name="mine") as taken, ThreadPoolExecutor() as pool:
        outputs = model.generate(**padded(PROMPTS[:2]), **ENDLESS)[:, -5:].tolist()
        outputs += pool.submit(model.generate, **padded(PROMPTS[2:]), **ENDLESS).result()[:, -5:].tolist()
    assert taken.request_ids == taken.captured == names
    assert store.request(names[0]).model == "mine"
    for name, prompt, output in zip(names, PROMPTS, outputs, strict=True):
        assert_request(store, tiny_llama, name, prompt, output, "length")


def test_an_exception_keeps_what_was_generated(store, telemetry, tiny_llama):
    model = load(tiny_llama)
    output = model.generate(**padded(PROMPTS), **ENDLESS)[1, WIDTH:].tolist()

    def fail_at_the_third(input_ids, scores):
        return 1 / 0 if input_ids.shape[1] == WIDTH + 2 else scores

    with pytest.raises(ZeroDivisionError), tap(model, telemetry, CAPTURE) as taken:
        model.generate(**padded(PROMPTS), **ENDLESS, logits_processor=[fail_at_the_third])
    record = store.request(taken.request_ids[1])
    assert (record.token_ids.tolist(), record.finish_reason) == (output[:2], "abort")
    reference.assert_close(
        store.read(record.request_id, "resid_post", LAYER), solo(tiny_llama, PROMPTS[1] + output[:2])[0]
    )


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("num_beams", {"num_beams": 2}),
        ("num_beams", {"generation_config": GenerationConfig(num_beams=2)}),
        ("prompt_lookup_num_tokens", {"prompt_lookup_num_tokens": 2}),
        ("assistant_model", {"assistant_model": torch.nn.Identity()}),
        ("guidance_scale", {"guidance_scale": 1.5}),
        ("custom_generate", {"custom_generate": print}),
        ("cache_implementation", {"cache_implementation": "paged"}),
        ("inputs_embeds", {"inputs_embeds": torch.zeros(1, WIDTH, 32)}),
        ("position_ids", {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}),
    ],
)
def test_what_cannot_be_attributed_is_refused_by_name(telemetry, tiny_llama, field, options):
    model = load(tiny_llama)
    with tap(model, telemetry, CAPTURE) as taken, pytest.raises(InvalidRequestError) as refusal:
        model.generate(**padded(PROMPTS[:1]), **ENDLESS, **options)
    assert (refusal.value.field, taken.request_ids) == (field, [])


def test_a_processor_that_runs_the_model_on_other_tokens_is_refused(telemetry, tiny_llama):
    model = load(tiny_llama)

    def contrast(_input_ids, scores):
        return scores - model(torch.tensor([[5, 6]])).logits[:, -1]

    with tap(model, telemetry, CAPTURE), pytest.raises(InvalidRequestError, match="other tokens"):
        model.generate(**padded(PROMPTS[:1]), **ENDLESS, logits_processor=[contrast])


def test_generate_from_before_the_block_is_refused(telemetry, tiny_llama):
    model = load(tiny_llama)
    early = model.generate
    with tap(model, telemetry, CAPTURE), pytest.raises(InvalidRequestError, match="before the tap began"):
        early(**padded(PROMPTS), **ENDLESS)
