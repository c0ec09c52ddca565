"""Turns the body of SGLang's /generate into requests: each prompt is sampled, scored, or both."""

from collections.abc import Mapping

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.output_arrays import wants_mask, wants_pass_arrays
from rolltap._wire.tensors import Array, to_tensor
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.fields import engine_fields, token_array
from rolltap.router.fronts.http.prompt_scores import PromptScores, Wanted, padded_rows, scoring_request
from rolltap.router.fronts.http.sampling_params import check, engine_options
from rolltap.router.fronts.http.sglang.body import GenerateBody, PromptOptions
from rolltap.router.fronts.http.sglang.kept_tokens import ask_for_mask
from rolltap.router.generation.generator import Batches, Generator
from rolltap.router.request import Prompt, Request
from rolltap.router.weight_pin import pin_for
from rolltap.v1.generation_pb2 import Outputs

_MEDIA = ("image_data", "video_data", "audio_data")


class Call:
    def __init__(self, generator: Generator, body: GenerateBody, prompt_count: int, labels: Mapping[str, str]) -> None:
        self._labels = labels
        self._generator = generator
        self._body = body
        self._prompt_count = prompt_count
        self._rows_field = "token_ids_logprob_" + ("rows" if body.token_ids_logprob_positions is None else "positions")
        self._rows: list[list[int]] | None = getattr(body, self._rows_field)
        # These lists have an entry for each prompt, or one entry for all.
        self._options = body.prompt_options(max(prompt_count, 1))
        extra = {name: value for name, value in engine_fields(body).items() if not _is_no_media(name, value)}
        self._requests = [self._request_for(options, extra) for options in self._options]
        self._scorings = list(map(_scoring_for, self._options, self._requests))
        # The call's request is that of the first prompt that samples, or else of the first prompt.
        pairs = zip(self._options, self._requests, strict=True)
        self.request = next((request for options, request in pairs if options.samples), self._requests[0])
        self.scores: PromptScores | None = None

    def options_of(self, index: int) -> tuple[PromptOptions, Request]:
        """The options of the rollout with this index."""
        entry = index // self.request.n % len(self._options)
        return self._options[entry], self._requests[entry]

    def check(self) -> None:
        body = self._body
        flat_top = body.return_flat_raw_output_top_logprobs or body.return_flat_raw_top_logprobs
        if body.return_flat_raw_top_logprobs_b64 and not flat_top:
            raise invalid("return_flat_raw_top_logprobs_b64", "it needs return_flat_raw_output_top_logprobs")
        if body.return_flat_raw_sampling_mask_b64 and not body.return_flat_raw_sampling_mask:
            raise invalid("return_flat_raw_sampling_mask_b64", "it needs return_flat_raw_sampling_mask")
        if body.token_ids_logprob_rows is not None and body.token_ids_logprob_positions is not None:
            raise invalid("token_ids_logprob_rows", "set either this or token_ids_logprob_positions")
        for options, request, scoring in zip(self._options, self._requests, self._scorings, strict=True):
            self._check_options(options, request)
            if options.samples:
                check(self._generator, request, self._prompt_count)
            if scoring:
                check(self._generator, scoring, self._prompt_count)

    def run(self, request: Request, encoded: Mapping[str, Array]) -> Batches:
        """`request` is `self.request`, with any idempotency key."""
        generator, prompts = self._generator, list[Prompt]()
        self.scores = scores = PromptScores(generator, request) if any(self._scorings) else None
        for place, (field, token_ids) in enumerate(encoded.items()):
            entry = place % len(self._options)
            options, own = self._options[entry], self._requests[entry]
            if options.samples:
                generator.prompt(own, token_ids, field)
                # With a list of `sampling_params`, each prompt has a seed of its own.
                differs = isinstance(self._body.sampling_params, list) or own != self.request
                prompts.append(Prompt(token_ids, request=own if differs else None))
            if scores:
                scoring = self._scorings[entry] or scoring_request(own, Outputs())
                scores.add(self._wanted(options, scoring.outputs, token_ids, field), scoring, self._rows_field)
        if scores:
            return scores.beside(generator.generate(request, prompts) if prompts else None)
        return generator.generate(request, prompts)

    def _request_for(self, options: PromptOptions, extra: Json) -> Request:
        body, params = self._body, options.params
        outputs = body.outputs(options.top_logprobs if options.logprobs else None)
        if options.chosen_ids:
            outputs.chosen_token_ids.CopyFrom(to_tensor(token_array(options.chosen_ids)))
        sampling = params.sampling(max_tokens=params.max_new_tokens, seed=params.sampling_seed)
        if options.kept_tokens:
            ask_for_mask(sampling, outputs)
        return Request(
            n=params.n,
            sampling=sampling,
            outputs=outputs,
            stream=body.stream,
            cache_salt=options.cache_salt,
            labels=self._labels,
            weight_pin=pin_for(body.weight_version),
            engine_options=engine_options(extra, params),
            shown_tokens=params.shown_tokens(self._generator.vocabulary),
            keeps_stop_string=params.keeps_stop,
            keeps_stop_token=params.keeps_stop,
            experts_cut=body.experts_cut,
            alias=body.rid or None,
        )

    def _check_options(self, options: PromptOptions, request: Request) -> None:
        if request.n != self.request.n:
            raise invalid("sampling_params.n", "must be the same for every prompt")
        if lacking := self._body.lacking(request.outputs):
            raise lacking
        if options.start < -1:
            raise invalid("logprob_start_len", f"must be at least -1, not {options.start}")
        if self._body.return_flat_raw_top_logprobs and not options.top_logprobs:
            raise invalid("return_flat_raw_top_logprobs", "it needs a number of candidates above 0")
        if self._rows is not None and (self._prompt_count > 1 or options.start < 0 or options.chosen_ids):
            raise invalid(self._rows_field, "it needs one prompt, a logprob_start_len, and no token_ids_logprob")
        if not options.samples and (wants_mask(request.outputs) or wants_pass_arrays(request.outputs)):
            raise unsupported("sampling_params.max_new_tokens", "masks, expert rows and indexer rows need at least 1")
        for name, asked in (("readouts", request.outputs.readouts), ("labels", request.labels)):
            if asked and not options.samples:
                raise unsupported(name, "they are for sampled rollouts, so max_new_tokens must be at least 1")

    def _wanted(self, options: PromptOptions, outputs: Outputs, token_ids: Array, field: str) -> Wanted:
        if options.start > len(token_ids):
            raise invalid("logprob_start_len", f"{options.start} is past the {len(token_ids)} tokens of {field}")
        start, chosen = len(token_ids) if options.start < 0 else options.start, None
        if (rows := self._rows) is not None:
            if self._body.token_ids_logprob_positions is not None:
                if len(rows) != len(token_ids):
                    raise invalid(self._rows_field, f"it has {len(rows)} rows for {len(token_ids)} tokens")
                rows = rows[start + 1 :]
            chosen = padded_rows(rows, max(len(token_ids) - start - 1, 0), self._rows_field)
        next_row = not options.samples and bool(options.top_logprobs or options.chosen_ids)
        return Wanted(token_ids, field, start, outputs, chosen, options.samples, next_row)


def _scoring_for(options: PromptOptions, request: Request) -> Request | None:
    if options.samples and options.start < 0:
        return None
    chosen = request.outputs.chosen_token_ids if options.chosen_ids else None
    return scoring_request(request, Outputs(top_logprobs=options.top_logprobs, chosen_token_ids=chosen))


def _is_no_media(name: str, value: object) -> bool:
    """Trainers send these fields for text too, empty or with an empty entry for each prompt."""
    return name in _MEDIA and not (any(value) if isinstance(value, list) else value)
