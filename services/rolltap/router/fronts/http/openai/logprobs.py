"""Formats tokens, their logprobs and their candidates as OpenAI does."""

from collections.abc import Mapping

from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.fields import finite
from rolltap.router.model.vocabulary import Vocabulary


def id_name(token_id: int) -> str:
    """vLLM's way to name a token without its text."""
    return f"token_id:{token_id}"


def token_entries(arrays: Mapping[str, Array], vocabulary: Vocabulary, k: int, *, by_id: bool = False) -> list[Json]:
    """An entry for each token, with up to `k` candidates. A padding candidate has no text and the logprob -9999."""

    def entry(token_id: int, logprob: float) -> Json:
        data = vocabulary.token_bytes[token_id] if token_id >= 0 else b""
        name = id_name(token_id) if by_id else data.decode(errors="replace")
        return {"token": name, "logprob": logprob, "bytes": list(data)}

    if "token_ids" not in arrays:
        return []
    entries = list(map(entry, arrays["token_ids"].tolist(), finite(arrays["logprobs"])))
    ids = arrays["top_token_ids"][:, :k].tolist() if k else [[]] * len(entries)
    logprobs = finite(arrays["top_logprobs"][:, :k]) if k else ids
    for own, row_ids, row_logprobs in zip(entries, ids, logprobs, strict=True):
        own["top_logprobs"] = list(map(entry, row_ids, row_logprobs))
    return entries
