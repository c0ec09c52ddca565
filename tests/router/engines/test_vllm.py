import asyncio
import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig

from rolltap._wire.chunks import ABORT, LENGTH, join_arrays, weight_spans
from rolltap._wire.errors import RolltapError
from rolltap.client import Client
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.engine import HttpEngine
from rolltap.router.generation.reply_checks import BadReply, ReplyCheck, ReplyShapes
from rolltap.router.request import Prompt, Request
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_WAIT, WeightsSource
from rolltap.v1.generation_pb2 import SAMPLING_MASK_MODE_SUPPORT, Outputs, Sampling
from tests.support import canned, vllm
from tests.support.models import some_weights
from tests.support.services import eventually, in_process, run

PROMPT = Prompt(np.array([5, 6, 7], np.int32))
RAW, PROCESSED = "raw_logprobs", "processed_logprobs"


def on_loop(function, *arguments):
    async def call():
        return function(*arguments)

    return run(call())


def recorded(name):
    lines = (Path(__file__).parent / "vllm_exchanges" / f"{name}.txt").read_text().splitlines()[3:]
    return [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]


class Rollout:
    request_id = "r"

    def __init__(self, engine, *, sample_index=0, stream=True, outputs=None, options=None, resumed=0, **sampling):
        self.sample_index, self.chunks, self.failure = sample_index, [], None
        request = Request(
            1, Sampling(**sampling), Outputs(**outputs or {}), None, stream, options or {}, resumed_tokens=resumed
        )
        engine.check_request(request)
        self.check = ReplyCheck(request, PROMPT, ReplyShapes(request, run(engine.check(30))))
        on_loop(engine.submit, Job(request, PROMPT, [self], Timestamp()))

    def receive(self, chunk):
        self.chunks.append(chunk)

    def fail(self, failure):
        self.failure = failure

    def end(self):
        eventually(lambda: self.failure or (self.chunks and self.chunks[-1].finish_reason))
        if self.failure:
            raise self.failure
        for index, chunk in enumerate(self.chunks):
            self.check.check(chunk, sum(each.token_count for each in self.chunks[:index]))
        return join_arrays(self.chunks)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": vllm.VOCABULARY, "num_hidden_layers": vllm.LAYERS, "num_experts_per_tok": 2}
    Qwen3MoeConfig(**sizes).save_pretrained(folder)
    some_weights(folder)
    letters = Tokenizer(models.BPE({chr(65 + token): token for token in range(vllm.VOCABULARY)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def new(tmp_path):
    return some_weights(tmp_path / "new")


@pytest.fixture
def start(model):
    with ExitStack() as stack:

        def start(**settings):
            server = stack.enter_context(in_process(vllm.StandIn(model, **settings).serve()))
            engine = HttpEngine(server.url, None)
            stack.callback(lambda: run(engine.close()))
            run(engine.check(30))
            return server, engine

        yield start


def held(server, engine, tokens, **options):
    server.hold_at = tokens
    rollout = Rollout(engine, **{"max_tokens": 4, **options})
    eventually(lambda: [*map(len, server.running.values())] == [tokens])
    return rollout


def update(engine, version, folder, previous=None):
    run(engine.update_weights(WeightsSource(version=version, folder=folder), previous))


def assert_sampled_by(weights, arrays):
    expected = np.array([vllm.logprobs(name, 3 + row) for row, name in enumerate(weights)])
    assert np.array_equal(arrays["logprobs"], expected[np.arange(len(weights)), arrays["token_ids"]])
    return expected


def test_the_description_follows_the_launch_flags(start):
    _, engine = start(max_logprobs=20)
    worker = run(engine.check(30))
    can = worker.capabilities
    assert (engine.kind, worker.weight_version, worker.model.context_length) == ("vllm", "default", 64)
    assert (can.max_top_logprobs, can.max_running, can.experts_per_token, can.score, can.hooks) == (19, 8, 0, True, [])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"without": ["/inference/v1/generate"]}, "--enable-scale-out"),
        ({"without": ["/weight_info"]}, "VLLM_SERVER_DEV_MODE=1"),
        ({"logprobs_mode": "raw_logits"}, "--logprobs-mode"),
    ],
)
def test_an_unfit_server_is_told_its_flag(start, settings, named):
    with pytest.raises(RolltapError, match=named):
        start(**settings)


@pytest.mark.parametrize("stream", [True, False])
def test_the_top_k_is_true_wherever_the_sample_ranks(start, model, stream):
    _, engine = start()
    rollout = Rollout(engine, stream=stream, outputs={"top_logprobs": 8})
    arrays = rollout.end()
    best = np.argsort(-(expected := assert_sampled_by([model] * 61, arrays)))[:, :8]
    assert {token in row for token, row in zip(arrays["token_ids"], best, strict=True)} == {True, False}
    assert np.array_equal(arrays["top_token_ids"], best)
    assert np.array_equal(arrays["top_logprobs"], np.take_along_axis(expected, best, 1))
    assert (rollout.chunks[-1].finish_reason, rollout.chunks[-1].cached_tokens) == (LENGTH, 2)


def test_an_event_may_have_rows_of_two_widths(start):
    def row(*token_ids):
        entries = [{"token_id": token, "logprob": -token} for token in token_ids]
        return {**entries[0], "top_logprobs": entries}

    server, engine = start()
    choice = {"token_ids": [2, 9], "logprobs": {"content": [row(2, 1, 3), row(9, 1, 2, 3)]}, "finish_reason": "length"}
    server.recorded = [{"choices": [choice | {"weight_versions": [{"version": "default", "start": 0, "end": 2}]}]}]
    assert Rollout(engine, outputs={"top_logprobs": 2}).end()["top_token_ids"].tolist() == [[1, 2], [1, 2]]


def test_a_model_in_the_hub_cache_goes_by_its_name(model):
    with in_process(vllm.StandIn("/cache/hub/models--org--small-1B/snapshots/12fd25").serve()) as server:
        engine = HttpEngine(server.url, model)
        assert run(engine.check(30)).model.name == "org/small-1B"
        run(engine.close())


def test_through_the_router(start, model):
    server, _ = start(routed_experts=True)
    with canned.router(server.url) as address, Client(address) as client:
        first, second = client.generate([[5, 6, 7]], n=2, seed=1, max_tokens=8, top_logprobs=4, routed_experts=True)
        with pytest.raises(RolltapError, match="--logprobs-mode processed_logprobs"):
            client.generate([[5, 6, 7]], temperature=0.5)
    expected = assert_sampled_by([model] * 8, {"token_ids": first.token_ids, "logprobs": first.logprobs})
    assert np.array_equal(first.top_token_ids, np.argsort(-expected)[:, :4])
    assert (first.routed_experts.shape, first.weight_versions) == ((10, 3, 2), [("default", 0, 8)])
    assert first.token_ids.tolist() != second.token_ids.tolist()


def test_recorded_replies(start):
    server, engine = start()
    server.recorded = recorded("generate_stream")
    arrays = Rollout(engine, outputs={"top_logprobs": 2}).end()
    other_route = recorded("completions")[0]["choices"][0]["logprobs"]
    assert arrays["logprobs"].tolist() == other_route["token_logprobs"]
    assert arrays["top_token_ids"].tolist() == [[7042, 260], [5124, 2500]]

    server.recorded = recorded("generate_neginf")
    arrays = Rollout(engine, outputs={"top_logprobs": 3}).end()
    assert arrays["top_token_ids"].tolist() == [[7042, 260, -1]]
    assert arrays["top_logprobs"].tolist() == [[-0.44868579506874084, -1.017400860786438, -np.inf]]

    server.recorded = recorded("generate_k129")
    with pytest.raises(RolltapError, match="greater than max allowed"):
        Rollout(engine).end()


def test_it_sends_the_defaults_and_only_what_was_set(start):
    server, engine = start(logprobs_mode=PROCESSED)
    defaults = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 61}
    defaults |= {"logprobs": 0, "detokenize": False}
    Rollout(engine, stop=["x"]).end()
    assert server.bodies[0]["sampling_params"] == defaults

    options = {"x_probe": '{"a": 0}', "min_tokens": "2", "sampling_params": '{"y": null}'}
    Rollout(engine, options=options, temperature=0.5, logit_bias={3: -np.inf}, max_tokens=999).end()
    changed = {"temperature": 0.5, "logit_bias": {"3": -1e30}, "min_tokens": 2, "y": None}
    assert server.bodies[1]["sampling_params"] == defaults | changed
    assert server.bodies[1]["x_probe"] == {"a": 0}


def test_a_seed_repeats_and_differs_by_sample(start):
    _, engine = start()
    first, again, other = (Rollout(engine, seed=-1, sample_index=i).end()["token_ids"].tolist() for i in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("mode", "options", "field", "said"),
    [
        (RAW, {"temperature": 0.7}, "sampling.temperature", f"{PROCESSED} would"),
        (RAW, {"temperature": 0, "presence_penalty": 1}, "sampling.presence_penalty", f"{PROCESSED} would"),
        (PROCESSED, {"top_p": 0.9}, "sampling.top_p", f"{RAW} would"),
        (RAW, {"temperature": 0.7, "top_k": 5}, "sampling.temperature", "no --logprobs-mode"),
        (PROCESSED, {"temperature": 0.001}, "sampling.temperature", "0.01"),
        (RAW, {"top_p": 0.9, "min_p": 0.1}, "sampling.min_p", "before top_p"),
        (PROCESSED, {"repetition_penalty": 2, "logit_bias": {1: 1}}, "sampling.logit_bias", "before repetition"),
        (RAW, {"top_k": 5, "outputs": {"sampling_mask": SAMPLING_MASK_MODE_SUPPORT}}, "outputs.sampling_mask", "after"),
        (RAW, {"options": {"temperature": "2"}}, "engine_options[temperature]", "would replace"),
        (RAW, {"options": {"sampling_params": '{"n": 2}'}}, "engine_options[sampling_params].n", "would replace"),
        (PROCESSED, {"frequency_penalty": 1, "resumed": 1}, "sampling.frequency_penalty", "earlier attempt"),
    ],
)
def test_refusals(start, mode, options, field, said):
    server, engine = start(logprobs_mode=mode)
    with pytest.raises(RolltapError, match=said) as raised:
        Rollout(engine, **options).end()
    assert (raised.value.reason, raised.value.field, server.bodies) == ("UNSUPPORTED_FIELD", field, [])


def test_a_greedy_mask_is_the_sampled_token(start):
    _, engine = start(logprobs_mode=PROCESSED)
    outputs = {"sampling_mask": SAMPLING_MASK_MODE_SUPPORT}
    arrays = Rollout(engine, temperature=0, top_k=5, max_tokens=2, outputs=outputs).end()
    assert np.array_equal(arrays["mask_token_ids"], arrays["token_ids"])
    assert (arrays["mask_sizes"].tolist(), arrays["mask_support_logprobs"].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("key", ["logprobs", "routed_experts", "weight_versions"])
def test_what_the_engine_leaves_out_is_named(start, key):
    server, engine = start(routed_experts=True)
    server.left_out = [key]
    with pytest.raises((BadReply, RolltapError)) as raised:
        Rollout(engine, max_tokens=2, outputs={"routed_experts": True}).end()
    assert raised.value.field == key


@pytest.mark.parametrize("first_row", [0, 3])
def test_an_update_splits_tokens_and_experts_by_version(start, model, new, first_row):
    server, engine = start(routed_experts=True)
    rollout = held(server, engine, 2, outputs={"routed_experts": True, "routed_experts_start": first_row})
    update(engine, "v2", new)
    server.hold_at = None
    arrays = rollout.end()
    assert_sampled_by([model, model, new, new], arrays)
    assert weight_spans(rollout.chunks) == [("default", 0, 2), ("v2", 2, 4)]
    assert arrays["routed_experts"].tolist() == [[[-1, -1], *vllm.experts(at)[1:]] for at in range(first_row, 6)]


def test_a_stream_is_labelled_rightly_when_another_updates_the_server(start):
    server, engine = start()
    rollout = held(server, engine, 2, max_tokens=6)
    eventually(lambda: weight_spans(rollout.chunks) == [("default", 0, 2)])
    server.version, server.hold_at = "v2", 4
    eventually(lambda: [*map(len, server.running.values())] == [4])
    server.hold_at = None
    rollout.end()
    assert weight_spans(rollout.chunks) == [("default", 0, 2), ("v2", 2, 6)]


@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize("by_pause", [True, False])
def test_abort_returns_the_partial_rollout(start, tokens, by_pause):
    server, engine = start(routed_experts=True)
    rollout = held(server, engine, tokens, stream=False, outputs={"routed_experts": True})
    run(engine.pause(PAUSE_MODE_ABORT)) if by_pause else on_loop(engine.abort, rollout)
    assert len(rollout.end().get("token_ids", ())) == tokens
    assert rollout.chunks[-1].finish_reason == ABORT


@pytest.mark.parametrize("also_pause", [False, True])
def test_a_flush_under_load_happens_between_steps_and_undoes_no_pause(start, also_pause):
    server, engine = start()
    held(server, engine, 2)
    server.stale_cache = True

    async def both():
        await asyncio.gather(engine.flush_cache(), *[engine.pause(PAUSE_MODE_KEEP) for _ in range(also_pause)])

    run(both())
    assert (server.stale_cache, server.pause_mode) == (False, "keep" if also_pause else None)


def test_cancellation_reaches_the_engine(start):
    server, engine = start()
    rollout = held(server, engine, 0)
    on_loop(engine.cancel, rollout)
    eventually(lambda: not server.running)
    assert (rollout.chunks, rollout.failure) == ([], None)


@pytest.mark.parametrize(("mode", "sent"), [(PAUSE_MODE_WAIT, "wait"), (PAUSE_MODE_KEEP, "keep")])
def test_a_paused_server_is_healthy_and_stays_paused_through_an_update(start, model, mode, sent):
    server, engine = start()
    run(engine.pause(mode))
    assert server.pause_mode == sent
    update(engine, "v2", model)
    worker = run(engine.check(30))
    assert (worker.paused, worker.weight_version) == (True, "v2")
    run(engine.resume())
    assert not run(engine.check(30)).paused


def test_a_failed_update_goes_back_to_the_old_weights_or_says_that_it_cannot(start, model, new, tmp_path):
    server, engine = start()
    server.broken.add(broken := some_weights(tmp_path / "broken"))
    with pytest.raises(RolltapError, match="only from a folder"):
        update(engine, "v1", "")
    with pytest.raises(RolltapError, match=r"back on 'default'.*cannot load"):
        update(engine, "v1", broken)
    assert_sampled_by([model], Rollout(engine, max_tokens=1).end())

    update(engine, "v2", new)
    with pytest.raises(RolltapError, match="back on 'v2'"):
        update(engine, "v3", broken, WeightsSource(version="v2", folder=new))
    assert_sampled_by([new], Rollout(engine, max_tokens=1).end())

    server.broken.add(new)
    with pytest.raises(RolltapError, match="without whole weights"):
        update(engine, "v3", broken, WeightsSource(version="v2", folder=new))
    worker = run(engine.check(30))
    assert (worker.paused, worker.weight_version) == (True, "failed-update")
