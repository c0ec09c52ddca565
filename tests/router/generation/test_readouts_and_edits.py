"""What the router does with readouts and edits, on a canned worker. tests/end_to_end checks their values."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rolltap._wire import shared_tensors
from rolltap._wire.tensors import from_tensor
from rolltap.client import Ablate, Capture, InvalidRequestError, RolltapError
from rolltap.client._edits import edit_messages
from rolltap.router import app
from rolltap.router.engines import kept_arrays
from rolltap.router.generation import captures
from rolltap.router.shared_arrays import as_record_field, take_arrays
from rolltap.v1.generation_pb2 import CAPTURED_TOKENS_OUTPUT
from rolltap.v1.telemetry_pb2 import RequestRecord
from tests.router.probing import ProbingWorker, probe, steer
from tests.support import vllm
from tests.support.models import spell, tiny_tokenizer
from tests.support.services import eventually, in_process
from tests.support.sglang import FakeSglang
from tests.support.valkey import free_port

ASKED = ["entropy", probe(weight=[[2, 0], [-1, 0]])]


def assert_readouts(pieces):
    ids = np.concatenate([piece.token_ids for piece in pieces])
    joined = {name: np.concatenate([piece.readouts[name] for piece in pieces]) for name in pieces[0].readouts}
    np.testing.assert_equal(joined, {"entropy": ids, "p": np.outer(ids, [2, -1])})
    return ids


def test_an_array_goes_to_a_worker_once_on_each_stream(connect, tiny_llama):
    port = free_port()
    with in_process(ProbingWorker(tiny_llama).listening(port)) as worker:
        client = connect(worker)
        for _ in range(3):
            for rollout in client.generate([[1], [2]], n=2, readouts=ASKED, edits=[steer(5), steer(5)]):
                assert_readouts([rollout])
    assert (sorted(each.ndim for each in worker.sent), worker.unknown) == ([1, 2], 0)
    eventually(lambda: client.workers()[0].state != "serving")
    with in_process(ProbingWorker(tiny_llama).listening(port)) as restarted:
        eventually(lambda: client.workers()[0].state == "serving")
        assert_readouts(client.generate([[1]], readouts=ASKED))
    assert (len(restarted.sent), restarted.unknown) == (1, 0)


@pytest.mark.parametrize(("limit", "value"), [("MAX_KEPT_BYTES", 24), ("MAX_KEPT_ARRAYS", 3)])
def test_the_least_recently_used_array_makes_room(probing, connect, monkeypatch, limit, value):
    monkeypatch.setattr(kept_arrays, limit, value)
    client = connect(worker := probing())
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda size: client.generate([[1], [2]], readouts=[probe()], edits=[steer(size)]), range(10, 30)))
    assert (worker.unknown, worker.most_kept) == (0, 3)
    assert sum(array[0] == 2 for array in worker.sent) == 1


def test_readouts_end_with_the_token_that_completes_a_stop_string(probing, connect):
    client, said = connect(worker := probing()), spell(tiny_tokenizer(), "a¦b¦c¦d¦e¦f")
    worker.script = lambda *_: said
    assert assert_readouts(client.generate([[1]], readouts=ASKED, stop="bc")).tolist() == said[:3]


def test_a_rollout_that_moves_keeps_its_readouts_and_edits(probing, connect, inbox):
    lost, spare = probing(), probing()
    lost.held = True
    client = connect(lost, telemetry=inbox.address)
    pieces = client.stream([[1, 2]], max_tokens=4, readouts=ASKED, edits=[steer(tokens="output")], labels={"a": 1})
    first = next(pieces)
    client.add_worker(spare.url)
    client.remove_worker(lost.url)
    ids = assert_readouts([first, *pieces])
    [moved] = spare.submissions
    assert (len(ids), moved.resumed_tokens, moved.edits, spare.unknown) == (4, 1, lost.submissions[0].edits, 0)
    entropy, linear = inbox.record(first.request_id).readouts
    assert (entropy.means, linear.maxima) == ([ids.mean()], [2 * ids.max(), -ids.min()])


def test_a_workers_readout_of_the_wrong_shape_fails_the_call(probing, connect):
    client = connect(worker := probing())
    worker.tamper = lambda _, arrays: arrays | {"readout/p": np.zeros((len(arrays["token_ids"]), 2), np.float32)}
    with pytest.raises(RolltapError) as failure:
        client.generate([[1]], readouts=[probe()])
    assert (failure.value.reason, failure.value.field) == ("BAD_WORKER_REPLY", "readout/p")


def test_refusals_name_their_field_and_start_no_work(probing, connect):
    client = connect(worker := probing(edit_hooks=[{"name": "resid_post", "layers": [1], "width": 3}]))
    for options, field in [
        ({"labels": {"run": "a"}}, "labels"),
        ({"edits": [steer()]}, "edits[0].steer.vector"),
        ({"edits": [Ablate("mlp_out", 1)]}, "edits[0].hook"),
        ({"readouts": [probe(weight=[np.nan, 0])]}, "outputs.readouts[0].probe.weight"),
        ({"readouts": ["entropy"] * 70}, "outputs.readouts"),
    ]:
        for call in (lambda **given: client.generate([[1]], **given), client.create_session):
            with pytest.raises(InvalidRequestError) as refusal:
                call(**options)
            assert refusal.value.field == field
    assert not worker.submissions


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_stock_server_takes_labels_and_leaves_the_rest_to_other_workers(
    stack, probing, connect, inbox, tiny_llama, engine
):
    serving = FakeSglang(tiny_llama).listening() if engine == "sglang" else vllm.StandIn(tiny_llama).serve()
    client = connect(stack.enter_context(in_process(serving)), telemetry=inbox.address)
    [rollout] = client.generate([[4, 5]], max_tokens=2, labels={"step": 4})
    assert inbox.record(rollout.request_id).labels == {"step": "4"}
    for options in ({"readouts": ["entropy"]}, {"edits": [steer()]}):
        with pytest.raises(InvalidRequestError, match=f"{min(options)}: .*--backend {engine}"):
            client.generate([[4, 5]], **options)
    client.add_worker(probing(context_length=8192).url)
    for rollout in client.generate([[4], [5], [6]], readouts=ASKED):
        assert_readouts([rollout])
    with pytest.raises(InvalidRequestError, match="no resid_post on layer 7"):
        client.generate([[4]], edits=[Ablate("resid_post", 7)])


def test_a_prompt_follows_its_prefix_only_under_the_same_edits(probing, connect):
    workers, prompt = [probing(), probing()], list(range(3, 67))
    client = connect(*workers)
    eventually(lambda: all(worker.state == "serving" for worker in client.workers()))
    for edits in ([], [steer()], [], [steer()], [steer()]):
        client.generate([prompt], edits=edits)
    assert sorted([len(each.edits) for each in worker.submissions] for worker in workers) == [[0, 0], [1, 1, 1]]


def test_rows_are_recomputed_from_the_spool_with_their_edits(monkeypatch, probing, connect, inbox, tmp_path):
    monkeypatch.setattr(app, "_FLUSH_TIMEOUT", 0)
    monkeypatch.setattr(captures, "_CLOSING_SECONDS", 0)
    monkeypatch.setattr(captures, "_CONFIRMING_SECONDS", 0)
    sampler = probing(engine_options=True)
    stuck, scorer = (probing(hooks=["resid_post"], score=True) for _ in range(2))
    for worker in (sampler, stuck, scorer):
        worker.description.weight_version = "canned"
    stuck.held = True
    client = connect(sampler, stuck, telemetry=f"127.0.0.1:{free_port()}", data_dir=tmp_path / "dead")
    eventually(lambda: all(worker.state == "serving" for worker in client.workers()))
    capture = Capture(["resid_post"], allow_recompute=True)
    [rollout] = client.generate([[1, 2]], capture=capture, edits=[steer(7, tokens="output")], engine_options={"a": 1})
    eventually(lambda: stuck.submissions)
    shutil.copytree(tmp_path / "dead" / "spool", tmp_path / "next" / "spool")
    connect(scorer, telemetry=inbox.address, data_dir=tmp_path / "next")
    [recorded] = inbox.record(rollout.request_id).edits
    assert from_tensor(recorded.steer.vector.tensor).tolist() == [7, 0]
    for worker in (stuck, scorer):
        [scoring] = worker.submissions
        assert [edit.tokens for edit in scoring.edits] == [CAPTURED_TOKENS_OUTPUT]
        assert (scoring.prompt_token_ids.shape, worker.sent[0].tolist(), worker.unknown) == ([2], [7, 0], 0)


async def test_records_hold_their_edits_without_a_copy_of_the_arrays():
    asked = [steer(7, scale=2), Ablate("embed"), Ablate("resid_post", 0, direction=[3, 4], tokens="output")]
    messages = edit_messages(asked)
    arrays = await take_arrays((), messages)
    buffers = as_record_field(messages, arrays).buffers
    for array in arrays.values():
        assert any(np.shares_memory(array, np.frombuffer(buffer, np.uint8)) for buffer in buffers)
    expected = edit_messages(asked)
    for _, array in shared_tensors.arrays_in((), expected):
        array.digest = shared_tensors.digest_of(array)
    assert [*RequestRecord.FromString(b"".join(buffers)).edits] == [*expected]
