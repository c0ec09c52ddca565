"""A small model that calls the capture op as an engine's model does, for tests of compiled and replayed passes."""

import torch
from torch import nn

from rolltap._wire.hooks import Site
from rolltap.worker.backends.engine.inside.experts import ExpertTap
from rolltap.worker.backends.engine.inside.rows import RowTap

WIDTH, LAYERS, TOKENS = 1100, 2, 80  # wider than one block of the kernel, and more rows than it has programs

# For each pass: the rows that each group of sites wants.
CHOICES = [
    {(Site("resid_post", 1),): [0, 3, 4]},
    {},
    {(Site("embed", None), Site("resid_post", 0)): range(TOKENS), (Site("mlp_out", 1), Site("resid_post", 0)): [7, 2]},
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
        self.rows.note(self.embed, residual)
        for layer, (mlp_out, resid_post) in zip(self.layers, self.sites, strict=True):
            output = layer(residual)
            self.rows.note(mlp_out, output)
            self.rows.note(resid_post, output, residual)
            residual += output
            output.zero_()
        self.experts.note(1, inputs[:, :8].topk(2).indices)
        return residual

    def expected(self, inputs):
        found = {Site("embed", None): inputs}
        for number, layer in enumerate(self.layers):
            found[Site("mlp_out", number)] = output = layer(inputs)
            found[Site("resid_post", number)] = inputs = inputs + output
        return found


@torch.inference_mode()
def assert_captures(model, run):
    """`run(inputs)` is one pass. It must serve every choice of rows, and give the plain model's values."""
    weight = model.layers[0].weight
    tolerance = {"atol": 0.05, "rtol": 0.02} if weight.dtype == torch.bfloat16 else {"atol": 1e-4, "rtol": 1e-4}
    for choice in CHOICES:
        inputs = torch.randn(TOKENS, WIDTH, device=weight.device, dtype=weight.dtype)
        expected = model.expected(inputs)
        model.rows.buffer.fill_(torch.nan)
        places = model.rows.want(choice) if choice else []
        model.experts.begin(TOKENS)
        torch.testing.assert_close(run(inputs), expected[Site("resid_post", LAYERS - 1)], **tolerance)
        for (sites, rows), own in zip(choice.items(), places, strict=True):
            wanted = torch.stack([expected[site][[*rows]] for site in sites])
            torch.testing.assert_close(model.rows.buffer[own], wanted, **tolerance)
        assert (~model.rows.buffer[:, 0].isnan()).sum() == sum(own.numel() for own in places)
        marks = dict(zip(model.rows.sites, model.rows.finish().tolist(), strict=True))
        assert {site: mark for site, mark in marks.items() if any(mark)} == {
            site: [1, TOKENS] for sites in choice for site in sites
        }
        experts = model.experts.of_pass(torch.arange(TOKENS, device=weight.device)).long()
        assert torch.equal(inputs.gather(1, experts[:, 1]), inputs[:, :8].topk(2).values)
        assert (experts[:, 0] == -1).all()
