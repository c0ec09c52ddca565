"""However a producer cuts, pads, orders and resends its rows, and the service cuts them again, a read has them all."""

import uuid
from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rolltap._wire.tensors import to_tensor
from rolltap.telemetry.tables import activations
from rolltap.v1.telemetry_pb2 import ATTENTION_PATTERN, ActivationBatch
from tests.support.fuzzing import cuts
from tests.telemetry.messages import HOOK, assert_same_bits, record, segment, values


def batch_of(whole, name, spans, left_padding, attends):
    """`left_padding` is None for rows that lie end to end."""
    segments = [segment(name, span.start, span.stop) for span in spans]
    if left_padding is None:
        array = np.concatenate([whole[span.start : span.stop] for span in spans])
    else:
        array = np.full((len(spans), left_padding + max(map(len, spans)), *whole.shape[1:]), np.nan, np.float32)
        for rows, span, each in zip(array, spans, segments, strict=True):
            rows[left_padding : left_padding + len(span)] = whole[span.start : span.stop]
            each.left_padding = left_padding
    tensor = {"hook": HOOK, "layer": 0, "tensor": to_tensor(array), "attention": ATTENTION_PATTERN if attends else 0}
    return ActivationBatch(model="m", segments=segments, tensors=[tensor], padded=left_padding is not None)


@settings(max_examples=settings().max_examples // 4)
@given(length=st.integers(1, 24), attends=st.booleans(), row_bytes=st.integers(1, 600), data=st.data())
def test_a_window_is_the_slice_of_what_was_written(write, store, length, attends, row_bytes, data):
    name, whole = uuid.uuid4().hex, values(length, 2, length if attends else 3)
    if attends:
        whole = np.where(np.tri(length, dtype=bool)[:, None], whole, np.float32(0))
    spans = data.draw(cuts(range(length)))
    spans = data.draw(st.permutations(spans + data.draw(st.lists(st.sampled_from(spans), max_size=2))))
    padding = st.none() | st.integers(0, 2)
    sent = [batch_of(whole, name, group, data.draw(padding), attends) for group in data.draw(cuts(spans)) if group]
    with patch.object(activations, "MAX_ROW_BYTES", row_bytes):
        write(*sent, records=[record(name, length)])

    start = data.draw(st.integers(0, length - 1))
    end = data.draw(st.integers(start + 1, length))
    expected = whole[start:end, :, start:end].swapaxes(0, 1) if attends else whole[start:end]
    assert_same_bits(store.read(name, HOOK, 0, start=start, end=end), expected)
