"""Generator, which every front calls. It checks a whole request, and only then starts any work."""

import copy
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from rolltap._wire import edits, readouts
from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import context_full, invalid, unsupported
from rolltap._wire.labels import check_labels
from rolltap._wire.tensors import Array
from rolltap.router.config import RouterConfig
from rolltap.router.engines.options.fixed_fields import check_engine_options
from rolltap.router.fleet.placement import Placement
from rolltap.router.generation.aborts import Aborts
from rolltap.router.generation.call_monitor import CallMonitor
from rolltap.router.generation.constraints import check_constraint, compiled, with_own_constraint
from rolltap.router.generation.dispatch import Dispatch
from rolltap.router.generation.metrics import RolloutMetrics
from rolltap.router.generation.origins import call_origin
from rolltap.router.generation.recorder import Recorder
from rolltap.router.json_fields import read_json_map
from rolltap.router.model.long_texts import on_thread
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Prompt, Request
from rolltap.serving.options import validation
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.v1.generation_pb2 import Outputs
from rolltap.v1.tensor_pb2 import Tensor

_GROUP_CHARACTERS = 1 << 20

Batches: TypeAlias = AsyncGenerator[list[Chunk], None]


class Generator:
    def __init__(
        self,
        config: RouterConfig,
        placement: Placement,
        aborts: Aborts,
        vocabulary: Vocabulary,
        recorder: Recorder | None,
        metrics: RolloutMetrics,
        budget: MemoryBudget,
    ) -> None:
        self.model = placement.model
        self.aborts = aborts
        self.vocabulary = vocabulary
        self._config = config
        self._placement = placement
        self.recorder = recorder
        self._metrics = metrics
        self._budget = budget
        self._adapter = self._unknown_name = ""

    def for_name(self, *, adapter: str = "", unknown_name: str = "") -> "Generator":
        """Returns a generator that sets these fields of every request, so that no front can forget them."""
        named = copy.copy(self)
        named._adapter, named._unknown_name = adapter, unknown_name
        return named

    def check(self, request: Request, prompt_count: int = 1) -> None:
        """Checks everything but the prompts, which cost more to check, and refuses the call if the fleet is full."""
        prompts = "items" if request.scoring else "prompts"
        if not prompt_count:
            raise invalid(prompts, "give at least one")
        if request.n < 1:
            raise invalid("n", f"must be at least 1, not {request.n}")
        if prompt_count * request.n > (limit := self._config.max_rollouts):
            field = prompts if prompt_count > limit else "n"
            raise invalid(field, f"{prompt_count} x {request.n} rollouts are more than {limit} (--max-rollouts)")
        self.check_defaults(request)
        validation.check_outputs(request.outputs, request.sampling, scoring=request.scoring)
        self._placement.admit(self._resolved(request))

    def check_defaults(self, request: Request) -> None:
        """Checks each option alone, so that a session's defaults can be checked before the session has a turn."""
        validation.check_sampling(request.sampling, self.model)
        validation.check_top_logprobs(request.outputs)
        validation.check_chosen(request.outputs, self.model)
        validation.check_salt(request.cache_salt)
        check_engine_options(read_json_map(request.engine_options, "engine_options"))
        if constraint := with_own_constraint(request).constraint:
            check_constraint(request, constraint.field)
        if request.outputs.readouts:
            readouts.check(request.outputs.readouts, request.arrays)
        if request.labels:
            check_labels(request.labels)
            if self.recorder is None:
                problem = "labelled rollouts are recorded, and the router has nowhere to record them"
                raise unsupported("labels", f"{problem}; start it with --telemetry")
        if request.capture is not None:
            validation.check_capture(request.capture, self.model)
            if self.recorder is None:
                raise unsupported("capture", "the router has nowhere to record requests; start it with --telemetry")
        self._placement.first_able(self._resolved(request))

    async def tokenize(
        self, inputs: Mapping[str, str | Array], *, start_token: bool = True, continues: bool = False
    ) -> dict[str, Array]:
        """Tokenizes the inputs that are text. Inputs and results are keyed by field name, which errors use.

        The keyword options are those of `Vocabulary.encode`.
        """
        texts = {field: text for field, text in inputs.items() if isinstance(text, str)}
        for field, text in texts.items():
            if not text:  # some tokenizers would turn it into a lone start token
                raise invalid(field, "the text is empty")
            self.vocabulary.check_size(len(text), self.model.context_length, field)

        def encode(group: Mapping[str, str]) -> list[Array]:
            for field, text in group.items():
                self.vocabulary.check_fits(text, self.model.context_length, field)
            return self.vocabulary.encode([*group.values()], start_token=start_token, continues=continues)

        encoded: dict[str, Array] = {}
        for group in _groups(texts):
            arrays = await on_thread(max(map(len, group.values())), partial(encode, group))
            for field, token_ids in zip(group, arrays, strict=True):
                if len(token_ids) > (context := self.model.context_length):
                    raise context_full(field, f"{len(token_ids)} tokens cannot fit", context, len(token_ids))
                encoded[field] = token_ids
        return {field: encoded[field] if isinstance(given, str) else given for field, given in inputs.items()}

    def prompt(self, request: Request, token_ids: Array, field: str) -> Prompt:
        validation.check_prompt(token_ids, self.model, field)
        validation.check_replay_start(request.experts_cut or request.outputs.routed_experts_start, token_ids)
        return Prompt(token_ids)

    def scored(self, prompt: Prompt, token_ids: Array, field: str) -> Prompt:
        validation.check_scored(prompt.token_ids, token_ids, self.model, field)
        return replace(prompt, scored=token_ids)

    def scored_at(self, request: Request, prompt: Prompt, chosen: Tensor, field: str) -> Prompt:
        """Gives a scored prompt its own chosen token ids, which may have a row for each scored token."""
        outputs = Outputs()
        outputs.CopyFrom(request.outputs)
        outputs.chosen_token_ids.CopyFrom(chosen)
        validation.check_chosen(outputs, self.model, prompt.scored, field)
        self._placement.first_able(self._resolved(own := replace(request, outputs=outputs)))
        return replace(prompt, request=own)

    def with_ranks(self, request: Request) -> Request:
        """Asks for ranks too, unless that would rule out a worker that can take the request."""
        outputs = Outputs(ranks=True)
        outputs.MergeFrom(request.outputs)
        ranked = replace(request, outputs=outputs)
        able = self._placement.able(self._resolved(request))
        return request if any(worker.refusal(ranked) for worker in able) else ranked

    def generate(self, request: Request, prompts: Sequence[Prompt]) -> Batches:
        """Runs a checked request. Closing the returned stream cancels its rollouts."""
        request = self._resolved(request)
        if self.recorder and self.recorder.wants(request) and request.origin is None:
            request = replace(request, origin=call_origin(request, prompts, self._config.model_name))
        prompts = [
            replace(each, request=self._with_stops(with_own_constraint(request.with_options_of(each.request))))
            if each.request
            else each
            for each in prompts
        ]
        if request.edits:
            prompts = [replace(each, edits_digest=edits.digest(request.edits, len(each.token_ids))) for each in prompts]
        request = self._with_stops(request)
        if (
            request.constraint
            or request.new_phases
            or any(each.request and each.request.constraint for each in prompts)
        ):
            return self._run_constrained(request, prompts)
        return self._run(request, prompts)

    async def _run_constrained(self, request: Request, prompts: Sequence[Prompt]) -> Batches:
        """Compiles every grammar before any rollout starts. That may take a second, so it is not part of `check`."""
        self._placement.first_able(request := await compiled(request, self.vocabulary))
        ready = []
        for prompt in prompts:
            if prompt.request:
                self._placement.first_able(own := await compiled(prompt.request, self.vocabulary))
            ready.append(replace(prompt, request=own) if prompt.request else prompt)
        async with aclosing(self._run(request, ready)) as batches:
            async for batch in batches:
                yield batch

    def _run(self, request: Request, prompts: Sequence[Prompt]) -> Batches:
        monitor = CallMonitor(self._metrics, request.stream)
        call = Dispatch(request, self._placement, self.vocabulary, self.recorder, self._config, monitor)
        return call.run(prompts, self.aborts.calls, self._budget)

    def _with_stops(self, request: Request) -> Request:
        request = stopping_at(request, self._end_token_ids(request))
        spelled_stops = self.vocabulary.holding_special_tokens(request.sampling.stop)
        return replace(request, spelled_stops=spelled_stops) if spelled_stops else request

    def _resolved(self, request: Request) -> Request:
        """The request as workers see it."""
        request = with_own_constraint(request)
        if not (self._adapter or self._unknown_name):
            return request
        return replace(request, adapter=self._adapter, unknown_name=self._unknown_name)

    def _end_token_ids(self, request: Request) -> set[int]:
        """The stop tokens that an engine must be told, besides the caller's."""
        special = self.vocabulary.special_ids
        # A stop string that is one special token becomes a stop token. The router would find the string itself, but
        # only after the engine had sampled further.
        stops = () if request.new_reasoning_tracker else request.sampling.stop  # an engine would stop in reasoning too
        tokens = {special[stop] for stop in stops if stop in special}
        # Engines read their end tokens from different files of the model. If those files disagree, every engine is told
        # all the end tokens.
        ends = {*self.model.eos_token_ids, *self.vocabulary.eos_token_ids}
        agreed = len(ends) == len(self.model.eos_token_ids) == 1
        return tokens if agreed or request.scoring or request.sampling.ignore_eos else tokens | ends


def _groups(texts: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Groups texts to bound memory: the tokenizer holds about 100 bytes for each token in a batch."""
    group, size = {}, 0
    for field, text in texts.items():
        group[field], size = text, size + len(text)
        if size >= _GROUP_CHARACTERS:
            yield group
            group, size = {}, 0
    if group:
        yield group


def stopping_at(request: Request, token_ids: Collection[int]) -> Request:
    return replace(request, end_token_ids=request.end_token_ids.union(token_ids)) if token_ids else request
