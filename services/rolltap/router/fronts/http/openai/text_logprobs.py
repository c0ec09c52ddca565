"""The `logprobs` of a choice of /v1/completions: four lists, with an item for each token."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from itertools import repeat

from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.json_arrays import finite
from rolltap.router.fronts.http.lazy_json import Joined, Later, in_slices
from rolltap.router.fronts.http.prompt_scores import Scores
from rolltap.router.fronts.http.ranked_logprobs import ENTRY_COST, id_name
from rolltap.router.model.vocabulary import Vocabulary


class Offsets:
    """Tracks where each token of one choice starts in the choice's text. A skipped special token has no length."""

    def __init__(self, vocabulary: Vocabulary, shown_tokens: Collection[str], start: int = 0) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._skipped = {token_id for name, token_id in vocabulary.special_ids.items() if name not in shown_tokens}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.length = start

    def add(self, token_id: int) -> int:
        data = b"" if token_id in self._skipped else self._token_bytes[token_id]
        if data and data[0] & 0xC0 != 0x80:  # this token starts a new character, so flush any incomplete one
            self.length += len(self._decoder.decode(b"", final=True))
        start = self.length
        self.length += len(self._decoder.decode(data))
        return start


class TextLogprobs:
    """Gathers the tokens of one choice, or of one streamed piece."""

    def __init__(self, vocabulary: Vocabulary, *, by_id: bool) -> None:
        self._vocabulary = vocabulary
        self._by_id = by_id
        self._token_ids: list[int] = []
        self._logprobs: list[float | None] = []
        self._top: list[Later] = []
        self._offsets: list[int] = []

    def add_prompt(self, scores: Scores, text: str, k: int) -> None:
        """Adds an echoed prompt. Its first token has no logprobs."""
        token_ids, offsets = scores.wanted.token_ids.tolist(), Offsets(self._vocabulary, self._vocabulary.special_ids)
        starts = list(map(offsets.add, token_ids))
        lead = max(offsets.length - len(text), 0)  # what the tokenizer put before the text, such as a start token
        self._token_ids.append(token_ids[0])
        self._logprobs.append(None)
        self._top.append(Later(1, lambda: [None]))
        self.add(scores.arrays, [max(start - lead, 0) for start in starts], k)

    def add(self, arrays: Mapping[str, Array], offsets: Sequence[int], k: int | None) -> None:
        """If `k` is None, each position's `top_logprobs` is empty."""
        token_ids = arrays["token_ids"].tolist() if "token_ids" in arrays else []
        logprobs = finite(arrays["logprobs"]) if token_ids else []

        def candidates(cut: slice) -> list[dict[str, float]]:
            if k is None:
                return [{} for _ in token_ids[cut]]
            top_ids = arrays["top_token_ids"][cut, :k].tolist() if k else repeat(())
            top_logprobs = finite(arrays["top_logprobs"][cut, :k]) if k else repeat(())
            return list(map(self._candidates, token_ids[cut], logprobs[cut], top_ids, top_logprobs))

        self._token_ids += token_ids
        self._logprobs += logprobs
        self._top += in_slices(len(token_ids), ENTRY_COST * ((k or 0) + 1), candidates)
        self._offsets += offsets

    def lists(self) -> Json:
        return {
            "tokens": list(map(self._name, self._token_ids)),
            "token_logprobs": self._logprobs,
            "top_logprobs": Joined(self._top),
            "text_offset": self._offsets,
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
        if self._by_id:
            return id_name(token_id)
        data = self._vocabulary.token_bytes[token_id] if token_id >= 0 else b""
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
