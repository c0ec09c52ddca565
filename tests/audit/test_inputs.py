"""Whatever a request stored is compared, on a model that is left as it was."""

import pytest
import torch

from rolltap.audit import _model, audit
from rolltap.client import Capture, InvalidRequestError, NotFoundError
from rolltap.tap import tap
from tests.audit.planting import PROMPT, load, perturb, sample, sampler
from tests.support.models import SMOLLM2, tiny_model
from tests.worker.families import FAMILIES


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_model, "BLOCK_ELEMENTS", 5 * 320)


@pytest.mark.parametrize(
    "capture",
    [
        Capture(["token_ids", "embed", "q", "attn_scores", "attn_pattern", "final_ln", "final_logits"], [1]),
        Capture(["resid_post", "attn_pattern", "final_logits:norm"], [1], tokens=range(3, 15), dtype="float16"),
        Capture(["resid_post:norm", "model.layers.*.mlp.up_proj"], [2], tokens="output"),
    ],
)
def test_every_stored_series_is_compared(store, client, model, small_blocks, capture):
    rollout = sample(client, capture=capture)
    report = audit(store, rollout.request_id, model, sampler_dtype="float32")
    assert report.clean and not report.notes
    compared = {(each.hook, each.layer) for each in report.comparisons}
    assert compared == {*store.request(rollout.request_id).series, ("logprobs", None)}


@pytest.mark.parametrize("temperature", [0, 1.3])
def test_penalties_and_bias_come_from_the_record(store, client, model, small_blocks, temperature):
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": -0.8, "presence_penalty": 0.3}
    rollout = sample(client, temperature=temperature, logit_bias={9: 4, 7: -torch.inf}, top_logprobs=4, **penalties)
    report = audit(store, rollout.request_id, model)
    assert report.clean and report.max_logprob_gap < 1e-4 and report.kl < 1e-5


def test_logits_come_a_block_at_a_time(store, rollout, model, small_blocks):
    rows = []
    model.lm_head.register_forward_hook(lambda _module, _args, logits: rows.append(logits.shape[1]))
    assert audit(store, rollout.request_id, model).clean
    assert rows == [1, 5, 5, 2]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "mamba", "deepseek_v32"])
def test_other_families(store, telemetry, tmp_path, family):
    extra = {"final_logit_softcapping": 2.0} if family == "gemma2" else {}
    model = load(tiny_model(tmp_path, family, **FAMILIES[family], **extra))
    with tap(model, telemetry, Capture(["resid_post"])) as taken:
        model.generate(torch.tensor([PROMPT[:4]]), max_new_tokens=4, do_sample=False)
    report = audit(store, taken.request_ids[0], model)
    assert report.clean and report.max_logprob_gap < 1e-3


def test_a_live_model_is_left_as_it_was(store, rollout, model):
    model.train()
    model.model.layers[0].eval()
    model.model.layers[1].self_attn.attention_dropout = 0.5
    model(torch.tensor([PROMPT])).logits.sum().backward()

    def state():
        modules = [(each.training, len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]
        return modules, [weight.grad.tolist() for weight in model.parameters()], torch.get_rng_state().tolist()

    before = state()
    assert audit(store, rollout.request_id, model).clean
    assert state() == before and torch.is_grad_enabled()


def test_what_cannot_be_compared_is_named(store, rollout, tmp_path):
    other = load(tiny_model(tmp_path, hidden_size=16, num_hidden_layers=2))
    assert audit(store, rollout.request_id, other).notes[:2] == [
        "Not compared: resid_post on layer 0 and 1 more layers: a stored row is [32], and the model's is [16].",
        "Not compared: resid_post on layer 2: the model gave no such rows.",
    ]


def test_bad_input(store, rollout, model, tmp_path):
    for name, value in [("temperature", float("nan")), ("sampler_dtype", "int8"), ("logprobs", [0.0])]:
        with pytest.raises(InvalidRequestError, match=name):
            audit(store, rollout.request_id, model, **{name: value})
    with pytest.raises(InvalidRequestError, match="not str"):
        audit(store, rollout.request_id, "a name")
    with pytest.raises(InvalidRequestError, match="has 30 tokens"):
        audit(store, rollout.request_id, load(tiny_model(tmp_path, vocab_size=30)))
    with pytest.raises(NotFoundError):
        audit(store, "unknown", model, wait=0)


@pytest.mark.slow
def test_a_real_model_in_two_dtypes(store, telemetry):
    with sampler(SMOLLM2, telemetry) as client:
        options = {"max_tokens": 24, "seed": 1, "ignore_eos": True, "capture": Capture(["resid_post"])}
        (rollout,) = client.generate(["The lighthouse keeper climbed the stairs and"], **options)
        for dtype, change in [(torch.float32, 0.001), (torch.bfloat16, 0.5)]:
            model = load(SMOLLM2, dtype)
            assert audit(store, rollout.request_id, model).clean
            perturb(model.model.layers[7].mlp.down_proj.weight, change)
            assert audit(store, rollout.request_id, model).first_layer == 7
