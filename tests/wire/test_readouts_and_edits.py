"""Labels, readouts and edits: their conversion from Python, their checks, and the digest of edits."""

from functools import partial

import numpy as np
import pytest
import torch

from rolltap._wire import edits, readouts, shared_tensors
from rolltap._wire.chunks import Chunk
from rolltap._wire.codec.replies import chunk_field
from rolltap._wire.codec.reply_reader import rollout_chunks
from rolltap._wire.codec.worker_steps import pack_step, unpack_step
from rolltap._wire.labels import label_texts
from rolltap._wire.tensors import from_tensor
from rolltap.client import Ablate, InvalidRequestError, Readout, Steer
from rolltap.client._edits import edit_messages, read_edit
from rolltap.client._readouts import readout_messages
from rolltap.v1.generation_pb2 import GenerateResponse
from rolltap.v1.worker_pb2 import Hook
from tests.support.probe_messages import read_readout, with_digest

HOOKS = [Hook(name="resid_post", layers=[0, 1], width=2), Hook(name="embed", width=2)]


def steer(hook="resid_post", layer=1, **more):
    return Steer(hook, layer, **{"vector": [1, 2], **more})


def probe(name="p", hook="resid_post", layer=1, **more):
    return Readout(name, hook, layer, **{"weight": [1, 2], **more})


def refused_field(check):
    with pytest.raises(InvalidRequestError) as refusal:
        check()
    return refusal.value.field


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("40", ["40", 40, 40.0, np.int8(40), np.array(40), torch.tensor(40), torch.tensor(40.0).bfloat16()]),
        ("0.00001", [1e-5, np.float32(1e-5), torch.tensor(1e-5, requires_grad=True)]),
        ("true", [True, np.True_]),
    ],
)
def test_equal_numbers_give_equal_labels(text, values):
    assert [label_texts({"a": value}) for value in values] == [{"a": text}] * len(values)


@pytest.mark.parametrize(
    "labels",
    [
        *({"a": value} for value in (None, [1], float("nan"), "é" * 513, "\ud800", torch.ones(2))),
        *({name: "a"} for name in ("", 1, "a" * 129)),
        {str(number): "" for number in range(65)},
        ["a"],
    ],
)
def test_bad_labels_are_refused(labels):
    assert refused_field(lambda: label_texts(labels)).startswith("labels")


@pytest.mark.parametrize(
    ("given", "field"),
    [
        (["entropy", "entropy"], "[1].name"),
        (["surprise"], "[0].probe"),
        ([probe("entropy")], "[0].name"),
        ([probe("a/b")], "[0].name"),
        *(([probe(hook=hook)], "[0].probe.hook") for hook in ("attn_pattern", "resid_post:norm", "q", "")),
        *(([probe(layer=layer)], "[0].probe.layer") for layer in (None, 2, "1")),
        ([probe(hook="embed")], "[0].probe.layer"),
        ([probe(hook="blocks.0.hook_resid_post")], "[0].probe.layer"),
        *(
            ([probe(weight=weight)], "[0].probe.weight")
            for weight in (None, "12", 1, [], [1, 2, 3], [1, 1e39], np.ones((257, 2)), np.ones((1, 1, 2)))
        ),
        *(([probe(bias=bias)], "[0].probe.bias") for bias in ([1, 2], np.nan)),
        ([probe(f"p{number}") for number in range(65)], ""),
    ],
)
def test_a_bad_readout_is_refused_by_name(given, field):
    def check():
        messages = readout_messages(given)
        readouts.check(messages)
        readouts.sites(messages, HOOKS)

    assert refused_field(check) == f"outputs.readouts{field}"


@pytest.mark.parametrize(
    ("given", "field"),
    [
        (["steer"], "[0]"),
        *(([steer(layer=layer)], "[0].layers") for layer in (None, [], [0, 0], range(3))),
        *(([steer(vector=vector)], "[0].steer.vector") for vector in ([[1, 2]], [1], [np.inf, 0])),
        *(([steer(scale=scale)], "[0].steer.scale") for scale in (np.nan, 3e38, "4")),
        ([steer(start=-1)], "[0].start"),
        ([steer(tokens=range(2, 5), end=2)], "[0].end"),
        ([Ablate("embed", direction=[0, 0])], "[0].ablate.direction"),
        ([steer(vector=np.ones(32768))] * 65, ""),
    ],
)
def test_a_bad_edit_is_refused_by_name(given, field):
    def check():
        messages = edit_messages(given)
        edits.check(messages)
        edits.sites(messages, HOOKS)

    assert refused_field(check) == f"edits{field}"


def test_messages_convert_back():
    vector = torch.tensor([1, 2], dtype=torch.bfloat16, requires_grad=True)
    given = [steer(layer="0-1", vector=vector, scale=np.float32(4), tokens="output", end=9), Ablate("embed")]
    messages = edit_messages(given)
    assert edits.sites(messages, HOOKS) == [(("resid_post", 0), ("resid_post", 1)), (("embed", None),)]
    assert edit_messages(map(read_edit, messages)) == messages
    messages = readout_messages(["entropy", probe(layer=np.int64(0), weight=np.eye(2), bias=[1, 2])])
    assert readout_messages(map(read_readout, messages)) == messages


def test_edits_have_one_digest_only_if_they_change_the_same_positions_alike():
    def digest(edit, prompt_length=5):
        return edits.digest(edit_messages(edit), prompt_length)

    assert digest(steer(tokens="output")) == digest(steer(start=5), 9) != digest(steer(tokens="output"), 9)
    assert digest([]) == digest(steer(tokens="prompt", start=5)) == b""
    unlike = [steer(), steer(scale=2), steer(layer=0), steer(vector=[1, 3]), steer(end=9), [steer(), steer()]]
    unlike += [Ablate("resid_post", 1), Ablate("resid_post", 1, direction=[1, 2])]
    assert len({digest(edit) for edit in unlike}) == len(unlike)
    (message,) = edit_messages(steer())
    message.steer.vector.CopyFrom(shared_tensors.reference(message.steer.vector))
    assert edits.digest([message], 5) == digest(steer())


def test_a_summary_has_each_outputs_mean_and_maximum_and_no_weights():
    (message,) = readout_messages(probe(weight=np.eye(2)))
    summary = readouts.summary(message, np.float32([[1, -4], [3, -2]]))
    assert (summary.means, summary.maxima) == ([2, -3], [3, -2])
    assert summary.readout.probe.weight.digest == with_digest(np.eye(2, dtype=np.float32)).digest
    assert not summary.readout.probe.weight.tensor.data


@pytest.mark.parametrize("width", [1, 2000])
def test_readouts_cross_both_hops_within_the_size_that_a_chunk_claims(width):
    values = {f"{number:064}": np.full((1, width), number, np.float32) for number in range(64)}
    arrays = {"token_ids": np.int32([7])} | {f"readout/{name}": array for name, array in values.items()}
    (chunk,), _ = unpack_step(pack_step([Chunk(0, arrays)]))
    reply = b"".join(chunk_field(1, chunk))
    assert len(reply) <= chunk.nbytes == Chunk(0, arrays).nbytes
    parsed = GenerateResponse.FromString(reply).chunks[0].readouts
    np.testing.assert_equal({name: from_tensor(tensor) for name, tensor in parsed.items()}, values)
    np.testing.assert_equal(next(rollout_chunks(reply)).arrays, arrays)


def test_edits_that_together_could_overflow_float16_are_refused():
    half = steer(vector=[1, -2], scale=-4000)
    edits.check_size(edit_messages([half, half]), "float16")
    for asked, index in (
        ([half, half, steer(scale=200)], 2),
        ([steer(layer=[0, 1], scale=4100)], 0),
        ([half, half, Ablate("embed", direction=[1, 1])], 1),
    ):
        messages = edit_messages(asked)
        edits.check_size(messages, "bfloat16")
        assert refused_field(partial(edits.check_size, messages, "float16")) == f"edits[{index}].steer.scale"
