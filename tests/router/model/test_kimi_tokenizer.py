"""A folder laid out as Kimi's, with a small tiktoken file."""

import base64
import json

import pytest

from rolltap.router.model.vocabulary import Vocabulary
from rolltap.serving.model.tokenizer import load_tokenizer
from rolltap.serving.process.startup import StartupError

WORDS = ["bc", "ab", "abc", " a", "12", "123", "1234", "aB", "xyz", "山".encode()[:2], "山", "山a", "'s", "a's"]
TOKENS = [bytes([byte]) for byte in range(256)] + [word if isinstance(word, bytes) else word.encode() for word in WORDS]
END, THINK = len(TOKENS) + 1, len(TOKENS) + 22


def save(folder, think=THINK):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(TOKENS))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {END: {"content": "[EOS]", "special": True}, think: {"content": "<think>", "special": False}}
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": added,
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('this code must not run')")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    return str(folder)


def test_added_tokens_keep_their_ids_and_the_folders_code_does_not_run(tmp_path):
    tokenizer = load_tokenizer(save(tmp_path), trust_remote_code=True)
    assert (tokenizer.eos_token_id, len(tokenizer)) == (END, len(TOKENS) + 256)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}])["input_ids"] == [ord("a"), THINK]
    decoder = Vocabulary(tokenizer, len(tokenizer)).decoder()
    assert decoder.decode([THINK, TOKENS.index("山".encode()), END], last=True) == "<think>山"


def test_text_is_split_by_kimis_pattern_and_merged_by_rank(tmp_path):
    tokenizer = load_tokenizer(save(tmp_path))
    for pieces in ("abc|d", " |abc", "123|4", "a|B", "xyz", "x|y|z|z", "山|a", "a's"):
        ids = tokenizer.encode(pieces.replace("|", ""))
        assert "|".join(TOKENS[token].decode() for token in ids) == pieces


def test_an_added_token_outside_the_reserved_ids_is_refused(tmp_path):
    with pytest.raises(StartupError, match="no room for <think>"):
        load_tokenizer(save(tmp_path, think=THINK + 1000))
