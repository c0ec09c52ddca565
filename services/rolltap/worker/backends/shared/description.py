"""Builds what a worker says of itself, from its model's configs and what its backend can do."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from rolltap._wire.model_settings import settings_text
from rolltap.serving.model.limits import eos_token_ids
from rolltap.serving.model.same_model import TokenizerCheck
from rolltap.serving.model.tokenizer import load_tokenizer
from rolltap.serving.options.validation import MAX_TOP_LOGPROBS
from rolltap.serving.process.startup import StartupError
from rolltap.v1.worker_pb2 import Capabilities, DescribeResponse, Hook, ModelInfo
from rolltap.worker.backends.shared.requests import FIELDS
from rolltap.worker.backends.shared.sampling.grammars import TokenTable
from rolltap.worker.config import WorkerConfig

log = logging.getLogger(__name__)


def describe(
    config: WorkerConfig,
    model_config: Any,
    generation_config: Any,
    context_length: int,
    hooks: Mapping[str, Sequence[int]],
    experts_per_token: int,
    indexer_topk: int = 0,
    probe_hooks: Sequence[Hook] = (),
    edit_hooks: Sequence[Hook] = (),
) -> DescribeResponse:
    text = model_config.get_text_config()
    return DescribeResponse(
        model=ModelInfo(
            name=config.name,
            path=config.model,
            vocab_size=text.vocab_size,
            context_length=context_length,
            layer_count=text.num_hidden_layers,
            settings=settings_text(model_config.to_dict()),
            eos_token_ids=eos_token_ids(model_config, generation_config),
        ),
        capabilities=Capabilities(
            max_running=config.max_running,
            max_top_logprobs=MAX_TOP_LOGPROBS,
            hooks=[Hook(name=name, layers=layers) for name, layers in hooks.items()],
            probe_hooks=probe_hooks,
            edit_hooks=edit_hooks,
            sampling_mask=True,
            experts_per_token=experts_per_token,
            indexer_topk=indexer_topk,
            score=True,
            max_adapters=config.adapter_limit,
            max_adapter_rank=config.adapter_rank_limit,
            fields=sorted(FIELDS),
        ),
        weight_version=config.weight_version,
    )


def read_tokenizer(
    config: WorkerConfig, description: DescribeResponse
) -> tuple[TokenizerCheck, TokenTable] | tuple[None, None]:
    """Returns the check that an update's folder has the model's tokenizer, and the table that grammars need.

    It notes in `description` whether there is a table. A model without a tokenizer is not an error: the worker needs
    none to sample, and the router may load its own from elsewhere.
    """
    try:
        tokenizer = load_tokenizer(config.model, config.trust_remote_code)
    except StartupError:
        log.info("%s has no tokenizer, so the worker takes no constraints, and checks no update's", config.model)
        return None, None
    description.capabilities.grammar = True
    return TokenizerCheck(tokenizer, description.model.eos_token_ids), TokenTable.of(tokenizer, description.model)
