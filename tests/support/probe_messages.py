"""Makes and reads the messages of probes and their arrays, in the directions that only tests need."""

import numpy as np

from rolltap._wire.shared_tensors import digest
from rolltap._wire.tensors import to_tensor
from rolltap.client._readouts import Readout, read_shared
from rolltap.v1.generation_pb2 import SharedTensor


def read_readout(message):
    """The name of a built-in readout, or a probe. Its weight is None if the message has no data, as in a record."""
    if not message.HasField("probe"):
        return message.name
    probe = message.probe
    layer = probe.layer if probe.HasField("layer") else None
    bias = np.array(probe.bias, np.float32) if len(probe.bias) > 1 else sum(probe.bias, 0.0)
    return Readout(message.name, probe.hook, layer, weight=read_shared(probe.weight), bias=bias)


def with_digest(array):
    """The array with its data and its digest."""
    tensor = to_tensor(array)
    return SharedTensor(tensor=tensor, digest=digest(tensor))
