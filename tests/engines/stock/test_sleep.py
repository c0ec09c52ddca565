"""A stock server's own sleep mode, through the router. On a CPU the real servers free nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rolltap.client import InvalidRequestError
from tests.engines.stock.checks import assert_exact, under_way
from tests.engines.stock.servers import RAW, SGLANG, on
from tests.engines.stock.test_control import assert_serves


@on(SGLANG, RAW)
def test_a_rollout_is_kept_through_a_sleep_with_an_update(server, client, weights):
    with ThreadPoolExecutor(1) as pool, under_way(server, client, top_logprobs=4) as running:
        client.sleep("keep")
        server.hold_at(None)
        held = pool.submit(assert_serves, client, weights[1], "new")
        try:
            client.flush_cache()
            client.pause()
            client.update_weights(weights[1], version="new")
            client.resume()
            assert [(each.state, each.detail) for each in client.workers()] == [("paused", "the fleet is asleep")]
            assert not (held.done() or running.done())
            assert not server.stand_in or server.stand_in.released == {"weights", "kv_cache"}
        finally:
            client.wake()
        held.result()
        client.abort_all()
    old, new = (rollout := running.result()).weight_versions
    assert (old.version, new.version) == ("default", "new")
    assert_exact(weights[0], rollout, slice(old.end))
    assert_exact(weights[1], rollout, slice(new.start, None))


@on(SGLANG, RAW)
def test_a_pause_outlasts_a_sleep(server, client, direct, weights):
    client.pause()
    client.sleep()
    client.wake()
    paused = direct.get("/ready").is_error if server.setup == SGLANG else direct.get("/is_paused").json()["is_paused"]
    assert paused
    client.resume()
    assert_serves(client, weights[0], "default")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "flag"),
    [((SGLANG, False), "enable_weights_cpu_backup"), ((RAW, False), "enable_sleep_mode")],
    indirect=["server"],
)
def test_a_server_that_would_free_nothing_or_lose_its_weights_is_refused(server, client, weights, flag):
    (server.stand_in.launch if server.setup == SGLANG else server.stand_in.settings["model_config"])[flag] = False
    client.add_worker(server.url)
    with pytest.raises(InvalidRequestError, match=f"cannot sleep: .*--{flag.replace('_', '-')}"):
        client.sleep("abort")
    assert_serves(client, weights[0], "default")
