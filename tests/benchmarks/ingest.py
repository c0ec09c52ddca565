"""Acknowledged MB/s of activations, against the same bytes appended to a file and fsynced.

The activations are SmolLM2's residual stream in float32: 30 layers, for requests of 128 tokens of this project's
manual. They are computed once, and sent over and over under random request ids, each with its record.

Our side is the shipped sender and `rolltap telemetry` with its defaults, on an empty store. It sends for 30 s, and the
clock stops when all is acknowledged. So gRPC, checksums, syncs and the merges of that time are included. The peer
appends for 30 s to a file on the same disk, and syncs it after as many bytes as one of our full commits has.
"""

import itertools
import os
import tempfile
import time
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.rows import Rows
from rolltap._wire.sender import Sender
from rolltap._wire.tensors import to_tensor
from rolltap.client import TelemetryClient
from rolltap.serving.process.allocator import reuse_buffers
from rolltap.telemetry.write.commits import GROUP_BYTES
from rolltap.v1.telemetry_pb2 import RequestRecord, Series
from tests.benchmarks.measure import Comparison, in_turns
from tests.support.services import process

ROOT = Path(__file__).parents[2]
HOOK = "resid_post"
REQUESTS, TOKENS = 8, 128


def real_activations():
    """[requests, layers, tokens, hidden]"""
    import torch
    from transformers import AutoModel, AutoTokenizer

    from tests.support.models import SMOLLM2

    token_ids = AutoTokenizer.from_pretrained(SMOLLM2).encode((ROOT / "docs/reference/python/telemetry.md").read_text())
    model, taken = AutoModel.from_pretrained(SMOLLM2, dtype=torch.float32), []
    for layer in model.layers:
        layer.register_forward_hook(lambda module, inputs, output: taken.append(output))
    with torch.inference_mode():
        model(torch.tensor(token_ids[: REQUESTS * TOKENS]).view(REQUESTS, TOKENS))
    return torch.stack(taken, 1).numpy()


@contextmanager
def scratch():
    """A folder on the project's disk. The system's temporary folder may be in memory."""
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        yield Path(folder)
    os.sync()  # so that the next round does not pay for the deletion


def send(sender, layers):
    """Hands over a new request with these activations, [layers, tokens, hidden]. Returns its id."""
    request_id, began, (depth, tokens, _) = uuid.uuid4().hex, Timestamp(), layers.shape
    began.GetCurrentTime()
    sender.wait_for_room()
    sender.send_rows(Rows("m", request_id, 0, began, 0, {(HOOK, layer): [rows] for layer, rows in enumerate(layers)}))
    record = RequestRecord(
        request_id=request_id,
        model="m",
        request_time=began,
        token_ids=to_tensor(np.arange(tokens + 1, dtype=np.int32)),
        prompt_length=tokens,
        series=[Series(hook=HOOK, layers=range(depth), end=tokens)],
    )
    sender.send_record(record)
    return request_id


def repeating(activations, seconds):
    deadline = time.perf_counter() + seconds
    return itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.cycle(activations))


def ingest(address, activations, seconds):
    """Returns the MB/s, having checked a few of the requests."""
    reuse_buffers()  # as the sender's process does when it is a worker
    with closing(Sender(address)) as sender:
        began = time.perf_counter()
        sent = [(send(sender, layers), layers) for layers in repeating(activations, seconds)]
        sender.flush()
        rate = len(sent) * activations[0].nbytes / 1e6 / (time.perf_counter() - began)
    with TelemetryClient(address) as store:
        for request_id, layers in (sent[0], sent[len(sent) // 2], sent[-1]):
            assert store.read(request_id, HOOK, len(layers) - 1).tobytes() == layers[-1].tobytes()
    return rate


def through_the_service(activations, seconds):
    with scratch() as folder, process("telemetry", "--data-dir", folder) as child:
        return ingest(child.address, activations, seconds)


def into_a_file(activations, seconds):
    data = activations.reshape(-1).view(np.uint8)
    groups = data[: len(data) // GROUP_BYTES * GROUP_BYTES].reshape(-1, GROUP_BYTES)
    with scratch() as folder, (folder / "activations").open("ab", buffering=0) as file:
        began = time.perf_counter()
        for group in repeating(groups, seconds):
            file.write(group)
            os.fsync(file.fileno())
        return file.tell() / 1e6 / (time.perf_counter() - began)


def run(rounds=2, seconds=30):
    activations = real_activations()
    sides = {
        "ours": lambda: through_the_service(activations, seconds),
        "file": lambda: into_a_file(activations, seconds),
    }
    rates = in_turns(sides, rounds, warm_up=False)
    return {"ingest_vs_fsynced_file": Comparison("MB/s", rates["ours"], rates["file"])}
