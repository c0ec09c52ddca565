"""Formats tokens, their logprobs and their candidates as OpenAI does."""

from collections.abc import Mapping
from functools import lru_cache

from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.fields import finite
from rolltap.router.fronts.http.lazy_json import Later, in_slices
from rolltap.router.model.vocabulary import Vocabulary

ENTRY_COST = 8  # of one token or candidate, for `Later`


def id_name(token_id: int) -> str:
    """vLLM's way to name a token without its text."""
    return f"token_id:{token_id}"


def token_entries(arrays: Mapping[str, Array], vocabulary: Vocabulary, k: int, *, by_id: bool = False) -> list[Later]:
    """An entry for each token, with up to `k` candidates, as the lists of a `Joined`.

    A padding candidate has no text and the logprob -9999.
    """
    token_bytes = vocabulary.token_bytes

    def entry(token_id: int, logprob: float) -> Json:
        text, data = _spelled(token_bytes[token_id] if token_id >= 0 else b"")
        return {"token": id_name(token_id) if by_id else text, "logprob": logprob, "bytes": data}

    def entries(cut: slice) -> list[Json]:
        made = list(map(entry, arrays["token_ids"][cut].tolist(), finite(arrays["logprobs"][cut])))
        ids = arrays["top_token_ids"][cut, :k].tolist() if k else [[]] * len(made)
        logprobs = finite(arrays["top_logprobs"][cut, :k]) if k else ids
        for own, row_ids, row_logprobs in zip(made, ids, logprobs, strict=True):
            own["top_logprobs"] = list(map(entry, row_ids, row_logprobs))
        return made

    return in_slices(len(arrays.get("token_ids", ())), ENTRY_COST * (k + 1), entries)


@lru_cache(maxsize=1 << 16)
def _spelled(data: bytes) -> tuple[str, tuple[int, ...]]:
    return data.decode(errors="replace"), tuple(data)
