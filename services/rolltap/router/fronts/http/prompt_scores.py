"""Prompt logprobs, for the routes that have them. A scoring call runs before the sampling, on the same weights."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np

from rolltap._wire.chunks import LENGTH, Chunk, join_arrays, split_arrays
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.ids import new_id
from rolltap._wire.output_arrays import empty_arrays, output_schema
from rolltap._wire.stamps import read_stamp
from rolltap._wire.tensors import Array, to_tensor
from rolltap.router.fronts.http.batches import failing_on_abort, gather
from rolltap.router.generation.generator import Batches, Generator
from rolltap.router.request import Prompt, Request
from rolltap.router.weight_pin import WeightPin
from rolltap.serving.options import validation
from rolltap.v1.generation_pb2 import Outputs, Sampling
from rolltap.v1.worker_pb2 import DescribeResponse

_MAX_TRIES = 3  # at scoring a prompt on one version of the weights


@dataclass(frozen=True)
class Wanted:
    """What to compute for one prompt. The logprobs are those of temperature 1, as in both engines."""

    token_ids: Array
    field: str  # the prompt's name, for errors
    start: int  # the tokens after this position are scored
    outputs: Outputs
    chosen_rows: Array | None = None  # [scored tokens, m]
    samples: bool = True  # if not, the prompt's rollouts have no tokens
    next_row: bool = False  # whether to add the distribution after the last token, if the context has room

    @property
    def count(self) -> int:
        return max(len(self.token_ids) - self.start - 1, 0)


@dataclass(frozen=True)
class Scores:
    wanted: Wanted
    arrays: dict[str, Array]  # a row for each scored token
    next_row: dict[str, Array]  # the same arrays, with one row or none
    stamp: str = ""
    cached_tokens: int = 0


def scoring_request(request: Request, outputs: Outputs) -> Request:
    """The request that scores the prompts of `request`. It keeps all that can change a forward pass.

    It has no labels, because it is no rollout and must not be recorded as one.
    """
    return replace(
        request,
        scoring=True,
        sampling=Sampling(),
        outputs=outputs,
        stream=False,
        labels={},
        idempotency_key="",
        experts_cut=0,
    )


def padded_rows(rows: Sequence[Sequence[int]], count: int, field: str) -> Array:
    """Returns lists of chosen ids as an array, padded with -1."""
    if len(rows) != count:
        raise invalid(field, f"it has {len(rows)} rows for {count} scored tokens")
    width = max([1, *map(len, rows)])
    validation.check_chosen_size(count + 1, width, field)
    padded = np.full((count, width), -1, np.int32)
    for row, ids in zip(padded, rows, strict=True):
        row[: len(ids)] = ids
    return padded


class PromptScores:
    """`add` each of a call's prompts in order, and read its rollouts through `beside`."""

    def __init__(self, generator: Generator, request: Request) -> None:
        self._generator = generator
        self._n = request.n
        self._request = replace(scoring_request(request, Outputs()), n=1)
        self._jobs: dict[int, Prompt] = {}  # by the prompt's place, if it has anything to score
        self._scores: list[Scores] = []  # by place
        self._of_rollout: dict[int, Scores] = {}

    def add(self, wanted: Wanted, scoring: Request, chosen_field: str = "") -> None:
        """`scoring` is a checked `scoring_request` with `wanted.outputs`."""
        generator, token_ids, count = self._generator, wanted.token_ids, wanted.count
        empty = empty_arrays(output_schema(wanted.outputs, DescribeResponse()))
        if wanted.chosen_rows is not None:
            empty["chosen_logprobs"] = np.empty((0, wanted.chosen_rows.shape[1]), np.float32)
        self._scores.append(Scores(wanted, empty, empty))
        if wanted.samples and not count:
            return
        validation.check_token_ids(token_ids, generator.model, wanted.field)
        cut = len(token_ids) - count
        prompt, scored = generator.prompt(scoring, token_ids[:cut], wanted.field), token_ids[cut:]
        if not count or (wanted.next_row and len(token_ids) < generator.model.context_length):
            scored = np.append(scored, np.int32(0))  # any token will do, since only its row's other values are read
        job = replace(generator.scored(prompt, scored, wanted.field), request=scoring)
        if wanted.chosen_rows is not None:
            rows = np.pad(wanted.chosen_rows, ((0, len(scored) - count), (0, 0)), constant_values=-1)
            job = generator.scored_at(scoring, job, to_tensor(rows), chosen_field)
        self._jobs[len(self._scores) - 1] = job

    def of(self, index: int) -> Scores:
        """The scores for a rollout whose first chunk has come."""
        return self._of_rollout[index]

    async def beside(self, batches: Batches | None) -> Batches:
        """Scores the prompts, and then yields all the call's chunks. `batches` has those of the prompts that sample."""
        await self._score(list(self._jobs), self._request)
        places = [place for place, scores in enumerate(self._scores) if scores.wanted.samples]
        for place, scores in enumerate(self._scores):
            if not scores.wanted.samples:
                yield [self._empty_rollout(place * self._n + sample, scores) for sample in range(self._n)]
        if batches is None:
            return
        async with aclosing(batches):
            async for batch in batches:
                for chunk in batch:
                    place = places[chunk.index // self._n]
                    chunk.index = place * self._n + chunk.index % self._n
                    if chunk.index not in self._of_rollout:
                        self._of_rollout[chunk.index] = await self._on_weights(place, chunk.weight_version)
                    if place in self._jobs:  # the rest was cached by this call's own scoring
                        chunk.cached_tokens = min(chunk.cached_tokens, self.of(chunk.index).cached_tokens)
                yield batch

    def _empty_rollout(self, index: int, scores: Scores) -> Chunk:
        self._of_rollout[index] = scores
        arrays = {name: array[:0] for name, array in scores.arrays.items()}
        arrays["prompt_token_ids"] = scores.wanted.token_ids
        return Chunk(index, arrays, LENGTH, scores.stamp, scores.cached_tokens, request_id=new_id())

    async def _on_weights(self, place: int, stamp: str) -> Scores:
        """Scores a prompt again if its rollout began on other weights."""
        if place in self._jobs and stamp not in ("", self._scores[place].stamp):
            try:
                await self._score([place], replace(self._request, weight_pin=WeightPin(read_stamp(stamp).name, stamp)))
            except RolltapError as failure:
                raise _weights_changed() if failure.reason == "OTHER_WEIGHTS" else failure from None
        return self._scores[place]

    async def _score(self, places: Sequence[int], request: Request) -> None:
        """Scores each prompt on one version of the weights. An abort fails the call, since scores must be whole."""
        for _ in range(_MAX_TRIES):
            if not places:
                return
            jobs, mixed = [self._jobs[place] for place in places], []
            rollouts = await gather(failing_on_abort(self._generator.generate(request, jobs)))
            for place, chunks in zip(places, rollouts, strict=True):
                if len(stamps := {chunk.weight_version for chunk in chunks if chunk.token_count}) > 1:
                    mixed.append(place)
                    continue
                wanted, arrays = self._scores[place].wanted, join_arrays(chunks)
                del arrays["prompt_token_ids"]
                own, next_row = split_arrays(arrays, wanted.count)
                self._scores[place] = Scores(wanted, own, next_row, stamps.pop(), chunks[-1].cached_tokens)
                chunks.clear()
            places = mixed
        if places:
            raise _weights_changed()


def _weights_changed() -> RolltapError:
    problem = "the weights changed while the prompt was scored; send the request again"
    return error("ROLLOUT_ABORTED", problem, retry_after=1)
