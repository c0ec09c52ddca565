"""Formats rollouts as the replies of SGLang's /generate, whole or streamed."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import orjson

from rolltap._wire.chunks import STOP, Chunk, merge
from rolltap._wire.output_arrays import PASS_ARRAYS
from rolltap.router.fronts.http.batches import cost_of, prompt_token_ids
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.lazy_json import Later, array_of
from rolltap.router.fronts.http.meta_info import meta_info
from rolltap.router.fronts.http.sampling_params import stop_string
from rolltap.router.fronts.http.sglang.body import GenerateBody
from rolltap.router.fronts.http.sglang.call import Call
from rolltap.router.fronts.http.sglang.kept_tokens import split_mask
from rolltap.router.fronts.http.sglang.scored_meta import ScoredMeta
from rolltap.router.generation.generator import Batches
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.serving.process.call_memory import kept, release

_NO_TOKENS = np.empty(0, np.int32)


@dataclass(frozen=True)
class ReplyWriter:
    body: GenerateBody
    call: Call
    vocabulary: Vocabulary

    async def events(self, batches: Batches, several: bool) -> AsyncGenerator[Sequence[Later], None]:
        """Yields the stream's events. As in SGLang, each event repeats everything that its rollout has produced."""
        running: dict[int, list[Chunk]] = defaultdict(list)
        # Expert and indexer rows are large, so they wait apart, and only a rollout's last event has them.
        passes: dict[int, list[Chunk]] = defaultdict(list)
        async with aclosing(batches):
            async for batch in batches:
                for chunk in batch:
                    rest, rows = _without_passes(chunk)
                    running[chunk.index].append(kept(rest))
                    passes[chunk.index] += [kept(rows)] if rows.arrays else []
                events, ended = list[Later](), list[Chunk]()
                for index in dict.fromkeys(chunk.index for chunk in batch):
                    release(running[index])
                    chunks = running[index] = [kept(chunk, copy=False) for chunk in merge(running[index])]
                    if chunks[-1].finish_reason:
                        ended += running.pop(index) + (later := passes.pop(index))
                        chunks = [*chunks, *(replace(chunks[-1], arrays=rows.arrays, text="") for rows in later)]
                    events.append(
                        Later(cost_of(chunks), partial(self._event, tuple(chunks), index if several else None))
                    )
                yield events
                release(ended)

    def whole(self, rollouts: Sequence[Sequence[Chunk]], several: bool) -> Later:
        replies = [Later(cost_of(chunks), partial(self.reply, chunks)) for chunks in rollouts]
        return array_of(replies) if several else replies[0]

    def _event(self, chunks: Sequence[Chunk], index: int | None) -> Json:
        return self.reply(chunks) | ({} if index is None else {"index": index})

    def reply(self, chunks: Sequence[Chunk]) -> Json:
        options, request = self.call.options_of(chunks[0].index)
        meta: Json = {}
        if options.kept_tokens:
            chunks, meta = split_mask(chunks)
        meta |= meta_info(
            chunks,
            self.body,
            self.vocabulary,
            base64_default=False,
            top_logprobs=request.outputs.top_logprobs,
            logprobs=options.logprobs,
            texts=self.body.return_text_in_logprobs,
        )
        if options.logprobs:
            scores = self.call.scores.of(chunks[0].index) if self.call.scores else None
            meta |= ScoredMeta(self.body, options, self.vocabulary).keys(chunks, scores)
        meta["id"] = self.body.rid or meta["id"]
        text = "".join(chunk.text for chunk in chunks)
        token_ids = np.concatenate([chunk.arrays.get("token_ids", _NO_TOKENS) for chunk in chunks])
        if chunks[-1].finish_reason == STOP and (tokens := token_ids.tolist()):
            meta["finish_reason"]["matched"] = stop_string(self.vocabulary, request, tokens) or tokens[-1]
        output_ids = orjson.Fragment(orjson.dumps(token_ids, option=orjson.OPT_SERIALIZE_NUMPY))
        reply: Json = {"text": text, "output_ids": output_ids, "meta_info": meta}
        if self.body.return_prompt_token_ids:
            reply["prompt_token_ids"] = prompt_token_ids(chunks)
        return reply


def _without_passes(chunk: Chunk) -> tuple[Chunk, Chunk]:
    """Returns the chunk without its expert and indexer rows, and a chunk of only those rows."""
    arrays = dict(chunk.arrays)
    rows = {name: arrays.pop(name) for name in PASS_ARRAYS & arrays.keys()}
    return replace(chunk, arrays=arrays, sharers=1), Chunk(chunk.index, rows, sharers=chunk.sharers)
