"""What only /v1/completions has: candidates keyed by text, offsets, and a prompt that the router tokenizes bare."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.router.fronts.http.wire import choices_of, prompt_of

PIECES = ["</s>", "<s>", "<unk>", "A", "<0x41>", "B", "<0x42>", "▁h", "i", "h", "▁", "<0xE9>"]
_, START, _, A, BYTE_A, B, BYTE_B, *_ = range(len(PIECES))
UNUSED = [300, 301, 302]  # in the model's vocabulary, and past the tokenizer's


@pytest.fixture(scope="module")
def pieces_model(tmp_path_factory):
    """A SentencePiece tokenizer with a start token, in which a letter has a byte token too."""
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "h")], unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    wrapped.save_pretrained(folder := tmp_path_factory.mktemp("pieces"))
    return str(folder), wrapped


@pytest.fixture
def worker(canned, pieces_model):
    return canned(pieces_model[0])


@pytest.mark.parametrize("stream", [False, True])
def test_every_candidate_has_a_key_and_the_sampled_token_has_its_text(client, worker, stream):
    own = -0.25
    rows = [  # the sampled token, the candidates, and the entries
        (A, [A, BYTE_A, B], {"A": own, "token_id:4": -2, "B": -3}),
        (BYTE_A, [A, BYTE_A, B], {"token_id:3": -1, "A": own, "B": -3}),
        (A, [BYTE_A, B, BYTE_B], {"token_id:4": -1, "B": -2, "token_id:6": -3, "A": own}),
        (UNUSED[1], UNUSED, {"token_id:300": -1, "": own, "token_id:302": -3}),
        (A, [A, -1, -1], {"A": own, "": -9999, "padding:2": -9999}),
    ]
    sampled, ids = (np.array([row[column] for row in rows], np.int32) for column in (0, 1))
    values = np.where(ids == sampled[:, None], own, np.where(ids < 0, -np.inf, [-1, -2, -3])).astype(np.float32)
    places = iter(range(len(rows)))

    def tamper(_, arrays):
        at = [next(places) for _ in arrays["token_ids"]]
        logprobs = np.full(len(at), own, np.float32)
        return arrays | {"logprobs": logprobs, "top_token_ids": ids[at], "top_logprobs": values[at]}

    worker.script, worker.tamper = lambda *_: sampled.tolist(), tamper
    pieces = [each["logprobs"] for each in choices_of(client, "completions", logprobs=3, stream=stream)]
    assert [token for piece in pieces for token in piece["tokens"]] == ["A", "A", "A", "", "A"]
    assert [row for piece in pieces for row in piece["top_logprobs"]] == [row[2] for row in rows]


def test_no_candidates_leaves_the_sampled_token_and_ids_can_name_it(client, worker):
    worker.script = lambda *_: [A, BYTE_A]
    for by_id, names in ((False, ["A", "A"]), (True, ["token_id:3", "token_id:4"])):
        [choice] = choices_of(client, "completions", logprobs=0, return_tokens_as_token_ids=by_id)
        got = choice["logprobs"]
        assert got["tokens"] == names
        assert got["top_logprobs"] == [dict([pair]) for pair in zip(names, got["token_logprobs"], strict=True)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("skip", "text", "offsets"), [(True, "A�B", [0, 1, 1, 2]), (False, "A<s>�B", [0, 1, 4, 5])])
def test_offsets_point_into_the_text(client, worker, stream, skip, text, offsets):
    worker.script = lambda *_: [A, START, PIECES.index("<0xE9>"), B]
    pieces = choices_of(client, "completions", logprobs=0, skip_special_tokens=skip, stream=stream)
    assert "".join(piece["text"] for piece in pieces) == text
    assert [offset for piece in pieces for offset in piece["logprobs"]["text_offset"]] == offsets


@pytest.mark.parametrize(("path", "name"), [("/v1/completions", "prompt"), ("/generate", "text")])
def test_the_start_token_is_added_as_transformers_adds_it(client, worker, pieces_model, path, name):
    for text in ("<s>hi", "hi"):
        for add in (False, True):
            assert client.http.post(path, json={name: text, "add_special_tokens": add}).status_code == 200
            assert prompt_of(worker.submissions[-1]) == pieces_model[1].encode(text, add_special_tokens=add)
    assert prompt_of(worker.submissions[0]).count(START) == 1
