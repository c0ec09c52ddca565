"""Checks and summarises readouts, for the router and the worker alike."""

import math
import re
from collections.abc import Sequence

import numpy as np

from rolltap._wire import hooks, shared_tensors
from rolltap._wire.errors import invalid
from rolltap._wire.hooks import Site
from rolltap._wire.shared_tensors import NONE_KEPT, Kept
from rolltap._wire.tensors import Array
from rolltap.v1.generation_pb2 import Probe, Readout
from rolltap.v1.telemetry_pb2 import ReadoutSummary
from rolltap.v1.worker_pb2 import Hook

ENTROPY = "entropy"
MAX_READOUTS = 64
MAX_PROBE_OUTPUTS = 256
MAX_WEIGHT_BYTES = 48 << 20
NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

_FIELD = "outputs.readouts"
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def check(readouts: Sequence[Readout], kept: Kept = NONE_KEPT) -> None:
    """Makes the checks that do not depend on the model. `kept` has the arrays that references name."""
    if len(readouts) > MAX_READOUTS:
        raise invalid(_FIELD, f"has {len(readouts)}; the most is {MAX_READOUTS}")
    names, size = set(), 0
    for index, readout in enumerate(readouts):
        field, name = f"{_FIELD}[{index}]", readout.name
        if not NAME.fullmatch(name):
            raise invalid(f"{field}.name", f"must be 1 to 64 ASCII letters, digits, '_', '-' and '.', not {name!r}")
        if name in names:
            raise invalid(f"{field}.name", f"two readouts are named {name!r}")
        names.add(name)
        if name == ENTROPY and readout.HasField("probe"):
            raise invalid(f"{field}.name", f"{ENTROPY!r} is built in, so give the probe another name")
        if name != ENTROPY and not readout.HasField("probe"):
            raise invalid(f"{field}.probe", f"{name!r} needs a probe; only {ENTROPY!r} is built in")
        if name != ENTROPY:
            size += _checked_weight(readout.probe, f"{field}.probe", kept).nbytes
    if size > MAX_WEIGHT_BYTES:
        raise invalid(_FIELD, f"the weights take {size} bytes; the most is {MAX_WEIGHT_BYTES >> 20} MiB")


def _checked_weight(probe: Probe, field: str, kept: Kept) -> Array:
    hooks.check_row_hook(probe.hook, f"{field}.hook")
    weight = shared_tensors.read(probe.weight, f"{field}.weight", kept)
    outputs = math.prod(weight.shape[:-1])
    if weight.ndim not in (1, 2) or not weight.size or outputs > MAX_PROBE_OUTPUTS:
        shapes = f"[width], or [m, width] with m from 1 to {MAX_PROBE_OUTPUTS}"
        raise invalid(f"{field}.weight", f"must be {shapes}, not {list(weight.shape)}")
    if len(probe.bias) not in (0, 1, outputs):
        raise invalid(f"{field}.bias", f"has {len(probe.bias)} values, and the weight has {outputs} outputs")
    if not all(abs(value) <= _MAX_FLOAT32 for value in probe.bias):
        raise invalid(f"{field}.bias", "every value must be finite in float32")
    return weight


def sites(readouts: Sequence[Readout], probe_hooks: Sequence[Hook]) -> dict[str, Site]:
    """The site that each probe reads, by the readout's name. Refuses a hook, layer or width that the model lacks."""
    found = {}
    for index, readout in enumerate(readouts):
        if readout.HasField("probe"):
            probe, field = readout.probe, f"{_FIELD}[{index}].probe"
            layers = [probe.layer] if probe.HasField("layer") else []
            hook, (found[readout.name],) = hooks.named_sites(probe.hook, layers, probe_hooks, field, "layer")
            hooks.check_width(hook, probe.weight.tensor.shape, f"{field}.weight")
    return found


def summary(readout: Readout, values: Array) -> ReadoutSummary:
    """A record's entry for a readout whose values are [T] or [T, m]."""
    made = ReadoutSummary(readout=readout)
    if readout.probe.weight.tensor.data:
        made.readout.probe.weight.CopyFrom(shared_tensors.reference(readout.probe.weight))
    if len(values):
        rows = values.reshape(len(values), -1)
        with np.errstate(invalid="ignore"):  # inf and -inf in one column
            made.means.extend(rows.mean(0, np.float64).tolist())
        made.maxima.extend(rows.max(0).tolist())
    return made
