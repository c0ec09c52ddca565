"""Keeps a turn marker in a user's text, such as <|im_end|>, from being tokenized as that marker's token.

Before the template runs, an escape is inserted after the first character of each such marker. A tokenizer matches its
added tokens before it normalizes, so it does not match the escaped markers. A normalizer step in our copy of the
tokenizer then removes the escape, and the marker is tokenized as plain text.
"""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from rolltap._wire.tensors import Array
from rolltap.router.model.continuations import continuing

# The escapes are rare characters, but printable, so that a template's `| string` filter does not rewrite them.
_ESCAPE = "\u2e3f"
_NOTHING, _ITSELF = _ESCAPE + "\u2e3d", _ESCAPE + "\u2e3e"


class PromptTokenizer:
    def __init__(self, backend: Any, template_source: str, markers: frozenset[str]) -> None:
        spec = json.loads(backend.to_str())
        # The tokens to escape are the special ones and those that the template names, because DeepSeek's turn markers
        # are not marked special. Whitespace tokens, such as Gemma's runs of spaces, are left alone. So are the family's
        # markers, such as <think>, which a prompt may use as it can under transformers.
        guarded = [
            token
            for token in spec["added_tokens"]
            if (token["special"] or token["content"] in template_source)
            and token["content"] not in markers
            and len(token["content"].strip()) > 1
        ]
        for token in guarded:
            token["normalized"] = False
        steps = [
            {"type": "Replace", "pattern": {"String": escape}, "content": meaning}
            for escape, meaning in ((_NOTHING, ""), (_ITSELF, _ESCAPE))
        ]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *filter(None, [spec["normalizer"]])]}
        self._backend = Tokenizer.from_str(json.dumps({**spec, "truncation": None, "padding": None}))
        self._added_ids = {token["id"] for token in spec["added_tokens"]}
        # The pattern consumes only a marker's first character, so that overlapping markers are all escaped.
        rests: dict[str, list[str]] = {}
        for token in guarded:
            rests.setdefault(token["content"][0], []).append(re.escape(token["content"][1:]))
        starts = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
        self._marker_start = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        if isinstance(value, str):
            return self._marker_start.sub(_with_escape, value.replace(_ESCAPE, _ITSELF))
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> Array:
        """Encodes a rendered prompt. No start token is added, because the template writes its own."""
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def encode_midway(self, text: str) -> Array:
        """Like `encode`, for text that continues a prompt, and so must not get a tokenizer's leading space."""
        if self._continuing is self._backend:
            return self.encode(text)
        # The tokenizer encodes each piece between added tokens separately, so only the first piece is encoded again.
        [whole] = self._backend.encode_batch([text], add_special_tokens=False)
        ids = whole.ids
        first_added = next((place for place, token in enumerate(ids) if token in self._added_ids), len(ids))
        piece = text[: whole.offsets[first_added][0]] if first_added < len(ids) else text
        [start] = self._continuing.encode_batch_fast([piece], add_special_tokens=False)
        return np.array(start.ids + ids[first_added:], np.int32)

    @cached_property
    def _continuing(self) -> Any:
        return continuing(self._backend)


def _with_escape(first: re.Match[str]) -> str:
    return first[0] + _NOTHING
