"""The independent answer: one plain transformers forward pass of one request."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rolltap.worker.backends.torch.model import loading

TOLERANCE = 5e-4


@cache
def load(name):
    """The folder of an adapter gives its base model, with PEFT's own layers in it."""
    if Path(name, "adapter_config.json").exists():
        from peft import PeftConfig, PeftModel

        base = load.__wrapped__(PeftConfig.from_pretrained(name).base_model_name_or_path)
        return PeftModel.from_pretrained(base, name).get_base_model().eval()
    with loading():  # tests load from several threads, and beside workers in their own process
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


@dataclass
class Solo:
    logits: np.ndarray  # [T, vocabulary]: row r is the distribution that output token r was drawn from
    resid_post: np.ndarray  # [layers, P+T-1, hidden]

    def logprobs(self, temperature=1.0):
        return torch.log_softmax(torch.from_numpy(self.logits) / (temperature or 1.0), -1).numpy()


def solo(name, prompt_ids, output_ids):
    model = load(name)
    ids = [*map(int, prompt_ids), *map(int, output_ids)][:-1]
    # output_hidden_states gives the last layer after the final norm, so take the blocks' own outputs.
    blocks = next(child for child in model.base_model.modules() if isinstance(child, torch.nn.ModuleList))
    residuals = []

    def keep(_module, _inputs, output):
        residuals.append((output[0] if isinstance(output, tuple | list) else output)[0].clone())

    hooks = [block.register_forward_hook(keep) for block in blocks]
    with torch.no_grad():
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return Solo(logits[len(prompt_ids) - 1 :].numpy(), torch.stack(residuals).numpy())


def routed_experts(name, token_ids):
    """[tokens, layers, k], best first: each router's largest logits, worked out from its input and its weights.

    That is the model's choice as long as it has one group of experts and no score correction.
    """
    model = load(name)
    k = model.config.num_experts_per_tok
    chosen = np.full((len(token_ids), len(model.base_model.layers), k), -1, np.int32)

    def keep(layer, router, inputs):
        logits = torch.nn.functional.linear(inputs[0].flatten(0, -2), router.weight, getattr(router, "bias", None))
        chosen[:, layer] = logits.topk(k).indices

    with ExitStack() as hooks, torch.no_grad():
        for layer, block in enumerate(model.base_model.layers):
            for module in block.modules():
                if type(module).__name__.endswith("Router"):
                    hooks.enter_context(module.register_forward_pre_hook(partial(keep, layer)))
        model(torch.tensor([token_ids]), use_cache=False)
    return chosen


def attended_positions(name, token_ids, k):
    """[tokens, layers, k]: the positions with any attention weight, last first, and then -1."""
    with torch.no_grad():
        weights = torch.cat(load(name)(torch.tensor([token_ids]), use_cache=False, output_attentions=True).attentions)
    positions = torch.arange(len(token_ids)).where(weights.sum(1) > 0, -1)
    assert (positions >= 0).sum(-1).max() <= k
    return torch.nn.functional.pad(positions, (0, k), value=-1).topk(k).values.transpose(0, 1).int().numpy()


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


def assert_chosen(expected, chosen_ids, chosen_logprobs):
    """`expected` is [T, vocabulary], and `chosen_ids` is [m] or [T, m], padded with -1."""
    ids = np.broadcast_to(chosen_ids, (len(expected), np.shape(chosen_ids)[-1]))
    assert_close(chosen_logprobs, np.where(ids < 0, -np.inf, np.take_along_axis(expected, ids.astype(np.int64), 1)))


def assert_ranks(expected, token_ids, ranks):
    """Tokens that nearly tie may take each other's places."""
    own = expected[np.arange(len(token_ids)), token_ids][:, None]
    assert ((expected > own + TOLERANCE).sum(1) < ranks).all()
    assert (ranks <= (expected >= own - TOLERANCE).sum(1)).all()


def assert_logprobs(expected, token_ids, logprobs, top_token_ids=None, top_logprobs=None, tolerance=TOLERANCE):
    """Checks a rollout's arrays against `expected`, the [T, vocabulary] logprobs of a solo pass."""
    assert_close(logprobs, expected[np.arange(len(token_ids)), token_ids], tolerance)
    if top_token_ids is not None:
        # Near-ties may swap places, so check that the values are the best k and that each id has its value.
        assert_close(top_logprobs, -np.sort(-expected)[:, : top_token_ids.shape[1]], tolerance)
        assert_close(top_logprobs, np.take_along_axis(expected, top_token_ids.astype(np.int64), 1), tolerance)
        assert all(
            len(set(row[row >= 0])) == np.isfinite(values).sum()
            for row, values in zip(top_token_ids, top_logprobs, strict=True)
        )
