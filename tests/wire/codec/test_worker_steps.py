"""The hand-made framing against protobuf's own, and the cutting of chunks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltap._wire.chunks import LENGTH, Chunk, Delta, in_messages, join_arrays
from rolltap._wire.codec.replies import chat_chunk_field, chunk_field
from rolltap._wire.codec.reply_reader import chat_chunks, rollout_chunks
from rolltap._wire.codec.worker_steps import pack_shared, pack_step, unpack_step
from rolltap._wire.errors import InvalidRequestError
from rolltap._wire.tensors import from_tensor, to_tensor
from rolltap.v1.chat_pb2 import ToolCall
from rolltap.v1.generation_pb2 import GenerateResponse, Outputs, RolloutChunk
from rolltap.v1.worker_pb2 import Failure, ServeResponse
from tests.support.canned import canned_arrays, canned_replay


def as_bytes(arrays):
    return {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


def test_a_step_is_a_plain_serve_response_and_unpacks_without_a_copy():
    chunks = [Chunk(7, canned_arrays([1], 0, 5, 3), LENGTH, "v1", 2), Chunk(8), Chunk(9, canned_arrays([2], 0, 1, 0))]
    data = pack_step(chunks, [Failure(keys=[4])])
    parsed = ServeResponse.FromString(data)
    assert parsed.payload == b"".join(array.tobytes() for chunk in chunks for array in chunk.arrays.values())

    back, failures = unpack_step(data)
    assert [as_bytes(chunk.arrays) for chunk in back] == [as_bytes(chunk.arrays) for chunk in chunks]
    assert (back[0].index, back[0].finish_reason, back[0].weight_version, back[0].cached_tokens) == (7, LENGTH, "v1", 2)
    assert list(failures) == [Failure(keys=[4])]
    assert all(np.shares_memory(array, np.frombuffer(data, np.uint8)) for array in back[0].arrays.values())


def test_alike_chunks_share_a_description_and_keep_their_own_values():
    chunks = [Chunk(key, canned_arrays([1], key, 1, 2), cached_tokens=key // 3) for key in range(5)]
    data = pack_step(chunks)
    assert [(head.key, head.more_keys) for head in ServeResponse.FromString(data).chunks] == [(0, [1, 2]), (3, [4])]
    got, sent = ([(c.index, c.cached_tokens, as_bytes(c.arrays)) for c in cs] for cs in (unpack_step(data)[0], chunks))
    assert got == sent


def test_the_client_reads_protobufs_own_encoding_without_a_copy_and_skips_later_fields():
    arrays = canned_arrays([1], 0, 200, 3) | {"mask_sizes": np.int32([])}
    chunk = RolloutChunk(index=300, text="ë", captured=True, **{name: to_tensor(a) for name, a in arrays.items()})
    # Field 100 as a varint, 8 bytes, a string and 4 bytes.
    later = b"\xa0\x06\x81\x01" + b"\xa1\x06" + bytes(8) + b"\xa2\x06\x01x" + b"\xa5\x06" + bytes(4)
    for message in (chunk, chunk.token_ids):
        message.MergeFromString(later)
    data = later + GenerateResponse(chunks=[chunk, {}]).SerializeToString()
    got, empty = rollout_chunks(data)
    assert (got.index, got.text, got.captured, as_bytes(got.arrays)) == (300, "ë", True, as_bytes(arrays))
    assert empty == Chunk(0)
    assert np.shares_memory(got.arrays["top_logprobs"], np.frombuffer(data, np.uint8))


def test_the_client_refuses_a_reply_that_is_cut_off_or_does_not_fit_its_shape():
    reply = GenerateResponse(chunks=[{"token_ids": to_tensor(np.arange(40, dtype=np.int32))}])
    for end in range(1, reply.ByteSize()):
        with pytest.raises(ValueError, match="cut off"):
            list(rollout_chunks(reply.SerializeToString()[:end]))
    reply.chunks[0].token_ids.shape[0] = 39
    with pytest.raises(InvalidRequestError, match=r"token_ids\.data: has 160 bytes"):
        list(rollout_chunks(reply.SerializeToString()))


def test_the_payload_may_come_last():
    head = ServeResponse(chunks=[{"arrays": [{"name": "token_ids", "shape": [1]}]}])
    [chunk], _ = unpack_step(head.SerializeToString() + ServeResponse(payload=b"\x05\0\0\0").SerializeToString())
    assert chunk.arrays["token_ids"].tolist() == [5]


@pytest.mark.parametrize(("name", "size", "problem"), [("logprobs", 4, "ends inside"), ("logprobs", 12, "no array")])
def test_a_payload_that_does_not_fit_its_shapes_is_refused(name, size, problem):
    step = ServeResponse(payload=bytes(size), chunks=[{"arrays": [{"name": name, "shape": [2]}]}])
    with pytest.raises(ValueError, match=problem):
        unpack_step(step.SerializeToString())


@pytest.mark.parametrize("shape", [[0, *[2**32 - 1] * 2], [1] * 9])
def test_an_impossible_shape_is_refused(shape):
    step = ServeResponse(payload=bytes(4 * shape[0]), chunks=[{"arrays": [{"name": "token_ids", "shape": shape}]}])
    with pytest.raises(ValueError, match="token_ids has an impossible shape"):
        unpack_step(step.SerializeToString())


def test_a_packed_chunk_tells_what_a_plain_one_does_and_its_copy_holds_only_its_own_bytes():
    plain = Chunk(2, {"logprobs": np.float32([-1, -2]), "token_ids": np.int32([5, -1])}, text="é")
    data = pack_step([Chunk(1, canned_arrays([1], 0, 9, 4)), plain])
    packed = replace(unpack_step(data)[0][1], text="é")
    for chunk in (plain, packed, packed.copy()):
        assert (chunk.token_count, [*chunk.token_ids], chunk.nbytes) == (2, [5, 2**32 - 1], plain.nbytes)
        assert chunk.shapes == {"logprobs": (2,), "token_ids": (2,)}
        assert as_bytes(chunk.arrays) == as_bytes(plain.arrays)
    assert len(packed.copy().arrays.data) == 16


# A size of 37 is encoded as "%".
@pytest.mark.parametrize(("tokens", "k"), [(200, 128), (1, 0), (1, 128), (37, 0), (1, 37)])
@pytest.mark.parametrize("packed", [False, True])
def test_a_forwarded_chunk_is_a_plain_rollout_chunk(tokens, k, packed):
    arrays = canned_arrays([1], 0, tokens, k)
    held = unpack_step(pack_step([Chunk(0, arrays), Chunk(1, arrays)]))[0][1].arrays if packed else arrays
    data = b"".join(chunk_field(1, Chunk(3, held, LENGTH, "v1", 2, "id", "tëxt")))
    [chunk] = GenerateResponse.FromString(data).chunks
    assert (chunk.index, chunk.request_id, chunk.text, chunk.finish_reason) == (3, "id", "tëxt", LENGTH)
    assert as_bytes({name: from_tensor(getattr(chunk, name)) for name in arrays}) == as_bytes(arrays)


@given(st.integers(1, 1000), st.integers(1, 300), st.integers(0, 16), st.integers(0, 3000), st.integers(1000, 9000))
def test_any_chunk_is_cut_to_fit_and_joins_again(length, tokens, k, letters, limit):
    prompt, text = np.arange(length, dtype=np.int32), "\U0001f600" * letters
    outputs = Outputs(sampling_mask="SAMPLING_MASK_MODE_SUPPORT", routed_experts=True, routed_experts_start=length // 2)
    arrays = {**canned_arrays([1], 0, tokens, k), "prompt_token_ids": prompt}
    arrays |= canned_replay(prompt, arrays["token_ids"], outputs)
    whole = Chunk(0, arrays, LENGTH, "v1", 0, "id", text, Delta(text, text[::2], [ToolCall(name="f")] * k))
    pieces = []
    for message in in_messages([whole], limit):
        data = b"".join(part for piece in message for part in chat_chunk_field(1, piece))
        assert len(data) <= limit
        pieces += chat_chunks(data)
    assert as_bytes(join_arrays(pieces)) == as_bytes(arrays)
    assert "".join(piece.text for piece in pieces) == text
    assert Delta.join([piece.delta for piece in pieces]) == whole.delta
    assert [piece.finish_reason for piece in pieces] == [0] * (len(pieces) - 1) + [LENGTH]
    seen = 0
    for piece in (piece for piece in pieces if piece.token_count):
        seen += piece.token_count
        assert len(piece.arrays["logprobs"]) == piece.token_count
        assert len(piece.arrays["mask_token_ids"]) == piece.arrays["mask_sizes"].sum()
        assert piece.arrays["routed_experts"][-1, 0, 0] == length + seen - 2


def test_a_shared_chunk_is_sent_once_and_never_copied():
    arrays = canned_arrays([1], 0, 5, 3)
    data = pack_shared(Chunk(0, arrays, weight_version="v1"), [4, 9, 2])
    assert len(ServeResponse.FromString(data).payload) == sum(array.nbytes for array in arrays.values())
    chunks = [chunk.copy() for chunk in unpack_step(data)[0]]
    assert [(c.index, c.sharers, c.weight_version) for c in chunks] == [(key, 3, "v1") for key in (4, 9, 2)]
    assert all(as_bytes(chunk.arrays) == as_bytes(arrays) and chunk.arrays.data is data for chunk in chunks)
