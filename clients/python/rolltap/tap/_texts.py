"""Gives a record its text, from the same table of tokens' bytes that the router uses."""

from functools import lru_cache
from typing import Any

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.tensors import to_tensor
from rolltap._wire.token_bytes import special_ids, token_bytes
from rolltap.v1.telemetry_pb2 import RequestRecord


class Texts:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise invalid("tokenizer", f"must be a fast tokenizer of transformers, not {type(tokenizer).__name__}")
        self._table, self._special = _tables(tokenizer, len(tokenizer))

    def fill(self, record: RequestRecord, token_ids: list[int]) -> None:
        """An id that the tokenizer lacks has no text, as for a padded vocabulary or a token that is only in a cache."""
        pieces = [self._table[each] if 0 <= each < len(self._table) else b"" for each in token_ids]
        record.token_text = b"".join(pieces)
        record.token_text_sizes.CopyFrom(to_tensor(np.array([*map(len, pieces)], np.int32)))
        output = [*zip(token_ids, pieces, strict=True)][record.prompt_length :]
        record.text = b"".join(piece for each, piece in output if each not in self._special).decode(errors="replace")


@lru_cache(maxsize=2)  # a trainer enters a block at every step
def _tables(tokenizer: Any, size: int) -> tuple[list[bytes], set[int]]:
    backend = tokenizer.backend_tokenizer
    return token_bytes(backend, size), {*special_ids(backend, size).values()}
