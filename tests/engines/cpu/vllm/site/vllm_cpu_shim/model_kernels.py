"""Plain-torch stand-ins for the C++ kernels of attention and experts, which only vLLM's CPU build has."""

import torch
from torch import Tensor
from torch.nn import functional


def write_cache(key, value, key_cache, value_cache, slots, *_):
    """A cache is [blocks, heads, block size, head size]. The slot of a padding token is negative."""
    rows = (slots[: len(key)] >= 0).nonzero()[:, 0]
    blocks, places = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[blocks, :, places] = key[rows]
    value_cache[blocks, :, places] = value[rows]


def attend(query, key_cache, value_cache, output, starts, lengths, scale, causal, alibi, window, table, softcap, *rest):
    _, sinks, *_ = rest
    assert causal and alibi is None and sinks is None
    bounds = starts.tolist()
    for row, (start, end, length) in enumerate(zip(bounds, bounds[1:], lengths.tolist(), strict=False)):
        if start == end:
            continue
        blocks = table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        queries = query[start:end].transpose(0, 1)
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < (window if window > 0 else length))
        if softcap:  # the mask that is added to the scores turns them into the capped scores
            scores = queries @ keys.repeat_interleave(len(queries) // len(keys), 0).mT * scale
            mask = torch.where(mask, (scores / softcap).tanh() * softcap - scores, -torch.inf)
        result = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
        output[start:end] = result.transpose(0, 1)


def run_experts(output, rows, gate_up_weights, down_weights, gate_up_bias, down_bias, weights, ids, *_):
    """Only for SiLU experts without a bias."""
    assert gate_up_bias is None and down_bias is None
    _run_experts(output, rows, gate_up_weights, down_weights, weights, ids)


@torch.library.custom_op("vllm_cpu_shim::run_experts", mutates_args=["output"])
def _run_experts(
    output: Tensor, rows: Tensor, gate_up_weights: Tensor, down_weights: Tensor, weights: Tensor, ids: Tensor
) -> None:
    """An op, as the real kernel is, so that torch.compile does not trace it."""
    total = torch.zeros_like(rows)
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(rows[tokens], gate_up_weights[expert]).chunk(2, -1)
        result = functional.linear(functional.silu(gate) * up, down_weights[expert])
        total.index_add_(0, tokens, result * weights[tokens, choices, None].to(rows.dtype))
    output.copy_(total)
