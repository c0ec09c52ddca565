"""Compares one layer's choice of experts with the sampler's, as sets."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rolltap.tap._points import Point, argument_names


class Routing(NamedTuple):
    """What a layer chose, beside what the sampler did. Margins are relative to the size of the router's scores."""

    ties: Tensor  # [positions]: between the last expert that was chosen and the first that was not
    margins: Tensor | None = None  # [stored positions]: what the model's choice won by, or 0 if the two agree
    flips: int = 0
    choices: int = 0


class Router:
    """Compares one layer's experts with the sampler's, which are `theirs`, [positions, k].

    Where the choices differ by a margin of up to `replay`, the model is given the sampler's experts.
    """

    def __init__(
        self,
        logits: Point | None,
        theirs: Tensor | None,
        positions: Tensor,
        replay: float,
        tell: Callable[[Routing], None],
    ) -> None:
        self._width = logits and logits.width
        self._theirs = theirs
        self._positions = positions
        self._replay = replay
        self._tell = tell
        self._scores: Tensor | None = None

    def on_logits(self, module: nn.Module, _args: Any, output: Any) -> None:
        for each in output if isinstance(output, tuple | list) else [output]:
            if isinstance(each, Tensor) and each.is_floating_point() and each.shape[-1] == self._width:
                scores = each.flatten(0, -2).float()
                if (bias := getattr(module, "e_score_correction_bias", None)) is not None:
                    scores = scores.sigmoid() + bias
                self._scores = scores / scores.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
                return

    def on_choice(self, module: nn.Module, args: Any, options: Any) -> Any:
        name = argument_names(module)[1]
        given = args[1] if len(args) > 1 else options[name]
        chosen = self._compare(given.flatten(0, -2).clone()).view_as(given)
        return ((args[0], chosen, *args[2:]), options) if len(args) > 1 else (args, {**options, name: chosen})

    def _compare(self, chosen: Tensor) -> Tensor:
        scores, self._scores, k = self._scores, None, chosen.shape[1]
        if scores is None:  # without the router's scores, any flip may be a tie
            ties = torch.zeros(len(chosen))
        else:
            best = nn.functional.pad(scores, (0, 1), value=-math.inf).topk(k + 1).values
            ties = (best[:, -2] - best[:, -1]).cpu()
        if self._theirs is None:
            self._tell(Routing(ties))
            return chosen
        theirs = self._theirs.to(chosen)
        rows = self._positions.to(chosen.device)
        ours = chosen[rows]
        same = ours[:, :, None] == theirs[:, None, :]
        only_ours, only_theirs = ~same.any(2), ~same.any(1)
        margins = torch.zeros(len(ours), device=ours.device)
        swappable = (only_ours.sum(1) == only_theirs.sum(1)) & (theirs >= 0).all(1) & (theirs.shape[1] == k)
        if scores is not None:
            swappable &= (theirs < scores.shape[1]).all(1)
            won = scores[rows].gather(1, ours).masked_fill(~only_ours, -math.inf).amax(1)
            lost = scores[rows].gather(1, theirs.clamp(0, scores.shape[1] - 1)).masked_fill(~only_theirs, math.inf)
            margins = (won - lost.amin(1)).clamp(min=0).nan_to_num(math.inf, math.inf)
        margins.masked_fill_(~swappable, math.inf)
        self._tell(Routing(ties, margins.cpu(), int(only_theirs.sum()), theirs.numel()))
        if scores is not None:
            # Experts that nearly tie have nearly the same weight, so the ids alone need to change.
            near = (margins <= self._replay)[:, None]
            ours[only_ours & near] = theirs[only_theirs & near]
            chosen[rows] = ours
        return chosen
