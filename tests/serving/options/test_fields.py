"""Every field of a request either changes what an engine is asked to do, or is refused by name."""

from contextlib import asynccontextmanager
from unittest.mock import Mock, patch

import numpy as np
import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.chunks import join_arrays
from rolltap._wire.errors import RolltapError
from rolltap._wire.tensors import to_tensor
from rolltap.cli.commands.generate import command
from rolltap.client import Client, Options
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.engine import HttpEngine
from rolltap.router.engines.sglang import adapter as sglang_adapter
from rolltap.router.fleet.worker import Worker
from rolltap.router.fronts.http.fields import SamplingFields
from rolltap.router.request import Request
from rolltap.serving.options.fields import ROUTER_FIELDS
from rolltap.v1.generation_pb2 import Constraint, GenerateRequest, Outputs, Sampling
from rolltap.v1.worker_pb2 import DescribeResponse, Submission
from rolltap.worker.backends.shared.requests import FIELDS, decode_request
from rolltap.worker.rpc.submissions import check_submission
from tests.router.engines.test_sglang import PROMPT, Rollout, model  # noqa: F401
from tests.support import vllm
from tests.support.canned import router
from tests.support.services import in_process
from tests.support.sglang import FakeSglang

HOOKED = {"capture.hooks": ["resid_post"]}
# For each field, a value that asks for something, and the other fields that the value needs.
EXAMPLES = {
    "stream": (True, {}),
    "sampling.max_tokens": (2, {}),
    "cache_salt": ("a", {}),
    "sampling.min_tokens": (2, {}),
    "sampling.temperature": (0.5, {}),
    "sampling.top_k": (5, {}),
    "sampling.top_p": (0.5, {}),
    "sampling.min_p": (0.5, {}),
    "sampling.seed": (2, {}),
    "sampling.stop_token_ids": ([9], {}),
    "sampling.ignore_eos": (True, {}),
    "sampling.repetition_penalty": (1.5, {}),
    "sampling.frequency_penalty": (1, {}),
    "sampling.presence_penalty": (1, {}),
    "sampling.logit_bias": ({9: 1}, {}),
    "outputs.top_logprobs": (2, {}),
    "outputs.chosen_token_ids": (to_tensor(np.int32([9, 3])), {}),
    "outputs.ranks": (True, {}),
    "outputs.readouts": ([{"name": "entropy"}], {}),
    "edits": ([{"hook": "resid_post", "layers": [1], "ablate": {}}], {}),
    "outputs.sampling_mask": ("SAMPLING_MASK_MODE_SUPPORT", {"sampling.temperature": 0}),
    "outputs.routed_experts": (True, {}),
    "outputs.indexer_topk": (True, {}),
    "outputs.routed_experts_start": (1, {"outputs.routed_experts": True}),
    "capture.hooks": (["resid_post"], {}),
    "capture.layers": ([1], HOOKED),
    "capture.tokens": ("CAPTURED_TOKENS_OUTPUT", HOOKED),
    "capture.start": (1, HOOKED),
    "capture.end": (2, HOOKED),
    "capture.dtype": ("DATA_TYPE_FLOAT16", HOOKED),
}
CAPTURE = {path for path in EXAMPLES if path.startswith("capture.")}
IN_THE_PASS = {"outputs.readouts", "edits", *CAPTURE}
FILTERS = {"sampling.top_k", "sampling.top_p", "sampling.min_p"}
PENALTIES = {path for path in EXAMPLES if "penalty" in path}
BEFORE_LOGPROBS = {"sampling.temperature", "sampling.logit_bias", "sampling.min_tokens", *PENALTIES}


def options(paths):
    """The options of a request with these fields, as keywords of a Request or a Submission."""
    nested = {"sampling": {"max_tokens": 4, "seed": 1}, "outputs": {}}
    for path, value in paths.items():
        part, _, name = path.partition(".")
        nested[part] = {**nested.get(part, {}), name: value} if name else value
    request = GenerateRequest(**nested)
    return {name: getattr(request, name) for name in nested}


async def refused_and_ignored(parameters):
    """Sets each field in turn. Returns those that were refused, and those that left the engine's parameters alone."""
    refused, ignored = set(), set()
    for path, (value, needs) in EXAMPLES.items():
        try:
            if await parameters({**needs, path: value}) == await parameters(needs):
                ignored.add(path)
        except RolltapError as refusal:
            assert (refusal.reason, refusal.field) == ("UNSUPPORTED_FIELD", "capture" if path in CAPTURE else path)
            refused.add(path)
    return refused, ignored


@asynccontextmanager
async def http_parameters(serving):
    """Yields a function that gives the body that the server got, and the arrays that the adapter made of its reply."""

    async def parameters(paths):
        request, rollout = Request(**options(paths)), Rollout()
        if refusal := worker.refusal(request):
            raise refusal
        worker.submit(Job(request, PROMPT, [rollout], Timestamp()))
        assert (await rollout.ended()).failure is None
        return server.bodies[-1] | {"rid": None, "request_id": None}, set(join_arrays(rollout.chunks))

    async with serving as server:
        worker = Worker(HttpEngine(server.url, None), None)
        try:
            worker.description = await worker.engine.check(60)
            yield parameters
        finally:
            await worker.engine.close()


def torch_worker(fields):
    return DescribeResponse(
        model={"vocab_size": 16, "context_length": 64, "layer_count": 2, "eos_token_ids": [2]},
        capabilities={
            "max_top_logprobs": 8,
            "sampling_mask": True,
            "experts_per_token": 2,
            "indexer_topk": 2,
            "hooks": [{"name": "resid_post", "layers": [0, 1]}],
            "edit_hooks": [{"name": "resid_post", "layers": [0, 1]}],
            "fields": fields,
        },
    )


def submission(paths):
    return Submission(
        prompt_token_ids=to_tensor(np.int32([4, 5, 6])),
        rollouts=[{"key": 1, "request_id": "a"}],
        request_time={"seconds": 1},
        **options(paths),
    )


def test_each_field_of_the_protos_has_an_example():
    paths = set()
    for field in GenerateRequest.DESCRIPTOR.fields:
        if field.message_type and not field.is_repeated and field.name not in ROUTER_FIELDS:
            paths |= {f"{field.name}.{inner.name}" for inner in field.message_type.fields}
        else:
            paths.add(field.name)
    assert paths == {*EXAMPLES, *ROUTER_FIELDS}


async def test_sglang_honours_or_refuses_each_field(model):  # noqa: F811
    async with http_parameters(FakeSglang(model).listening()) as parameters:
        assert await refused_and_ignored(parameters) == (
            {"sampling.repetition_penalty", "outputs.ranks", *IN_THE_PASS},
            set(),
        )


@pytest.mark.parametrize(("mode", "refused"), [("raw_logprobs", BEFORE_LOGPROBS), ("processed_logprobs", FILTERS)])
async def test_vllm_honours_or_refuses_each_field(model, mode, refused):  # noqa: F811
    async with http_parameters(vllm.StandIn(model, logprobs_mode=mode, routed_experts=True).serve()) as parameters:
        # vLLM is always asked for a stream. The adapter honours `stream` by how often it passes the tokens on.
        assert await refused_and_ignored(parameters) == ({*refused, "outputs.indexer_topk", *IN_THE_PASS}, {"stream"})


async def test_the_torch_backend_honours_each_field():
    async def parameters(paths):
        check_submission(submission(paths), torch_worker(FIELDS))
        request = decode_request(submission(paths), torch_worker(FIELDS), None)
        request.arrived = 0
        return repr(request)

    assert await parameters({}) == await parameters({})
    assert await parameters(HOOKED) == await parameters(HOOKED)
    assert await refused_and_ignored(parameters) == (set(), set())


@pytest.mark.parametrize("path", EXAMPLES)
def test_a_worker_refuses_a_field_that_its_backend_does_not_declare(path):
    value, needs = EXAMPLES[path]
    with pytest.raises(RolltapError) as refusal:
        check_submission(submission({**needs, path: value}), torch_worker(FIELDS - {path}))
    assert (refusal.value.reason, refusal.value.field) == ("UNSUPPORTED_FIELD", path)


def test_the_router_refuses_a_field_that_an_adapter_does_not_declare(tiny_llama, monkeypatch):
    monkeypatch.setattr(sglang_adapter, "FIELDS", sglang_adapter.FIELDS - {"sampling.min_p", "sampling.ignore_eos"})
    with in_process(FakeSglang(tiny_llama).listening()) as server, router(server) as address, Client(address) as client:
        with pytest.raises(RolltapError) as refusal:
            client.generate([[4, 5]], max_tokens=2, min_p=0.5)
        assert (refusal.value.reason, refusal.value.field) == ("UNSUPPORTED_FIELD", "sampling.min_p")
        assert not server.bodies
        # A false switch asks for nothing, and the router enforces stop strings itself.
        assert len(client.generate([[4, 5]], max_tokens=2, ignore_eos=False, stop="never")[0].token_ids) == 2


def test_the_client_the_command_line_and_http_offer_each_option():
    sampling = set(Sampling.DESCRIPTOR.fields_by_name)
    expected = {*sampling, *Outputs.DESCRIPTOR.fields_by_name, *GenerateRequest.DESCRIPTOR.fields_by_name}
    expected |= {*Constraint.DESCRIPTOR.fields_by_name}
    expected -= {"sampling", "outputs", "constraint", "prompts", "seeds", "stream", "idempotency_key"}
    assert set(Options.__annotations__) == expected
    with patch.object(command, "Sampler", side_effect=InterruptedError) as sampler, pytest.raises(InterruptedError):
        command.generate(Mock(), "Hello", login=None)
    assert set(sampler.call_args.args[0]) == expected - {"edits"}  # arrays are not typed on a command line
    assert {*SamplingFields.model_fields, "max_tokens", "seed"} == sampling  # each dialect has its own names for two
