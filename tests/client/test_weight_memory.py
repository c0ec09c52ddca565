"""A streamed update holds one of the trainer's tensors at a time."""

import weakref

import torch

from rolltap.client._weights import read_update, stream_requests


def test_each_tensor_is_freed_before_the_next_is_made():
    def make():
        alive.append(sum(storage() is not None for storage in made))
        tensor = torch.ones(1 << 20)
        made.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    made, alive = [], []
    update = read_update(((str(index), make()) for index in range(4)), "v", None)
    assert sum(len(request) for request in stream_requests(*update) if isinstance(request, bytes)) > 16 << 20
    assert alive == [0, 0, 0, 0]
