"""Text to token ids, and token ids to text."""

import codecs
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from rolltap._wire.tensors import Array
from rolltap.serving.startup import StartupError, model_error

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def load_tokenizer(model: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as failure:
        raise model_error(model, failure) from None
    # For a folder without tokenizer files, transformers makes a tokenizer of nothing but special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise StartupError(f"{model!r} has no tokenizer.json: give the router a --model that has one")
    return tokenizer


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int) -> None:
        """`size` is the model's vocabulary size, which may be padded past the tokenizer's."""
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        own_bytes = _token_bytes(self._backend, size)
        special = {token_id for token_id, token in self._backend.get_added_tokens_decoder().items() if token.special}
        self.text_bytes = [b"" if token_id in special else data for token_id, data in enumerate(own_bytes)]
        self.longest_token = max(map(len, own_bytes))

    def encode(self, texts: Sequence[str]) -> list[Array]:
        """Releases the GIL, and may run on several threads at once."""
        return [np.array(encoding.ids, np.int32) for encoding in self._backend.encode_batch_fast(texts)]


class TextDecoder:
    """Decodes one rollout piece by piece, in linear time. What it has returned never changes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._bytes_of = vocabulary.text_bytes.__getitem__
        self._unfinished = b""  # the start of a UTF-8 character

    def decode(self, token_ids: Sequence[int], last: bool) -> str:
        data = self._unfinished + b"".join(map(self._bytes_of, token_ids))
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._unfinished = data[used:]
        return text


def _token_bytes(backend: Any, size: int) -> list[bytes]:
    """What each token adds to a text that it continues, even if that is half a character."""
    names = [backend.id_to_token(token_id) or "" for token_id in range(size)]
    decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
    steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" in steps:
        letters, added = _byte_level_letters(), backend.get_added_tokens_decoder()
        return [
            name.encode() if token_id in added else b"".join(letters.get(letter) or letter.encode() for letter in name)
            for token_id, name in enumerate(names)
        ]

    decode = backend.decoder.decode if backend.decoder else " ".join

    def own_bytes(name: str) -> bytes:
        if "ByteFallback" in steps and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        # Decoders trim the start of a text, so decode the token after another, and take that other off.
        return bytes(decode(["a", name]).removeprefix(decode(["a"])), "utf-8")

    return [own_bytes(name) if name else b"" for name in names]


def _byte_level_letters() -> dict[str, bytes]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others, in order, from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in visible]
    letters = {chr(byte): bytes([byte]) for byte in visible}
    return letters | {chr(256 + place): bytes([byte]) for place, byte in enumerate(others)}
