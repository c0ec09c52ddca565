import asyncio
import base64
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from transformers import AutoConfig, GenerationConfig

from rolltap._wire.chunks import ABORT, LENGTH, STOP, join_arrays, weight_spans
from rolltap._wire.errors import RolltapError
from rolltap.client import Client
from rolltap.router.engines.base import Job
from rolltap.router.engines.http import engine as http
from rolltap.router.generation.reply_checks import ReplyCheck, ReplyShapes
from rolltap.router.model.hf_config import describe_model
from rolltap.router.request import Prompt, Request
from rolltap.serving.process.startup import StartupError
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_WAIT, WeightsSource
from rolltap.v1.generation_pb2 import Capture, Outputs, Sampling
from tests.support.canned import router
from tests.support.models import SMALL, VOCAB_SIZE, some_weights, tiny_tokenizer
from tests.support.services import in_process
from tests.support.sglang import CONTEXT, FakeSglang
from tests.support.sglang_rollout import LOWEST, passes, token_at

PROMPT = Prompt(np.array([4, 5, 6], np.int32))
SUPPORT, SELECTED = "SAMPLING_MASK_MODE_SUPPORT", "SAMPLING_MASK_MODE_SELECTED"
STYLES = pytest.mark.parametrize(("stream", "incremental"), [(False, False), (True, False), (True, True)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    AutoConfig.for_model("qwen3_moe", **SMALL, num_experts_per_tok=2, index_topk=2).save_pretrained(folder)
    GenerationConfig(eos_token_id=[2]).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return some_weights(folder)


@pytest.fixture
def v2(tmp_path):
    return WeightsSource(version="v2", folder=some_weights(tmp_path))


class Rollout:
    def __init__(self, sample_index=0):
        self.request_id, self.sample_index = "same", sample_index
        self.chunks, self.failure = [], None

    def receive(self, chunk):
        self.chunks.append(chunk)

    def fail(self, failure):
        self.failure = failure

    async def ended(self):
        await until(lambda: self.failure or (self.chunks and self.chunks[-1].finish_reason))
        return self


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


@asynccontextmanager
async def serving(model, **launch):
    async with FakeSglang(model, **launch).listening() as server:
        engine = http.HttpEngine(server.url, None)
        try:
            await engine.check(60)
            yield server, engine
        finally:
            await engine.close()


def ask(outputs=(), stream=False, options=None, **sampling):
    sampling = Sampling(**{"max_tokens": 5, **sampling})
    return Request(1, sampling, Outputs(**dict(outputs)), stream=stream, engine_options=options or {})


def start(engine, request, sample_index=0, **job):
    rollout = Rollout(sample_index)
    engine.check_request(request)
    engine.submit(Job(request, PROMPT, [rollout], Timestamp(), **job))
    return rollout


async def held(server, engine, request):
    """A rollout that stands still at two tokens."""
    server.hold_at = 2
    rollout = start(engine, request)
    await until(lambda: [len(tokens) for tokens in server.running.values()] == [2])
    return rollout


async def checked(engine, request, rollout):
    """Its arrays, once the router's own check has passed them."""
    assert (await rollout.ended()).failure is None
    check = ReplyCheck(request, PROMPT, ReplyShapes(request, await engine.check(60)))
    for index, chunk in enumerate(rollout.chunks):
        check.check(chunk, sum(each.token_count for each in rollout.chunks[:index]))
    return {name: array.astype(float).round(3).tolist() for name, array in join_arrays(rollout.chunks).items()}


def expected(count, k=0, mask=None):
    """The arrays of the stand-in's canned distribution, with a mask at top_k=3."""
    positions = np.arange(3, 3 + count)
    ids = (token_at(positions)[:, None] + np.arange(VOCAB_SIZE)) % VOCAB_SIZE
    logits = np.arange(VOCAB_SIZE) / -(8 + positions[:, None] % 3)
    logprobs, kept = (each - np.logaddexp.reduce(each, 1, keepdims=True) for each in (logits, logits[:, :3]))
    arrays = {"token_ids": ids[:, 0], "logprobs": logprobs[:, 0]}
    if k:
        arrays |= {"top_token_ids": ids[:, :k], "top_logprobs": logprobs[:, :k]}
    if mask:
        arrays |= {"mask_sizes": np.full(count, 3), "mask_token_ids": ids[:, :3].ravel()}
        arrays |= {"mask_support_logprobs": kept.ravel()} if mask == SUPPORT else {"mask_selected_logprobs": kept[:, 0]}
    return {name: array.round(3).tolist() for name, array in arrays.items()}


async def test_it_describes_the_model_and_the_launch(model):
    async with serving(model, enable_return_indexer_topk=False) as (_, engine):
        worker = await engine.check(60)
        info, able = worker.model, worker.capabilities
        assert (engine.kind, info.name, info.vocab_size, info.layer_count) == ("sglang", model, VOCAB_SIZE, 3)
        assert (info.context_length, info.eos_token_ids, worker.weight_version) == (CONTEXT - 5, [0, 2], "default")
        assert (able.max_running, able.experts_per_token, able.indexer_topk, able.score) == (48, 2, 0, True)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(StartupError, match="no such folder"):
        describe_model(str(tmp_path / "gone"))


@STYLES
@pytest.mark.parametrize("mask", [None, SELECTED, SUPPORT])
async def test_every_form_gives_the_same_arrays(model, stream, incremental, mask):
    async with serving(model, incremental=incremental) as (server, engine):
        request = ask({"top_logprobs": 4, "sampling_mask": mask}, stream, top_k=3)
        rollout = start(engine, request)
        assert await checked(engine, request, rollout) == expected(5, 4, mask)
        assert [chunk.token_count for chunk in rollout.chunks] == ([2, 2, 1] if stream else [5])
        assert (rollout.chunks[-1].finish_reason, rollout.chunks[-1].cached_tokens) == (LENGTH, 1)
        assert server.bodies[0].get("return_flat_raw_top_logprobs_b64", False) is not stream
        assert not engine.rollouts


@pytest.mark.parametrize("first", [0, 3])
async def test_expert_and_indexer_rows_come_with_their_tokens(model, first):
    async with serving(model) as (_, engine):
        request = ask({"routed_experts": True, "indexer_topk": True, "routed_experts_start": first}, stream=True)
        arrays = await checked(engine, request, start(engine, request))
        for name, base in (("routed_experts", 0), ("indexer_topk", 1000)):
            rows = passes(7, base)
            rows[:, 0] = -1
            assert arrays[name] == rows[first:].tolist()


async def test_the_body_has_our_defaults_and_what_the_caller_set(model):
    defaults = {"max_new_tokens": CONTEXT - 8, "temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0}
    options = {"lora_path": '"a"', "sampling_params": '{"regex": "b+"}'}
    async with serving(model) as (server, engine):
        rollout = await start(engine, Request()).ended()
        full = ask(options=options, max_tokens=999, stop=["x"], stop_token_ids=[9], logit_bias={7: -np.inf, 8: 2})
        await start(engine, full).ended()
    plain, full = server.bodies
    assert rollout.chunks[0].token_count == CONTEXT - 8
    assert len({plain.pop("rid"), full["rid"]}) == 2
    assert plain == {"input_ids": [4, 5, 6], "sampling_params": defaults, "stream": False, "return_logprob": True}
    assert (full["lora_path"], full["stream"]) == ("a", True)
    extra = {"regex": "b+", "stop_token_ids": [9], "logit_bias": {"7": -1e30, "8": 2}}
    assert full["sampling_params"] == defaults | extra


async def test_samples_get_different_seeds(model):
    async with serving(model, enable_deterministic_inference=True) as (server, engine):
        for seed, index in ((1, 0), (1, 0), (1, 1), (2, 0), (None, 0), (None, 0)):
            await start(engine, ask(seed=seed), index).ended()
    seeds = [body["sampling_params"]["sampling_seed"] for body in server.bodies]
    assert seeds[0] == seeds[1]
    assert len(set(seeds)) == 5


@pytest.mark.parametrize(
    ("field", "asked"),
    [
        ("sampling.seed", ask(seed=1)),
        ("sampling.repetition_penalty", ask(repetition_penalty=1.1)),
        ("sampling.temperature", ask(temperature=1e-7)),
        ("sampling.top_p", ask(top_k=5, top_p=0.5)),
        ("sampling.top_p", ask(top_p=0.5, options={"top_p": "0.9"})),
        ("sampling.ignore_eos", ask(ignore_eos=True, stop_token_ids=[4])),
        ("capture", Request(capture=Capture(hooks=["resid_post"]))),
        ("engine_options[rid]", ask(options={"rid": '"a"'})),
        ("engine_options[a]", ask(options={"a": "{"})),
        ("engine_options[sampling_params]", ask(options={"sampling_params": "3"})),
        ("engine_options[sampling_params].n", ask(options={"sampling_params": '{"n": 2}'})),
    ],
)
async def test_what_it_cannot_honour_is_refused_by_name(model, field, asked):
    async with serving(model, speculative_algorithm="EAGLE") as (_, engine):
        with pytest.raises(RolltapError) as caught:
            engine.check_request(asked)
        assert caught.value.field == field


async def test_a_moved_rollout_cannot_keep_its_penalty(model):
    async with serving(model) as (_, engine):
        with pytest.raises(RolltapError, match="presence_penalty"):
            engine.check_request(replace(ask(presence_penalty=1), resumed_tokens=1))


@pytest.mark.parametrize(
    ("launch", "said"),
    [
        ({"version": "0.5.2"}, r"SGLang 0\.5\.2, and the router needs 1\.0\.1"),
        ({"preferred_sampling_params": {"presence_penalty": 1}}, "--preferred-sampling-params"),
    ],
)
async def test_an_unfit_server_is_told_why(model, launch, said):
    with pytest.raises(RolltapError, match=said):
        async with serving(model, **launch):
            pass


async def test_a_stream_whose_spans_contradict_its_events_fails(model):
    async with serving(model) as (server, engine):
        server.tamper = lambda meta: meta.update(weight_version="too soon")
        assert (await start(engine, ask(stream=True)).ended()).failure.field == "weight_versions"


@pytest.mark.parametrize("mode", [SUPPORT, SELECTED])
async def test_a_short_row_of_a_mask_is_completed(model, mode):
    def shorten(meta):
        meta["output_token_sampling_mask"][1] = meta["output_token_sampling_mask"][1][:1]
        if mode == SUPPORT:
            meta["output_token_sampling_logprobs"][1] = [0.0]

    async with serving(model) as (server, engine):
        server.tamper, request = shorten, ask({"sampling_mask": mode}, stream=True, top_k=3)
        assert await checked(engine, request, start(engine, request)) == expected(5, mask=mode)


@pytest.mark.parametrize(
    ("last", "asked", "served"),
    [
        (-89.0, {}, True),
        (-100.0, {}, False),  # a denormal probability
        (-200.0, {}, True),  # only log_softmax gives this
        (LOWEST, {}, False),
        (LOWEST, {"options": {"regex": '"a"'}}, True),
        (LOWEST, {"options": {"regex": '"a"'}, "temperature": 0.1}, False),
    ],
)
async def test_a_candidate_is_served_only_if_it_cannot_have_underflowed(model, last, asked, served):
    def lower(meta):
        meta["output_top_logprobs"][0][-1][0] = last

    async with serving(model) as (server, engine):
        server.tamper = lower
        rollout = await start(engine, ask({"top_logprobs": 2}, stream=True, **asked)).ended()
        if served:
            assert rollout.chunks[0].arrays["top_logprobs"][0, -1] == (-np.inf if last == LOWEST else last)
        else:
            assert (rollout.failure.reason, rollout.failure.field) == ("UNSUPPORTED_FIELD", "outputs.top_logprobs")


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("logprobs", {"output_token_logprobs": [[0.0, 1, None]]}),
        ("logprobs", {"output_token_logprobs": [[None, 1, None]] * 5}),
        ("top_logprobs", {"output_top_logprobs_val_flat_b64": "!"}),
        ("routed_experts", {"routed_experts": "A" * 32}),
        ("weight_versions", {"weight_versions": [{"version": "a", "start": 0, "end": 1}]}),
        ("meta_info", {"finish_reason": {"type": "bored"}}),
    ],
)
async def test_an_unreadable_reply_fails_its_rollout_only(model, field, change):
    async with serving(model) as (server, engine):
        server.tamper = lambda meta: "routed_experts" in meta and meta.update(change)
        bad, good = start(engine, ask({"top_logprobs": 2, "routed_experts": True})), start(engine, ask())
        failure = (await bad.ended()).failure
        assert (failure.reason, failure.field, failure.metadata["worker"]) == ("BAD_WORKER_REPLY", field, server.url)
        assert await checked(engine, ask(), good) == expected(5)


@pytest.mark.parametrize(
    ("status", "reason"), [(400, "INVALID_FIELD"), (429, "OVERLOADED"), (500, "INTERNAL"), (503, "WORKER_LOST")]
)
async def test_a_status_becomes_a_reason_also_inside_a_stream(model, status, reason):
    async with serving(model) as (server, engine):
        finish = {"type": "abort", "status_code": status, "message": "not today"}
        server.tamper = lambda meta: meta.update(finish_reason=finish)
        for server.refuse in (status, None):
            failure = (await start(engine, ask(stream=True)).ended()).failure
            assert (failure.reason, str(failure)) == (reason, f"the worker {server.url} answered {status}: not today")


async def test_a_server_that_dies_loses_its_rollouts(model):
    async with FakeSglang(model).listening() as server:
        engine = http.HttpEngine(server.url, model)
        await engine.check(60)
        rollout = await held(server, engine, ask(stream=True))
    assert (await rollout.ended()).failure.reason == "WORKER_LOST"
    await engine.close()


async def test_a_cancel_reaches_the_engine(model):
    async with serving(model) as (server, engine):
        rollout = await held(server, engine, ask())
        engine.cancel(rollout)
        await until(lambda: not server.running)
        assert server.aborted == {server.bodies[0]["rid"]}
        assert not (rollout.chunks or rollout.failure or engine.rollouts)


@STYLES
async def test_an_abort_returns_the_partial_output(model, stream, incremental):
    async with serving(model, incremental=incremental) as (server, engine):
        request = ask({"top_logprobs": 3}, stream)
        rollout = await held(server, engine, request)
        engine.abort(rollout)
        assert await checked(engine, request, rollout) == expected(3, 3)
        assert rollout.chunks[-1].finish_reason == ABORT


@pytest.mark.parametrize(("asked", "ending"), [({"max_tokens": 3}, LENGTH), ({"stop_token_ids": [token_at(5)]}, STOP)])
async def test_a_rollout_that_its_last_step_completed_is_not_reported_as_aborted(model, asked, ending):
    async with serving(model) as (server, engine):
        engine.abort(rollout := await held(server, engine, ask(**asked)))
        assert await checked(engine, ask(), rollout) == expected(3)
        assert rollout.chunks[-1].finish_reason == ending


async def test_an_abort_ends_a_rollout_that_a_pause_keeps_out(model, monkeypatch):
    monkeypatch.setattr(http, "ABORT_SECONDS", 0.05)
    async with serving(model) as (server, engine):
        server.pause = "in_place"
        assert (await engine.check(60)).paused
        rollout = start(engine, ask())
        engine.abort(rollout)
        assert [(chunk.arrays, chunk.finish_reason) for chunk in (await rollout.ended()).chunks] == [({}, ABORT)]
        assert "health" not in server.paths


@pytest.mark.parametrize(("mode", "tokens"), [(PAUSE_MODE_WAIT, 5), (PAUSE_MODE_KEEP, 5), (PAUSE_MODE_ABORT, 3)])
async def test_pause_modes(model, mode, tokens):
    async with serving(model) as (server, engine):
        rollout = await held(server, engine, ask())
        pausing = asyncio.create_task(engine.pause(mode))
        await asyncio.wait([pausing], timeout=0.05 if mode == PAUSE_MODE_WAIT else None)
        assert pausing.done() == (mode != PAUSE_MODE_WAIT)
        server.hold_at = None
        await pausing
        await until(lambda: bool(server.running) == (mode == PAUSE_MODE_KEEP))
        assert (await engine.check(60)).paused
        await engine.resume()
        assert await checked(engine, ask(), rollout) == expected(tokens)
        assert not (await engine.check(60)).paused


@pytest.mark.parametrize("stream", [False, True])
async def test_an_update_under_a_rollout_splits_it_by_version(model, v2, stream):
    async with serving(model) as (server, engine):
        request = ask({"sampling_mask": SUPPORT}, stream, top_k=3)
        rollout = await held(server, engine, request)
        await engine.update_weights(v2, None)
        server.hold_at = None
        assert await checked(engine, request, rollout) == expected(5, mask=SUPPORT)
        assert weight_spans(rollout.chunks) == [("default", 0, 2), ("v2", 2, 5)]
        assert server.cached_versions == {"v2"}


async def test_an_update_keeps_the_pause_and_the_name(model, v2):
    async with serving(model) as (server, engine):
        await engine.pause(PAUSE_MODE_KEEP)
        await engine.update_weights(v2, None)
        later = http.HttpEngine(server.url, None)
        for worker in (await engine.check(60), await later.check(60)):
            assert (worker.model.name, worker.weight_version, server.pause) == (model, "v2", "retract")
        await later.close()


@pytest.mark.parametrize("output", ["routed_experts", "indexer_topk"])
async def test_a_rollout_with_rows_goes_on_in_a_new_request_after_an_update(model, v2, output):
    async with serving(model) as (server, engine):
        request = ask({output: True, "routed_experts_start": 1}, seed=1, options={"min_tokens": "4"})
        rollout = await held(server, engine, request)
        await engine.update_weights(v2, None)
        server.hold_at = None
        rows = (arrays := await checked(engine, request, rollout)).pop(output)
        assert arrays == expected(5)
        assert np.array(rows)[:, 1:].tolist() == passes(7, 0 if output == "routed_experts" else 1000)[1:, 1:].tolist()
        assert weight_spans(rollout.chunks) == [("default", 0, 3), ("v2", 3, 5)]
    first, rest = (body["sampling_params"] for body in server.bodies)
    assert rest == first | {"max_new_tokens": 2, "min_new_tokens": 1}


async def test_rows_that_an_update_replaced_are_refused_if_the_rollout_could_not_be_cut(model, v2):
    async with serving(model) as (server, engine):
        rollout = await held(server, engine, ask({"routed_experts": True}, presence_penalty=0.5))
        await engine.update_weights(v2, None)
        server.hold_at = None
        assert ((await rollout.ended()).failure.field, rollout.chunks) == ("outputs.routed_experts", [])


async def test_a_pause_that_aborts_ends_a_rollout_that_an_earlier_pause_cut(model, monkeypatch):
    monkeypatch.setattr(http, "ABORT_SECONDS", 0.05)
    async with serving(model) as (server, engine):
        rollout = await held(server, engine, request := ask({"routed_experts": True}))
        await engine.pause(PAUSE_MODE_KEEP)
        await engine.pause(PAUSE_MODE_ABORT)
        assert (await checked(engine, request, rollout))["token_ids"] == expected(3)["token_ids"]
        assert rollout.chunks[-1].finish_reason == ABORT


async def test_a_flush_works_under_load_and_bad_updates_are_named(model, v2):
    async with serving(model) as (server, engine):
        await held(server, engine, ask())
        await engine.flush_cache()
        server.broken.add(v2.folder)
        for source, problem in ((WeightsSource(version="v2"), "only from a folder"), (v2, "Rolled back")):
            with pytest.raises(RolltapError, match=problem):
                await engine.update_weights(source, None)
        assert (server.cached_versions, server.pause, server.version) == (set(), None, "default")
        assert not server.aborted


async def test_a_server_with_no_admin_key_is_told_its_flag_and_goes_on_serving(model, v2):
    async with serving(model, admin_key=None) as (server, engine):
        await engine.flush_cache()  # an idle server needs no pause for it
        rollout = await held(server, engine, ask())
        for call in (engine.pause(PAUSE_MODE_WAIT), engine.flush_cache(), engine.check_folder(v2.folder)):
            with pytest.raises(RolltapError, match=r"--admin-api-key.*--engine-token.*--backend sglang") as caught:
                await call
            assert caught.value.reason == "UNSUPPORTED_FIELD"
        await engine.resume()
        server.hold_at = None
        assert await checked(engine, ask(), rollout) == expected(5)


def test_through_the_router_a_missing_output_fails_only_its_call(model):
    with in_process(FakeSglang(model).listening()) as server, router(server) as address, Client(address) as client:
        server.tamper = lambda meta: meta.pop("output_token_sampling_mask_flat_b64", None)
        with pytest.raises(RolltapError, match=f"{server.url}.*mask"):
            client.generate([[4, 5, 6]], max_tokens=5, top_k=3, sampling_mask="selected")
        rollouts = client.generate([[4, 5, 6]], n=2, max_tokens=5, top_logprobs=4, routed_experts=True)
        assert len(rollouts) == 2
        for rollout in rollouts:
            assert rollout.top_token_ids.tolist() == expected(5, 4)["top_token_ids"]
            assert rollout.routed_experts[:, 1:].tolist() == passes(7, 0)[:, 1:].tolist()
            assert rollout.weight_versions[0][:3] == ("default", 0, 5)


def start_group(engine, request, count=3):
    rollouts = [Rollout(index) for index in range(count)]
    engine.submit(Job(request, PROMPT, rollouts, Timestamp()))
    return rollouts


async def held_group(server, engine):
    server.hold_at = 2
    rollouts = start_group(engine, ask())
    await until(lambda: [len(tokens) for tokens in server.running.values()] == [2, 2, 2])
    return rollouts


async def test_a_batch_asks_for_what_requests_of_their_own_would(model):
    request = replace(ask({"top_logprobs": 4, "sampling_mask": SUPPORT}, top_k=3, seed=1), cache_salt="a")
    async with serving(model) as (server, engine):
        for rollout in start_group(engine, request):
            assert await checked(engine, request, rollout) == expected(5, 4, SUPPORT)
        for index in range(3):
            await start(engine, request, index).ended()
    assert [len({*rids}) for rids in server.batches] == [3]
    bodies = [body | {"rid": ""} for body in server.bodies]
    assert bodies[:3] == bodies[3:]


@pytest.mark.parametrize(
    "asked", [ask(stream=True), ask(stop=["x"]), ask({"routed_experts": True}), ask(options={"priority": "1"})]
)
async def test_some_samples_need_a_request_each(model, asked):
    async with serving(model) as (server, engine):
        for rollout in start_group(engine, asked):
            assert (await rollout.ended()).failure is None
        assert not server.batches


async def test_samples_that_may_be_long_do_not_wait_for_each_other(model):
    async with serving(model, context=2000) as (server, engine):
        for rollout in start_group(engine, ask(max_tokens=1025, stop_token_ids=[token_at(4)])):
            assert (await rollout.ended()).chunks[-1].finish_reason == STOP
        assert not server.batches


async def test_batches_hold_at_most_half_of_what_the_server_can_run(model):
    async with serving(model) as (server, engine):
        for _ in range(2):
            for rollout in [*start_group(engine, ask(), 20), *start_group(engine, ask(), 20)]:
                assert (await rollout.ended()).failure is None
            await engine.check(60)
        assert sorted(map(len, server.batches)) == [4, 4, 20, 20]


async def test_an_aborted_batch_returns_each_partial_output(model):
    async with serving(model) as (server, engine):
        for rollout in (rollouts := await held_group(server, engine)):
            engine.abort(rollout)
        for rollout in rollouts:
            assert await checked(engine, ask(), rollout) == expected(3)
            assert rollout.chunks[-1].finish_reason == ABORT


async def test_a_cancel_and_an_update_leave_the_rest_of_a_batch_running(model, v2):
    async with serving(model) as (server, engine):
        first, *rest = await held_group(server, engine)
        engine.cancel(first)
        await until(lambda: len(server.running) == 2)
        await engine.update_weights(v2, None)
        server.hold_at = None
        for rollout in rest:
            assert await checked(engine, ask(), rollout) == expected(5)
            assert weight_spans(rollout.chunks) == [("default", 0, 2), ("v2", 2, 5)]
        assert (first.chunks, first.failure, server.aborted) == ([], None, {server.batches[0][0]})


async def test_a_bad_reply_in_a_batch_fails_its_sample_and_a_bad_batch_fails_all(model):
    async def fields(request):
        return [getattr((await each.ended()).failure, "field", None) for each in start_group(engine, request)]

    nan = base64.b64encode(np.full(10, np.nan, np.float32)).decode()
    async with serving(model) as (server, engine):
        change = {"output_top_logprobs_val_flat_b64": nan}
        server.tamper = lambda meta: meta["id"] == server.batches[-1][1] and meta.update(change)
        assert await fields(ask({"top_logprobs": 2})) == [None, "top_logprobs", None]
        change = {"id": "another"}
        assert await fields(ask()) == ["meta_info"] * 3
        server.refuse = 503
        assert {(await each.ended()).failure.reason for each in start_group(engine, ask())} == {"WORKER_LOST"}
