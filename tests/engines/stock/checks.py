"""Compares a client's rollouts with plain transformers forward passes."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from rolltap.client import InvalidRequestError
from tests.engines.stock.servers import engine_of
from tests.support import reference
from tests.support.models import EOS, SPECIAL_TOKENS, tiny_tokenizer
from tests.support.services import eventually

PROMPT = list(range(40, 60))


def expected_logprobs(model, rollout, temperature=1.0, logit_bias=(), frequency_penalty=0, presence_penalty=0, **_):
    """[T, vocabulary], by rolltap's definition."""
    logits = reference.solo(model, rollout.prompt_token_ids, rollout.token_ids).logits.astype(np.float64)
    for row in range(len(logits)):
        for token, count in Counter(rollout.token_ids[:row].tolist()).items():
            logits[row, token] -= frequency_penalty * count + presence_penalty
    for token, bias in dict(logit_bias).items():
        logits[:, token] += bias
    return torch.from_numpy(logits / (temperature or 1)).log_softmax(-1).numpy()


def assert_exact(model, rollout, rows=slice(None), **options):
    """Checks the logprobs and candidates of the output tokens `rows`."""
    arrays = (rollout.token_ids, rollout.logprobs, rollout.top_token_ids, rollout.top_logprobs)
    tolerance = reference.TOLERANCE / min(options.get("temperature") or 1, 1)
    expected = expected_logprobs(model, rollout, **options)[rows]
    reference.assert_logprobs(expected, *(each if each is None else each[rows] for each in arrays), tolerance)


def assert_min_tokens_holds_the_end_of_turn(client, model):
    """The router has Qwen's template, whose end of turn is not an end token of the model's own."""
    end = SPECIAL_TOKENS.index("<|im_end|>")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The sky is"}]
    options = {"continue_final_message": True, "logit_bias": {end: 40, EOS: 20}, "max_tokens": 6, "top_logprobs": 4}
    assert client.chat(messages, **options).rollout.token_ids.tolist() == [end]
    rollout = client.chat(messages, min_tokens=2, **options).rollout
    assert tiny_tokenizer().decode(rollout.prompt_token_ids).endswith("The sky is")
    assert (rollout.token_ids[2:].tolist(), rollout.finish_reason) == ([end], "stop")
    assert_exact(model, rollout, slice(2), logit_bias={end: -math.inf, EOS: -math.inf})


def assert_experts(model, rollout, rows=slice(None), start=0):
    """The order of a token's experts is the engine's own."""
    expected = reference.routed_experts(model, [*rollout.prompt_token_ids.tolist(), *rollout.token_ids[:-1].tolist()])
    assert rollout.routed_experts.shape == expected[start:].shape
    np.testing.assert_array_equal(np.sort(rollout.routed_experts[rows]), np.sort(expected[start:][rows]))


@contextmanager
def refused(server, field):
    """Expects a refusal that names the field and points to the backend."""
    with pytest.raises(InvalidRequestError, match=f"rolltap worker --backend {engine_of(server.setup)}") as caught:
        yield
    assert caught.value.field == field


@contextmanager
def under_way(server, client, **options):
    """Yields the future of a long rollout, once the server has sampled some of its tokens.

    A rollout with expert rows sends nothing before its end, so a short rollout that starts later shows the progress.
    """
    options = {"max_tokens": server.long, "ignore_eos": True, "seed": 1, **options}
    with ThreadPoolExecutor(1) as pool:
        server.hold_at(4)
        try:
            rollout = pool.submit(lambda: client.generate([PROMPT], **options)[0])
            eventually(lambda: client.workers()[0].load or rollout.done())
            client.generate([PROMPT[:5]], max_tokens=3, ignore_eos=True)
            yield rollout
        except BaseException:
            client.abort_all()
            raise
        finally:
            server.hold_at(None)
