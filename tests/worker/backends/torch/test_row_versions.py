"""A row is marked with the weights of the pass that made it, wherever an update falls."""

import numpy as np
import pytest

from rolltap.worker.backends.torch.weights.folder import stage_folder
from tests.support import reference
from tests.support.models import tiny_model
from tests.worker.harness import Bench, prompt, submission


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("newer"), seed=1)


@pytest.mark.parametrize(("steps", "change"), [(2, 16), (5, 22)], ids=["in mid-prefill", "in mid-rollout"])
def test_an_update_divides_a_requests_rows(tiny_llama, newer, steps, change):
    bench = Bench(tiny_llama, max_step_tokens=8, weight_version="old")
    request = bench.submit(submission(prompt(20), n=2, layers=[1], max_tokens=6))
    for _ in range(steps):
        bench.step()
    bench.engine.update("new", stage_folder(bench.module, newer))
    bench.finish()

    for rollout, result, start in zip(request.rollouts, bench.of(request), (0, 20), strict=True):
        sent = [rows for rows in bench.sink.sent if rows.request_id == rollout.request_id]
        versions = [rows.weight_version for rows in sent for _ in range(*rows.lengths)]
        assert versions == ["old" if position < change else "new" for position in range(start, 25)]
        for rows in sent:
            solo = reference.solo({"old": tiny_llama, "new": newer}[rows.weight_version], request.prompt, result.tokens)
            values = np.concatenate(rows.tensors["resid_post", 1])
            reference.assert_close(values, solo.resid_post[1, rows.start : rows.start + len(values)])
