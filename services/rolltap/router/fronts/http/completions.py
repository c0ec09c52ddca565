"""OpenAI's /v1/completions."""

from collections import Counter
from collections.abc import Sequence

from aiohttp import web

from rolltap._wire.chunks import Chunk, join_arrays
from rolltap._wire.errors import unsupported
from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.backend import BACKEND
from rolltap.router.fronts.http.logprobs import token_entries
from rolltap.router.fronts.http.openai import FINISH_REASONS, CompletionFields, answer
from rolltap.router.fronts.http.options import Int32, token_array
from rolltap.router.fronts.http.wire import Json, errors_as, openai_error, read_body
from rolltap.router.vocabulary import Vocabulary

routes = web.RouteTableDef()


class TextFields(CompletionFields):
    prompt: str | list[Int32] | list[str | list[Int32]]
    logprobs: Int32 | None = None
    echo: bool = False
    suffix: str = ""
    best_of: Int32 | None = None

    def prompts(self) -> dict[str, str | Array]:
        """By the name of their field."""
        for name, asked in (
            ("echo", self.echo),
            ("suffix", self.suffix),
            ("best_of", self.best_of not in (None, self.n)),
        ):
            if asked:
                raise unsupported(name, "the router returns its n samples and nothing else")
        if isinstance(self.prompt, str):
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

    def __init__(self, fields: TextFields, vocabulary: Vocabulary) -> None:
        self._fields = fields
        self._vocabulary = vocabulary
        self._offsets: Counter[int] = Counter()  # characters so far, by choice

    def choice(self, chunks: Sequence[Chunk], *, piece: bool) -> Json:
        last = chunks[-1]
        return {
            "index": last.index,
            "text": "".join(chunk.text for chunk in chunks),
            "logprobs": None if self._fields.logprobs is None else self._logprobs(chunks),
            "finish_reason": FINISH_REASONS.get(last.finish_reason),
        }

    def _logprobs(self, chunks: Sequence[Chunk]) -> Json:
        entries = token_entries(join_arrays(chunks), self._vocabulary, self._fields.nested(self._fields.logprobs))
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[chunks[0].index])
            self._offsets[chunks[0].index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # first bytes
        return {
            "tokens": [_name(entry) for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{_name(each): each["logprob"] for each in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
        }


def _name(entry: Json) -> str:
    """Part of a character is spelled in bytes, so that no two such tokens share a key."""
    token: str = entry["token"]
    whole = token.encode() == bytes(entry["bytes"])
    return token if whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry["bytes"])


@routes.post("/v1/completions")
@errors_as(openai_error)
async def completions(http: web.Request) -> web.StreamResponse:
    core, fields = http.app[BACKEND].core, await read_body(http, TextFields)
    request, given = fields.request(max_tokens=fields.max_tokens, top_logprobs=fields.logprobs), fields.prompts()
    core.check(request, len(given))
    prompts = [core.prompt(request, token_ids, field) for field, token_ids in (await core.tokenize(given)).items()]
    return await answer(http, fields, request, core.generate(request, prompts), _TextForm(fields, core.vocabulary))
