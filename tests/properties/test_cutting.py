"""However rows are cut, each value arrives once and keeps its position."""

import zlib
from itertools import accumulate, groupby, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rolltap._wire.chunks import Chunk, join_arrays, merge, split_arrays, weight_spans
from rolltap._wire.rows import Rows, encode
from rolltap._wire.tensors import from_tensor
from rolltap.v1.telemetry_pb2 import WriteRequest
from tests.support.fuzzing import cuts
from tests.telemetry.messages import TIME

TOKEN = st.tuples(st.integers(0, 99), st.lists(st.integers(0, 99), min_size=1, max_size=3))  # its id and survivors


def arrays_of(tokens, passes):
    return {
        "token_ids": np.int32([token for token, _ in tokens]),
        "mask_sizes": np.int32([len(survivors) for _, survivors in tokens]),
        "mask_token_ids": np.int32([each for _, survivors in tokens for each in survivors]),
        "routed_experts": np.int32(passes).reshape(-1, 1, 1),
    }


def listed(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


@given(st.lists(TOKEN, min_size=2, max_size=9), st.integers(1, 5), st.data())
def test_a_cut_rollout_is_what_a_worker_would_have_sent_in_two_steps(tokens, prompt, data):
    start, at = data.draw(st.integers(0, prompt)), data.draw(st.integers(1, len(tokens)))
    # Output token i is sampled by the pass over position prompt + i - 1.
    first, second = split_arrays(arrays_of(tokens, range(start, prompt + len(tokens) - 1)), at)
    assert listed(first) == listed(arrays_of(tokens[:at], range(start, prompt + at - 1)))
    assert listed(second) == listed(arrays_of(tokens[at:], range(prompt + at - 1, prompt + len(tokens) - 1)))


@given(st.lists(st.tuples(st.sampled_from("ab"), st.lists(TOKEN, max_size=3), st.text(max_size=2)), min_size=1))
def test_merging_keeps_each_token_with_its_weight_version(steps):
    chunks = [Chunk(0, arrays_of(tokens, []), weight_version=version, text=text) for version, tokens, text in steps]
    runs = [(version, len(list(run))) for version, run in groupby(v for v, tokens, _ in steps for _ in tokens)]
    edges = pairwise(accumulate((length for _, length in runs), initial=0))
    merged = merge(chunks)
    assert (
        weight_spans(chunks) == weight_spans(merged) == [(v, *edge) for (v, _), edge in zip(runs, edges, strict=True)]
    )
    assert listed(join_arrays(merged)) == listed(arrays_of([token for _, tokens, _ in steps for token in tokens], []))
    assert "".join(chunk.text for chunk in merged) == "".join(text for *_, text in steps)


@given(st.integers(1, 20), st.integers(0, 5), st.integers(0, 4), st.booleans(), st.integers(1, 400), st.data())
def test_the_sender_writes_each_position_once_in_messages_that_fit(length, start, width, attends, limit, data):
    hook, end = "attn_scores" if attends else "resid_post", start + length
    key_start = data.draw(st.integers(0, start))
    whole = np.random.default_rng(0).random((length, 2, end - key_start if attends else width), np.float32)
    pieces, at = data.draw(cuts(whole)), start
    if attends:
        for row in range(length):
            whole[row, :, start + row + 1 - key_start :] = -np.inf
        pieces = [piece[..., : (at := at + len(piece)) - key_start] for piece in pieces]

    positions = []
    for encoded in encode(Rows("m", "r", 0, TIME, start, {(hook, 1): pieces}, key_start=key_start), limit):
        message = b"".join(encoded.buffers)
        assert len(message) == encoded.size
        [batch] = WriteRequest.FromString(message).batches
        [segment], [tensor] = batch.segments, batch.tensors
        expected = whole[segment.start - start : segment.end - start, :, : segment.end - key_start if attends else None]
        np.testing.assert_array_equal(from_tensor(tensor.tensor), expected, strict=True)
        assert tensor.checksum == zlib.crc32(expected.tobytes())
        assert expected.nbytes <= limit or len(expected) == 1
        positions += range(segment.start, segment.end)
    assert positions == list(range(start, end))
