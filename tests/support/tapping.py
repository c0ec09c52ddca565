"""Batches for tests of tap(), and a check of what was stored for one request against a solo pass."""

from functools import cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rolltap.client import Capture
from tests.support import reference
from tests.support.reference import assert_close

LAYER = 1
CAPTURE = Capture(["resid_post", "token_ids", "attn_pattern"], [LAYER])
PROMPTS = [[11, 12, 13, 14, 15, 16], [21, 22], [31, 32, 33, 34]]


@cache
def load(folder):
    """With the default attention, and apart from the reference's copy."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def padded(prompts, side="left", pad=0):
    width = max(map(len, prompts))

    def fill(row, value):
        return [value] * (width - len(row)) + row if side == "left" else row + [value] * (width - len(row))

    return {
        "input_ids": torch.tensor([fill(row, pad) for row in prompts]),
        "attention_mask": torch.tensor([fill([1] * len(row), 0) for row in prompts]),
    }


def solo(folder, token_ids, position_ids=None):
    """LAYER's resid_post and attention pattern, from one plain pass."""
    with torch.no_grad():
        output = reference.load(folder)(
            torch.tensor([token_ids]),
            attention_mask=torch.ones(1, len(token_ids)),
            position_ids=None if position_ids is None else torch.tensor([position_ids]),
            output_hidden_states=True,
            output_attentions=True,
        )
    return output.hidden_states[LAYER + 1][0].numpy(), output.attentions[LAYER][0].numpy()


def assert_rows(store, folder, request_id, consumed, start=0, position_ids=None):
    """The request has CAPTURE's rows for the tokens `consumed` from `start` on, and no others."""
    resid_post, pattern = solo(folder, consumed, position_ids)
    assert set(store.request(request_id).series.values()) == {range(start, len(consumed))}
    np.testing.assert_array_equal(store.read(request_id, "token_ids"), consumed[start:])
    assert_close(store.read(request_id, "resid_post", LAYER), resid_post[start:])
    assert_close(store.read(request_id, "attn_pattern", LAYER), pattern[:, start:, start:])


def assert_request(store, folder, request_id, prompt, output, reason, start=0, position_ids=None):
    record = store.request(request_id)
    assert (record.prompt_token_ids.tolist(), record.token_ids.tolist()) == (prompt, output)
    assert record.finish_reason == reason
    assert_rows(store, folder, request_id, prompt + output[:-1], start, position_ids)
