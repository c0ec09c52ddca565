"""OpenAI's /v1/completions."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat

import numpy as np
from aiohttp import web

from rolltap._wire.chunks import Chunk, join_arrays
from rolltap._wire.errors import unsupported
from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.bodies import Json, read_body
from rolltap.router.fronts.http.fields import finite, token_array
from rolltap.router.fronts.http.lazy_json import Joined, in_slices
from rolltap.router.fronts.http.openai.envelope import FINISH_REASONS, CompletionFields, answer
from rolltap.router.fronts.http.openai.logprobs import ENTRY_COST, id_name
from rolltap.router.fronts.http.services import keyed, served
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
        if isinstance(self.prompt, str):
            return {"prompt": self.prompt}
        if isinstance(self.prompt, np.ndarray):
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

    def __init__(self, fields: TextFields, vocabulary: Vocabulary, shown_tokens: frozenset[str]) -> None:
        self._fields = fields
        self._vocabulary = vocabulary
        self._offsets: dict[int, _Offsets] = defaultdict(lambda: _Offsets(vocabulary, shown_tokens))  # by choice

    def choice(self, chunks: Sequence[Chunk], *, piece: bool) -> Json:
        last = chunks[-1]
        return {
            "index": last.index,
            "text": "".join(chunk.text for chunk in chunks),
            "logprobs": None if self._fields.logprobs is None else self._logprobs(chunks),
            "finish_reason": FINISH_REASONS.get(last.finish_reason),
        }

    def _logprobs(self, chunks: Sequence[Chunk]) -> Json:
        arrays, k = join_arrays(chunks), self._fields.nested(self._fields.logprobs)
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        logprobs = finite(arrays["logprobs"]) if token_ids else []

        def candidates(cut: slice) -> list[dict[str, float]]:
            if self._fields.return_flat_raw_output_top_logprobs:
                return [{} for _ in token_ids[cut]]
            top_ids = arrays["top_token_ids"][cut].tolist() if k else repeat(())
            top_logprobs = finite(arrays["top_logprobs"][cut]) if k else repeat(())
            return list(map(self._candidates, token_ids[cut], logprobs[cut], top_ids, top_logprobs))

        return {
            "tokens": list(map(self._name, token_ids)),
            "token_logprobs": logprobs,
            "top_logprobs": Joined(in_slices(len(token_ids), ENTRY_COST * (k + 1), candidates)),
            "text_offset": list(map(self._offsets[chunks[0].index].add, token_ids)),
        }

    def _candidates(
        self, sampled: int, own_logprob: float, token_ids: Sequence[int], logprobs: Sequence[float]
    ) -> dict[str, float]:
        """Returns one position's logprobs by token name: the candidates, plus the sampled token.

        Several tokens may have the same text. The sampled token, or else the likeliest, is named by that text, and the
        others by their ids.
        """
        own_name, row = self._name(sampled), {}
        for rank, (token_id, logprob) in enumerate(zip(token_ids, logprobs, strict=True)):
            name = self._name(token_id)
            if token_id != sampled and (name == own_name or name in row):
                name = id_name(token_id) if token_id >= 0 else f"padding:{rank}"
            row[name] = logprob
        row[own_name] = own_logprob
        return row

    def _name(self, token_id: int) -> str:
        """Returns the token's text, or its escaped bytes if they are not valid UTF-8 by themselves."""
        if self._fields.return_tokens_as_token_ids:
            return id_name(token_id)
        data = self._vocabulary.token_bytes[token_id] if token_id >= 0 else b""
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _Offsets:
    """Tracks where each token of one choice starts in the choice's text. A skipped special token has no length."""

    def __init__(self, vocabulary: Vocabulary, shown_tokens: frozenset[str]) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._skipped = {token_id for name, token_id in vocabulary.special_ids.items() if name not in shown_tokens}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def add(self, token_id: int) -> int:
        data = b"" if token_id in self._skipped else self._token_bytes[token_id]
        if data and data[0] & 0xC0 != 0x80:  # this token starts a new character, so flush any incomplete one
            self._length += len(self._decoder.decode(b"", final=True))
        start = self._length
        self._length += len(self._decoder.decode(data))
        return start


async def completions(http: web.Request) -> web.StreamResponse:
    fields = await read_body(http, TextFields)
    model = await served(http, fields.model)
    generator = model.generator
    request = await fields.request(http, model, n=fields.n, max_tokens=fields.max_tokens, top_logprobs=fields.logprobs)
    given = fields.prompts()
    generator.check(request, len(given))
    encoded = await generator.tokenize(given, start_token=fields.add_special_tokens)
    prompts = [generator.prompt(request, token_ids, field) for field, token_ids in encoded.items()]
    form = _TextForm(fields, model.vocabulary, request.shown_tokens)
    return await answer(http, model, fields, request, generator.generate(keyed(http, request), prompts), form)
