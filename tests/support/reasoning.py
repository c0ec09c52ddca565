"""A tokenizer under which a tiny random model reasons, and a check of a reply that is constrained afterwards."""

import json
from pathlib import Path

import numpy as np
import torch

from tests.support import reference
from tests.support.models import EOS, SPECIAL_TOKENS, tiny_tokenizer
from tests.support.templates import template_path

CLOSER = SPECIAL_TOKENS.index("<|im_start|>")
BIAS = {
    CLOSER: 4.5,
    EOS: -20.0,
    SPECIAL_TOKENS.index("<|im_end|>"): -20.0,
}  # so that reasoning ends soon, at its closer
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 9}, "unit": {"enum": ["kg", "m"]}},
    "required": ["n", "unit"],
    "additionalProperties": False,
}
PICK = {"type": "function", "function": {"name": "pick", "description": "Picks", "parameters": SCHEMA}}


def save_reasoning_tokenizer(folder):
    """Saves the tiny tokenizer with `</think>` as the token CLOSER, and a template whose prompt opens reasoning."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template_path("qwen3_5_think").read_text()
    tokenizer.save_pretrained(folder)
    for path in Path(folder).glob("token*.json"):
        path.write_text(json.dumps(json.loads(path.read_text().replace("<|im_start|>", "</think>"))))
    return str(folder)


def assert_free_then_constrained(model, rollout):
    """Reasoning has the model's own logprobs. Banning tokens can only raise those of the rest."""
    free = rollout.token_ids.tolist().index(CLOSER) + 1
    assert rollout.constrained.tolist() == [0] * free + [1] * (len(rollout.token_ids) - free)
    logits = reference.solo(model, rollout.prompt_token_ids, rollout.token_ids).logits.astype(np.float64)
    logits[:, [*BIAS]] += [*BIAS.values()]
    own = torch.from_numpy(logits).log_softmax(-1).numpy()[range(len(logits)), rollout.token_ids]
    reference.assert_close(rollout.logprobs[:free], own[:free])
    assert (rollout.logprobs[free:] > own[free:]).all()
    return free
