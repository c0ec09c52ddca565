"""Grammars, against a solo pass whose logits are masked by Python's own `re`."""

import re

import numpy as np
import pytest
import torch

from rolltap._wire.chunks import STOP
from rolltap.router.grammar.nodes import Regex
from rolltap.router.grammar.phases import Grammar, Phase
from rolltap.router.model.vocabulary import Vocabulary
from tests.support.edited_passes import entropy
from tests.support.models import EOS, VOCAB_SIZE, tiny_tokenizer
from tests.support.reference import assert_close, assert_logprobs, solo
from tests.worker.harness import prompt, submission

WORD, CLOSER = "[a-z]{9,14}", "<|im_end|>"


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(tiny_tokenizer(), VOCAB_SIZE)


def constrained(vocabulary, first, tokens, n=1, **options):
    message = submission(tokens, n, k=5, readouts=["entropy"], **{"ignore_eos": False, "max_tokens": 40, **options})
    message.grammar.CopyFrom(Grammar(first, "constraint", vocabulary).message)
    return message


def assert_word(worker, vocabulary, tokens, result, free=0, begun="", bias=()):
    """After `free` tokens, the output completes the word that starts with `begun`."""
    logits = solo(worker.model, tokens, result.tokens).logits.astype(np.float64)
    for token, amount in dict(bias).items():
        logits[:, token] += amount
    text = begun
    for row, token in zip(logits[free:], result.tokens[free:], strict=True):
        allowed = [bool(re.fullmatch("[a-z]{1,14}", text + vocabulary.spelling(each))) for each in range(VOCAB_SIZE)]
        allowed[EOS] = bool(re.fullmatch(WORD, text))
        row[~np.array(allowed)] = -np.inf
        text += vocabulary.spelling(token)
    assert (result.tokens[-1], result.chunks[-1].finish_reason) == (EOS, STOP)
    expected = torch.from_numpy(logits).log_softmax(-1).numpy()
    assert_logprobs(expected, *(result[name] for name in ("token_ids", "logprobs", "top_token_ids", "top_logprobs")))
    assert_close(result["readout/entropy"], entropy(logits))


def test_logprobs_are_those_of_the_allowed_tokens_through_preemptions(cramped, vocabulary):
    tokens = prompt(30)
    message = cramped.submit(constrained(vocabulary, Phase(Regex(WORD)), tokens, 6, seed=1))
    cramped.check(cramped.submit(submission(prompt(9), max_tokens=12, k=3)))
    results = cramped.wait(message)
    assert len({tuple(result.tokens) for result in results}) == 6
    for result in results:
        assert_word(cramped, vocabulary, tokens, result)


def test_a_free_phase_keeps_the_models_own_logprobs(worker, vocabulary):
    tokens, closer = prompt(12), vocabulary.special_ids[CLOSER]
    bias, lengths = {closer: 5.0, EOS: -20.0}, set()
    first = Phase().until(CLOSER, Phase(Regex(WORD)))
    for result in worker.run(constrained(vocabulary, first, tokens, 4, seed=2, max_tokens=200, logit_bias=bias)):
        lengths.add(free := list(result.tokens).index(closer) + 1)
        assert_word(worker, vocabulary, tokens, result, free, bias=bias)
    assert max(lengths) > 2


def test_a_moved_rollout_goes_on_in_the_middle_of_its_grammar(worker, vocabulary):
    [earlier] = vocabulary.encode([f"7{CLOSER}zzzzzzz"])
    tokens = [*prompt(12), *earlier.tolist()]
    message = constrained(vocabulary, Phase().until(CLOSER, Phase(Regex(WORD))), tokens)
    message.resumed_tokens = len(earlier)
    assert_word(worker, vocabulary, tokens, worker.run(message)[0], begun="zzzzzzz")


def test_a_rollout_with_no_possible_token_fails_alone(worker, vocabulary):
    [[only]] = vocabulary.encode(["7"])
    message = worker.submit(constrained(vocabulary, Phase(Regex("7")), prompt(5), logit_bias={int(only): -np.inf}))
    worker.check(worker.submit(submission(prompt(9), max_tokens=4)))
    [result] = worker.wait(message)
    assert (result.failure.reason, result.failure.field) == ("INVALID_FIELD", "constraint")
