"""Seeds and end tokens, on rolltap's worker and on the stand-ins for SGLang and vLLM."""

from contextlib import ExitStack

import httpx2
import pytest

from rolltap.client import Client
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support import vllm
from tests.support.canned import router
from tests.support.models import SPECIAL_TOKENS, VOCAB_SIZE, tiny_model, tiny_tokenizer
from tests.support.services import eventually, in_process
from tests.support.sglang import FakeSglang

A, B = [5, 6, 7], [5, 6, 8]
CONFIGS_END, TOKENIZERS_END = 0, 2
# At this temperature every token is as likely as any other, so the noise alone decides.
NOISE = {"temperature": 1e6, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("two-ends"))
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = SPECIAL_TOKENS[TOKENIZERS_END]
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def own(model):
    """A client of a router in front of rolltap's worker, with a plain HTTP client in `http`."""
    with (
        in_process(serve(WorkerConfig(model, port=0, device="cpu"))) as worker,
        router(f"grpc://{worker.address}", http_port=0) as address,
        Client(address) as client,
        httpx2.Client(base_url=f"http://{address.http}", trust_env=False, timeout=60) as client.http,
    ):
        yield client


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def connect(stack, *servers):
    return stack.enter_context(Client(stack.enter_context(router(*servers))))


@pytest.fixture(params=["sglang", "vllm"])
def outside(request, stack, model):
    """A client, and a function that gives the sampling parameters of the engine's requests since its last call."""
    server = stack.enter_context(
        in_process(FakeSglang(model).listening() if request.param == "sglang" else vllm.StandIn(model).serve())
    )

    def sent():
        bodies, server.bodies = server.bodies, []
        return [body["sampling_params"] for body in bodies]

    return connect(stack, server), sent


def tokens(rollouts):
    return [tuple(rollout.token_ids.tolist()) for rollout in rollouts]


def test_different_prompts_draw_independently(own):
    drawn = tokens(own.generate([[5, 6, token] for token in range(3, 35)], seed=2, max_tokens=1, **NOISE))
    assert len(set(drawn)) > 24  # 32 independent draws from 320 tokens give 30.5 on average


def test_a_repeated_prompt_gets_further_samples_whatever_else_the_call_has(own):
    options = {"seed": 2, "max_tokens": 6, **NOISE}
    of_a, of_b = tokens(own.generate([A], n=6, **options)), tokens(own.generate([B], n=2, **options))
    assert len({*of_a, *of_b}) == 8
    assert tokens(own.generate([A, B, A, A], n=2, **options)) == [*of_a[:2], *of_b, *of_a[2:]]

    params = {"n": 2, "sampling_seed": 2, "max_new_tokens": 6, **NOISE}
    replies = own.http.post("/generate", json={"input_ids": [A, A], "sampling_params": params}).json()
    assert [tuple(reply["output_ids"]) for reply in replies] == of_a[:4]


def test_an_outside_engine_gets_a_seed_for_each_prompt_and_sample(outside):
    client, sent = outside

    def seeds(prompts, n):
        client.generate(prompts, n=n, seed=2, max_tokens=1)
        return {params.get("seed", params.get("sampling_seed")) for params in sent()}

    of_a, of_b = seeds([A], 4), seeds([B], 2)
    assert len(of_a | of_b) == 6
    assert seeds([A, B, A], 2) == of_a | of_b


@pytest.mark.parametrize(("kind", "kept"), [("sglang", True), ("vllm 0.36.0", True), ("vllm 0.32.0", False)])
def test_a_moved_rollout_keeps_its_seed_where_the_noise_follows_the_position(stack, model, kind, kept):
    servers = [FakeSglang(model) if kind == "sglang" else vllm.StandIn(model) for _ in range(2)]
    for server in servers:
        server.release, server.hold_at = kind.split()[-1], 2
        stack.enter_context(in_process(server.listening() if kind == "sglang" else server.serve()))
    client = connect(stack, *servers)
    stream = client.stream([A], seed=2, max_tokens=4)
    next(stream)
    first, second = sorted(servers, key=lambda server: not server.bodies)
    second.hold_at = None
    client.drain_worker(first.url)
    assert list(stream)[-1].finish_reason == "length"
    [before], [after] = first.bodies, eventually(lambda: second.bodies)
    assert len(after.get("input_ids") or after["token_ids"]) > len(A)
    name = "sampling_seed" if kind == "sglang" else "seed"
    assert (before["sampling_params"][name] == after["sampling_params"][name]) == kept


@pytest.mark.parametrize("end", [CONFIGS_END, TOKENIZERS_END])
def test_the_end_tokens_of_both_the_configs_and_the_tokenizer_stop_a_rollout(own, end):
    options = {"max_tokens": 3, "logit_bias": {end: 1000}}
    [stopped], [ignoring] = own.generate([A], **options), own.generate([A], ignore_eos=True, **options)
    assert (stopped.token_ids.tolist(), stopped.finish_reason) == ([end], "stop")
    assert (ignoring.token_ids.tolist(), ignoring.finish_reason) == ([end] * 3, "length")
    assert own.http.post("/v1/completions", json={"prompt": A, **options}).json()["usage"]["completion_tokens"] == 1
    assert own.score([A], [[end, 9]])[0].token_ids.tolist() == [end, 9]


def test_an_outside_engine_is_told_every_end_token(outside):
    client, sent = outside
    client.generate([A], max_tokens=1, stop_token_ids=[VOCAB_SIZE - 1])
    client.generate([A], max_tokens=1, ignore_eos=True)
    assert [params.get("stop_token_ids") for params in sent()] == [[VOCAB_SIZE - 1, CONFIGS_END, TOKENIZERS_END], None]


def test_a_stop_string_that_is_a_special_token_works_with_ignore_eos(outside):
    client, _ = outside
    [rollout] = client.generate([A], max_tokens=2, ignore_eos=True, stop="<|im_start|>")
    assert len(rollout.token_ids) == 2
