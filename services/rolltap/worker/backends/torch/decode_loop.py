"""The decode loop. Each step schedules tokens, runs the model and samples."""

import operator
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor

from rolltap._wire.errors import RolltapError
from rolltap._wire.output_arrays import PASS_ARRAYS
from rolltap._wire.tensors import Array
from rolltap.tap._device_arrays import DeviceArrays
from rolltap.tap._row_hooks import RowHooks
from rolltap.v1.worker_pb2 import DescribeResponse
from rolltap.worker.backends.shared.queues import Gate
from rolltap.worker.backends.shared.residency import Resident
from rolltap.worker.backends.shared.rollout_loop import RolloutLoop
from rolltap.worker.backends.shared.sampling.grammars import GrammarCursor, TokenTable
from rolltap.worker.backends.shared.sampling.sampler import Draw, sample
from rolltap.worker.backends.shared.sequences import DecodeRequest, DecodeRollout, DecodeSequence, TokenSpan
from rolltap.worker.backends.torch.adapters import TorchAdapters
from rolltap.worker.backends.torch.capture import TorchCapture
from rolltap.worker.backends.torch.device_memory import move_memory
from rolltap.worker.backends.torch.edits_and_probes import EditsAndProbes
from rolltap.worker.backends.torch.model import device_works
from rolltap.worker.backends.torch.runners.base import PassWatcher, Runner
from rolltap.worker.backends.torch.scheduler import Scheduler

# By sequence: the position of the first row, and the rows of each array.
_Rows: TypeAlias = dict[DecodeSequence, tuple[int, dict[str, Array]]]


class DecodeLoop(RolloutLoop):
    scheduler: Scheduler

    def __init__(
        self,
        model: Any,
        description: DescribeResponse,
        scheduler: Scheduler,
        runner: Runner,
        capture: TorchCapture | None,
        row_hooks: RowHooks | None,
    ) -> None:
        super().__init__(description, scheduler, capture.recorder if capture else None)
        self.model = model
        self._device = model.device  # the model itself is on the host during a sleep
        self.adapter_host = TorchAdapters(model)
        self.token_table: TokenTable | None = None  # for grammars
        self._runner = runner
        self._capture = capture
        self._row_hooks = row_hooks
        self._arrays = DeviceArrays()
        self._spans: list[TokenSpan] = []  # of the step under way

    def submit(self, request: DecodeRequest) -> None:
        super().submit(request)
        try:
            if self._row_hooks:
                self._row_hooks.check_widths(request.edits, request.probes)
        except RolltapError as failure:
            self._fail(request.rollouts, failure, keep_cached=True)

    def _advance(self, gate: Gate | None) -> bool:
        self._spans = self.scheduler.plan(*gate) if gate else []
        if spans := self._spans:
            self._run(spans)
        self._spans = []
        return bool(spans)

    def _move_memory(self, resident: Resident) -> None:
        weights = [*self.model.parameters(), *self.model.buffers(), *self.adapter_host.tensors()]
        self._arrays.clear()
        move_memory(resident, self._device, weights, self._runner)

    def _requests_hit(self) -> set[DecodeRequest]:
        """The requests in the failed pass. An exception outside a pass hits all requests."""
        self.broken |= not device_works(self._device)
        spans, self._spans = self._spans, []
        return {span.sequence.request for span in spans} or super()._requests_hit()

    def _open_capture(self, sequence: DecodeSequence, request_id: str, start: int) -> None:
        super()._open_capture(sequence, request_id, start)
        if self._capture and sequence.cursor:
            sequence.row_bytes = self._capture.row_bytes(sequence.cursor.stream.sites)

    def _run(self, spans: list[TokenSpan]) -> None:
        logits, probed = self._forward(spans)
        for span in spans:
            self.scheduler.memory.advance(span.sequence, span.end)

        passes = self._passes(spans)
        for sequence, (start, rows) in passes.items():
            self._chunks.share_prompt_rows(list(sequence.rollouts), start, rows)
        takers = [(span.sequence, end) for span in spans for end in range(span.end - span.logits + 1, span.end + 1)]
        draws = [
            (rollout, self._draw(row, sequence, rollout, position))
            for row, (sequence, position) in enumerate(takers)
            for rollout in sequence.rollouts
        ]
        for sequence, failure in self._capture.take_failures().items() if self._capture else ():
            self._fail([*sequence.rollouts], failure, keep_cached=True)
        for (rollout, draw), token in zip(draws, list(sample(logits, [draw for _, draw in draws])), strict=True):
            if token is None:
                self._fail_logits(rollout, draw.position)
            elif rollout.sequence:
                start, rows = passes.get(rollout.sequence, (0, {}))
                own = {name: array[rollout.next_pass - start : draw.position - start] for name, array in rows.items()}
                rollout.next_pass = draw.position
                if rollout.sequence in probed:
                    first, values = probed[rollout.sequence]
                    own |= {name: array[draw.position - first, None] for name, array in values.items()}
                self._accept(rollout.sequence, rollout, token, own)

    def _forward(self, spans: list[TokenSpan]) -> tuple[Tensor, _Rows]:
        """Returns the logits, and the probes' values with the position of the token that their first row chose."""
        watch: PassWatcher = self._capture.watch if self._capture else lambda *_: operator.call
        watch = partial(self.adapter_host.watch, watch)
        if not (self._row_hooks and any(s.sequence.request.edits or s.sequence.request.probes for s in spans)):
            return self._runner.run(spans, watch), {}
        hooked = EditsAndProbes(self._row_hooks, self._arrays, watch)
        logits, values = self._runner.run(spans, hooked.watch), hooked.probe_values()
        return logits, {s.sequence: (s.end - s.logits + 1, values[s.sequence]) for s in spans if s.sequence in values}

    def _passes(self, spans: list[TokenSpan]) -> _Rows:
        """Returns, by sequence, the expert and indexer rows to send with this step's tokens, and where they start."""
        wanted = [
            (span.sequence, next(iter(span.sequence.rollouts)).next_pass, span.end)
            for span in spans
            if span.logits and span.sequence.request.arrays.keys() & PASS_ARRAYS
        ]
        found = self._runner.replay(wanted) if wanted else []
        return {sequence: (start, rows) for (sequence, start, _), rows in zip(wanted, found, strict=True)}

    def _draw(self, row: int, sequence: DecodeSequence, rollout: DecodeRollout, position: int) -> Draw:
        request, options = sequence.request, sequence.request.sampling
        given = -1 if request.scored is None else int(request.scored[position - len(request.prompt)])
        output = request.resumed + sequence.output if request.resumed and options.reads_output else sequence.output
        if options.grammar and self.token_table and not sequence.grammar:
            sequence.grammar = GrammarCursor(options.grammar, self.token_table)
        allowed = sequence.grammar.allowed(output) if sequence.grammar else None
        return Draw(row, options, rollout.noise_stream, position, output, given, allowed)
