import numpy as np
import pytest

from rolltap._wire.tensors import DTYPES, from_tensor, to_tensor
from rolltap.client import InvalidRequestError
from rolltap.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Tensor


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_any_bits_survive(dtype):
    array = np.frombuffer(np.random.default_rng(0).bytes(24 * dtype.itemsize), dtype).reshape(2, 3, 4).T
    back = from_tensor(Tensor.FromString(to_tensor(array).SerializeToString()))
    assert (back.dtype, back.shape, back.tobytes()) == (dtype, (4, 3, 2), array.tobytes())


def test_the_layout_is_little_endian_and_row_major():
    assert to_tensor(np.array([[1, 3], [2, 4]], np.int32).T).data.hex() == "01000000020000000300000004000000"


@pytest.mark.parametrize(
    ("tensor", "field"),
    [
        (Tensor(shape=[1], data=bytes(4)), "x.dtype"),
        (Tensor(dtype=DATA_TYPE_FLOAT32, shape=[2], data=bytes(7)), "x.data"),
        (Tensor(dtype=DATA_TYPE_FLOAT32, shape=[-1, -1], data=bytes(4)), "x.shape"),
        (Tensor(dtype=DATA_TYPE_FLOAT32, shape=[0, 1 << 62]), "x.shape"),
        (Tensor(dtype=DATA_TYPE_FLOAT32, shape=[1] * 100, data=bytes(4)), "x.shape"),
    ],
)
def test_a_malformed_tensor_is_named(tensor, field):
    with pytest.raises(InvalidRequestError) as caught:
        from_tensor(tensor, "x")
    assert caught.value.field == field
