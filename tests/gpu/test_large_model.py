"""Prints the torch backend's speed and memory on a model the size of Llama 3 8B."""

import resource
import shutil
import time
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from rolltap._wire.chunks import LENGTH
from tests.support.models import SMALL
from tests.worker.calls import failure_of
from tests.worker.harness import NORM, from_folder, prompt, submission, weight_parts

LARGE = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
STEPS = 16


@pytest.fixture
def model(tmp_path, device):
    with torch.device(device):
        config = LlamaConfig(**LARGE if device == "cuda" else SMALL)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "model")
    torch.cuda.empty_cache()
    yield str(tmp_path / "model")
    shutil.rmtree(tmp_path / "model")


def test_speed(start_worker, model):
    worker = start_worker(model, kv_cache_mb=8192)

    def run(batch, layers):
        worker.sink.sent.clear()
        results = worker.run(submission(prompt(32), n=batch, k=128, layers=layers, max_tokens=STEPS))
        assert [len(result.tokens) for result in results] == [STEPS] * batch
        rows = sum(length for each in worker.sink.sent for length in each.lengths)
        assert rows == (32 + batch * (STEPS - 1) if layers else 0)

    for batch in (1, 32, 256):
        for layers in (None, [1]):
            with torch.profiler.profile() as profile:  # also the warm-up
                run(batch, layers)
            counts = Counter(
                "kernels" if event.device_type.name == "CUDA" else "syncs" if "Synchronize" in event.name else "other"
                for event in profile.events()
            )
            began = time.perf_counter()
            run(batch, layers)
            rate = batch * STEPS / (time.perf_counter() - began)
            each = f"{counts['kernels'] / STEPS:.0f} kernels and {counts['syncs'] / STEPS:.1f} syncs a step"
            print(f"batch {batch}, capture {'on' if layers else 'off'}: {rate:.0f} tokens/s, {each}")


def test_updates_under_load(start_worker, model, device):
    worker = start_worker(model, kv_cache_mb=8192)
    message, _ = worker.stall(prompt(32), n=32)
    began = time.perf_counter()
    worker.update(from_folder(model))
    seconds = time.perf_counter() - began
    assert NORM in str(failure_of(lambda: worker.update(weight_parts({NORM: torch.ones(3)}))))
    worker.sink.make_room()
    for result in worker.wait(message):
        assert (result.finish_reason, result.chunks[0].weight_version, result.chunks[-1].weight_version) == (
            LENGTH,
            "0",
            "new",
        )
        assert np.isfinite(result["logprobs"]).all()
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    on_device = torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else 0
    print(
        f"an update took {seconds:.1f} s; the peaks were {host:.1f} GiB on the host and {on_device:.1f} GiB on the GPU"
    )
