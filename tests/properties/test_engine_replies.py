"""Whatever SGLang or vLLM sends becomes chunks, or an error of ours."""

import base64
import io
import json
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rolltap._wire.chunks import join_arrays
from rolltap._wire.credentials import ANONYMOUS
from rolltap._wire.errors import RolltapError
from rolltap.router.engines.http.transport import Transport
from rolltap.router.engines.sglang.reply import SglangReply
from rolltap.router.engines.vllm.reply import VllmReply
from rolltap.router.request import Prompt, Request
from rolltap.v1.generation_pb2 import Outputs
from rolltap.v1.worker_pb2 import DescribeResponse
from tests.support.fuzzing import JSON, altered, cuts, damaged
from tests.support.services import run

OUTPUTS = Outputs(top_logprobs=1, sampling_mask="SAMPLING_MASK_MODE_SUPPORT", routed_experts=True)
EXPERTS = np.int32([[[1, 2]], [[3, 4]]])
SPANS = [{"version": "a", "start": 0, "end": 1}, {"version": "b", "start": 1, "end": 2}]


def b64(data):
    return base64.b64encode(data).decode()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


META = {
    "finish_reason": {"type": "length"},
    "completion_tokens": 2,
    "num_retractions": 0,
    "cached_tokens": 0,
    "weight_versions": SPANS,
    "output_token_logprobs": [[-1.0, 5, None], [-2.0, 6, None]],
    "routed_experts": b64(EXPERTS),
}
NESTED = {
    "output_top_logprobs": [[[-1.0, 5, None]], [[-2.0, 6, None]]],
    "output_token_sampling_mask": [[5], [6]],
    "output_token_sampling_logprobs": [[0.0], [0.0]],
}
FLAT = {
    "output_top_logprobs_shape": [2, 1],
    "output_top_logprobs_idx_flat_b64": b64(np.int32([5, 6])),
    "output_top_logprobs_val_flat_b64": b64(np.float32([-1, -2])),
    "output_top_logprobs_val_flat_b64_dtype": "float32",
    "output_token_sampling_mask_row_lengths_b64": b64(np.int32([1, 1])),
    "output_token_sampling_mask_flat_b64": b64(np.int32([5, 6])),
    "output_token_sampling_logprobs_flat_b64": b64(np.float32([0, 0])),
}
ROWS = [{"token_id": t, "logprob": -1.0, "top_logprobs": [{"token_id": t, "logprob": -1.0}] * 2} for t in (5, 6)]
CHOICE = {"token_ids": [5, 6], "finish_reason": "length", "weight_versions": SPANS, "logprobs": {"content": ROWS}}


class Replaying(Transport):
    """Its one response arrives in exactly these pieces, which a socket would not promise."""

    def __init__(self, pieces=()):
        super().__init__("http://127.0.0.1", None, ANONYMOUS, False)
        self.pieces = pieces

    @asynccontextmanager
    async def _open(self, *_):
        yield SimpleNamespace(status=200, content_type="text/event-stream", content=self)

    async def iter_any(self):
        for piece in self.pieces:
            yield piece

    async def all_events(self):
        return [event async for event in self.events("/", {})]


def sglang(reply):
    job = SimpleNamespace(request=Request(outputs=OUTPUTS), prompt=Prompt(np.int32([1])))
    worker = DescribeResponse(model={"layer_count": 1, "vocab_size": 8}, capabilities={"experts_per_token": 2})
    return SglangReply(Replaying(), job, worker, 2).read(reply)


def vllm(event):
    reply = VllmReply(Replaying(), OUTPUTS, "a")
    reply.add(event)
    return reply.rest()


def with_experts(file):
    usage = {"prompt_tokens_details": {"cached_tokens": 0}}
    return {"usage": usage, "choices": [{**CHOICE, "routed_experts": b64(file)}]}


def check(read, reply):
    with suppress(RolltapError):
        for chunk in read(reply):
            assert isinstance(chunk.weight_version, str)
            assert isinstance(chunk.cached_tokens, int) and 0 <= chunk.cached_tokens < 2**32


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(
    ("read", "reply"),
    [(sglang, {"meta_info": META | NESTED}), (sglang, {"meta_info": META | FLAT}), (vllm, with_experts(npy(EXPERTS)))],
)
@given(data=st.data())
def test_an_altered_reply_is_read_or_refused(read, reply, data):
    arrays = join_arrays(read(reply))
    assert (arrays["token_ids"].tolist(), arrays["routed_experts"].tolist()) == ([5, 6], EXPERTS.tolist())
    check(read, data.draw(altered(reply, names=["error"])))


# With no file the reply has no rows, which ReplyCheck refuses.
@given(damaged(st.just(npy(EXPERTS))).filter(len))
@example(npy(EXPERTS))
def test_damaged_expert_rows_are_read_as_numpy_reads_them_or_refused(file):
    try:
        rows = join_arrays(vllm(with_experts(file)))["routed_experts"]
    except RolltapError as refusal:
        assert file != npy(EXPERTS) and refusal.reason == "BAD_WORKER_REPLY"
    else:
        expected = np.load(io.BytesIO(file)).astype(np.int32)
        assert rows.tolist() == np.where(expected.any(axis=(0, 2), keepdims=True), expected, -1).tolist()


@given(st.lists(JSON, max_size=4), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", " "]), st.data())
def test_events_do_not_depend_on_how_the_stream_is_cut(events, ending, space, data):
    lines = [*(json.dumps(event, ensure_ascii=False) for event in events), "[DONE]"]
    stream = "".join(f": ping{ending}data:{space}{line}{ending}{ending}" for line in lines).encode()
    assert run(Replaying(data.draw(cuts(stream))).all_events()) == events

    def outcome(pieces):
        try:
            return run(Replaying(pieces).all_events())
        except RolltapError as failure:
            return failure.reason

    stream = data.draw(damaged(st.just(stream)))
    assert outcome(data.draw(cuts(stream))) == outcome([stream])
