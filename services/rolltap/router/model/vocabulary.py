"""Text to token ids, and token ids to text."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rolltap._wire.errors import RolltapError, context_full
from rolltap._wire.tensors import Array
from rolltap._wire.token_bytes import special_ids, token_bytes
from rolltap.router.model.continuations import continuing
from rolltap.router.model.long_texts import has_more_tokens
from rolltap.router.model.text_decoder import TextDecoder, TextTable


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int) -> None:
        """`size` is the model's vocabulary size, which may be padded past the tokenizer's."""
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size = size
        added = self._backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: at for at, token in added.items() if at < size}
        self.special_ids = special_ids(self._backend, size)
        self._special_names: dict[int, str] = {token_id: name for name, token_id in self.special_ids.items()}
        end = tokenizer.eos_token_id
        self.eos_token_ids: list[int] = [end] if end is not None and end < size else []
        self.token_bytes = token_bytes(self._backend, size)
        # Identifies the tokenizer by each token's spelling and id. Sessions store this digest, so changing how it is
        # computed changes the stored format.
        self.digest = hashlib.sha256(json.dumps(sorted(self._backend.get_vocab().items())).encode()).digest()[:16]
        self._token_sizes = np.fromiter(map(len, self.token_bytes), np.int32)
        self._longest_token = int(self._token_sizes.max())
        self._tables: dict[frozenset[str], TextTable] = {}  # by the special tokens that are shown

    def encode(self, texts: Sequence[str], *, start_token: bool = True, continues: bool = False) -> list[Array]:
        """Returns each text's token ids. It releases the GIL, and may run on several threads at once.

        With `continues`, each text follows other text, so it gets neither a start token nor a leading space.
        """
        backend = self._continuing if continues else self._backend
        encodings = backend.encode_batch_fast(texts, add_special_tokens=start_token and not continues)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text of a whole sequence, special tokens included, as the tokenizer writes it."""
        return str(self._backend.decode(token_ids, skip_special_tokens=False))

    def token_name(self, token_id: int) -> str:
        """The token as the tokenizer's files spell it, such as "Ġthe"."""
        return str(self._backend.id_to_token(token_id))

    def holding_special_tokens(self, texts: Sequence[str]) -> list[str]:
        """Returns the texts that contain a special token's whole name."""
        return [text for text in texts if any(name in text for name in self.special_ids)]

    def spelling(self, token_id: int) -> str:
        """A special token's name, or any other token's text."""
        return self._special_names.get(token_id) or self.token_bytes[token_id].decode(errors="replace")

    def spelled(self, token_ids: Array) -> tuple[bytes, Array]:
        """The tokens' bytes, joined and with special tokens spelled out, and how many bytes each token has."""
        return b"".join(map(self.token_bytes.__getitem__, token_ids.tolist())), self._token_sizes[token_ids]

    def check_size(self, characters: int, context_length: int, field: str) -> None:
        """Refuses a text that is too long for the context under any tokenization, before time is spent on it."""
        if characters > context_length * self._longest_token:
            raise _too_long(characters, context_length, field)

    def check_fits(
        self, text: str, context_length: int, field: str, encode: Callable[[str], Array] | None = None
    ) -> None:
        """Refuses a long text that has too many tokens, without tokenizing it whole. It blocks, so use a thread."""
        self.check_size(len(text), context_length, field)
        if has_more_tokens(context_length, text, encode or (lambda piece: self.encode([piece])[0])):
            raise _too_long(len(text), context_length, field)

    def decoder(self, shown: frozenset[str] = frozenset()) -> TextDecoder:
        """Returns a decoder that omits all special tokens except those in `shown`."""
        if shown not in self._tables:
            hidden = {token_id for name, token_id in self.special_ids.items() if name not in shown}
            self._tables[shown] = TextTable(
                [b"" if token_id in hidden else data for token_id, data in enumerate(self.token_bytes)]
            )
        return TextDecoder(self._tables[shown])

    @cached_property
    def _continuing(self) -> Any:
        return continuing(self._backend)


def _too_long(characters: int, context_length: int, field: str) -> RolltapError:
    return context_full(field, f"{characters} characters cannot fit", context_length)
