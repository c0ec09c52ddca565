"""Loads a model's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from rolltap.serving.model.kimi_tokenizer import kimi_config, load_kimi_tokenizer
from rolltap.serving.process.startup import StartupError, model_error


def load_tokenizer(model: str, trust_remote_code: bool = False, *, flag: str | None = "--model") -> Any:
    """Raises StartupError if the model has no fast tokenizer. The advice names `flag`, or None for an argument."""
    advice = f"give {f'{flag} ' if flag else ''}the Hugging Face name or the folder of a model with a tokenizer.json"
    try:
        tokenizer = _load(model, trust_remote_code)
    except Exception as failure:
        raise model_error(model, failure, advice) from None
    # For a folder without tokenizer files, transformers makes a tokenizer of nothing but special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise StartupError(f"{model!r} has no tokenizer.json: {advice}")
    return tokenizer


def _load(model: str, trust_remote_code: bool) -> Any:
    if not kimi_config(model):
        try:
            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
        except Exception:
            if not kimi_config(model):
                raise
    # On a first load from the Hub, the config is in the cache only now.
    return load_kimi_tokenizer(model, config) if (config := kimi_config(model)) else tokenizer
