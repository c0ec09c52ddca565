import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from rolltap.client import InvalidRequestError, NotFoundError
from rolltap.data import ActivationDataset
from rolltap.data._shares import batch_sizes, share, stretch
from rolltap.data._shuffle import shuffled
from rolltap.v1.telemetry_pb2 import Series, WriteRequest
from tests.telemetry.messages import HOOK, record, values
from tests.telemetry.messages import batch as sent_batch

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def stored(new_run):
    run = new_run()
    ids = [run.add({(HOOK, 2): values(n, 3, 2, seed=n).astype(ml_dtypes.bfloat16)}, start=2) for n in (1100, 1, 37, 60)]
    return ids, sorted(run.expected[HOOK, 2].items())


def rows(batches):
    return [
        ((name, int(position)), (int(token), row.view(torch.uint8).numpy().tobytes()))
        for batch in batches
        for row, token, position, name in zip(*batch, strict=True)
    ]


def test_an_epoch_is_every_row_in_a_seeded_order(store, stored):
    ids, expected = stored
    dataset = ActivationDataset(store, ids, HOOK, 2, batch_size=100, buffer_mb=0.01)
    batches = list(DataLoader(dataset, batch_size=None))
    assert [len(batch.request_ids) for batch in batches] == [100] * 11 + [98]
    assert (len(dataset), dataset.rows, dataset.row_shape) == (12, 1198, (3, 2))
    assert (batches[0].activations.dtype, batches[0].activations.shape) == (torch.bfloat16, (100, 3, 2))
    assert (batches[0].positions.diff() == 1).sum() < 10
    first = rows(batches)
    assert sorted(first) == expected

    same = ActivationDataset(store, ids[::-1] + ids, "blocks.2.hook_resid_post", batch_size=100, buffer_mb=0.01)
    assert rows(pickle.loads(pickle.dumps(same))) == first
    assert rows(ActivationDataset(store, ids, HOOK, 2, batch_size=100, buffer_mb=0.01, seed=1)) != first
    dataset.set_epoch(1)
    assert (second := rows(dataset)) != first and sorted(second) == expected


def test_several_series_stay_aligned_with_their_labels_scores_and_updates(store, run):
    sites = [(HOOK, 0), (HOOK, 3), ("mlp_out", 0), ("mlp_out", 3), ("readout/a.1", None)]
    ids = []
    for step in range(3):
        arrays = {site: values(40, 2 + at, seed=10 * step + at) for at, site in enumerate(sites)}
        labels = {"run": run.model, "step": str(step)}
        ids.append(run.add(arrays, labels=labels, group_id=f"g{step}", stamp=f"v@{step + 1}.{step:016}"))
    store.annotate(ids, reward=[0.1, 1.1, 2.1])
    wanted = {"hook": [HOOK, ("blocks.0.hook_mlp_out", None), "readout/a.1"], "layer": [0, 3], "scores": ["reward"]}
    dataset = ActivationDataset(store, **wanted, labels={"run": run.model}, batch_size=32, dtype=torch.bfloat16)
    assert dataset.row_shape == {sites[0]: (2,), sites[1]: (3,), sites[2]: (4,), sites[4]: (6,)}
    assert (dataset.rows, dataset.request_ids) == (120, sorted(ids))
    for batch in pickle.loads(pickle.dumps(list(DataLoader(dataset, batch_size=None)))):
        keys = list(zip(batch.request_ids, batch.positions.tolist(), strict=True))
        for site, found in batch.activations.items():
            sent = np.stack([np.frombuffer(run.expected[site][key][1], np.float32) for key in keys])
            assert torch.equal(found, torch.tensor(sent).bfloat16())
        steps = [ids.index(name) for name in batch.request_ids]
        assert batch.scores["reward"].tolist() == [step + 0.1 for step in steps]
        assert batch.labels == [{"run": run.model, "step": str(step)} for step in steps]
        assert batch.group_ids == [f"g{step}" for step in steps]
        assert batch.update_ids == [f"{step:016}" for step in steps]
        assert batch.update_orders.tolist() == [step + 1 for step in steps]
    with pytest.raises(KeyError, match=r"scores=\['other'\]"):
        batch.scores["other"]
    assert ActivationDataset(store, hook=HOOK, layer=0, labels={"run": run.model, "step": 1}).request_ids == [ids[1]]


def test_series_of_different_windows_give_the_positions_that_they_share(store, run):
    wide, narrow = values(9, 2), values(4)
    series = [Series(hook=HOOK, layers=[0], end=9), Series(hook="readout/x", start=6, end=10)]
    sent = [sent_batch(run.model, wide), sent_batch(run.model, narrow, 6, hook="readout/x", layer=None)]
    run.stub.Write(WriteRequest(batches=sent, records=[record(run.model, 9, series=series)]))
    [batch] = ActivationDataset(store, [run.model], [HOOK, "readout/x"], 0)
    assert sorted(at := batch.positions.numpy()) == [6, 7, 8]
    assert (batch.activations[HOOK, 0].numpy() == wide[at]).all()
    assert (batch.activations["readout/x", None].numpy() == narrow[at - 6]).all()


def test_a_dtype_leaves_integers_alone_and_refuses_what_it_cannot_hold(store, run):
    name = run.add({(HOOK, 0): np.array([[-np.inf], [7e4]], np.float32), ("ids", None): np.array([70_001, 70_001])})
    [batch] = ActivationDataset(store, [name], [HOOK, "ids"], 0, dtype=torch.bfloat16)
    assert batch.activations["ids", None].tolist() == [70_001] * 2
    assert batch.activations[HOOK, 0].min() == -np.inf
    with pytest.raises(InvalidRequestError, match="beyond 65504"):
        list(ActivationDataset(store, [name], HOOK, 0, dtype=torch.float16))


def test_ranks_share_the_rows_and_take_equal_steps(store, stored):
    ids, expected = stored
    ranks = [list(ActivationDataset(store, ids, HOOK, 2, batch_size=133, rank=at, world_size=3)) for at in range(3)]
    assert [len(batches) for batches in ranks] == [4] * 3  # one row is left after three full steps
    assert sorted(row for batches in ranks for row in rows(batches)) == expected


def test_any_division_has_each_row_once():
    windows = np.array([[1, 4, 9], [0, 0, 1], [2, 3, 5], [0, 7, 16]])
    everything = [(request, at) for request, start, end in windows for at in range(start, end)]
    for total, size, ranks, workers in product(range(4, 18), (2, 3, 50), (1, 2, 4), (1, 3)):
        sizes, found = batch_sizes(total, size, ranks), []
        assert 1 <= sizes.min() <= sizes.max() <= size and (sizes[:-2] == size).all()
        for rank, worker in product(range(ranks), range(workers)):
            own, span = share(sizes, rank, worker, workers)
            mine = [(request, at) for request, window in stretch(windows, span) for at in window]
            assert len(mine) == own.sum()
            found += mine
        assert found == everything[:total]


def test_the_buffer_reads_no_further_than_it_holds():
    taken, given = [], []

    def blocks():
        for start in range(0, 1000, 10):
            taken.extend(range(start, start + 10))
            yield [np.arange(start, start + 10)]

    for (batch,) in shuffled(blocks(), [8] * 125, 50, np.random.default_rng(0)):
        assert len(taken) - len(given) < 50 + 10
        given += batch.tolist()
    assert given != taken == sorted(given)


def assert_no_grpc_threads(_worker):
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended since
            assert (thread / "comm").read_text() != "event_engine\n"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_start_while_the_parent_is_in_a_call(store, stored, run, method):
    ids, expected = stored
    datasets = [ActivationDataset(store, ids, HOOK, 2, batch_size=64, rank=rank, world_size=2) for rank in range(2)]
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": method, "timeout": 200}
    if method == "fork":
        with pytest.raises(AssertionError):
            assert_no_grpc_threads(None)
        options["worker_init_fn"] = assert_no_grpc_threads
    loaders, epochs = [DataLoader(each, persistent_workers=True, **options) for each in datasets], []

    def keep_calling():
        while len(epochs) < 3:
            with suppress(NotFoundError):
                store.request(uuid.uuid4().hex, wait=0.5)

    with ThreadPoolExecutor() as pool:
        calling = pool.submit(keep_calling)
        try:
            for epoch in (0, 1, 0):
                for dataset in datasets:
                    dataset.set_epoch(epoch)
                epochs.append([row for loader in loaders for row in rows(loader)])
        finally:
            epochs += [None] * 3
        calling.result()
    assert sorted(epochs[0]) == sorted(epochs[1]) == expected
    assert epochs[0] == epochs[2] != epochs[1]

    holed = ActivationDataset(store, [run.add({(HOOK, 0): values(9, 2)}, lost=(3, 5))], HOOK, 0)
    with pytest.raises(NotFoundError, match=r"positions \[3, 5\) are missing"):
        list(DataLoader(holed, **options | {"num_workers": 1}))


def test_shared_rows_can_be_left_out(store, run):
    first = run.add({(HOOK, 0): values(6, 2)})
    ids = [first, *(run.add({(HOOK, 0): values(6, 2)}, shares=(first, end)) for end in (4, 6))]
    assert ActivationDataset(store, ids, HOOK, 0).rows == 18
    own = [key for key, _ in rows(ActivationDataset(store, ids, HOOK, 0, skip_shared=True))]
    assert sorted(own) == sorted([*((first, at) for at in range(6)), (ids[1], 4), (ids[1], 5)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"request_ids": "abc"}, "not a string"),
        ({"request_ids": []}, "no rows"),
        ({"request_ids": ["unknown"]}, "no record"),
        ({"layer": 5}, "layer 5 of request .* it has 'resid_post' layer 2"),
        ({"layer": [2, 5]}, "layer 5 of request"),
        ({"hook": [(HOOK, "2")]}, "pair"),
        ({"hook": []}, "at least one"),
        ({"scores": ["reward"]}, "the score 'reward' of request .* is missing; it has none"),
        ({"scores": "reward"}, "list of names"),
        ({"labels": {"run": "a"}}, "either request ids or labels"),
        ({"request_ids": None, "labels": {"run": "unknown"}}, "no request has the labels"),
        ({"dtype": torch.int32}, "floating-point"),
        ({"batch_size": 0}, "batch_size"),
        ({"buffer_mb": 0}, "buffer_mb"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"rank": 0, "world_size": 2000}, "without a batch"),
    ],
)
def test_bad_arguments_are_named(store, stored, change, message):
    with pytest.raises((InvalidRequestError, NotFoundError), match=message):
        ActivationDataset(store, **{"request_ids": stored[0], "hook": HOOK, "layer": 2, **change})
