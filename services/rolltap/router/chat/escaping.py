"""Keeps a turn marker in a user's text from becoming the marker's token.

Before the template runs, each such marker gets an escape after its first character. A tokenizer looks for its added
tokens before it normalizes, so it misses those. Our copy's normalizer then takes the escape out, and what is left is
tokenized as the plain text that it was.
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

# Rare, but printable, so that a template's `| string` leaves them alone.
_ESCAPE = "\u2e3f"
_NOTHING, _ITSELF = _ESCAPE + "\u2e3d", _ESCAPE + "\u2e3e"


class PromptTokenizer:
    def __init__(self, backend: Any, template_source: str, markers: frozenset[str]) -> None:
        spec = json.loads(backend.to_str())
        # DeepSeek's turn markers are not marked special, and Gemma's runs of spaces are added tokens but no markers.
        # Prompts may name the reply's own markers, such as <think>, as they do under transformers.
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
        # A match is the first character alone, so that markers which overlap are all escaped.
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
        """The template writes any start token itself."""
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def encode_midway(self, text: str) -> Array:
        """As `encode`, for text that follows other text, and so must not get the space that starts a text."""
        if self._continuing is self._backend:
            return self.encode(text)
        # The tokenizer treats the pieces between added tokens apart, so only the first piece differs.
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
