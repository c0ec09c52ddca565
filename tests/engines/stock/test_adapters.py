"""LoRA adapters on a stock server, through the router, compared with PEFT's own forward pass."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rolltap.client import InvalidRequestError, NotFoundError
from tests.engines.stock.checks import PROMPT, assert_exact, refused, under_way
from tests.engines.stock.servers import PROCESSED, RAW, SGLANG, on
from tests.support.models import tiny_adapter, tiny_peft_model
from tests.support.services import eventually

ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, weights):
    return [tiny_adapter(tmp_path_factory.mktemp("lora"), weights[0], seed, **ATTENTION) for seed in (0, 1)]


@pytest.fixture
def client(client):
    yield client
    client.wake()
    client.resume()
    for adapter in client.adapters():
        client.remove_adapter(adapter.name)


def assert_serves(client, name, folder, version):
    [rollout] = client.generate([PROMPT * 8], model=name, max_tokens=2, ignore_eos=True, top_logprobs=4)
    assert [span.version for span in rollout.weight_versions] == [version]
    assert_exact(folder, rollout)
    return rollout


def own_adapters(direct):
    return [card["id"] for card in direct.get("/v1/models").json()["data"][1:]]


@on(SGLANG, PROCESSED, stand_ins=False)
def test_an_adapter_is_loaded_replaced_and_removed(server, client, direct, weights, adapters):
    loaded = client.update_weights(adapters[0], version="step/1", adapter="a:b")
    with ThreadPoolExecutor(1) as pool:
        base = pool.submit(assert_serves, client, None, weights[0], "default")
        assert assert_serves(client, "a:b", adapters[0], "step/1").weight_versions[0].update_id == loaded.update_id
        base.result()
    assert assert_serves(client, "a:b", adapters[0], "step/1").cached_tokens

    [scored] = client.score([PROMPT], [PROMPT[:4]], model="a:b")
    assert_exact(adapters[0], scored)

    client.pause("keep")
    client.update_weights(adapters[1], version="2", adapter="a:b")
    client.resume()
    assert not assert_serves(client, "a:b", adapters[1], "2").cached_tokens
    eventually(lambda: len(own_adapters(direct)) == 1)

    with under_way(server, client, model="a:b", max_tokens=400) as running:
        client.remove_adapter("a:b")
        with pytest.raises(NotFoundError):
            running.result()
    assert own_adapters(direct) == []
    assert_serves(client, None, weights[0], "default")


@on(SGLANG, PROCESSED, stand_ins=False)
def test_adapters_change_in_a_sleep(server, client, direct, adapters):
    for name in "ab":
        client.update_weights(adapters[0], version="1", adapter=name)
    client.sleep()
    client.update_weights(adapters[1], version="2", adapter="a")
    client.remove_adapter("b")
    client.wake()
    assert_serves(client, "a", adapters[1], "2")
    eventually(lambda: len(own_adapters(direct)) == 1)


# With LoRA on, vLLM's CPU build cannot reload experts as narrow as these, which it has padded.
@on(SGLANG, stand_ins=False)
def test_an_adapter_outlasts_an_update_of_the_base_weights(server, client, weights, adapters, tmp_path):
    client.update_weights(adapters[0], version="1", adapter="a")
    assert_serves(client, "a", adapters[0], "1")
    client.update_weights(weights[1], version="new")
    assert not assert_serves(client, "a", tiny_adapter(tmp_path, weights[1], **ATTENTION), "1").cached_tokens
    assert_serves(client, None, weights[1], "new")


@on(SGLANG, PROCESSED, stand_ins=False)
def test_a_setting_gives_right_values_or_is_refused(server, client, weights, tiny_llama, tmp_path):
    def load(name, model=weights[0], **settings):
        folder = tiny_adapter(tmp_path / name, model, **ATTENTION | settings)
        client.update_weights(folder, version="1", adapter="a")
        return folder

    for name, settings in {"rslora": {"use_rslora": True}, "lone": {"target_modules": ["k_proj"]}}.items():
        if server.setup == SGLANG:
            with refused(server, "part.source.folder"):
                load(name, **settings)
        else:
            assert_serves(client, "a", load(name, **settings), "1")
    with refused(server, "part.source.folder"):
        load("pattern", alpha_pattern={"q_proj": 2})
    with refused(server, "part.source.folder"):
        client.update_weights(tiny_peft_model(weights[0], **ATTENTION), version="1", adapter="a")
    for problem, settings in {
        "use_dora": {"use_dora": True},
        "max-lora-rank": {"r": 16},
        "shape": {"model": tiny_llama},
    }.items():
        with pytest.raises(InvalidRequestError, match=problem):
            load(problem, **settings)


@on(RAW)
def test_a_server_without_lora_says_how_to_start_it(server, client, adapters):
    with pytest.raises(InvalidRequestError, match="--enable-lora"):
        client.update_weights(adapters[0], version="1", adapter="a")
