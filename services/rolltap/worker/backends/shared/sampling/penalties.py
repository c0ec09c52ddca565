"""Penalties, logit bias and bans, for all of a batch's rows at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rolltap._wire.tensors import Array
from rolltap.worker.backends.shared.devices import upload


@dataclass(frozen=True, slots=True)
class Penalties:
    repetition: float
    frequency: float
    presence: float
    prompt_ids: Array  # without repeats
    bias_ids: Array
    biases: Array


class _Edit(NamedTuple):
    row: int
    ids: Array  # without repeats
    values: Array


def penalize(logits: Tensor, rows: Sequence[tuple[Penalties | None, Sequence[int]]]) -> Tensor:
    """Changes float32 `logits` [R, vocabulary] in place. `rows` has each row's penalties and its output so far."""
    factors, penalties, biases = [], [], []
    for row, (options, output) in enumerate(rows):
        if options is None:
            continue
        ids, counts = np.unique(np.array(output, np.int64), return_counts=True)
        if options.repetition != 1:
            seen = np.union1d(options.prompt_ids, ids)
            factors.append(_Edit(row, seen, np.full(len(seen), options.repetition)))
        penalties.append(_Edit(row, ids, -(options.frequency * counts + options.presence)))
        biases.append(_Edit(row, options.bias_ids, options.biases))

    flat = logits.view(-1)
    if factors:
        places, factor = _flatten(factors, logits)
        flat[places] = torch.where(flat[places] > 0, flat[places] / factor, flat[places] * factor)
    for edits in filter(None, (penalties, biases)):
        places, amount = _flatten(edits, logits)
        flat[places] += amount
    return logits


def ban(logits: Tensor, rows: Sequence[tuple[int, Array]]) -> None:
    """Sets the logits of some ids in some rows to -inf, in place."""
    if rows:
        places, values = _flatten([_Edit(row, ids, np.full(len(ids), -np.inf)) for row, ids in rows], logits)
        logits.view(-1)[places] = values


def keep_only(logits: Tensor, rows: Sequence[tuple[int, Array]]) -> None:
    """Sets to -inf the logits whose bit is 0, in place. Each row comes with its bits, as `GrammarCursor` packs them."""
    if rows:
        places = upload(torch.tensor([row for row, _ in rows]), logits.device)
        packed = upload(torch.from_numpy(np.stack([bits for _, bits in rows])), logits.device)
        bits = (packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1
        logits[places] = logits[places].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -np.inf)


def _flatten(edits: Sequence[_Edit], logits: Tensor) -> tuple[Tensor, Tensor]:
    places = np.concatenate([edit.ids.astype(np.int64) + edit.row * logits.shape[1] for edit in edits])
    values = np.concatenate([edit.values for edit in edits]).astype(np.float32)
    return upload(torch.from_numpy(places), logits.device), upload(torch.from_numpy(values), logits.device)
