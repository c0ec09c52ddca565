"""What every front calls. It checks a whole request, and only then starts work."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.tensors import Array
from rolltap.router.call import Call
from rolltap.router.config import RouterConfig
from rolltap.router.fleet import Fleet
from rolltap.router.outbox import Outbox
from rolltap.router.records import Recorder
from rolltap.router.request import Request
from rolltap.router.vocabulary import Vocabulary
from rolltap.serving import validation

_MAX_ENGINE_OPTION_BYTES = 1 << 20


class Core:
    def __init__(self, config: RouterConfig, fleet: Fleet, vocabulary: Vocabulary, recorder: Recorder | None) -> None:
        self._config = config
        self._fleet = fleet
        self._vocabulary = vocabulary
        self._recorder = recorder

    def check(self, request: Request, prompt_count: int) -> None:
        """Everything but the prompts, which cost more to check."""
        if not prompt_count:
            raise invalid("prompts", "give at least one prompt")
        if request.n < 1:
            raise invalid("n", f"must be at least 1, not {request.n}")
        if prompt_count * request.n > (limit := self._config.max_rollouts):
            field = "prompts" if prompt_count > limit else "n"
            raise invalid(field, f"{prompt_count} x {request.n} rollouts are more than {limit} (--max-rollouts)")
        validation.check_sampling(request.sampling, self._fleet.model)
        validation.check_outputs(request.outputs)
        _check_engine_options(request)
        if request.capture is not None:
            validation.check_capture(request.capture, self._fleet.model)
            if self._recorder is None:
                raise unsupported("capture", "the router has nowhere to record requests; start it with --telemetry")
        self._fleet.admit(request)

    async def tokenize(self, prompts: Sequence[str | Array]) -> list[Array]:
        """Checked token ids for each prompt."""
        texts = {index: prompt for index, prompt in enumerate(prompts) if isinstance(prompt, str)}
        for index, text in texts.items():
            self._check_text(text, f"prompts[{index}].text")
        encoded = iter(await asyncio.to_thread(self._vocabulary.encode, list(texts.values())) if texts else ())
        token_ids = [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]
        for index, ids in enumerate(token_ids):
            validation.check_prompt(
                ids, self._fleet.model, f"prompts[{index}].{'text' if index in texts else 'token_ids'}"
            )
        return token_ids

    def generate(self, request: Request, prompts: Sequence[Array]) -> AsyncGenerator[list[Chunk], None]:
        """Runs a checked request. Closing the generator cancels its rollouts."""
        recorder = self._recorder if request.capture else None
        return Call(request, self._fleet, self._vocabulary, Outbox(self._config.max_unread_mb), recorder).run(prompts)

    def _check_text(self, text: str, field: str) -> None:
        context = self._fleet.model.context_length
        if not text:  # some tokenizers would make a start token of it
            raise invalid(field, "the prompt is empty")
        if len(text) > context * self._vocabulary.longest_token:  # spares the tokenizer a hopeless text
            raise invalid(field, f"{len(text)} characters cannot fit in a context of {context} tokens")


def _check_engine_options(request: Request) -> None:
    options = request.engine_options
    if sum(len(name) + len(value) for name, value in options.items()) > _MAX_ENGINE_OPTION_BYTES:
        raise invalid("engine_options", f"they take more than {_MAX_ENGINE_OPTION_BYTES} characters")
    for name, value in options.items():
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            raise invalid(f"engine_options[{name}]", "the value must be JSON text") from None
