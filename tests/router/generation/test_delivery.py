"""What a worker sends is what the caller gets."""

import gc
from itertools import product

import grpc
import numpy as np
import pytest

from rolltap._wire.chunks import STOP
from rolltap._wire.tensors import from_tensor
from rolltap.client import RolltapError
from rolltap.router.generation.dispatch import Dispatch
from rolltap.router.generation.rollout import RoutedRollout
from rolltap.router.request import Request
from rolltap.v1.generation_pb2 import GenerateRequest
from rolltap.v1.generation_pb2_grpc import GenerationServiceStub
from tests.support.canned import VOCAB_SIZE, canned_arrays
from tests.support.services import eventually


def assert_canned(rollout, prompt, sample, tokens, k):
    assert rollout.prompt_token_ids.tolist() == prompt
    for name, expected in canned_arrays(prompt, sample, tokens, k).items():
        actual = getattr(rollout, name)
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
        assert actual.flags.writeable


def test_arrays_arrive_bit_for_bit_in_prompt_order(canned, connect):
    client = connect(canned(max_running=2), canned(max_running=3))
    prompts = [[index + 1, 7] for index in range(20)]
    rollouts = client.generate(prompts, n=3, max_tokens=9, top_logprobs=128)
    assert [rollout.index for rollout in rollouts] == list(range(60))
    assert len({rollout.request_id for rollout in rollouts}) == 60
    for rollout in rollouts:
        assert_canned(rollout, prompts[rollout.index // 3], rollout.index % 3, 9, 128)
        assert (rollout.finish_reason, rollout.weight_versions) == ("length", [("canned", 0, 9)])


def test_unset_options_stay_unset_and_zero_stays_zero(canned, connect):
    worker = canned()
    [rollout] = connect(worker).generate([[1]], temperature=0, seed=0, top_p=None)
    assert [field.name for field, _ in worker.submissions[0].sampling.ListFields()] == ["temperature", "seed"]
    assert not worker.submissions[0].HasField("capture")
    assert rollout.top_token_ids is None
    assert rollout.top_logprobs is None


def test_a_large_n_keeps_its_sample_indices(canned, connect):
    rollouts = connect(canned()).generate([[5]], n=300, max_tokens=2)
    assert len(rollouts) == 300
    for sample, rollout in enumerate(rollouts):
        assert_canned(rollout, [5], sample, 2, 0)


def test_the_stream_adds_up_to_the_reply(canned, connect):
    client = connect(canned())
    whole = client.generate([[1], [2]], max_tokens=30, top_logprobs=3)
    pieces = list(client.stream([[1], [2]], max_tokens=30, top_logprobs=3))
    assert len(whole) == 2
    for rollout in whole:
        own = [piece for piece in pieces if piece.index == rollout.index]
        assert [piece.finish_reason for piece in own] == [None] * 29 + ["length"]
        assert [piece.weight_versions for piece in own] == [[("canned", t, t + 1)] for t in range(30)]
        assert "".join(piece.text for piece in own) == rollout.text
        np.testing.assert_array_equal(np.concatenate([piece.top_logprobs for piece in own]), rollout.top_logprobs)


def test_a_stub_with_default_limits_receives_a_long_prompt_and_a_long_rollout(canned, connect):
    prompt = [3] * 1_100_000
    request = GenerateRequest(
        prompts=[{"token_ids": {"ids": prompt}}], sampling={"max_tokens": 4200}, outputs={"top_logprobs": 128}
    )
    with grpc.insecure_channel(connect(canned()).address) as channel:
        chunks = [chunk for reply in GenerationServiceStub(channel).Generate(request) for chunk in reply.chunks]
    for name, expected in {"prompt_token_ids": prompt, **canned_arrays(prompt, 0, 4200, 128)}.items():
        pieces = [from_tensor(getattr(chunk, name)) for chunk in chunks if chunk.HasField(name)]
        np.testing.assert_array_equal(np.concatenate(pieces), expected)
    assert [bool(chunk.request_id) for chunk in chunks] == [True] + [False] * (len(chunks) - 1)
    assert [bool(chunk.finish_reason) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


@pytest.mark.parametrize(
    ("field", "tamper"),
    [
        ("top_logprobs", lambda arrays: {name: a for name, a in arrays.items() if name != "top_logprobs"}),
        ("top_token_ids", lambda arrays: {**arrays, "top_token_ids": arrays["top_token_ids"][:, :2]}),
        ("logprobs", lambda arrays: {**arrays, "logprobs": arrays["logprobs"][1:]}),
        ("token_ids", lambda arrays: {**arrays, "token_ids": -arrays["token_ids"]}),
        ("token_ids", lambda arrays: {}),
    ],
)
def test_a_wrong_reply_fails_its_call_and_names_worker_and_field(canned, connect, field, tamper):
    worker = canned()
    worker.tamper = lambda submission, arrays: tamper(arrays) if submission.outputs.top_logprobs else arrays
    client = connect(worker)
    with pytest.raises(RolltapError, match=f"{worker.url}: {field}") as caught:
        client.generate([[1]], top_logprobs=4)
    assert (caught.value.reason, caught.value.field) == ("BAD_WORKER_REPLY", field)
    assert_canned(client.generate([[1]])[0], [1], 0, 4, 0)


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"sampling": {"stop": ["never said"]}}], ids=str)
def test_one_id_outside_the_vocabulary_fails_its_call_wherever_it_is(canned, connect, options):
    worker = canned()
    with grpc.insecure_channel(connect(worker).address) as channel:
        for token_id, place in product([-1, VOCAB_SIZE], range(3)):
            worker.script = lambda *_, token_id=token_id, place=place: np.insert([5, 6], place, token_id).tolist()
            worker.ending = STOP  # so that the last token has no text
            request = GenerateRequest(prompts=[{"token_ids": {"ids": [1]}}], **options)
            with pytest.raises(grpc.RpcError, match="token_ids has an id outside the vocabulary"):
                list(GenerationServiceStub(channel).Generate(request))


def test_a_slow_reader_stalls_nobody_and_loses_nothing(canned, connect):
    worker = canned(max_running=1)
    client = connect(worker, max_unread_mb=16)
    prompts = [[index] for index in range(120)]  # 120 MB of output
    request = GenerateRequest(
        prompts=[{"token_ids": {"ids": ids}} for ids in prompts],
        sampling={"max_tokens": 1000},
        outputs={"top_logprobs": 128},
    )
    with grpc.insecure_channel(client.address) as channel:
        unread = GenerationServiceStub(channel).Generate(request)
        eventually(lambda: worker.submissions)
        for _ in range(130):
            assert_canned(client.generate([[200]])[0], [200], 0, 4, 0)
        assert len(worker.submissions) < 130 + 120
        assert sum(bool(chunk.finish_reason) for reply in unread for chunk in reply.chunks) == 120


def test_a_reader_past_its_limit_is_told_and_its_rollouts_stop(canned, connect):
    worker = canned()
    client = connect(worker, max_unread_mb=1)
    request = GenerateRequest(
        prompts=[{"token_ids": {"ids": [1]}}], sampling={"max_tokens": 100_000}, outputs={"top_logprobs": 128}
    )
    with grpc.insecure_channel(client.address) as channel:
        unread = GenerationServiceStub(channel).Generate(request)
        eventually(lambda: worker.cancelled)
        with pytest.raises(grpc.RpcError, match="--max-unread-mb") as caught:
            list(unread)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("top_logprobs", [0, 8], ids=["every worker can", "one worker refuses"])
def test_a_call_is_freed_without_the_cycle_collector(canned, connect, top_logprobs):
    def alive():
        return sum(type(each) in (RoutedRollout, Dispatch, Request) for each in gc.get_objects())

    client = connect(canned(), canned(max_top_logprobs=4))
    gc.collect()
    gc.disable()
    try:
        before = alive()
        for _ in range(10):
            client.generate([[1, 2]] * 2, n=4, max_tokens=8, top_logprobs=top_logprobs)
        eventually(lambda: alive() <= before + 3)  # a loop's variable may hold the last of each
    finally:
        gc.enable()
