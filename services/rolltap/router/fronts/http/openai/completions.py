"""OpenAI's /v1/completions."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from aiohttp import web

from rolltap._wire.chunks import Chunk, join_arrays
from rolltap._wire.errors import NotFoundError, unsupported
from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.bodies import Json, converted, read_body
from rolltap.router.fronts.http.fields import token_array
from rolltap.router.fronts.http.openai.envelope import FINISH_REASONS, CompletionFields, answer
from rolltap.router.fronts.http.openai.text_logprobs import Offsets, TextLogprobs
from rolltap.router.fronts.http.prompt_scores import PromptScores, scoring_request
from rolltap.router.fronts.http.ranked_logprobs import ranked_scores
from rolltap.router.fronts.http.services import SERVICES, keyed, served
from rolltap.router.fronts.http.session_header import SESSION_HEADER, named_session
from rolltap.router.fronts.http.token_lists import Int32, TokenList
from rolltap.router.model.vocabulary import Vocabulary


class TextFields(CompletionFields):
    token_field = "prompt"

    prompt: str | TokenList | list[str | TokenList]
    logprobs: Int32 | None = None
    add_special_tokens: bool = True
    best_of: Int32 | None = None

    def prompts(self) -> dict[str, str | Array]:
        """Returns each prompt's text or token ids, keyed by its field path so that an error can name the field."""
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "the router returns its n samples and nothing else")
        if isinstance(self.prompt, str | np.ndarray):
            return {"prompt": self.prompt}
        if ids := [each for each in self.prompt if isinstance(each, int)]:
            return {"prompt": token_array(ids)}
        return {
            f"prompt[{index}]": each if isinstance(each, str) else token_array(each)
            for index, each in enumerate(self.prompt)
            if not isinstance(each, int)
        }


class _TextForm:
    id_prefix = "cmpl-"
    kinds = ("text_completion", "text_completion")
    id_keys: tuple[str, ...] = ("token_ids",)
    has_one_prompt = False

    def __init__(
        self, fields: TextFields, vocabulary: Vocabulary, echoed: Sequence[str], scores: PromptScores | None
    ) -> None:
        """`echoed` has each prompt's text, or is empty."""
        self._fields = fields
        self._vocabulary = vocabulary
        self._echoed = echoed
        self._scores = scores
        self._offsets: dict[int, Offsets] = {}  # by choice

    def choice(self, chunks: Sequence[Chunk], *, piece: bool) -> Json:
        last = chunks[-1]
        echoed = self._echoed[last.index // self._fields.n] if self._echoed and chunks[0].request_id else None
        return {
            "index": last.index,
            "text": (echoed or "") + "".join(chunk.text for chunk in chunks),
            "logprobs": None if self._fields.logprobs is None else self._logprobs(chunks, echoed),
            "finish_reason": FINISH_REASONS.get(last.finish_reason),
        }

    def _logprobs(self, chunks: Sequence[Chunk], echoed: str | None) -> Json:
        fields, vocabulary, index = self._fields, self._vocabulary, chunks[0].index
        logprobs, k = TextLogprobs(vocabulary, by_id=fields.return_tokens_as_token_ids), fields.logprobs or 0
        if index not in self._offsets:
            self._offsets[index] = Offsets(vocabulary, fields.shown_tokens(vocabulary), len(echoed or ""))
        if echoed is not None and self._scores:
            logprobs.add_prompt(self._scores.of(index), echoed, k)
        offsets = [self._offsets[index].add(token) for chunk in chunks for token in chunk.token_ids]
        logprobs.add(join_arrays(chunks), offsets, None if fields.return_flat_raw_output_top_logprobs else k)
        return logprobs.lists()


async def _refuse_session(http: web.Request) -> None:
    """Tells an agent that its session would miss this call. A header that names no session is a hint for routing."""
    if session_id := named_session(http):
        with suppress(NotFoundError):
            await http.app[SERVICES].sessions.get(session_id)
            raise unsupported(SESSION_HEADER, "a session records chats, not text completions")


async def completions(http: web.Request) -> web.StreamResponse:
    fields = await read_body(http, TextFields)
    await _refuse_session(http)
    model = await served(http, fields.model)
    generator, vocabulary = model.generator, model.vocabulary
    request = await fields.request(http, model, n=fields.n, max_tokens=fields.max_tokens, top_logprobs=fields.logprobs)
    given, prompt_k = fields.prompts(), fields.prompt_candidates(fields.logprobs)
    # As in vLLM, a caller that gets the prompt's token ids gets no echo of its text.
    echoes, samples = fields.echo and not fields.return_token_ids, not (fields.echo and fields.max_tokens == 0)
    if not samples and fields.wants_meta_info:
        raise unsupported("max_tokens", "meta_info and the replay fields need at least 1")
    if not samples and request.labels:
        raise unsupported("labels", "only sampled rollouts are recorded, so max_tokens must be at least 1")
    generator.check(request if samples else scoring_request(request, request.outputs), len(given))
    encoded = await generator.tokenize(given, start_token=fields.add_special_tokens)
    prompts = [generator.prompt(request, token_ids, field) for field, token_ids in encoded.items()]

    def texts() -> list[str]:
        return [each if isinstance(each, str) else vocabulary.decode(each.tolist()) for each in given.values()]

    echoed, scores = await converted(texts) if echoes else [], None
    if prompt_k is not None or not samples or (echoes and fields.logprobs is not None):
        k = max(prompt_k or 0, (fields.logprobs or 0) if echoes else 0)
        scores = ranked_scores(generator, request, encoded, k, samples=samples)
    if scores:
        batches = scores.beside(generator.generate(keyed(http, request), prompts) if samples else None)
    else:
        batches = generator.generate(keyed(http, request), prompts)
    form = _TextForm(fields, vocabulary, echoed, scores)
    return await answer(http, model, fields, request, batches, form, scores, prompt_k)
