"""Formats logprobs as vLLM does, with each token's rank. OpenAI's routes and vLLM's own both use this."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Annotated, Any, TypeAlias

import pydantic

from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.json_arrays import finite
from rolltap.router.fronts.http.lazy_json import Joined, Later, in_slices
from rolltap.router.fronts.http.prompt_scores import PromptScores, Scores, Wanted, scoring_request
from rolltap.router.generation.generator import Generator
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Request
from rolltap.serving.options.validation import MAX_TOP_LOGPROBS
from rolltap.v1.generation_pb2 import Outputs

CandidateCount = Annotated[int, pydantic.Field(ge=0, le=MAX_TOP_LOGPROBS)]
Ranked: TypeAlias = tuple[int, float, int | None]  # a token's id, logprob and rank

ENTRY_COST = 8  # of one token or candidate, for `Later`


def id_name(token_id: int) -> str:
    """vLLM's way to name a token without its text."""
    return f"token_id:{token_id}"


def ranked_scores(
    generator: Generator, request: Request, prompts: Mapping[str, Array], k: int, *, samples: bool = True
) -> PromptScores:
    """Prepares to score all but the first token of each prompt. The prompts are keyed by their fields' names."""
    scoring = scoring_request(request, Outputs(top_logprobs=k))
    generator.check(scoring, len(prompts))
    scores, scoring = PromptScores(generator, request), generator.with_ranks(scoring)
    for field, token_ids in prompts.items():
        scores.add(Wanted(token_ids, field, 0, scoring.outputs, samples=samples), scoring)
    return scores


def ranked_rows(arrays: Mapping[str, Array], cut: slice, k: int) -> Iterator[list[Ranked]]:
    """Yields each position's own token, and then the others of its top `k`, without padding.

    The rank of a token outside the top `k` is None if the worker gave no ranks.
    """
    ranks = arrays["ranks"][cut].tolist() if "ranks" in arrays else repeat(None)
    top_ids = arrays["top_token_ids"][cut, :k].tolist() if k else repeat(())
    top_logprobs = finite(arrays["top_logprobs"][cut, :k]) if k else repeat(())
    own = zip(arrays["token_ids"][cut].tolist(), finite(arrays["logprobs"][cut]), ranks, strict=False)
    for (token_id, logprob, rank), ids, logprobs in zip(own, top_ids, top_logprobs, strict=False):
        others = zip(ids, logprobs, range(1, k + 1), strict=False)
        yield [
            (token_id, logprob, ids.index(token_id) + 1 if token_id in ids else rank),
            *(each for each in others if each[0] not in (token_id, -1)),
        ]


def prompt_logprobs(scores: Scores, k: int, vocabulary: Vocabulary | None) -> Joined:
    """An entry for each prompt token, which is null if it was not scored. A `vocabulary` adds the tokens' texts."""

    def entry(token_id: int, logprob: float, rank: int | None) -> dict[str, Any]:
        text = vocabulary.spelling(token_id) if vocabulary else None
        return {"logprob": logprob, "rank": rank or k + 1, "decoded_token": text}  # clients sort by the rank

    def rows(cut: slice) -> list[dict[str, Any]]:
        return [{str(each[0]): entry(*each) for each in row} for row in ranked_rows(scores.arrays, cut, k)]

    unscored = len(scores.wanted.token_ids) - scores.wanted.count
    nulls = Later(unscored, lambda: [None] * unscored)
    return Joined([nulls, *in_slices(scores.wanted.count, ENTRY_COST * (k + 1), rows)])
