"""Draws tokens from logits, for a whole batch at once and with each row's own options.

A row's result depends on its logits, options and noise alone. Tokens are ranked by logit and then by id, so ties
fall the same way in any batch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rolltap._wire.tensors import Array
from rolltap.worker.backends.shared.devices import upload
from rolltap.worker.backends.shared.sampling.grammars import GrammarOptions
from rolltap.worker.backends.shared.sampling.noise import gumbel
from rolltap.worker.backends.shared.sampling.penalties import Penalties, ban, keep_only, penalize

# The most logits that are sampled from at once. It bounds the memory, however many rollouts share a prompt's row.
_PASS_ELEMENTS = 1 << 24
# The number of ids in one of `_choose`'s blocks. Changing it changes the tokens of every seeded rollout.
_BLOCK = 256
# Top-p first looks among this many candidates, and sorts a whole row only if they fall short.
_NUCLEUS_GUESS = 1024
# `_lowest_ranks` cuts the vocabulary into runs of this many ids, and searches only the best runs.
_RUN = 32
_ID_MASK = (1 << 32) - 1
_FLOAT32 = torch.finfo(torch.float32)


@dataclass(frozen=True, slots=True)
class SamplingOptions:
    """One request's options. Greedy decoding is temperature 1 with top_k 1."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    top_logprobs: int = 0
    mask: bool = False  # needs a top_k
    penalties: Penalties | None = None
    held_ids: Array | None = None  # banned at the positions before `held_until`
    held_until: int = 0
    chosen_ids: Array | None = None  # [m], or [T, m] with a row for each position from `first_position`
    first_position: int = 0
    ranks: bool = False
    entropy: bool = False
    grammar: GrammarOptions | None = None

    @property
    def reads_output(self) -> bool:
        """Whether a draw depends on the rollout's earlier tokens, apart from the logits."""
        return bool(self.penalties or self.grammar)

    @property
    def chosen_count(self) -> int:
        return 0 if self.chosen_ids is None else int(self.chosen_ids.shape[-1])


class Draw(NamedTuple):
    """One token to sample."""

    row: int  # of the logits
    options: SamplingOptions
    noise_stream: int
    position: int
    output: Sequence[int] = ()  # the rollout's tokens so far, for penalties
    given: int = -1  # the token to report, when scoring
    allowed: Array | None = None  # from the rollout's `GrammarCursor`


class Token(NamedTuple):
    id: int
    logprob: float
    top_ids: Array  # int32 [k]
    top_logprobs: Array  # float32 [k]
    mask_ids: Array  # int32, best first; empty without a mask
    mask_logprobs: Array  # float32, renormalised
    chosen_logprobs: Array  # float32 [m]
    rank: int  # 0 unless it was asked for
    entropy: float  # in nats; 0 unless it was asked for


class Drawn(NamedTuple):
    """Some draws' results, still on the device. A row has the token, its top k, and from `mask_start` on its mask.

    If any draw asks for chosen ids, ranks or entropy, the column before the mask has the rank as its id and the entropy
    as its value, and the chosen ids end just before that column.
    """

    ids: Tensor  # int32 [R, width]; the token is -1 if its row's maximum is NaN or infinite
    logprobs: Tensor  # float32 [R, width]
    mask_start: int


def sample(logits: Tensor, draws: Sequence[Draw]) -> Iterator[Token | None]:
    """Yields each draw's token from `logits` [rows, vocabulary], or None if its row's maximum is NaN or infinite."""
    for own, drawn in sample_on_device(logits, draws):
        for draw, ids, logprobs in zip(own, drawn.ids.cpu().numpy(), drawn.logprobs.cpu().numpy(), strict=True):
            yield read_token(draw.options, ids, logprobs, drawn.mask_start)


def sample_on_device(logits: Tensor, draws: Sequence[Draw]) -> Iterator[tuple[Sequence[Draw], Drawn]]:
    """Yields the draws in groups, with their results. Only top-p without a top-k makes it wait for the device."""
    size = max(_PASS_ELEMENTS // logits.shape[1], 1)
    for start in range(0, len(draws), size):
        yield (own := draws[start : start + size]), _sample(logits, own)


def read_token(options: SamplingOptions, ids: Array, logprobs: Array, mask_start: int) -> Token | None:
    """Reads one row of a `Drawn` that has been copied to the host."""
    if ids[0] < 0:
        return None
    survivors = np.count_nonzero(logprobs[mask_start:] > -math.inf) if options.mask else 0
    top, mask = slice(1, 1 + options.top_logprobs), slice(mask_start, mask_start + survivors)
    chosen = logprobs[mask_start - 1 - options.chosen_count : mask_start - 1]
    rank = int(ids[mask_start - 1]) if options.ranks else 0
    entropy = float(logprobs[mask_start - 1]) if options.entropy else 0.0
    token_id, logprob = int(ids[0]), float(logprobs[0])
    return Token(token_id, logprob, ids[top], logprobs[top], ids[mask], logprobs[mask], chosen, rank, entropy)


def _sample(logits: Tensor, draws: Sequence[Draw]) -> Drawn:
    vocabulary, device = logits.shape[1], logits.device
    options = [draw.options for draw in draws]
    top_ks = [o.top_k if 0 < o.top_k < vocabulary else vocabulary for o in options]
    integers = [(d.row, d.noise_stream, d.position, d.given, k) for d, k in zip(draws, top_ks, strict=True)]
    rows, streams, positions, given, top_k = upload(torch.tensor(integers), device).split(1, dim=1)  # each [R, 1]
    reals = [(o.temperature, o.top_p, o.min_p) for o in options]
    temperature, top_p, min_p = upload(torch.tensor(reals, dtype=torch.float64), device).split(1, dim=1)

    own = logits.index_select(0, rows[:, 0]).float()
    penalize(own, [(draw.options.penalties, draw.output) for draw in draws])
    held = [(row, d.options.held_ids) for row, d in enumerate(draws) if d.position < d.options.held_until]
    ban(own, [(row, ids) for row, ids in held if ids is not None])
    keep_only(own, [(row, draw.allowed) for row, draw in enumerate(draws) if draw.allowed is not None])
    gaps, valid = _gaps(own)
    scaled = gaps / -temperature.clamp(_FLOAT32.tiny, _FLOAT32.max).float()  # at most 0, and 0 for the best
    weights = scaled.exp()
    total = weights.sum(1, keepdim=True)
    entropy = None
    if any(o.entropy for o in options):  # entr(w) is -w log w, and 0 for a banned token
        entropy = torch.special.entr(weights).sum(1, keepdim=True) / total + total.log()

    reported = max(o.top_logprobs for o in options)
    masked = max(k if o.mask else 0 for k, o in zip(top_ks, options, strict=True))
    filtered = max(_candidates_needed(k, o.top_p, vocabulary) for k, o in zip(top_ks, options, strict=True))
    wanted = min(max(reported, filtered, masked), vocabulary)
    best = _lowest_ranks(gaps, wanted) if wanted else rows[:, :0]
    survivors = scaled
    if filtered or any(o.min_p for o in options):
        dropped = scaled < min_p.log().float()
        if filtered:
            ranks = _ranks(gaps)
            unbounded = any(k == vocabulary and o.top_p < 1 for k, o in zip(top_ks, options, strict=True))
            dropped |= ranks > _last_rank(ranks, best, weights, total, top_k, top_p, unbounded)
        weights.masked_fill_(dropped, 0)
        if masked:
            survivors = scaled.masked_fill(dropped, -math.inf)

    chosen = torch.where(given < 0, _choose(weights, streams, positions), given)
    top_ids, mask_ids = best[:, :reported] & _ID_MASK, best[:, :masked] & _ID_MASK
    # The token, its top k and its mask are joined in one row of ids and one of values, so two copies reach the host.
    logprobs = scaled.gather(1, torch.cat([chosen, top_ids], dim=1)) - total.log()
    mask_logprobs = survivors.gather(1, mask_ids).log_softmax(1)
    top_ids = top_ids.masked_fill(logprobs[:, 1:].isneginf(), -1)
    padding = (0, reported - top_ids.shape[1])
    ids = [chosen.masked_fill(~valid, -1), functional.pad(top_ids, padding, value=-1), mask_ids]
    values = [functional.pad(logprobs, padding, value=-math.inf), mask_logprobs]
    mask_start = 1 + reported
    if entropy is not None or any(o.ranks or o.chosen_ids is not None for o in options):
        asked = upload(torch.from_numpy(_chosen_ids(draws)), device)
        asked_logprobs = (scaled.gather(1, asked.clamp(min=0)) - total.log()).masked_fill(asked < 0, -math.inf)
        if any(o.ranks for o in options):
            asked[:, -1] = (gaps < gaps.gather(1, chosen)).sum(1) + 1
        if entropy is not None:
            asked_logprobs[:, -1:] = entropy
        ids.insert(-1, asked)
        values.insert(-1, asked_logprobs)
        mask_start += asked.shape[1]
    return Drawn(torch.cat(ids, dim=1).int(), torch.cat(values, dim=1), mask_start)


def _chosen_ids(draws: Sequence[Draw]) -> Array:
    """Returns each draw's chosen ids, padded on the left with -1, and one more column for the rank and entropy."""
    table = np.full((len(draws), max(draw.options.chosen_count for draw in draws) + 1), -1, np.int64)
    for row, draw in zip(table, draws, strict=True):
        if (ids := draw.options.chosen_ids) is not None:
            row[-1 - ids.shape[-1] : -1] = ids if ids.ndim == 1 else ids[draw.position - draw.options.first_position]
    return table


def _gaps(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Turns each logit into its distance below its row's maximum, in place. Also returns which maxima are finite."""
    peak = logits.amax(1, keepdim=True)  # NaN if any is
    return logits.sub_(peak).abs_().nan_to_num_(nan=0.0, posinf=math.inf), peak.isfinite()


def _ranks(gaps: Tensor, ids: Tensor | None = None) -> Tensor:
    """Returns an int64 sort key for each token: the bits of its gap, and then its id, which defaults to its column.

    That orders tokens by gap, because the bits of a non-negative float sort as the float does.
    """
    ids = torch.arange(gaps.shape[1], device=gaps.device) if ids is None else ids
    return torch.add(ids, gaps.view(torch.int32), alpha=_ID_MASK + 1)


def _lowest_ranks(gaps: Tensor, count: int) -> Tensor:
    """Returns each row's `count` lowest ranks, sorted, as [R, count].

    They all lie in the `count` runs with the lowest minimums, so a large vocabulary is searched only in those runs.
    """
    ids = None
    if 2 * count * _RUN <= gaps.shape[1]:
        runs = _in_blocks(gaps, _RUN, math.inf)
        chosen = _ranks(runs.amin(2)).topk(count, largest=False, sorted=False).indices
        ids = (chosen[:, :, None] * _RUN + torch.arange(_RUN, device=gaps.device)).flatten(1)
        gaps = runs.flatten(1).gather(1, ids)
    return _ranks(gaps, ids).topk(count, largest=False).values


def _in_blocks(values: Tensor, size: int, padding: float) -> Tensor:
    """Pads [R, vocabulary] and reshapes it to [R, blocks, size]."""
    if spare := -values.shape[1] % size:
        values = functional.pad(values, (0, spare), value=padding)
    return torch.unflatten(values, 1, (-1, size))


def _candidates_needed(top_k: int, top_p: float, vocabulary: int) -> int:
    if top_k < vocabulary:
        return top_k
    return _NUCLEUS_GUESS if top_p < 1 else 0


def _last_rank(
    ranks: Tensor, best: Tensor, weights: Tensor, total: Tensor, top_k: Tensor, top_p: Tensor, unbounded: bool
) -> Tensor:
    """The rank [R, 1] of the last token that top-k and then top-p keep. `best` is each row's lowest ranks, sorted.

    `unbounded` says that some row may keep more than `best` holds.
    """
    vocabulary, width = ranks.shape[1], best.shape[1]
    mass = weights.gather(1, best & _ID_MASK).double().cumsum(1)
    after_top_k = torch.where(top_k < vocabulary, mass.gather(1, top_k.clamp(max=width) - 1), total)
    nucleus = (mass < top_p * after_top_k).sum(1, keepdim=True) + 1
    kept = torch.where(top_p < 1, torch.minimum(top_k, nucleus), top_k)
    last = best.gather(1, kept.clamp(max=width) - 1).masked_fill(kept == vocabulary, torch.iinfo(torch.int64).max)
    if unbounded and len(short := ((kept > width) & (top_p < 1))[:, 0].nonzero()[:, 0]):
        whole = ranks[short]
        last[short] = _last_rank(
            whole, whole.sort().values, weights[short], total[short], top_k[short], top_p[short], False
        )
    return last


def _choose(weights: Tensor, streams: Tensor, positions: Tensor) -> Tensor:
    """Samples ids [R, 1] in proportion to `weights`, by Gumbel-max: first a block of ids, then one within it.

    Unlike an inverse CDF, this changes its answer under rounding noise only when two candidates nearly tie. Two
    levels need a few hundred random numbers a row, where one level would need one for each id.
    """
    blocks = _in_blocks(weights, _BLOCK, 0)
    noise = gumbel(streams, positions, _BLOCK + blocks.shape[1])
    block = (blocks.sum(2).log() + noise[:, _BLOCK:]).argmax(1, keepdim=True)
    members = blocks.take_along_dim(block[:, :, None], dim=1)[:, 0]
    ids: Tensor = block * _BLOCK + (members.log() + noise[:, :_BLOCK]).argmax(1, keepdim=True)
    return ids
