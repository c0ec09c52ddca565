"""Follows one call of generate(): which tokens it samples, and when each row ends.

generate() builds its logits processors once it has settled its options, mask and cache, and asks its stopping criteria
after each token. Watching those two gives its own decisions, so none of them is worked out a second time here.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, MaxLengthCriteria, MaxTimeCriteria, StoppingCriteriaList

from rolltap._wire.errors import unsupported
from rolltap.tap._batch import Batch, Prompts
from rolltap.v1.generation_pb2 import (
    FINISH_REASON_ABORT,
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FinishReason,
    Sampling,
)

_FILTERS = tuple(
    getattr(transformers, f"{name}LogitsWarper")
    for name in ("TopH", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")
)
_REASONS = (FINISH_REASON_STOP, FINISH_REASON_LENGTH, FINISH_REASON_ABORT)  # where several apply, the first counts

_REFUSED_ARGUMENTS = {
    "assistant_model": "assisted decoding runs tokens that it then takes back",
    "custom_generate": "the tap cannot follow another decoding loop",
    "inputs_embeds": "a request is stored with its token ids, so pass input_ids",
}
# The options of generate() that a tap refuses, each with the values besides None that turn it off, and the reason.
_REFUSED_OPTIONS: Mapping[str, tuple[tuple[object, ...], str]] = {
    "num_beams": ((1,), "beam search moves sequences between rows"),
    "prompt_lookup_num_tokens": ((), "prompt lookup runs tokens that it then takes back"),
    "assistant_early_exit": ((), _REFUSED_ARGUMENTS["assistant_model"]),
    "use_mtp": ((False,), _REFUSED_ARGUMENTS["assistant_model"]),
    "guidance_scale": ((1,), "guidance runs the model on a second prompt"),
}


class Generation:
    """`arguments` are generate()'s, by name. `begin` makes the batch. `entropy` asks for that readout."""

    def __init__(self, arguments: Mapping[str, Any], begin: Callable[[Prompts], Batch], entropy: bool) -> None:
        for name, problem in _REFUSED_ARGUMENTS.items():
            if arguments.get(name) is not None:
                raise unsupported(name, problem)
        if arguments.get("cache_implementation") == "paged":
            raise unsupported("cache_implementation", "continuous batching packs several sequences in one row")
        self._mask: Tensor | None = arguments.get("attention_mask")  # generate() drops one that is all ones
        self._begin = begin
        self._entropy = entropy
        self._batch: Batch | None = None
        self._decoding = False
        self._logprobs: Tensor | None = None  # [rows, vocabulary], of the step under way

    @property
    def takes_logits(self) -> bool:
        return self._batch is not None and self._batch.takes_logits

    def logits_processors(self, build: Callable[..., LogitsProcessorList], **settled: Any) -> LogitsProcessorList:
        config, inputs = settled["generation_config"], settled["model_kwargs"]
        _refuse_modes(config)
        config.disable_compile = True  # on generate()'s own copy; hooks that come and go cannot be compiled
        processors = build(**settled)

        prompt_ids = settled["encoder_input_ids"].repeat_interleave(config.num_return_sequences, 0)
        width = max(prompt_ids.shape[1], 0 if self._mask is None else self._mask.shape[1])
        place = _before_filters(processors)
        if place is None and self._entropy:
            raise unsupported("outputs.readouts", "a logits processor runs after a filter, so entropy is not defined")
        self._batch = self._begin(Prompts.of(prompt_ids, width, inputs))
        if place is not None:
            processors = LogitsProcessorList([*processors[:place], self._keep_logprobs, *processors[place:]])
        for row, request in self._batch.running.items():
            request.record.sample_index = row % config.num_return_sequences
            first = self._batch.running[row - request.record.sample_index]
            request.record.group_id = request.record.group_id or first.record.request_id
            request.record.sampling.CopyFrom(_sampling(config))
            request.logprobs = None if place is None else []
        return processors

    def stopping_criteria(self, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
        return _Watched(criteria, self._sampled)

    def run(self, forward: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        batch, input_ids = self._batch, inputs["input_ids"]
        if batch is None:
            raise unsupported("generate", "this model has a decoding loop of its own, which the tap cannot follow")
        if not batch.running:  # this rank's rows have ended, but it keeps running while other ranks do
            return forward(**inputs)
        # A prefill may come in chunks. A decoding pass ends with the newest token, and without a cache it also has all
        # the earlier tokens.
        past = batch.token_ids.shape[1] - input_ids.shape[1] if self._decoding else batch.seen
        if past < 0 or not torch.equal(input_ids.cpu(), batch.token_ids[:, past : past + input_ids.shape[1]]):
            raise unsupported("generate", "the model was run on other tokens than the batch's next ones")
        return batch.run(forward, inputs, past, samples=past + input_ids.shape[1] == batch.token_ids.shape[1])

    def end(self) -> None:
        """Ends the call. Rows that are still running were cut short by an exception."""
        if self._batch:
            self._batch.finish_all(FINISH_REASON_ABORT)

    def _keep_logprobs(self, _input_ids: Tensor, scores: Tensor) -> Tensor:
        self._logprobs = scores.log_softmax(-1)
        return scores

    def _sampled(self, token_ids: Tensor, ended: Mapping[FinishReason, Tensor]) -> None:
        assert self._batch
        self._decoding = True
        logprobs, entropies = self._logprobs, None
        if logprobs is not None and self._entropy:
            entropies = torch.special.entr(logprobs.exp()).sum(1).cpu().numpy()
        if logprobs is not None:  # a finished row gets the pad token, which may lie outside the vocabulary
            logprobs = logprobs.gather(1, token_ids[:, None].clamp(0, logprobs.shape[1] - 1))[:, 0]
        self._batch.append(token_ids, None if logprobs is None else logprobs.tolist(), entropies)
        for reason, rows in zip(ended, torch.stack(list(ended.values())).tolist(), strict=True):
            for row in [row for row in self._batch.running if rows[row]]:
                self._batch.finish(row, reason)


class _Watched(StoppingCriteriaList):
    """Stopping criteria that also report the new tokens, and which rows end for what reason.

    Each criterion is still asked exactly once.
    """

    def __init__(
        self, criteria: StoppingCriteriaList, report: Callable[[Tensor, Mapping[FinishReason, Tensor]], None]
    ) -> None:
        super().__init__(criteria)
        self._report = report

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        ended = dict.fromkeys(_REASONS, input_ids.new_zeros(len(input_ids), dtype=torch.bool))
        for criterion in self:
            reason = _reason(criterion)
            ended[reason] = ended[reason] | criterion(input_ids, scores, **kwargs)
        self._report(input_ids[:, -1], ended)
        return torch.stack(list(ended.values())).any(0)


def _reason(criterion: object) -> FinishReason:
    if isinstance(criterion, MaxLengthCriteria):
        return FINISH_REASON_LENGTH
    return FINISH_REASON_ABORT if isinstance(criterion, MaxTimeCriteria) else FINISH_REASON_STOP


def _refuse_modes(config: GenerationConfig) -> None:
    for name, (off, problem) in _REFUSED_OPTIONS.items():
        if getattr(config, name, None) not in (None, *off):
            raise unsupported(name, problem)
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise unsupported("generation_config", f"the tap follows greedy search and sampling, not {mode}")


def _before_filters(processors: LogitsProcessorList) -> int | None:
    """Returns the index in `processors` that is after all penalties, bias and temperature, and before all filters.

    Returns None if their order has no such place.
    """
    place = next((index for index, each in enumerate(processors) if isinstance(each, _FILTERS)), len(processors))
    only_filters = all(isinstance(each, (*_FILTERS, transformers.LogitNormalization)) for each in processors[place:])
    return place if only_filters else None


def _sampling(config: Any) -> Sampling:
    """Returns the sampling options in force.

    They are all recorded, since transformers' defaults differ from rolltap's.
    """
    stop = config.stop_strings
    sampling = Sampling(
        max_tokens=config.max_new_tokens,
        temperature=config.temperature if config.do_sample else 0,
        repetition_penalty=None if config.repetition_penalty == 1 else config.repetition_penalty,
        stop=[stop] if isinstance(stop, str) else stop,
    )
    if config.do_sample:
        top_p = None if config.top_p == 1 else config.top_p
        sampling.MergeFrom(Sampling(top_k=config.top_k or None, top_p=top_p, min_p=config.min_p))
    return sampling
