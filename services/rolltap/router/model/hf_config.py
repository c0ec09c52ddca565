"""Reads from a model's Hugging Face config the facts that vLLM and SGLang servers do not report."""

from contextlib import suppress
from typing import Any

from transformers import AutoConfig, GenerationConfig

from rolltap._wire.model_settings import settings_text
from rolltap.serving.model.limits import context_length, eos_token_ids, positive_setting
from rolltap.serving.process.startup import model_error
from rolltap.v1.worker_pb2 import Capabilities, DescribeResponse, ModelInfo

_EXPERT_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")


def load_config(name: str, trust_remote_code: bool) -> Any:
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as failure:
        raise model_error(name, failure) from None


def describe_model(name: str, trust_remote_code: bool = False) -> DescribeResponse:
    """Describes a model from its config files, and blocks.

    The only capabilities that it sets are `experts_per_token` and `indexer_topk`.
    """
    config = load_config(name, trust_remote_code)
    try:
        text = config.get_text_config()
        generation_config = None
        with suppress(OSError):  # a model need not have one
            generation_config = GenerationConfig.from_pretrained(name)
        model = ModelInfo(
            name=name,
            vocab_size=text.vocab_size,
            context_length=context_length(config),
            layer_count=text.num_hidden_layers,
            settings=settings_text(config.to_dict()),
            eos_token_ids=eos_token_ids(config, generation_config),
        )
    except Exception as failure:
        raise model_error(name, failure) from None
    replay = Capabilities(
        experts_per_token=positive_setting(text, *_EXPERT_NAMES), indexer_topk=positive_setting(text, "index_topk")
    )
    return DescribeResponse(model=model, capabilities=replay)
