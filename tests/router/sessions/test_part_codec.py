from unittest.mock import AsyncMock

import numpy as np
import pytest
import safetensors.numpy

from rolltap.router.sessions.part_codec import encode_part, load_part
from rolltap.v1.session_store_pb2 import StoredText


def test_an_array_with_strides_is_stored_by_its_values():
    columns = np.arange(12, dtype=np.int32).reshape(3, 4)[:, :2]
    stored = safetensors.numpy.load(encode_part({"top_token_ids": columns}, StoredText()))
    assert stored["top_token_ids"].tolist() == [[0, 1], [4, 5], [8, 9]]


@pytest.mark.parametrize(
    ("extreme", "size"), [(127, 1), (-128, 1), (128, 2), (-129, 2), (32767, 2), (32768, 4), (-32769, 4)]
)
async def test_rows_are_stored_in_few_bytes_and_come_back_as_they_were(extreme, size):
    arrays = {
        "routed_experts": np.array([[[-1, 0, extreme]]], np.int32),
        "indexer_topk": np.zeros((0, 2, 3), np.int32),
        "logprobs": np.array([-np.inf, -0.5], np.float32),
    }
    data = encode_part(arrays, StoredText(text="é"))
    assert safetensors.numpy.load(data)["routed_experts"].itemsize == size
    loaded, text = await load_part(AsyncMock(part=AsyncMock(return_value=data)), "", "")
    assert (text.text, loaded.keys()) == ("é", arrays.keys())
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
