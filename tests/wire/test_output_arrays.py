"""The table of arrays agrees with the protos and the client's types, and a request's schema follows its outputs."""

from dataclasses import fields, replace

import numpy as np
import pytest

from rolltap._wire.output_arrays import ARRAYS, empty_arrays, output_schema, wants_pass_arrays
from rolltap.client import Batch, Rollout, Sample, pad_samples
from rolltap.client._rollout import OPTIONAL_ARRAYS
from rolltap.v1.generation_pb2 import Outputs, RolloutChunk
from rolltap.v1.session_pb2 import GetSamplesResponse
from rolltap.v1.tensor_pb2 import Tensor
from rolltap.v1.worker_pb2 import DescribeResponse

WORKER = DescribeResponse(model={"layer_count": 3}, capabilities={"experts_per_token": 2, "indexer_topk": 5})
IDS, FLOATS = ("int32", (0,)), ("float32", (0,))
MASK = {"mask_sizes": IDS, "mask_token_ids": IDS}


def tensor_fields(message):
    return {field.name for field in message.DESCRIPTOR.fields if field.message_type is Tensor.DESCRIPTOR}


def test_the_protos_have_a_tensor_field_for_each_array_and_no_other():
    assert tensor_fields(RolloutChunk) == set(ARRAYS)
    kept = {name for name, kind in ARRAYS.items() if kind.in_samples}
    assert tensor_fields(GetSamplesResponse) == {*kept, "loss_mask"} - {"prompt_token_ids"}


@pytest.mark.parametrize("result", [Rollout, Sample, Batch])
def test_the_clients_results_have_an_attribute_for_each_optional_array(result):
    others = {name for name, kind in ARRAYS.items() if result is Rollout and not kind.in_samples}
    arrays = {field.name for field in fields(result) if field.type == Sample.__annotations__["top_logprobs"]}
    assert arrays == {*OPTIONAL_ARRAYS, *others}


@pytest.mark.parametrize(
    ("outputs", "added"),
    [
        ({"top_logprobs": 0, "routed_experts": False, "sampling_mask": "SAMPLING_MASK_MODE_NONE"}, {}),
        ({"top_logprobs": 4}, {"top_token_ids": ("int32", (0, 4)), "top_logprobs": ("float32", (0, 4))}),
        ({"sampling_mask": "SAMPLING_MASK_MODE_SELECTED"}, {**MASK, "mask_selected_logprobs": FLOATS}),
        ({"sampling_mask": "SAMPLING_MASK_MODE_SUPPORT"}, {**MASK, "mask_support_logprobs": FLOATS}),
        ({"routed_experts": True}, {"routed_experts": ("int32", (0, 3, 2))}),
        ({"indexer_topk": True}, {"indexer_topk": ("int32", (0, 3, 5))}),
    ],
)
def test_a_schema_has_the_arrays_that_were_asked_for(outputs, added):
    arrays = empty_arrays(output_schema(Outputs(**outputs), WORKER))
    described = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
    assert described == {"token_ids": IDS, "logprobs": FLOATS, **added}
    assert wants_pass_arrays(Outputs(**outputs)) == any(len(shape) == 3 for _, shape in added.values())


def test_a_batch_is_padded_with_the_filler_of_the_table(monkeypatch):
    monkeypatch.setitem(ARRAYS, "routed_experts", replace(ARRAYS["routed_experts"], filler=-7))
    values = dict.fromkeys(field.name for field in fields(Sample))
    values |= {"token_ids": np.int32([4, 5]), "loss_mask": np.int32([0, 1]), "logprobs": np.float32([0, -1])}
    values |= {"aborted": False, "weight_versions": [], "turns": [], "readouts": {}}
    sample = Sample(**values | {"routed_experts": np.int32([[[1, 0]]])})
    assert pad_samples([sample], length=3).routed_experts.tolist() == [[[[1, 0]], [[-7, -7]]]]
