"""Loads the bytes of a model's tokens, for the commands that show requests."""

from importlib.util import find_spec

from rolltap.cli.extras import hide_torch
from rolltap.serving.process.startup import StartupError


def load_token_bytes(model: str, trust_remote_code: bool) -> list[bytes]:
    if find_spec("transformers") is None:
        raise StartupError("a tokenizer needs transformers: run pip install '.[router]' in a rolltap checkout")
    hide_torch()
    from rolltap.router.model.vocabulary import Vocabulary
    from rolltap.serving.model.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(model, trust_remote_code)
    return Vocabulary(tokenizer, max(tokenizer.get_vocab().values()) + 1).token_bytes
