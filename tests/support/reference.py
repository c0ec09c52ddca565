"""The independent answer: one plain transformers forward pass of one request."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM

TOLERANCE = 5e-4


@cache
def load(name):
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
    blocks = next(child for child in model.base_model.children() if isinstance(child, torch.nn.ModuleList))
    residuals = []

    def keep(_module, _inputs, output):
        residuals.append((output[0] if isinstance(output, tuple) else output)[0].clone())

    hooks = [block.register_forward_hook(keep) for block in blocks]
    with torch.no_grad():
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return Solo(logits[len(prompt_ids) - 1 :].numpy(), torch.stack(residuals).numpy())


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


def assert_logprobs(expected, token_ids, logprobs, top_token_ids=None, top_logprobs=None, tolerance=TOLERANCE):
    """Checks a rollout's arrays against `expected`, the [T, vocabulary] logprobs of a solo pass."""
    assert_close(logprobs, expected[np.arange(len(token_ids)), token_ids], tolerance)
    if top_token_ids is not None:
        # Near-ties may swap places, so check that the values are the best k and that each id has its value.
        assert_close(top_logprobs, -np.sort(-expected)[:, : top_token_ids.shape[1]], tolerance)
        assert_close(top_logprobs, np.take_along_axis(expected, top_token_ids.astype(np.int64), 1), tolerance)
        assert all(len(set(row)) == len(row) for row in top_token_ids.tolist())
