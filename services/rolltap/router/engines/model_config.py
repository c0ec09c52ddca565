"""What an outside engine does not say about its model, read from the model's own files."""

from contextlib import suppress
from typing import Any

from transformers import AutoConfig, GenerationConfig

from rolltap._wire.model_settings import settings_text
from rolltap.serving.startup import model_error
from rolltap.v1.worker_pb2 import Capabilities, DescribeResponse, ModelInfo

_DEFAULT_CONTEXT = 2048
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length")
_EXPERT_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")


def describe_model(name: str, trust_remote_code: bool = False) -> DescribeResponse:
    """Blocks. Of the capabilities, it sets only `experts_per_token` and `indexer_topk`."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        text = config.get_text_config()
        sources: list[Any] = [config, text]
        with suppress(OSError):  # a model need not have one
            sources.append(GenerationConfig.from_pretrained(name))
        ends: set[int] = set()
        for source in sources:
            ids = getattr(source, "eos_token_id", None)
            ends.update([ids] if isinstance(ids, int) else ids or ())
        model = ModelInfo(
            name=name,
            vocab_size=text.vocab_size,
            context_length=_size(text, *_CONTEXT_NAMES) or _DEFAULT_CONTEXT,
            layer_count=text.num_hidden_layers,
            settings=settings_text(config.to_dict()),
            eos_token_ids=sorted(token for token in ends if 0 <= token < text.vocab_size),
        )
    except Exception as failure:
        raise model_error(name, failure) from None
    replay = Capabilities(experts_per_token=_size(text, *_EXPERT_NAMES), indexer_topk=_size(text, "index_topk"))
    return DescribeResponse(model=model, capabilities=replay)


def _size(config: Any, *names: str) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
