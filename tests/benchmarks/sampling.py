"""The work of the benchmarks that run a real model: 4 prompts of 256 tokens, 8 samples of each, and k=128."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

PROMPT_TOKENS, SAMPLES, K = 256, 8, 128
# Of each prompt's samples. They are fixed, so that every side and every round does the same work.
LENGTHS = (16, 32, 48, 64)
USEFUL_TOKENS = SAMPLES * sum(LENGTHS)

_random = np.random.default_rng(0)


def fresh_prompts():
    """No cache from an earlier round has any of them."""
    return _random.integers(100, 40_000, (len(LENGTHS), PROMPT_TOKENS))


def roll_out(client, prompts, lengths=LENGTHS, **options):
    """A call for each prompt, all at once. Returns the rollouts in prompt order."""

    def call(prompt, length):
        return client.generate([prompt], n=SAMPLES, max_tokens=length, ignore_eos=True, top_logprobs=K, **options)

    with ThreadPoolExecutor(len(prompts)) as threads:
        return [rollout for group in threads.map(call, prompts, lengths) for rollout in group]
