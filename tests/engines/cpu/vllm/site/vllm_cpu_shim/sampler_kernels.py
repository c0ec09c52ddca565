"""Stand-ins for the kernels of vLLM's own sampler. Triton's interpreter takes seconds over a whole vocabulary."""

import numpy as np
import torch


def register():
    from vllm.triton_utils.dispatcher import register_kernels
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    package = "vllm.v1.worker.gpu.sample"
    register_kernels(
        {f"{package}.gumbel._gumbel_sample_kernel": _draw, f"{package}.logprob._topk_log_softmax_kernel": _logprobs_at}
    )
    StructuredOutputsWorker.apply_grammar_bitmask = _apply_grammars


def _apply_grammars(_worker, logits, batch, request_ids, bitmask):
    """Without speculative decoding, each request has one row of logits and one of bits."""
    for request_id, words in zip(request_ids, bitmask, strict=True):
        bits = np.unpackbits(np.array(words).view(np.uint8), count=logits.shape[1], bitorder="little")
        logits[batch.req_ids.index(request_id)].masked_fill_(torch.from_numpy(bits == 0), -torch.inf)


def filter_logits(logits, k, p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def _draw(*arguments, **flags):
    """Its noise follows the seed and the position, as vLLM's does, but has other values."""
    assert not (flags["APPLY_TEMPERATURE"] or flags["HAS_BIAS"])
    best_ids, best_scores, logits = arguments[0], arguments[2], arguments[11]
    slots, seeds, positions, temperatures = arguments[15:19]
    best_scores.fill_(-torch.inf)
    for row, slot in enumerate(slots.tolist()):
        scores = logits[row].float()
        if temperatures[slot] != 0:
            source = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            scores = scores - torch.empty_like(scores).exponential_(generator=source).log()
        best_scores[row, 0], best_ids[row] = scores.max(0)


def _logprobs_at(output, logits, _stride, ids, *_, **__):
    output.copy_(logits.float().log_softmax(-1).gather(1, ids))
