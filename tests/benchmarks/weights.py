"""A streamed weight update and a broadcast over gloo, against an update from a folder.

One torch worker stands behind a router. There are two models of about half a gigabyte, since each tensor has a cost of
its own: SmolLM2-135M in float32 has 272 small ones, and one layer of an 8B Llama in bfloat16 has a few large ones.

The cost is the CPU time of the trainer, the router and the worker together, and a ratio is that of the sums over all
rounds. For the folder, it includes saving and deleting the files. The stream and the broadcast send
`named_parameters()`, which are the tensors that the folder holds.

The trainer's extra memory is the growth of its peak resident memory while it streams from a generator that makes a
copy of each tensor, as gathering does. Its unit is the largest tensor.
"""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoModelForCausalLM

from rolltap.client import Broadcast, Client
from tests.benchmarks.measure import Comparison, cpu_seconds, in_turns, peak_kb
from tests.support.models import SMOLLM2, tiny_model
from tests.support.services import process

LAYER_OF_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
    "dtype": "bfloat16",
}


def run(rounds=7):
    with TemporaryDirectory() as folder:
        models = {"large": (tiny_model(folder, **LAYER_OF_8B), "bfloat16"), "small": (SMOLLM2, "float32")}
        return {
            f"{size}_tensors_{name}": comparison
            for size, (path, dtype) in models.items()
            for name, comparison in _compare(path, dtype, rounds).items()
        }


def _compare(path, dtype, rounds):
    model, saving = AutoModelForCausalLM.from_pretrained(path, dtype=dtype), []
    with (
        TemporaryDirectory() as scratch,
        process("worker", "--model", path, "--dtype", dtype, "--device", "cpu", "--kv-cache-mb", 16) as worker,
        process("router", "--worker", f"grpc://{worker.address}", "--data-dir", scratch) as router,
        Client(router.address) as client,
    ):

        def spent():
            return time.process_time() + cpu_seconds(worker.process.pid) + cpu_seconds(router.process.pid)

        def from_folder():
            start = spent()
            with TemporaryDirectory(dir=scratch) as folder:
                model.save_pretrained(folder)
                saving.append(spent() - start)
                client.update_weights(folder, version="folder")
            return spent() - start

        def sent(**options):
            start = spent()
            client.update_weights(model.named_parameters(), version="sent", **options)
            return spent() - start

        sides = {"folder": from_folder, "stream": sent, "broadcast": lambda: sent(broadcast=Broadcast("gloo"))}
        seconds = in_turns(sides, rounds)
        memory = [_extra_memory(client, model.state_dict()) for _ in range(2)]
    comparisons = {f"{name}_cpu": Comparison("CPU seconds", costs) for name, costs in seconds.items()}
    comparisons["saving_cpu"] = Comparison("CPU seconds, of the folder's", saving[1:])
    for name, most in (("stream", 1.5), ("broadcast", None)):
        ratio = sum(seconds[name]) / sum(seconds["folder"])
        comparisons[f"{name}_vs_folder"] = Comparison("times the CPU", [ratio], most=most)
    return comparisons | {"stream_memory": Comparison("tensors", memory, most=2)}


def _extra_memory(client, state):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_kb(os.getpid())
    client.update_weights(((name, value.clone()) for name, value in state.items()), version="copies")
    return 1024 * (peak_kb(os.getpid()) - before) / max(value.nbytes for value in state.values())
