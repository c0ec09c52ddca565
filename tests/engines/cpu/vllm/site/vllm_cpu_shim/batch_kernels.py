"""Stand-ins for the Triton kernels that lay out each pass, without speculative tokens.

They are here only for speed: under Triton's interpreter, the real ones take far longer than a tiny model's pass.
In them, `states` has each request's row in vLLM's tables, and `starts` the bounds of its tokens in the pass.
"""

import torch


def register():
    from vllm.triton_utils.dispatcher import register_kernels
    from vllm.v1.worker.gpu import block_table, buffer_utils, input_batch, model_runner

    model_runner.prepare_prefill_inputs = _copy_prompt_tokens
    model_runner.prepare_pos_seq_lens = _set_positions
    model_runner.combine_sampled_and_draft_tokens = _copy_sampled_tokens
    model_runner.post_update = _record_pass
    block_table.BlockTables.gather_block_tables = _gather_blocks
    block_table.BlockTables.compute_slot_mappings = _find_slots
    buffer_utils.StagedWriteTensor.apply_write = _apply_writes
    register_kernels({f"{input_batch.__name__}._get_num_sampled_and_rejected_kernel": _count_sampled})


def _owners(states, starts):
    """The request of each token, and the token's place among that request's in this pass."""
    counts = starts[: len(states) + 1].diff()
    numbers = torch.repeat_interleave(counts)
    return states[numbers], torch.arange(len(numbers)) - starts[numbers]


def _copy_prompt_tokens(input_ids, _next_tokens, states, starts, all_tokens, _prompt_lengths, computed):
    owners, places = _owners(states, starts)
    input_ids[: len(owners)] = all_tokens[owners, computed[owners] + places]


def _set_positions(states, starts, computed, positions, lengths):
    owners, places = _owners(states, starts)
    positions[: len(owners)] = computed[owners] + places
    lengths.zero_()
    lengths[: len(states)] = computed[states] + starts[: len(states) + 1].diff()


def _copy_sampled_tokens(input_ids, states, last_tokens, starts, lengths, prompt_lengths, *_):
    last_rows = starts[1 : len(states) + 1].long() - 1
    decodes = lengths[: len(states)] > prompt_lengths[states]
    input_ids[last_rows[decodes]] = last_tokens.view(-1)[states[decodes]].to(input_ids.dtype)
    return last_rows


def _count_sampled(sampled, rejected, lengths, _bounds, states, prompt_lengths, *_, **__):
    sampled.copy_(lengths[: len(states)] >= prompt_lengths[states])
    rejected.zero_()


def _record_pass(states, computed, last_tokens, counts, tokens, sampled, _rejected, starts, all_tokens, totals, *_):
    computed[states] += starts[: len(states) + 1].diff()
    states, tokens = states[sampled > 0], tokens[sampled > 0, 0]
    last_tokens.view(-1)[states] = tokens.to(last_tokens.dtype)
    all_tokens[states, totals[states]] = tokens.to(all_tokens.dtype)
    totals[states] += 1
    if counts is not None:
        counts[states, tokens] += 1


def _gather_blocks(tables, states, num_reqs_padded, **_):
    for source, target in zip(tables.block_tables, tables.input_block_tables, strict=True):
        target[: len(states)] = source.gpu[states]
    return tuple(table[:num_reqs_padded] for table in tables.input_block_tables)


def _find_slots(tables, states, starts, positions, num_tokens_padded):
    owners, _ = _owners(states, starts)
    positions = positions[: len(owners)]
    tables.slot_mappings.fill_(-1)
    for slots, table, size in zip(tables.slot_mappings, tables.block_tables, tables.block_sizes, strict=True):
        slots[: len(owners)] = table.gpu[owners, positions // size] * size + positions % size
    return tables.slot_mappings[:, :num_tokens_padded]


def _apply_writes(staged):
    values = [value for chunk in staged._staged_chunks() for value in chunk.tolist()]
    rows, ends = staged.gpu.view(staged.num_rows, -1), staged._staged_write_cu_lens
    writes = zip(staged._staged_write_indices, staged._staged_write_starts, [0, *ends], ends, strict=False)
    for row, column, start, end in writes:
        rows[row, column : column + end - start] = torch.tensor(values[start:end], dtype=staged.dtype)
    staged.clear_staged_writes()
