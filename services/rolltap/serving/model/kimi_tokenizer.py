"""Builds Kimi's tokenizer from its tiktoken file, without running the Python code that comes with the model.

transformers' own conversion numbers the added tokens without their gaps, which gives `<think>` another id, and it
splits text by another model's pattern.
"""

import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.hub import cached_file

_RESERVED_IDS = 256  # they follow the file's ranks, and the config names some of them
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}%s{_LOWER}%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"[\p{Han}]+",
    _WORD % ("*", "+"),
    _WORD % ("+", "*"),
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def kimi_config(model: str) -> dict[str, Any] | None:
    """Returns the model's tokenizer config if it is Kimi's. It reads only a folder or the Hugging Face cache."""
    try:
        config = json.loads(_read(model, "tokenizer_config.json", local_files_only=True))
        return dict(config) if "tokenization_kimi." in str(config["auto_map"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def load_kimi_tokenizer(model: str, config: dict[str, Any]) -> Any:
    lines = (line.split() for line in _read(model, "tiktoken.model").splitlines() if line)
    letters = bytes_to_unicode()
    ranks = {"".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in lines}
    backend = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("|".join(_PIECES)), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()

    named = {int(token_id): token for token_id, token in config.get("added_tokens_decoder", {}).items()}
    reserved = range(len(ranks), len(ranks) + _RESERVED_IDS)
    added = [named.get(token_id, {"content": f"<|reserved_token_{token_id}|>"}) for token_id in reserved]
    backend.add_tokens([AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in added])
    for token_id, token in named.items():
        if backend.token_to_id(token["content"]) != token_id:
            raise ValueError(f"tiktoken.model leaves no room for {token['content']} at the id {token_id}")

    roles = {role: config[role] for role in ("bos_token", "eos_token", "pad_token", "unk_token") if config.get(role)}
    names = {role: token if isinstance(token, str) else token["content"] for role, token in roles.items()}
    template = _read(model, "chat_template.jinja", _raise_exceptions_for_missing_entries=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template or config.get("chat_template"), **names
    )


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken merges any two tokens that make a third, and the third's rank decides which comes first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]


def _read(model: str, name: str, **options: Any) -> str:
    path = cached_file(model, name, **options)
    return Path(path).read_text(encoding="utf-8") if path else ""
