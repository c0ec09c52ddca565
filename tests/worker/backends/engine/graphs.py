"""A small model that calls the row op as an engine's model does, for tests of compiled and replayed passes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from rolltap._wire.hooks import NO_END, Site
from rolltap._wire.shared_tensors import SharedArray
from rolltap.tap._edits import Change, RowEdit
from rolltap.tap._probes import RowProbe
from rolltap.worker.backends.engine.inside.draws import RunProbes, RunState, Seat
from rolltap.worker.backends.engine.inside.edits import RunEdits
from rolltap.worker.backends.engine.inside.experts import ExpertTap
from rolltap.worker.backends.engine.inside.outbox import HostCopies
from rolltap.worker.backends.engine.inside.pass_rows import PassRows
from rolltap.worker.backends.engine.inside.rows import RowTap
from rolltap.worker.backends.engine.messages import RunPlan, Span
from rolltap.worker.backends.shared.sampling.sampler import SamplingOptions

WIDTH, LAYERS, TOKENS = 1100, 2, 80  # not a power of two, and more rows than the kernel has programs
EMBED, MLP, FIRST, LAST = Site("embed", None), Site("mlp_out", 1), Site("resid_post", 0), Site("resid_post", 1)


def array(seed, *shape, size=1.0):
    return SharedArray(bytes([seed]), np.float32(size * np.random.default_rng(seed).normal(size=(*shape, WIDTH))))


def edit(site, kind, seed=None, scale=1.0, window=range(NO_END), size=1.0):
    return RowEdit(site, Change(kind, None if seed is None else array(seed, size=size), scale), window)


class Own(NamedTuple):
    """A run in a pass. It captures and scores all of its positions."""

    positions: range
    sites: tuple = ()
    edits: tuple = ()
    probes: tuple = ()


_PROBES = RowProbe("a", LAST, array(8, size=0.01)), RowProbe("b", MLP, array(9, 3, size=0.01), (1.0, 2.0, 3.0))
_IN_ORDER = (
    edit(FIRST, "steer", 1, -2.5),
    edit(FIRST, "project", 1, window=range(110, 130)),
    edit(FIRST, "zero", window=range(120, 172)),
    edit(FIRST, "steer", 2, window=range(125, NO_END)),
    edit(MLP, "project", 3, size=1e-30),
)
# The runs of each pass. Rows after theirs are padding.
PASSES = [
    [Own(range(3), (LAST,)), Own(range(9, 11))],
    [Own(range(TOKENS))],
    [Own(range(70), (EMBED, FIRST), probes=_PROBES), Own(range(5, 15), (MLP, FIRST))],
    [Own(range(2), (FIRST,)), Own(range(100, 175), (FIRST, MLP, LAST), _IN_ORDER, _PROBES), Own(range(1))],
    [Own(range(7, 8), edits=(edit(EMBED, "steer", 4), edit(MLP, "zero"))), Own(range(4), edits=_IN_ORDER)],
    [Own(range(TOKENS), edits=(edit(LAST, "zero", window=range(TOKENS, NO_END)),))],
]


class Model(nn.Module):
    """Like an engine's, it keeps a layer's output apart from the residual, and then overwrites both in place."""

    def __init__(self, device, dtype):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, device=device, dtype=dtype) for _ in range(LAYERS))
        self.rows = RowTap(LAYERS, WIDTH, TOKENS, 1 << 26, dtype, torch.device(device))
        self.experts = ExpertTap(LAYERS, [1], 2, TOKENS, torch.device(device))
        self.sites = [[self.rows.index(hook, n) for hook in ("mlp_out", "resid_post")] for n in range(LAYERS)]
        self.embed = self.rows.index("embed")

    def forward(self, inputs):
        residual = inputs.clone()
        self.rows.note(self.embed, residual[None])
        for layer, (mlp_out, resid_post) in zip(self.layers, self.sites, strict=True):
            output = layer(residual)
            self.rows.note(mlp_out, output)
            self.rows.note(resid_post, output, residual)
            residual += output
            output.zero_()
        self.experts.note(1, inputs[:, :8].topk(2).indices)
        return residual

    def expected(self, inputs, runs):
        found = {}

        def at(site, rows):
            found[site] = edited(rows, site, runs)
            return found[site]

        inputs = at(EMBED, inputs)
        for number, layer in enumerate(self.layers):
            inputs = at(Site("resid_post", number), inputs + at(Site("mlp_out", number), layer(inputs)))
        return found


def edited(rows, site, runs):
    """Edits one row at a time, in float64."""
    values = rows.double().cpu().numpy()
    for row, (run, position) in zip(values, [(each, at) for each in runs for at in each.positions], strict=False):
        for change in (each.change for each in run.edits if each.site == site and position in each.window):
            vector = change.array.values.astype(np.float64) if change.array else 0
            if change.kind == "project":
                row -= row @ vector / (vector @ vector) * vector
            else:
                row[:] = row + change.scale * vector if change.kind == "steer" else 0
    return torch.from_numpy(values).to(rows)


def seats_of(runs, tap):
    seats, row = [], 0
    for number, run in enumerate(runs):
        start, end = run.positions.start, run.positions.stop
        captured = run.positions if run.sites else range(0)
        plan = RunPlan(SamplingOptions(), range(start + 1, end + 1), [0], sites=run.sites, captured=captured)
        state = RunState(plan, start + 1, captured.start, None)
        state.edits = RunEdits(run.edits, tap.index) if run.edits else None
        state.probes = RunProbes(run.probes) if run.probes else None
        seats.append(Seat(number, row, Span(str(number), start, end), state))
        row += len(run.positions)
    return seats


@torch.inference_mode()
def assert_serves_every_pass(model, run):
    """`run(inputs)` is one pass. It must serve every choice of edits, captures and probes, with the right values."""
    weight = model.layers[0].weight
    tolerance = {"atol": 0.1, "rtol": 0.03} if weight.dtype == torch.bfloat16 else {"atol": 1e-4, "rtol": 1e-4}
    inputs = torch.randn(TOKENS, WIDTH, device=weight.device, dtype=weight.dtype)
    plain, rows = run(inputs).clone(), PassRows(model.rows, reports=True)

    def assert_close(values, expected):
        torch.testing.assert_close(torch.tensor(np.float32(values)), expected.float().cpu(), **tolerance)

    for runs in PASSES:
        expected, seats, copies = model.expected(inputs, runs), seats_of(runs, model.rows), HostCopies()
        model.rows.buffer.fill_(torch.nan)
        rows.before(seats)
        model.experts.begin(TOKENS)
        output = run(inputs)
        land = rows.after(sum(len(each.positions) for each in runs), copies)
        copies.wait()
        captured, probed, unedited = land() or ([], [], [])
        torch.testing.assert_close(output, expected[LAST], **tolerance)
        untouched, copied = torch.ones(TOKENS, dtype=torch.bool), 0
        for seat, own in zip(seats, runs, strict=True):
            place = slice(seat.row, seat.row + len(own.positions))
            untouched[place] = not seat.state.edits or not seat.state.edits.sites_in(seat.span)
            copied += len(own.positions) * (len(own.sites) + len(own.probes))
            if own.sites:
                group = captured.pop(0)
                assert (group.spans, group.lacking) == ([seat.span], [])
                assert_close(group.values, torch.stack([expected[site][place] for site in own.sites]))
            if own.probes:
                group = probed.pop(0)
                assert (group.spans, group.lacking) == ([seat.span], [])
                for probe in own.probes:
                    product = expected[probe.site][place].float().cpu() @ torch.tensor(probe.weight.values).t()
                    assert_close(group.values[probe.name], product + torch.tensor(probe.bias or 0))
        assert not (captured or probed or unedited)
        assert torch.equal(output.cpu()[untouched], plain.cpu()[untouched])
        assert (~model.rows.buffer[:, 0].isnan()).sum() == copied
        experts = model.experts.of_pass(torch.arange(TOKENS, device=weight.device)).long()
        assert torch.equal(inputs.gather(1, experts[:, 1]), inputs[:, :8].topk(2).values)
        assert (experts[:, 0] == -1).all()


@torch.inference_mode()
def assert_ranks_edit_their_parts(device):
    """Two ranks each have a part of a sum, with or without the residual. Their parts must add up to the edited rows."""
    runs = [Own(range(100, 175), (FIRST,), _IN_ORDER[:4])]
    for has_residual in (False, True):
        *parts, residual = torch.randn(3, 75, WIDTH, device=device)
        expected, total, copied = edited(sum(parts) + has_residual * residual, FIRST, runs), 0, 0
        for rank, part in enumerate(parts):
            tap, own = RowTap(LAYERS, WIDTH, TOKENS, 1 << 24, part.dtype, part.device), residual.clone()
            rows, copies = PassRows(tap, reports=True), HostCopies()
            rows.before(seats_of(runs, tap))
            tap.note(tap.index(*FIRST), part, own if has_residual else None, leads=not rank)
            land = rows.after(len(part), copies)
            copies.wait()
            total, copied = total + part, copied + torch.tensor(land().captured[0].values[0])
        for found in (total + has_residual * own, copied):
            torch.testing.assert_close(found.cpu(), expected.cpu(), atol=1e-4, rtol=1e-4)
