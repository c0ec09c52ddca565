"""Refuses a folder update whose config or tokenizer is not the served model's.

An update replaces the weights alone. Under another config or tokenizer they would give wrong results without an error.
The folder's files are read with the served model's classes, so no code from the folder runs. These functions block.
"""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rolltap._wire.errors import RolltapError, unsupported
from rolltap._wire.model_settings import Settings, differences, forward_settings
from rolltap.serving.model.checkpoints import FOLDER_FIELD, reading

_MAX_NAMED_SETTINGS = 8
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# Encoding this text reveals a change in how a tokenizer normalizes and splits text.
_PROBE = "It's 1234567.89  UPPER lowerCase\n\n\tdef f(x): return x**2 # caf\u00e9 cafe\u0301 \ufb01 \u91dc \U0001f600 "


def check_config(folder: str, served: Any, launched: Settings | None = None) -> None:
    """Refuses a folder whose config changes the forward pass. A folder with no readable config.json passes.

    If one of the two models wraps the other, as a model for images wraps its language model, those are compared.

    Args:
        served: The served model's transformers config.
        launched: Its settings after an engine's launch flags. The folder may have either value of a setting.
    """
    if not os.access(file := Path(folder, "config.json"), os.R_OK):
        return
    with reading(folder):
        stored = json.loads(file.read_bytes())
        model_type = stored.get("model_type", served.model_type)
        if model_type != served.model_type:
            if model_type == served.get_text_config().model_type:
                served = served.get_text_config()
            elif (stored.get("text_config") or {}).get("model_type") != served.model_type:
                raise _refusal(f"holds a {model_type} model, and the served model_type is {served.model_type}")
        found = type(served).from_pretrained(folder, local_files_only=True)
    settings = forward_settings(found.to_dict())
    changed = differences(settings, forward_settings(served.to_dict()))
    if launched:
        changed = {name: pair for name, pair in differences(settings, launched).items() if name in changed}
    if named := [f"{name} is {theirs}, not {ours}" for name, (theirs, ours) in changed.items()]:
        raise _refusal(f"its config differs from the served model's: {'; '.join(named[:_MAX_NAMED_SETTINGS])}")


class TokenizerCheck:
    def __init__(self, served: Any, eos_token_ids: Collection[int]) -> None:
        """`served` is the served model's tokenizer, and `eos_token_ids` are the end tokens of its configs."""
        self._served = served
        self._eos_token_ids = {None, served.eos_token_id, *eos_token_ids}
        self._passed = b""  # a digest of the last files that passed, since loading a large tokenizer takes seconds

    def check(self, folder: str) -> None:
        """Refuses a folder whose tokenizer differs. A folder with no readable tokenizer.json passes."""
        files = [file for name in _TOKENIZER_FILES if os.access(file := Path(folder, name), os.R_OK)]
        if Path(folder, "tokenizer.json") not in files:
            return
        with reading(folder):
            digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
            if digest == self._passed:
                return
            found = type(self._served).from_pretrained(folder, local_files_only=True)
            if difference := self._difference(found):
                raise _refusal(f"its tokenizer differs from the served model's: {difference}")
        self._passed = digest

    def _difference(self, found: Any) -> str | None:
        served = self._served
        theirs, ours = found.get_vocab(), served.get_vocab()
        # A trainer may add a pad token, which the model never reads.
        added_pads = {found.pad_token, served.pad_token} & (theirs.keys() ^ ours.keys())
        if tokens := {token for token, _ in theirs.items() ^ ours.items()} - added_pads:
            token = min(tokens)
            return f"the id of {token[:64]!r} is {theirs.get(token, 'absent')}, not {ours.get(token, 'absent')}"
        if found.eos_token_id not in self._eos_token_ids:
            return f"eos_token is {found.eos_token!r}, not {served.eos_token!r}"
        if _splitting(found) != _splitting(served):
            return "its merges, normalizer or pre-tokenizer split text in another way"
        return None


def _splitting(tokenizer: Any) -> tuple[Any, list[int]]:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # a trainer's last call leaves its truncation and padding in the file
    backend.no_padding()
    return json.loads(backend.to_str())["model"].get("merges"), backend.encode(_PROBE, add_special_tokens=False).ids


def _refusal(problem: str) -> RolltapError:
    return unsupported(
        FOLDER_FIELD, f"{problem}. An update replaces only the weights; start new workers for this model"
    )
