"""The CPU's quicker ways to decode give the values of a plain forward pass."""

import pytest
import torch

from rolltap.worker.backends.torch.runners.packed_reads import Read, in_batches, split_prefixes
from rolltap.worker.backends.torch.weights.folder import stage_folder
from tests.support.models import tiny_model
from tests.worker.harness import Bench, prompt, submission


def test_a_prefix_is_read_once_where_that_saves_enough():
    long, short = list(range(20)), [20]
    reads = [Read([0], [*long, 30], 321), Read([1], [*short, 31], 20), Read([2], [*long, 32, 33], 340)]
    reads += Read([3], [*short, 34], 17), Read([4], [35], 3)
    prefixes, rest = split_prefixes(reads)
    assert prefixes == [Read([0, 2], tuple(long), 320)]
    assert sorted(rest) == [Read([0], [30], 1), reads[1], Read([2], [32, 33], 20), *reads[3:]]


def test_a_batch_has_one_number_of_rows_and_similar_lengths():
    reads = [Read(range(rows), [], length) for rows, length in [(2, 100), (1, 90), (1, 100), (1, 9), (1, 95)]]
    batches = [[read.length for read in batch] for batch in in_batches(reads, max_slots=200)]
    assert batches == [[100, 95], [90], [9], [100]]


def test_samples_that_read_their_prompt_together_get_their_own_values(make_bench, dtype):
    bench = make_bench(dtype=dtype, max_step_tokens=200)
    system = prompt(140)
    groups = [(system + prompt(20), 3), (system + prompt(37), 3), (prompt(96), 5), (prompt(9), 2)]
    groups += [(system + prompt(3, seed), 1) for seed in range(3)]
    requests = [
        bench.submit(submission(tokens, n, k=4, max_tokens=20 - number)) for number, (tokens, n) in enumerate(groups)
    ]
    bench.finish()
    for request in requests:
        bench.check(request)


@pytest.mark.parametrize("tied", [False, True])
def test_prearranged_weights_follow_an_update(tmp_path, tied):
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
    old, new = (tiny_model(tmp_path / str(seed), "qwen2", seed, tie_word_embeddings=tied, **wide) for seed in (0, 1))
    bench = Bench(old)
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert "forward" in vars(bench.module.lm_head)
    for bench.model in (old, new):
        bench.engine.update(bench.model, stage_folder(bench.module, bench.model))
        request = bench.submit(submission(prompt(70), n=2, k=4, max_tokens=3))
        bench.finish()
        bench.check(request)
