"""A tap's readouts and edits, checked against its model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rolltap._wire import edits as edit_checks
from rolltap._wire import readouts as readout_checks
from rolltap._wire import shared_tensors
from rolltap._wire.errors import RolltapError, unsupported
from rolltap._wire.hooks import Site
from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap._wire.rows import Rows
from rolltap._wire.tensors import Array
from rolltap.client._edits import Edit, edit_messages
from rolltap.client._readouts import Readout, readout_messages
from rolltap.tap._device_arrays import DeviceArrays
from rolltap.tap._edits import RowEdit, row_edits
from rolltap.tap._probes import RowProbe, row_probes
from rolltap.tap._row_hooks import RowHooks
from rolltap.v1.telemetry_pb2 import RequestRecord

ENTROPY_ARRAY = READOUT_PREFIX + readout_checks.ENTROPY


class ReadoutsAndEdits:
    """Raises LookupError if there are probes or edits, and the model's layers cannot be identified."""

    def __init__(self, model: Any, readouts: Iterable[Readout | str], edits: Iterable[Edit]) -> None:
        self._readouts, self.edits = readout_messages(readouts), edit_messages(edits)
        readout_checks.check(self._readouts)
        edit_checks.check(self.edits)
        self._kept: dict[bytes, shared_tensors.SharedArray] = {}
        for _, tensor in shared_tensors.arrays_in(self._readouts, self.edits):
            array = shared_tensors.array_of(tensor)
            self._kept[array.digest] = array
        # Without their data, the messages are quick to resolve again for each request.
        self._references = [type(edit).FromString(edit.SerializeToString()) for edit in self.edits]
        for _, tensor in shared_tensors.arrays_in(self._readouts, self._references):
            tensor.CopyFrom(shared_tensors.reference(tensor))
        self.entropy = any(readout.name == readout_checks.ENTROPY for readout in self._readouts)
        self.arrays = DeviceArrays()
        self.probes: tuple[RowProbe, ...] = ()
        self.edited_sites: list[Site] = []
        self.hooks = RowHooks(model) if self.edits or len(self._readouts) > self.entropy else None
        if self.hooks:
            self.probes = row_probes(self._readouts, self.hooks.probe_hooks, self._kept)
            self.hooks.check_widths((), self.probes)
            self.edited_sites = [site for own in edit_checks.sites(self.edits, self.hooks.edit_hooks) for site in own]

    def edits_after(self, prompt_length: int) -> tuple[RowEdit, ...]:
        """The edits of a request whose prompt has this length."""
        if not self.hooks:
            return ()
        resolved = row_edits(self._references, self.hooks.edit_hooks, prompt_length, self._kept)
        self.hooks.check_widths(resolved, ())
        return resolved

    def check_gradients(self) -> None:
        if self.edits and self.hooks and torch.is_grad_enabled():
            modules = self.hooks.model.modules()
            if any(each.training and getattr(each, "gradient_checkpointing", False) for each in modules):
                raise checkpointing_refusal()

    def finish(self, record: RequestRecord, tokens: Sequence[Mapping[str, Array]]) -> Iterator[Rows]:
        """Adds the edits and the readouts to a record, and yields the readouts' series.

        `tokens` has each output token's values, by array.
        """
        record.edits.extend(self.edits)
        start = record.prompt_length
        for readout in self._readouts:
            name, row_shape = READOUT_PREFIX + readout.name, readout.probe.weight.tensor.shape[:-1]
            values = np.array([each[name] for each in tokens], np.float32).reshape(len(tokens), *row_shape)
            record.readouts.append(readout_checks.summary(readout, values))
            record.series.add(hook=name, start=start, end=start + len(tokens))
            if tokens:
                yield Rows(record.model, record.request_id, 0, record.request_time, start, {(name, None): [values]})


def checkpointing_refusal() -> RolltapError:
    return unsupported("edits", "gradient checkpointing would repeat the pass without them; turn it off")
