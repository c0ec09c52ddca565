"""Formats rollouts as the replies of vLLM's /inference/v1/generate, whole or streamed."""

import io
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import numpy as np

from rolltap._wire.chunks import ABORT, LENGTH, STOP, Chunk, join_arrays, weight_spans
from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.batches import cost_of, prompt_token_ids
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.json_arrays import finite
from rolltap.router.fronts.http.lazy_json import Base64, Joined, Later, array_of, in_slices
from rolltap.router.fronts.http.prompt_scores import Scores
from rolltap.router.fronts.http.ranked_logprobs import ENTRY_COST, Ranked, id_name, prompt_logprobs, ranked_rows
from rolltap.router.fronts.http.sampling_params import stop_string
from rolltap.router.fronts.http.usage import Usage
from rolltap.router.fronts.http.vllm.body import GenerateBody, SamplingParams
from rolltap.router.fronts.http.vllm.masks import after_filters, mask_rows
from rolltap.router.generation.generator import Batches
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Request
from rolltap.serving.process.call_memory import kept, release

_FINISH_REASONS = {STOP: "stop", LENGTH: "length", ABORT: "abort"}
_READ_AT_THE_END = ("token_ids", "routed_experts")


@dataclass(frozen=True)
class ReplyWriter:
    body: GenerateBody
    params: SamplingParams
    request: Request
    vocabulary: Vocabulary

    def reply(self, rollouts: Sequence[Sequence[Chunk]], model: str, scores: Scores | None) -> Json:
        params, choices = self.params, (Later(cost_of(each), partial(self._choice, each, each)) for each in rollouts)
        reply = self._envelope(array_of(choices), Usage(params.n, rollouts)) | {
            "model": model,
            "created": int(time.time()),
            "prompt_token_ids": prompt_token_ids(rollouts[0]) if self.body.return_token_ids else None,
            "prompt_logprobs": None,
            "prompt_token_id_logprobs": None,
        }
        if scores and params.prompt_logprobs is not None:
            vocabulary = self.vocabulary if params.detokenize else None
            reply["prompt_logprobs"] = prompt_logprobs(scores, params.prompt_logprobs, vocabulary)
        if scores and params.prompt_logprob_token_ids is not None:
            reply["prompt_token_id_logprobs"] = _npy(scores.arrays["chosen_logprobs"])
        return reply

    async def events(self, batches: Batches) -> AsyncGenerator[Sequence[Json | Later], None]:
        """Yields an event for each piece of a rollout. The last piece has the spans and expert rows of the whole."""
        usage, wants_prompt = Usage(self.params.n), self.body.return_token_ids
        running: dict[int, list[Chunk]] = defaultdict(list)
        async with aclosing(batches):
            async for batch in batches:
                events, ended = list[Later](), list[Chunk]()
                for chunk in batch:
                    usage.add(chunk)
                    arrays = {name: chunk.arrays[name] for name in _READ_AT_THE_END if name in chunk.arrays}
                    running[chunk.index].append(
                        kept(Chunk(0, arrays, weight_version=chunk.weight_version, sharers=chunk.sharers))
                    )
                    whole = running.pop(chunk.index) if chunk.finish_reason else []
                    if chunk.token_count or whole or wants_prompt:
                        events.append(Later(cost_of([chunk, *whole]), partial(self._event, chunk, whole, wants_prompt)))
                    ended += whole
                    wants_prompt = False
                yield events
                release(ended)
        if self.body.stream_options.include_usage:
            yield [self._envelope([], usage)]

    def _event(self, chunk: Chunk, whole: Sequence[Chunk], with_prompt: bool) -> Json:
        event = self._envelope([self._choice([chunk], whole)], None)
        return event | {"prompt_token_ids": prompt_token_ids([chunk])} if with_prompt else event

    def _envelope(self, choices: object, usage: Usage | None) -> Json:
        counts = usage and usage.counts()
        return {"request_id": self.request.alias, "output_mode": "tokens", "usage": counts, "choices": choices}

    def _choice(self, new: Sequence[Chunk], whole: Sequence[Chunk]) -> Json:
        """`new` has the tokens to send. `whole` has all the rollout's chunks once it has ended, or else none."""
        last, arrays = new[-1], after_filters(join_arrays(new))
        experts = [chunk.arrays["routed_experts"] for chunk in whole if "routed_experts" in chunk.arrays]
        return {
            "index": last.index,
            "token_ids": [token for chunk in new for token in chunk.token_ids],
            "logprobs": None if self.params.logprobs is None else {"content": self._content(arrays)},
            "finish_reason": _FINISH_REASONS.get(last.finish_reason),
            "stop_reason": self._stop_reason(whole) if last.finish_reason == STOP else None,
            "routed_experts": _npy(np.concatenate(experts)) if experts else None,
            "sampling_mask": mask_rows(arrays) if self.params.return_sampling_mask else None,
            "weight_versions": [span._asdict() for span in weight_spans(whole)] if whole else None,
        }

    def _stop_reason(self, whole: Sequence[Chunk]) -> str | int | None:
        """The caller's stop string or stop token. The end-of-text token has no reason."""
        token_ids = [token for chunk in whole for token in chunk.token_ids]
        if token_ids[-1] in self.request.sampling.stop_token_ids and token_ids[-1] not in self.vocabulary.eos_token_ids:
            return token_ids[-1]
        return stop_string(self.vocabulary, self.request, token_ids)

    def _content(self, arrays: Mapping[str, Array]) -> Joined:
        k, chosen = self.request.outputs.top_logprobs, self.params.logprob_token_ids

        def entries(cut: slice) -> list[Json]:
            rows = list(ranked_rows(arrays, cut, k))
            for row, logprobs in zip(rows, finite(arrays["chosen_logprobs"][cut]) if chosen else (), strict=False):
                asked = dict(zip(chosen, logprobs, strict=True))
                row += [(token_id, logprob, None) for token_id, logprob in asked.items() if token_id != row[0][0]]
            return [_entry(row[0]) | {"top_logprobs": list(map(_entry, row))} for row in rows]

        return Joined(in_slices(len(arrays.get("token_ids", ())), ENTRY_COST * (k + len(chosen) + 2), entries))


def _entry(token: Ranked) -> Json:
    """Clients read `token_id` from vLLM 0.32 on, and `token` from earlier releases."""
    token_id, logprob, rank = token
    return {"token_id": token_id, "token": id_name(token_id), "logprob": logprob, "rank": rank}


def _npy(array: Array) -> Base64:
    np.save(file := io.BytesIO(), array)
    return Base64(np.frombuffer(file.getbuffer(), np.uint8))
