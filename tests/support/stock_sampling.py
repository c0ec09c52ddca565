"""The sampling steps that the stand-ins for SGLang and vLLM share.

A stand-in gets its numbers from a `forward` object, which has:

    logits(weights, token_ids)    [vocabulary], for the token after `token_ids`. `weights` is the loaded folder.
    experts(weights, token_ids)   [tokens, layers, k], with zeros in a layer that has no experts
    end_tokens                    The model's end tokens
    is_greedy                     Whether to take the best token at any temperature, so that a test knows the output
"""

from collections import Counter
from itertools import groupby

import numpy as np


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max()
    return (shifted - np.log(np.exp(shifted).sum())).astype(np.float32)


def stop_tokens(forward, params):
    return {*params.get("stop_token_ids", ()), *(() if params.get("ignore_eos") else forward.end_tokens)}


def reshaped(logits, params, output, banned=()):
    """The logits after the bias, the frequency and presence penalties, the bans and the temperature."""
    logits = logits.astype(np.float64)
    for token, bias in params.get("logit_bias", {}).items():
        logits[int(token)] += bias
    for token, count in Counter(output).items():
        logits[token] -= count * params.get("frequency_penalty", 0) + params.get("presence_penalty", 0)
    logits[[token for token in banned if token < len(logits)]] = -np.inf
    return logits / (params["temperature"] or 1)


def draw(forward, ranked, logprobs, seed, position):
    """Samples one of the ids in `ranked`, which lists the best first. The noise depends on the seed and position."""
    if forward.is_greedy:
        return int(ranked[0])
    noise = np.random.default_rng([seed, position]).gumbel(size=len(logprobs))
    return int(ranked[np.argmax((logprobs + noise)[ranked])])


def version_spans(versions):
    """Both engines' form of the weight version of each output token."""
    spans, end = [], 0
    for version, run in groupby(versions):
        spans.append({"version": version, "start": end, "end": (end := end + len([*run]))})
    return spans
