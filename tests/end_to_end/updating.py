"""Workers in this process, and a check of which weights they serve."""

from contextlib import contextmanager

from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support import reference
from tests.support.services import eventually, in_process

PROMPT, NORM = [5, 6, 7], "model.norm.weight"


@contextmanager
def worker(model, port=0, **settings):
    with in_process(serve(WorkerConfig(model, port=port, device="cpu", kv_cache_mb=1, **settings))) as server:
        yield f"grpc://{server.address}"


def assert_serves(client, model, version, order):
    """Every worker of a round-robin router serves `model`. Returns the update's id."""
    count = len(client.workers())
    eventually(lambda: [each.state for each in client.workers()] == ["serving"] * count)
    ids = set()
    for _ in range(count):
        [rollout] = client.generate([PROMPT], max_tokens=3, weight_version=version)
        expected = reference.solo(model, PROMPT, rollout.token_ids).logprobs()
        reference.assert_logprobs(expected, rollout.token_ids, rollout.logprobs)
        [span] = rollout.weight_versions
        assert (span.version, span.update_order) == (version, order)
        ids.add(span.update_id)
    [update_id] = ids
    return update_id
