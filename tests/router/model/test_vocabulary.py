import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rolltap.router.model.text_decoder import TextDecoder, TextTable
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.serving.model.tokenizer import load_tokenizer
from tests.support.models import SMOLLM2


def by_token(vocabulary, ids):
    decoder = vocabulary.decoder()
    return [decoder.decode([token], last=place == len(ids) - 1) for place, token in enumerate(ids)]


@pytest.fixture(scope="module")
def smol():
    tokenizer = load_tokenizer(SMOLLM2)
    return tokenizer, Vocabulary(tokenizer, len(tokenizer) + 64)


def test_byte_level_text_equals_the_tokenizers_own(smol):
    tokenizer, vocabulary = smol
    rng = random.Random(0)
    for _ in range(1000):
        ids = [rng.randrange(rng.choice([300, len(tokenizer)])) for _ in range(12)]  # the low ids are single bytes
        assert "".join(by_token(vocabulary, ids)) == tokenizer.backend_tokenizer.decode(ids)


def test_an_array_of_ids_gives_the_tokenizers_own_text_too(smol):
    tokenizer, vocabulary = smol
    rng = random.Random(0)
    longest = sorted(range(len(tokenizer)), key=lambda token: len(vocabulary.token_bytes[token]))[-400:]
    for _ in range(300):
        ids = [rng.choice(rng.choice([range(300), range(len(tokenizer)), longest])) for _ in range(80)]
        decoder, (first, second) = vocabulary.decoder(), np.split(np.array(ids, np.uint32), 2)
        text = decoder.decode_array(first, last=False) + decoder.decode_array(second, last=True)
        assert text == tokenizer.backend_tokenizer.decode(ids)
    with pytest.raises(IndexError):
        vocabulary.decoder().decode_array(np.array([5, -1], np.int32).view(np.uint32), last=True)
    every_byte = TextTable([bytes([value]) for value in range(256)])
    ids = np.array([rng.randrange(128, 256) for _ in range(5000)], np.uint32)
    assert TextDecoder(every_byte).decode_array(ids, last=True) == bytes(ids.tolist()).decode(errors="replace")


def test_half_a_character_waits_for_the_rest(smol):
    tokenizer, vocabulary = smol
    [ids] = vocabulary.encode(["a釜"])
    assert ids.tolist() == tokenizer("a釜").input_ids
    assert by_token(vocabulary, ids) == ["a", *[""] * (len(ids) - 2), "釜"]
    assert "".join(by_token(vocabulary, ids[:-1])) == "a\ufffd"


def test_an_id_that_pads_the_vocabulary_has_no_text(smol):
    tokenizer, vocabulary = smol
    assert by_token(vocabulary, [len(tokenizer) + 1]) == [""]


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    names = ["<s>", "▁the", "▁cat", "s", "<0xC3>", "<0xA9>", "▁"]
    backend = Tokenizer(models.BPE({name: place for place, name in enumerate(names)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>"), len(names))
    assert by_token(vocabulary, [0, 1, 2, 3, 6, 4, 5]) == ["", " the", " cat", "s", " ", "", "é"]
