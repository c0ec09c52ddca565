"""Replay outputs and stop strings, as the router checks and cuts them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolltap.client import InvalidRequestError, RolltapError
from rolltap.router.parsing.markers import MarkerScanner
from tests.support.canned import canned_rows
from tests.support.models import spell, tiny_tokenizer
from tests.support.services import eventually

REPLAY = {"top_k": 5, "sampling_mask": "support", "routed_experts": True, "indexer_topk": True, "top_logprobs": 2}


def assert_aligned(rollout, start=0):
    tokens, mask = rollout.token_ids, rollout.sampling_mask
    rows = canned_rows([*rollout.prompt_token_ids, *tokens[:-1]])[start:]
    np.testing.assert_array_equal(rollout.routed_experts, rows)
    np.testing.assert_array_equal(rollout.indexer_topk, rows)
    assert (mask.offsets.dtype, mask.offsets.tolist()) == (np.int64, [0, *np.cumsum(tokens % 3 + 1)])
    assert mask.ids.tolist() == (-mask.logprobs).tolist() == np.repeat(tokens, tokens % 3 + 1).tolist()
    assert len(rollout.logprobs) == len(rollout.top_logprobs) == len(tokens)


@pytest.mark.parametrize("start", [0, 2, 3])
def test_replay_arrays_line_up_streamed_or_not(canned, connect, start):
    client = connect(canned())
    [whole] = client.generate([[4, 5, 6]], max_tokens=7, routed_experts_start=start, **REPLAY)
    assert_aligned(whole, start)
    pieces = list(client.stream([[4, 5, 6]], max_tokens=7, routed_experts_start=start, **REPLAY))
    assert [len(piece.routed_experts) for piece in pieces] == [3 - start] + [1] * 6
    np.testing.assert_array_equal(
        np.concatenate([piece.sampling_mask.ids for piece in pieces]), whole.sampling_mask.ids
    )


def test_the_rows_of_a_long_prompt_arrive_whole(canned, connect):
    [rollout] = connect(canned()).generate([[7] * 200_000], max_tokens=2, **REPLAY)
    assert_aligned(rollout)


@pytest.mark.parametrize(
    ("field", "tamper"),
    [
        ("routed_experts", lambda rows: None),
        ("routed_experts", lambda rows: rows[1:]),
        ("indexer_topk", lambda rows: rows[:, :2]),
        ("mask_token_ids", lambda ids: ids[1:]),
        ("mask_sizes", lambda sizes: sizes * 0),
    ],
)
def test_a_wrong_replay_array_is_named(canned, connect, field, tamper):
    worker = canned()
    worker.tamper = lambda _, arrays: {
        n: a for n, a in {**arrays, field: tamper(arrays[field])}.items() if a is not None
    }
    with pytest.raises(RolltapError, match=f"{worker.url}: {field}"):
        connect(worker).generate([[1, 2]], **REPLAY)


@pytest.mark.parametrize(
    ("lack", "options", "field"),
    [
        ({"sampling_mask": False}, {"sampling_mask": "selected", "temperature": 0}, "outputs.sampling_mask"),
        ({"experts_per_token": 0}, {"routed_experts": True}, "outputs.routed_experts"),
        ({"indexer_topk": 0}, {"indexer_topk": True}, "outputs.indexer_topk"),
    ],
)
def test_a_request_goes_only_where_it_can_be_honoured(canned, connect, lack, options, field):
    unable, able = canned(**lack), canned()
    connect(unable, able).generate([[1]] * 3, **options)
    assert (len(unable.submissions), len(able.submissions)) == (0, 3)
    with pytest.raises(InvalidRequestError) as caught:
        connect(unable).generate([[1]], **options)
    assert (caught.value.reason, caught.value.field) == ("UNSUPPORTED_FIELD", field)


@pytest.mark.parametrize(
    ("output", "stop", "text", "kept"),
    [
        ("x@¦#y¦zzz", "@#", "x", "x@#"),
        ("red @@HA", "@@HALT", "red @@HA", "red @@HA"),
        ("one;two|three", ["|", ";"], "one", "one;"),
        ("a釜b", "釜", "a", "a釜"),
        ("a<|im_end|>", "<|im_end|>", "a", "a<|im_end|>"),
        ("a<|im_start|>x<|im_start|>u¦zz", "<|im_start|>u", "ax", "a<|im_start|>x<|im_start|>u"),
        ("a!b!<|im_start|>zz", "!<|im_start|>", "a!b", "a!b!<|im_start|>"),
        ("a!<|endoftext|>", "!<|endoftext|>", "a", "a!<|endoftext|>"),
        ("a<|im_end|>\n<|im_start|>z", "<|im_end|>\n<|im_start|>", "a", "a<|im_end|>\n<|im_start|>"),
        ("a<¦|im_start|>u¦zz", "<|im_start|>u", "a", "a<|im_start|>u"),
        ("a<|im_end|>b<|im_start|>c¦d", ["end", "bc", "<|im_end|>bd"], "a", "a<|im_end|>b<|im_start|>c"),
    ],
)
def test_a_stop_string_ends_the_rollout_at_the_token_that_completes_it(canned, connect, output, stop, text, kept):
    worker, tokenizer = canned(), tiny_tokenizer()
    worker.script = lambda *_: spell(tokenizer, output)
    client = connect(worker)
    [rollout] = client.generate([[1, 2]], stop=stop, **REPLAY)
    assert (rollout.text, tokenizer.decode(rollout.token_ids)) == (text, kept)
    assert rollout.finish_reason == ("length" if text == output else "stop")
    assert_aligned(rollout)
    assert not worker.submissions[0].sampling.stop

    pieces = list(client.stream([[1, 2]], stop=stop))
    assert "".join(piece.text for piece in pieces) == text
    assert [token for piece in pieces for token in piece.token_ids] == rollout.token_ids.tolist()


def test_text_that_only_begins_a_stop_string_with_a_special_token_is_delivered(canned, connect):
    worker = canned()
    worker.script = lambda *_: spell(tiny_tokenizer(), "a!<|im_start|>b!<|im_start|>u")
    pieces = list(connect(worker).stream([[1]], stop="!<|im_start|>user"))
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == ("a!b!u", "length")


def test_a_stop_string_cancels_the_rollout_on_its_worker(canned, connect):
    worker = canned()
    worker.script, worker.held = lambda *_: spell(tiny_tokenizer(), ";¦abc"), True
    assert connect(worker).generate([[1]], stop=";")[0].finish_reason == "stop"
    assert eventually(lambda: worker.cancelled) == [worker.submissions[0].rollouts[0].key]


@settings(max_examples=10 * settings().max_examples)
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=7), min_size=1, max_size=3))
def test_the_scanner_finds_the_same_stop_in_any_chunking(pieces, stops):
    text = "".join(pieces)
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    end = next(ends, None)
    expected = text if end is None else text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]

    scanner, sent = MarkerScanner(stops), ""
    for piece in pieces:
        settled, found, _ = scanner.feed(piece)
        sent += settled
        if found:
            break
    assert sent + scanner.flush() == expected


def test_stop_strings_are_searched_once_for_a_chunk_that_has_none(canned, connect, monkeypatch):
    def feed(scanner, text):
        fed.append(text)
        return original(scanner, text)

    fed, original, worker, text = [], MarkerScanner.feed, canned(), "The quick brown fox \u00e9. " * 50 + "The"
    worker.script = lambda *_: spell(tiny_tokenizer(), text)
    monkeypatch.setattr(MarkerScanner, "feed", feed)
    [rollout] = connect(worker).generate([[1]], stop=[f"The quick {number}" * 70 for number in range(64)])
    assert (rollout.text, fed) == (text, [text])
