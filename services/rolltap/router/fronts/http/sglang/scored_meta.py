"""The keys of `meta_info` that only /generate has: the logprobs of input tokens, and those of chosen token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rolltap._wire.chunks import Chunk
from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.lazy_json import Joined, Later, in_slices
from rolltap.router.fronts.http.meta_info import flat_top, triples
from rolltap.router.fronts.http.prompt_scores import Scores
from rolltap.router.fronts.http.sglang.body import GenerateBody, PromptOptions
from rolltap.router.model.vocabulary import Vocabulary


@dataclass(frozen=True)
class ScoredMeta:
    body: GenerateBody
    options: PromptOptions
    vocabulary: Vocabulary

    def keys(self, chunks: Sequence[Chunk], scores: Scores | None) -> Json:
        options = self.options
        meta: Json = {"input_token_logprobs": []}
        if options.top_logprobs and not self.body.return_flat_raw_top_logprobs:
            meta["input_top_logprobs"] = []
        if not (scores or options.chosen_ids):
            return meta
        chosen = np.array(options.chosen_ids, np.int32)
        if scores and scores.wanted.chosen_rows is not None:
            meta["input_token_ids_logprobs"] = meta["output_token_ids_logprobs"] = []
        if options.chosen_ids:
            found = [chunk.arrays["chosen_logprobs"] for chunk in chunks if "chosen_logprobs" in chunk.arrays]
            meta["input_token_ids_logprobs"] = []
            meta["output_token_ids_logprobs"] = Joined([rows for each in found for rows in self._rows(each, chosen)])
        if scores and scores.wanted.start < len(scores.wanted.token_ids):
            meta |= self._input(scores, chosen)
        if scores and not options.samples:
            meta |= self._next_token(scores.next_row, chosen)
        return meta

    def _input(self, scores: Scores, chosen: Array) -> Json:
        """Each list starts with the token at `logprob_start_len`, which has no logprobs."""
        wanted, arrays, null = scores.wanted, scores.arrays, Later(1, lambda: [None])
        [(_, *first)] = self._triples(np.zeros(1), wanted.token_ids[wanted.start :][:1])
        own = in_slices(wanted.count, 3, lambda cut: self._triples(arrays["logprobs"][cut], arrays["token_ids"][cut]))
        meta: Json = {"input_token_logprobs": Joined([Later(3, lambda: [(None, *first)]), *own])}
        if self.body.return_flat_raw_top_logprobs:
            in_base64 = bool(self.body.return_flat_raw_top_logprobs_b64)
            meta |= flat_top("input", arrays["top_logprobs"], arrays["top_token_ids"], in_base64, null_prefix=1)
        elif self.options.top_logprobs:
            meta["input_top_logprobs"] = Joined([null, *self._rows(arrays["top_logprobs"], arrays["top_token_ids"])])
        if "chosen_logprobs" in arrays:
            ids = chosen if wanted.chosen_rows is None else wanted.chosen_rows
            meta["input_token_ids_logprobs"] = Joined([null, *self._rows(arrays["chosen_logprobs"], ids)])
        return meta

    def _next_token(self, row: Mapping[str, Array], chosen: Array) -> Json:
        """With no new tokens, SGLang still gives the candidates and chosen ids of the position after the input."""
        meta: Json = {}
        if self.body.return_flat_raw_output_top_logprobs:
            in_base64 = bool(self.body.return_flat_raw_top_logprobs_b64)
            meta |= flat_top("output", row["top_logprobs"], row["top_token_ids"], in_base64)
        elif self.options.top_logprobs:
            meta["output_top_logprobs"] = Joined(self._rows(row["top_logprobs"], row["top_token_ids"]))
        if len(chosen):
            meta["output_token_ids_logprobs"] = Joined(self._rows(row["chosen_logprobs"], chosen))
        return meta

    def _rows(self, logprobs: Array, token_ids: Array) -> list[Later]:
        """A list of entries for each row of `logprobs`, without padding. A row that has none is null."""
        token_ids = np.broadcast_to(token_ids, logprobs.shape)

        def rows(cut: slice) -> list[Any]:
            pairs = zip(logprobs[cut], token_ids[cut], strict=True)
            return [self._triples(values[ids >= 0], ids[ids >= 0]) or None for values, ids in pairs]

        return in_slices(len(logprobs), 16 + 3 * logprobs.shape[1], rows)

    def _triples(self, logprobs: Array, token_ids: Array) -> list[tuple[float, int, str | None]]:
        return triples(self.vocabulary if self.body.return_text_in_logprobs else None, logprobs, token_ids)
