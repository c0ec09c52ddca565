"""A policy, a reference from the same checkpoint, and a teacher with another tokenizer, against transformers."""

from contextlib import ExitStack

import httpx2
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rolltap.client import Capture, Client
from rolltap.router.config import OtherModel
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.docs.pages import blocks
from tests.support.canned import router
from tests.support.models import tiny_model
from tests.support.reference import assert_close, assert_logprobs, load, solo
from tests.support.services import in_process
from tests.support.templates import template_path

pytestmark = pytest.mark.slow

TEXT = "Pack my box with five dozen liquor jugs"
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    tiny_model(folder, "qwen3", seed=1, vocab_size=288, num_hidden_layers=2, head_dim=8)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=288, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT, TEXT.upper()], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def urls(tiny_llama, teacher, telemetry):
    with ExitStack() as stack:
        folders = {"policy": tiny_llama, "reference": tiny_llama, "teacher": teacher}
        configs = {
            name: WorkerConfig(each, port=0, device="cpu", telemetry=telemetry) for name, each in folders.items()
        }
        yield {name: f"grpc://{stack.enter_context(in_process(serve(each))).address}" for name, each in configs.items()}


@pytest.fixture(scope="module")
def several(urls, telemetry):
    settings = {"model_name": "policy", "other_models": {"reference": OtherModel((urls["reference"],))}}
    with (
        router(
            urls["policy"], **settings, chat_template=template_path("qwen3"), telemetry=telemetry, http_port=0
        ) as at,
        Client(at) as client,
    ):
        client.add_worker(urls["teacher"], model="teacher")
        client.address = at
        yield client


def assert_from(folder, rollout):
    expected = solo(folder, rollout.prompt_token_ids, rollout.token_ids).logprobs()
    assert_logprobs(expected, rollout.token_ids, rollout.logprobs)


def test_each_model_has_its_own_tokenizer_and_weights(several, tiny_llama, teacher):
    prompts = []
    for name, folder in (("reference", tiny_llama), ("teacher", teacher)):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        [sampled] = several.generate([TEXT], model=name, max_tokens=6, seed=1)
        [scored] = several.score([TEXT], ["five jugs"], model=name)
        assert sampled.prompt_token_ids.tolist() == tokenizer.encode(TEXT)
        assert sampled.text == tokenizer.decode(sampled.token_ids, skip_special_tokens=True)
        assert scored.token_ids.tolist() == tokenizer.encode("five jugs")
        assert_from(folder, sampled)
        assert_from(folder, scored)
        prompts.append(tokenizer.encode(TEXT))
    assert prompts[0] != prompts[1]


def test_chat_and_sessions_use_the_models_own_template(several, teacher):
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    session = several.create_session(model="teacher", max_tokens=4)
    for reply in (several.chat(MESSAGES, model="teacher", max_tokens=4), session.chat(MESSAGES, model="policy")):
        assert reply.rollout.prompt_token_ids.tolist() == expected
        assert_from(teacher, reply.rollout)
    body = {"model": "teacher", "messages": MESSAGES, "max_tokens": 4, "logprobs": True, "return_token_ids": True}
    [choice] = httpx2.post(f"http://{several.address.http}/v1/chat/completions", json=body, timeout=60).json()[
        "choices"
    ]
    logprobs = np.array([entry["logprob"] for entry in choice["logprobs"]["content"]])
    assert_logprobs(solo(teacher, expected, choice["token_ids"]).logprobs(), np.array(choice["token_ids"]), logprobs)
    assert several.chat(MESSAGES, max_tokens=1).rollout.prompt_token_ids[0] == 1  # Qwen's <|im_start|>


def test_records_tell_two_models_of_one_checkpoint_apart(several, store, teacher):
    for name in ("policy", "reference", "teacher"):
        [rollout] = several.generate([[5, 6, 7]], model=name, max_tokens=3, capture=Capture(["resid_post"], layers=[1]))
        assert store.request(rollout.request_id, wait=60).model == name
        assert rollout.request_id in [each.request_id for each in store.requests(model=name)]
    expected = solo(teacher, rollout.prompt_token_ids, rollout.token_ids).resid_post[1]
    assert_close(store.read(rollout.request_id, "resid_post", layer=1, wait=60), expected)


def test_an_update_of_the_policy_leaves_the_reference_alone(several, urls, tiny_llama, tmp_path, connect):
    trained = tiny_model(tmp_path, seed=2)
    several.pause("keep")
    several.update_weights(load(trained).state_dict(), version="step-1", model="policy")
    [frozen] = several.generate([TEXT], model="reference", max_tokens=4)
    several.resume()
    [moved] = several.generate([TEXT], max_tokens=4)
    assert_from(tiny_llama, frozen)
    assert_from(trained, moved)
    assert [(each.name, each.weight_version) for each in several.models()] == [
        ("policy", "step-1"),
        ("reference", ""),
        ("teacher", ""),
    ]

    # The guide's example, with the reference as its teacher.
    address = connect(urls["policy"], other_models={"teacher": OtherModel((urls["reference"],))}).address
    [block] = [each for each in blocks("guides/several-models") if each.language == "python"]
    exec(block.text.replace("127.0.0.1:7400", address), names := {})
    names["client"].close()
    for rollout, advantage in zip(names["rollouts"], names["advantages"], strict=True):
        taught, own = (
            solo(each, rollout.prompt_token_ids, rollout.token_ids).logprobs() for each in (tiny_llama, trained)
        )
        assert_logprobs(taught - own, rollout.token_ids, advantage, tolerance=2e-3)
