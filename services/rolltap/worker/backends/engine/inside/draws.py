"""Samples or scores the tokens that one pass's runs are due."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rolltap.tap._probes import RowProbe
from rolltap.worker.backends.engine.inside.edits import RunEdits
from rolltap.worker.backends.engine.messages import RunPlan, Span
from rolltap.worker.backends.shared.devices import upload
from rolltap.worker.backends.shared.sampling.grammars import GrammarCursor
from rolltap.worker.backends.shared.sampling.sampler import Draw, Drawn, sample_on_device

# The most rows of logits that scoring computes at once.
_SCORED_ROWS = 128


class RunProbes:
    """Runs with equal probes share one."""

    def __init__(self, probes: Sequence[RowProbe]) -> None:
        self.all = probes
        self.sites = tuple(dict.fromkeys(probe.site for probe in probes))


@dataclass(eq=False, slots=True)
class RunState:
    """How far a run's results have been taken. No position goes back, so a preemption repeats no result."""

    plan: RunPlan
    next_draw: int
    next_captured: int
    next_experts: int | None
    # The plan's earlier output, and then the run's own. The outbox's thread appends each token once it is on the host.
    output: list[int] = field(default_factory=list)
    grammar: GrammarCursor | None = None
    edits: RunEdits | None = None
    probes: RunProbes | None = None


class Seat(NamedTuple):
    """A run's place in a pass."""

    number: int  # of its span, and so of its row of logits
    row: int  # of its first token
    span: Span
    state: RunState


class DrawnFor(NamedTuple):
    owners: Sequence[tuple[Seat, int]]  # each row's seat, and the index of its noise stream
    drawn: Drawn


def sample_seats(seats: Sequence[Seat], logits: Tensor, settle: Callable[[], None]) -> tuple[Tensor, list[DrawnFor]]:
    """Returns the token with which each row of `logits` goes on, and the results of the new draws.

    `settle` waits until every state's `output` is whole.
    """
    seats = [seat for seat in seats if seat.state.plan.scored is None and seat.span.end in seat.state.plan.draws]
    if any(seat.state.plan.sampling.reads_output or seat.span.end < seat.state.next_draw for seat in seats):
        settle()
    tokens = torch.zeros(len(logits), dtype=torch.int64)
    draws, owners = [], []
    for seat in seats:
        state, plan, position = seat.state, seat.state.plan, seat.span.end
        if position < state.next_draw:
            # An engine may drop a preempted run's last token, and ask for it again. The worker has that token already.
            tokens[seat.number] = state.output[position - state.next_draw]
            continue
        state.next_draw = position + 1
        allowed = state.grammar.allowed(state.output) if state.grammar else None
        for index, stream in enumerate(plan.noise_streams):
            draws.append(Draw(seat.number, plan.sampling, stream, position, state.output, allowed=allowed))
            owners.append((seat, index))
    tokens, results = upload(tokens, logits.device), [*_sample(logits, draws, owners)]
    if results:
        firsts = [(row, seat.number) for row, (seat, index) in enumerate(owners) if not index]
        rows, numbers = upload(torch.tensor(firsts), logits.device).T
        tokens[numbers] = torch.cat([each.drawn.ids[:, 0] for each in results])[rows].long().clamp(min=0)
    return tokens, results


def score_seats(seats: Sequence[Seat], logits_at: Callable[[Tensor], Tensor], device: torch.device) -> list[DrawnFor]:
    rows: list[int] = []
    draws, owners = [], []
    for seat in seats:
        state, plan, span = seat.state, seat.state.plan, seat.span
        if plan.scored is None:
            continue
        for position in range(state.next_draw, min(span.end + 1, plan.draws.stop)):
            given = int(plan.scored[position - plan.draws.start])
            draws.append(Draw(len(rows) % _SCORED_ROWS, plan.sampling, 0, position, given=given))
            rows.append(seat.row + position - 1 - span.start)
            owners.append((seat, 0))
            state.next_draw = position + 1
    results: list[DrawnFor] = []
    for start in range(0, len(rows), _SCORED_ROWS):
        part = slice(start, start + _SCORED_ROWS)
        results += _sample(logits_at(upload(torch.tensor(rows[part]), device)), draws[part], owners[part])
    return results


def _sample(logits: Tensor, draws: Sequence[Draw], owners: Sequence[tuple[Seat, int]]) -> Iterator[DrawnFor]:
    start = 0
    for own, drawn in sample_on_device(logits, draws):
        yield DrawnFor(owners[start : start + len(own)], drawn)
        start += len(own)
