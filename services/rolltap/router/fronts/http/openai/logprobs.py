"""Formats tokens, their logprobs and their candidates as OpenAI does."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import repeat
from operator import mod

import orjson

from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.json_arrays import finite
from rolltap.router.fronts.http.lazy_json import Later, in_slices
from rolltap.router.fronts.http.ranked_logprobs import ENTRY_COST, id_name
from rolltap.router.model.vocabulary import Vocabulary


def token_entries(arrays: Mapping[str, Array], vocabulary: Vocabulary, k: int, *, by_id: bool = False) -> list[Later]:
    """An entry for each token, with up to `k` candidates, as the lists of a `Joined`.

    A padding candidate has no text and the logprob -9999.
    """
    token_bytes = vocabulary.token_bytes

    def encoded(token_ids: Array, logprobs: Array) -> list[bytes]:
        """Each entry as JSON without its closing brace. Filling templates is several times faster than making dicts."""
        ids = token_ids.ravel().tolist()
        data = [token_bytes[token_id] if token_id >= 0 else b"" for token_id in ids]
        numbers = orjson.dumps(finite(logprobs.ravel()))[1:-1].split(b",")
        return list(map(mod, map(_template, data, ids if by_id else repeat(None)), numbers))

    def entries(cut: slice) -> list[orjson.Fragment]:
        own = encoded(arrays["token_ids"][cut], arrays["logprobs"][cut])
        if not k:
            return [orjson.Fragment(entry + b',"top_logprobs":[]}') for entry in own]
        top = encoded(arrays["top_token_ids"][cut, :k], arrays["top_logprobs"][cut, :k])
        width = len(top) // len(own)
        return [
            orjson.Fragment(b'%b,"top_logprobs":[%b}]}' % (entry, b"},".join(top[row * width : (row + 1) * width])))
            for row, entry in enumerate(own)
        ]

    return in_slices(len(arrays.get("token_ids", ())), ENTRY_COST * (k + 1), entries)


@lru_cache(maxsize=1 << 17)
def _template(data: bytes, named_id: int | None) -> bytes:
    name = orjson.dumps(data.decode(errors="replace") if named_id is None else id_name(named_id))
    return b'{"token":%b,"logprob":%%b,"bytes":%b' % (name.replace(b"%", b"%%"), orjson.dumps(list(data)))
