"""Tokenizes text that continues other text.

SentencePiece tokenizers, and byte-level ones with `add_prefix_space`, put a space before the text that they are given.
That is right at the start of a prompt, and adds a character anywhere else.
"""

import json
from typing import Any

from tokenizers import Tokenizer


def continuing(backend: Any) -> Any:
    """Returns a tokenizer with the same vocabulary that neither adds nor strips whitespace. It may be `backend`."""
    spec = json.loads(backend.to_str())
    changes = {
        "normalizer": _without_edits(spec["normalizer"], "normalizers"),
        "pre_tokenizer": _without_edits(spec["pre_tokenizer"], "pretokenizers"),
        "added_tokens": [{**token, "lstrip": False, "rstrip": False} for token in spec["added_tokens"]],
    }
    if all(spec[name] == value for name, value in changes.items()):
        return backend
    return Tokenizer.from_str(json.dumps(spec | changes))


def _without_edits(step: dict[str, Any] | None, children: str) -> dict[str, Any] | None:
    """Returns a normalizer or pre-tokenizer without its whitespace edits, or None if it does nothing else.

    `children` is the key under which a Sequence lists its steps.
    """
    if step is None:
        return None
    match step:
        case {"type": "Sequence"}:
            steps = step[children]
            if any(each["type"] == "Metaspace" for each in steps):
                # WhitespaceSplit drops spaces and relies on Metaspace's prefix, which is turned off below, to restore
                # them.
                steps = [each for each in steps if each["type"] != "WhitespaceSplit"]
            return {**step, children: [kept for each in steps if (kept := _without_edits(each, children))]}
        case {"type": "Prepend" | "Strip"}:
            return None
        case {"type": "Metaspace"}:
            return {**step, "prepend_scheme": "never"}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return {**step, "add_prefix_space": False}
    return step
