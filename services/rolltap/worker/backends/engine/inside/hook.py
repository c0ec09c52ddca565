"""The one object that a backend's code inside the engine calls, on every rank that has the logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rolltap.worker.backends.engine.inside.draws import DrawnFor, RunState, Seat, sample_seats, score_seats
from rolltap.worker.backends.engine.inside.experts import ExpertTap
from rolltap.worker.backends.engine.inside.outbox import HostCopies, Outbox
from rolltap.worker.backends.engine.inside.pass_rows import PassRows
from rolltap.worker.backends.engine.inside.rows import RowTap
from rolltap.worker.backends.engine.messages import (
    Experts,
    Greeting,
    HookSettings,
    PassResult,
    RunPlan,
    Span,
    Tokens,
    unpack,
)
from rolltap.worker.backends.shared.devices import upload
from rolltap.worker.backends.shared.sampling.grammars import GrammarCursor, TokenTable


@dataclass(frozen=True)
class ModelShape:
    device: torch.device
    dtype: torch.dtype
    vocab_size: int  # the config's; an engine may pad its logits
    hidden_size: int
    layer_count: int
    max_pass_tokens: int  # without padding
    expert_layers: Sequence[int] = ()
    experts_per_token: int = 0


class PassOutput(NamedTuple):
    """What the engine has after a forward pass."""

    logits: Tensor  # [spans, vocabulary], of each span's last token, before any of the engine's sampling options
    logits_at: Callable[[Tensor], Tensor]  # the same for any rows of the pass; every rank calls it alike
    # These two are needed only if `connect` was given slots.
    slots: Tensor | None = None  # [tokens], without padding: the KV cache's slot that each token was written to
    slots_of: Callable[[int, int, int], Tensor] | None = None  # of span number n's run, the slots of positions [a, b)


class PassHook:
    """Every rank draws the same tokens from the same logits. Only one rank `reports`, so each row is sent once.

    Make it when the model has loaded, and have the model call `rows.note` and `experts.note`.
    """

    def __init__(self, settings: str, shape: ModelShape, *, reports: bool) -> None:
        self._settings = unpack(settings, HookSettings)
        self._shape = shape
        self._reports = reports
        self.rows = self.experts = self._pass_rows = None
        if size := self._settings.buffer_bytes:
            self.rows = RowTap(
                shape.layer_count, shape.hidden_size, shape.max_pass_tokens, size, shape.dtype, shape.device
            )
            self._pass_rows = PassRows(self.rows, reports=reports)
        if shape.expert_layers:
            self.experts = ExpertTap(
                shape.layer_count, shape.expert_layers, shape.experts_per_token, shape.max_pass_tokens, shape.device
            )
        self._runs: dict[str, RunState] = {}
        self._seats: list[Seat] = []
        self._tokens = 0
        self._outbox: Outbox

    def connect(self, slot_count: int) -> None:
        """Call it once, when the KV cache exists and before the first run.

        `slot_count` bounds the KV cache's slot numbers. Give 0 if a cached position may lack a slot that a pass wrote,
        as when keys are offloaded. A request for routed experts then computes its cached prefix again.
        """
        if self.experts and slot_count:
            self.experts.keep_slots(slot_count)
        greeting = Greeting(
            sites=self.rows.sites if self.rows else (),
            width=self._shape.hidden_size,
            capture_rows=len(self.rows.buffer) if self.rows else 0,
            max_pass_tokens=self._shape.max_pass_tokens,
            experts_per_token=self.experts.per_token if self.experts else 0,
            caches_experts=bool(slot_count),
        )
        self._outbox = Outbox(self._settings.address if self._reports else None)
        self._outbox.put(lambda: greeting)

    def add_run(self, run_id: str, plan: str) -> None:
        """Does nothing for a run that it knows, such as one that comes back from a preemption."""
        if run_id not in self._runs:
            own = unpack(plan, RunPlan)
            grammar = GrammarCursor(own.sampling.grammar, self._token_table) if own.sampling.grammar else None
            self._runs[run_id] = state = RunState(
                own, own.draws.start, own.captured.start, own.experts_start, own.earlier_output, grammar
            )
            if own.edits or own.probes:
                assert self._pass_rows
                state.edits, state.probes = self._pass_rows.edits.get(own.edits), self._pass_rows.probes.get(own.probes)

    def drop_run(self, run_id: str) -> None:
        """Call it once a run has left the engine for good, and not when it is preempted."""
        self._runs.pop(run_id, None)

    def before(self, spans: Sequence[Span]) -> None:
        """Call it before each real pass, with its spans in the order of their rows. Unknown runs get the token 0."""
        self._seats, self._tokens = [], 0
        for number, span in enumerate(spans):
            if state := self._runs.get(span.run_id):
                self._seats.append(Seat(number, self._tokens, span, state))
                _check_reuse(span, state)
            self._tokens += span.end - span.start
        if self._pass_rows:
            self._pass_rows.before(self._seats)
        if self.experts:
            self.experts.begin(self._tokens)

    def after(self, output: PassOutput) -> Tensor:
        """Call it in place of the engine's sampler. Returns the next token of each span, as int64 on the device."""
        vocabulary, copies = self._shape.vocab_size, HostCopies()
        rows = self._pass_rows.after(self._tokens, copies) if self._pass_rows else lambda: None
        experts = self._take_experts(output, copies)
        if not self._seats:
            return torch.zeros(len(output.logits), dtype=torch.int64, device=output.logits.device)
        tokens, results = sample_seats(self._seats, output.logits[:, :vocabulary], self._outbox.wait)
        results += score_seats(self._seats, lambda own: output.logits_at(own)[:, :vocabulary], self._shape.device)
        results = [
            DrawnFor(owners, drawn._replace(ids=copies.add(drawn.ids), logprobs=copies.add(drawn.logprobs)))
            for owners, drawn in results
        ]
        spans = [seat.span for seat in self._seats]

        def build() -> PassResult:
            copies.wait()
            return PassResult(spans, [*map(_land_tokens, results)], rows(), experts())

        self._outbox.put(build)
        return tokens

    @cached_property
    def _token_table(self) -> TokenTable:
        return unpack(self._settings.token_table_file.read_text(), TokenTable)

    def _take_experts(self, output: PassOutput, copies: HostCopies) -> Callable[[], Experts | None]:
        if not (self.experts and self._reports):
            return lambda: None
        self.experts.finish(output.slots)
        rows: list[int] = []
        cached_spans, spans, cached = [], [], []
        for number, row, span, state in self._seats:
            if (start := state.next_experts) is None or start >= span.end:
                continue
            if start < span.start:
                assert output.slots_of
                cached.append(self.experts.of_slots(output.slots_of(number, start, span.start)))
                cached_spans.append(Span(span.run_id, start, span.start))
                start = span.start
            rows += range(row + start - span.start, row + span.end - span.start)
            spans.append(Span(span.run_id, start, span.end))
            state.next_experts = span.end
        if not spans:
            return lambda: None
        ids = torch.cat([*cached, self.experts.of_pass(upload(torch.tensor(rows), self._shape.device))])
        complete, ids = copies.add(self.experts.complete(ids)), copies.add(ids)
        return lambda: Experts(cached_spans + spans, ids.numpy(), bool(complete))


def _check_reuse(span: Span, state: RunState) -> None:
    plan = state.plan
    owed = min(state.next_draw - 1 if state.next_draw in plan.draws else span.start, span.start)
    if state.next_captured in plan.captured:
        owed = min(owed, state.next_captured)
    if owed < span.start:
        raise RuntimeError(f"the engine skipped position {owed} of a run, whose results rolltap still needs")


def _land_tokens(result: DrawnFor) -> Tokens:
    ids = result.drawn.ids.numpy()
    for (seat, index), token in zip(result.owners, ids[:, 0].tolist(), strict=True):
        if not index:
            seat.state.output.append(max(token, 0))
    owners = [(seat.span.run_id, index) for seat, index in result.owners]
    return Tokens(owners, ids, result.drawn.logprobs.numpy(), result.drawn.mask_start)
