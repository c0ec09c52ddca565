"""Makes a WeightCheck from the trainer's model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rolltap._wire.errors import invalid
from rolltap.audit._model import Head, borrowed, compute_dtype
from rolltap.audit._noise import LOGPROBS, Noise, coarsest
from rolltap.client import WeightCheck

_DEFAULT_TOKENS = 128
_MIN_TOLERANCE = 1e-3  # an engine's float32 kernels may round more than transformers' do


def weight_check(
    model: Any, token_ids: Sequence[int] | None = None, *, sampler_dtype: torch.dtype | None = None
) -> WeightCheck:
    """Runs one sequence through `model`, and returns the check for `update_weights`. The model is left as it was.

    The tolerance is the audit's limit for rounding noise, in the coarser of the two dtypes.

    Args:
        model: A Hugging Face causal model with the new weights.
        token_ids: The sequence. None is 128 tokens drawn evenly from the vocabulary, the same each time.
        sampler_dtype: What the workers compute in. None is bfloat16 for a model on a GPU, and otherwise the model's.
    """
    if not (sampler_dtype is None or (isinstance(sampler_dtype, torch.dtype) and sampler_dtype.is_floating_point)):
        raise invalid("sampler_dtype", f"must be a floating-point torch.dtype, not {sampler_dtype!r}")
    with borrowed(model) as model:
        ids = _sequence(model.config.get_text_config(), token_ids)
        head, logprobs, scales = Head(model), [], []
        head.run(ids.tolist(), lambda module, **inputs: module(**inputs))
        for block, logits in head.blocks(range(len(ids) - 1)):
            targets = torch.as_tensor(ids[block.start + 1 : block.stop + 1], device=logits.device)
            logprobs.append(logits.float().log_softmax(-1).gather(-1, targets[:, None])[:, 0].cpu())
            scales.append(logits.float().abs().amax(-1).cpu())
        usual = torch.float32 if model.device.type == "cpu" else torch.bfloat16
        noise = Noise(coarsest(compute_dtype(model), sampler_dtype or usual))
    if not torch.cat(logprobs).isfinite().all():
        raise invalid("model", "its logprobs are NaN or infinite")
    tolerance = max(noise.limits(LOGPROBS, 1)[1] * float(torch.cat(scales).mean()), _MIN_TOLERANCE)
    return WeightCheck(ids.astype(np.int32), torch.cat(logprobs).numpy(), tolerance)


def _sequence(config: Any, token_ids: Sequence[int] | None) -> Any:
    if token_ids is None:
        length = min(_DEFAULT_TOKENS, getattr(config, "max_position_embeddings", _DEFAULT_TOKENS))
        return np.random.default_rng(0).integers(0, config.vocab_size, length)
    ids = np.array(token_ids.tolist() if isinstance(token_ids, torch.Tensor) else token_ids)
    if (
        ids.ndim != 1
        or len(ids) < 2
        or ids.dtype.kind not in "iu"
        or not 0 <= ids.min() <= ids.max() < config.vocab_size
    ):
        raise invalid("token_ids", f"must be one sequence of at least 2 ids in [0, {config.vocab_size})")
    return ids.astype(np.int64)
