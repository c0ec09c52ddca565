"""Builds submissions, compares rollouts with plain forward passes, and steps the torch decode loop by hand."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from rolltap._wire.chunks import GOES_ON, join_arrays
from rolltap._wire.hooks import ATTENTION
from rolltap._wire.tensors import from_tensor, to_tensor
from rolltap.client._capture import Capture, capture_message
from rolltap.client._edits import edit_messages, read_edit
from rolltap.client._readouts import readout_messages
from rolltap.v1.generation_pb2 import Outputs, Sampling
from rolltap.v1.worker_pb2 import Submission, UpdateWorkerRequest
from rolltap.worker.backends.shared.requests import decode_request
from rolltap.worker.backends.torch.build import build_decode_loop
from rolltap.worker.config import WorkerConfig
from rolltap.worker.rpc.submissions import check_submission
from tests.support import reference
from tests.support.activations import assert_same
from tests.support.edited_passes import edited_pass
from tests.support.models import VOCAB_SIZE, tiny_model
from tests.support.probe_messages import read_readout
from tests.worker.families import FAMILIES

# The tiny Llama's keys and values for 16 tokens: 3 layers of 2 heads of 8 floats.
PAGE_MB = 16 * 2 * 3 * 2 * 8 * 4 / 2**20
NORM, HEAD = "model.norm.weight", "lm_head.weight"
_keys = itertools.count(1)


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(3, VOCAB_SIZE, length).tolist()


def submission(
    tokens,
    n=1,
    *,
    k=0,
    layers=None,
    capture=None,
    stream=False,
    timeout=None,
    first_index=0,
    outputs=None,
    scored=None,
    adapter="",
    readouts=(),
    edits=(),
    **sampling,
):
    """`capture`, `readouts` and `edits` are the client's. `layers` is short for one of resid_post."""
    keys = [next(_keys) for _ in range(n)]
    if layers is not None:
        capture = Capture(["resid_post"], layers or None)
    return Submission(
        prompt_token_ids=to_tensor(np.array(tokens, np.int32)),
        rollouts=[{"key": key, "request_id": f"r{key}", "sample_index": first_index + i} for i, key in enumerate(keys)],
        sampling=Sampling(**sampling if scored else {"ignore_eos": True, "seed": 1, **sampling}),
        scored_token_ids=to_tensor(np.array(scored, np.int32)) if scored else None,
        outputs=Outputs(top_logprobs=k, readouts=readout_messages(readouts), **outputs or {}),
        capture=capture and capture_message(capture),
        edits=edit_messages(edits),
        stream=stream,
        adapter=adapter,
        timeout_seconds=timeout,
        request_time={"seconds": 1_800_000_000},
    )


def weight_parts(state):
    """The fields of each WeightsPart that streams a state_dict as the version "new"."""
    parts = [{"source": {"version": "new"}}]
    for name, value in state.items():
        dtype = f"DATA_TYPE_{str(value.dtype).removeprefix('torch.').upper()}"
        data = value.flatten().view(torch.uint8).numpy().tobytes()
        parts.append({"tensor": {"name": name, "dtype": dtype, "shape": value.shape}})
        parts += [{"data": data[start : start + 5001]} for start in range(0, len(data), 5001)]
    return [*parts, {"end": True}]


def update_requests(parts):
    return (UpdateWorkerRequest(part=part) for part in parts)


def two_versions(folders, family, **settings):
    return [tiny_model(folders.mktemp(family), family, seed, **FAMILIES[family] | settings) for seed in (0, 1)]


def from_folder(folder):
    return [{"source": {"version": "new", "folder": str(folder)}}]


def spoiled(state):
    """Bad sets of tensors, each with what its refusal says."""
    yield {**state, "extra.weight": state[NORM].clone()}, "no tensor 'extra.weight'"
    yield {name: value for name, value in state.items() if name != NORM}, f"'{NORM}' is missing"
    yield {**state, NORM: torch.ones(3)}, f"'{NORM}' has the shape"
    yield {**state, NORM: state[NORM] * torch.nan}, f"'{NORM}' has values that are NaN"
    yield {**state, NORM: state[NORM].int()}, f"'{NORM}' is (torch.int32|I32), and the model's is"


@dataclass
class Result:
    chunks: list = field(default_factory=list)
    failure: Exception | None = None

    def __getitem__(self, name):
        return join_arrays(self.chunks)[name]

    @property
    def tokens(self):
        return self["token_ids"].tolist() if self.chunks else []

    @property
    def finish_reason(self):
        return self.chunks[-1].finish_reason if self.chunks else GOES_ON

    @property
    def ended(self):
        return bool(self.failure or self.finish_reason != GOES_ON)


class Sink:
    """Stands where the telemetry sender does."""

    def __init__(self):
        self.full = False
        self.oldest_unacknowledged = None
        self.sent = []

    def send_rows(self, rows):
        self.sent.append(rows)

    def series(self, request_id, layer, start, hook="resid_post"):
        """A request's rows, which must run on from `start` with no gap and no repeat."""
        pieces = []
        for rows in self.sent:
            if rows.request_id == request_id:
                assert rows.start == start + sum(map(len, pieces))
                pieces += rows.tensors[hook, layer]
        return pieces

    def rollout_rows(self, prompt_id, request_id, prompt_length, layer):
        """A rollout's resid_post from position 0. The prompt's rows are stored once, under `prompt_id`."""
        first = self.series(prompt_id, layer, 0)
        if request_id == prompt_id:
            return first
        return [np.concatenate(first)[:prompt_length], *self.series(request_id, layer, prompt_length)]

    def read(self, start, *request_ids):
        """Every series from position `start` on, as a read gives it. Each request goes on where the last one ended."""
        pieces, end = defaultdict(list), start
        for rows in (rows for request_id in request_ids for rows in self.sent if rows.request_id == request_id):
            assert rows.start == end
            (length,) = rows.lengths
            end += length
            for site, own in rows.tensors.items():
                assert site[0] not in ATTENTION or rows.key_start == start
                pieces[site] += own
        return {
            site: _square(site[0], own) if site[0] in ATTENTION else np.concatenate(own) for site, own in pieces.items()
        }


def _square(hook, pieces):
    """From pieces [queries, heads, keys], each with the keys up to its own end, to [heads, positions, positions]."""
    ends = [*itertools.accumulate(map(len, pieces))]
    assert [piece.shape[2] for piece in pieces] == ends
    square = np.full((pieces[0].shape[1], ends[-1], ends[-1]), -np.inf if hook == "attn_scores" else 0, pieces[0].dtype)
    for piece, end in zip(pieces, ends, strict=True):
        square[:, end - len(piece) : end, :end] = piece.swapaxes(0, 1)
    return square


class Bench:
    def __init__(self, model, device="cpu", dtype="float32", pages=256, **settings):
        self.model, self.dtype = model, dtype
        self.sink = Sink()
        cache_mb = pages and (pages + 0.5) * PAGE_MB / (1 if dtype == "float32" else 2)
        config = WorkerConfig(model, device=device, dtype=dtype, kv_cache_mb=cache_mb, **settings)
        self.engine = build_decode_loop(config, self.sink)
        self.scheduler = self.engine.scheduler
        self.results = defaultdict(Result)
        self.step_tokens = []
        self.module = self.engine.model
        self.module.get_input_embeddings().register_forward_pre_hook(
            lambda _module, inputs: self.step_tokens.append(inputs[0].numel())
        )

    def submit(self, message):
        check_submission(message, self.engine.description)
        request = decode_request(message, self.engine.description, "test")
        self.engine.submit(request)
        return request

    def step(self):
        for report in self.engine.step().values():
            shared = [replace(chunk, index=key) for chunk, keys in report.shared for key in keys]
            for chunk in [*shared, *report.chunks]:
                assert not self.results[chunk.index].ended
                self.results[chunk.index].chunks.append(chunk)
            for failure, keys in report.failures.items():
                for key in keys:
                    assert not self.results[key].ended
                    self.results[key].failure = failure

    def finish(self):
        while not self.engine.idle:
            self.step()
            assert self.engine.moved or self.engine.idle
        assert self.scheduler.memory.available == self.scheduler.memory.page_count

    def run(self, message):
        request = self.submit(message)
        self.finish()
        return self.of(request)

    def of(self, request):
        return [self.results[rollout.key] for rollout in request.rollouts]

    def check(self, request, rollouts=None):
        """Compares everything that a finished request gave with a solo forward pass."""
        for rollout in rollouts or request.rollouts:
            layers = [layer for _, layer in request.capture.sites] if request.capture else []
            rows = {layer: self.rows(request, rollout, layer) for layer in layers}
            result, options = self.results[rollout.key], request.sampling
            assert len(result.tokens) == request.max_tokens
            assert_rollout(
                self.model, request.prompt, result, options.temperature, options.top_logprobs, rows, self.dtype
            )

    def rows(self, request, rollout, layer):
        return self.sink.rollout_rows(request.rollouts[0].request_id, rollout.request_id, len(request.prompt), layer)


def assert_rollout(model, tokens, result, temperature, k, rows, dtype="float32"):
    """Compares a rollout of the prompt `tokens` with a solo forward pass. `rows` is its resid_post, by layer."""
    assert result.failure is None
    solo = reference.solo(model, tokens, result.tokens)
    expected = solo.logprobs(temperature)
    top = [result["top_token_ids"], result["top_logprobs"]] if k else []
    if dtype == "float32":
        assert not k or top[0].shape[1] == k
        reference.assert_logprobs(expected, result["token_ids"], result["logprobs"], *top)
    else:
        _assert_near(result["logprobs"], expected[np.arange(len(expected)), result.tokens])
        if top:
            _assert_near(top[1], np.take_along_axis(expected, top[0].astype(np.int64), 1))
    for layer, pieces in rows.items():
        values = np.concatenate(pieces)
        assert values.dtype.name == dtype
        compare = reference.assert_close if dtype == "float32" else _assert_near
        compare(values.astype(np.float32), solo.resid_post[layer])


def assert_edited(model, message, result):
    """Compares a rollout's logprobs and readouts with a solo pass under its edits, and returns that pass."""
    assert result.failure is None
    assert len(result.tokens) == (message.sampling.max_tokens or message.scored_token_ids.shape[0])
    tokens, temperature = from_tensor(message.prompt_token_ids).tolist(), message.sampling.temperature
    length, resumed = len(tokens) - message.resumed_tokens, message.resumed_tokens
    solo = edited_pass(model, tokens[:length], tokens[length:] + result.tokens, [*map(read_edit, message.edits)])
    reference.assert_logprobs(solo.logprobs(temperature)[resumed:], result["token_ids"], result["logprobs"])
    names = [f"readout/{readout.name}" for readout in message.outputs.readouts]
    assert {name for name in result.chunks[0].arrays if name.startswith("readout/")} == {*names}
    for name, readout in zip(names, message.outputs.readouts, strict=True):
        assert_same(result[name], solo.readout(read_readout(readout), temperature)[resumed:], name, tolerance=2e-3)
    return solo


def _assert_near(actual, expected):
    # Against float32, half precision is off by a few percent. Another token's row is off by about 100%.
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def assert_replay(model, tokens, result, start, indexer_topk=0):
    """Compares a rollout's expert and indexer rows, from position `start` on, with a solo forward pass."""
    assert result.failure is None
    consumed = [*tokens, *result.tokens[:-1]]
    experts, expected = result["routed_experts"], reference.routed_experts(model, consumed)[start:]
    assert experts.dtype == np.int32
    if indexer_topk:
        indexed = reference.attended_positions(model, consumed, indexer_topk)[start:]
        np.testing.assert_array_equal(-np.sort(-result["indexer_topk"]), indexed, strict=True)
        experts, expected = np.sort(experts), np.sort(expected)  # these models' routers do not sort
    np.testing.assert_array_equal(experts, expected, strict=True)
