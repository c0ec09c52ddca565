import numpy as np
import safetensors.numpy

from rolltap.router.sessions.part_codec import encode_part
from rolltap.v1.session_store_pb2 import StoredText


def test_an_array_with_strides_is_stored_by_its_values():
    columns = np.arange(12, dtype=np.int32).reshape(3, 4)[:, :2]
    stored = safetensors.numpy.load(encode_part({"top_token_ids": columns}, StoredText()))
    assert stored["top_token_ids"].tolist() == [[0, 1], [4, 5], [8, 9]]
