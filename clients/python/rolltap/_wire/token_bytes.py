"""What each token of a tokenizer stands for."""

import json
import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def special_ids(backend: Any, size: int) -> dict[str, int]:
    """Returns the special tokens that a model with this vocabulary size can sample, by name."""
    added = backend.get_added_tokens_decoder()
    return {token.content: token_id for token_id, token in added.items() if token.special and token_id < size}


def token_bytes(backend: Any, size: int) -> list[bytes]:
    """Returns the bytes that each token adds in the middle of a text. They may be part of a UTF-8 character."""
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
        # Decoders trim the start of a text, so decode the token after "a", and then remove the "a".
        return bytes(decode(["a", name]).removeprefix(decode(["a"])), "utf-8")

    return [own_bytes(name) if name else b"" for name in names]


def _byte_level_letters() -> dict[str, bytes]:
    """Maps byte-level BPE's letters to their bytes.

    A visible Latin-1 byte is its own letter, and the other bytes take the letters from U+0100 on, in order.
    """
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in visible]
    letters = {chr(byte): bytes([byte]) for byte in visible}
    return letters | {chr(256 + place): bytes([byte]) for place, byte in enumerate(others)}
