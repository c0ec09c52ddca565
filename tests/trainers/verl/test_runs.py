"""Labels and rewards, through verl's own agent worker."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopWorker

from rolltap.client import TelemetryClient
from tests.support.services import run
from tests.trainers.verl.test_agent_loop import MESSAGES, rows

MODULE = "rolltap.integrations.verl_runs"


def test_verl_can_load_the_module_at_its_own_import():
    code = "from verl.experimental.agent_loop import AgentLoopWorker as W; print(W._run_agent_loop.__module__)"
    environment = {**os.environ, "VERL_USE_EXTERNAL_MODULES": MODULE}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()[-1] == MODULE


@pytest.mark.parametrize("validate", [False, True])
def test_rollouts_have_their_run_step_group_and_reward(launch, store_address, monkeypatch, validate):
    for name in ("_run_agent_loop", "_compute_score"):  # to undo the module's changes afterwards
        monkeypatch.setattr(AgentLoopWorker, name, getattr(AgentLoopWorker, name))
    runpy.run_module(MODULE)

    async def score(data):
        return {"reward_score": data.batch["responses"].sum().item(), "reward_extra_info": {}}

    verl = launch(f"rollout.engine_kwargs.rolltap.telemetry='{store_address}'")
    verl.agents.reward_loop_worker_handles = [SimpleNamespace(compute_score=SimpleNamespace(remote=score))]
    prompts, groups = np.empty(4, object), ["a", "a", "b", "b"]
    prompts[:] = [MESSAGES] * 4
    columns = {"raw_prompt": prompts, "priority": np.arange(4), "uid": np.array(groups, object)}
    batch = DataProto(non_tensor_batch=columns, meta_info={"global_steps": 7, "validate": validate})
    output = run(verl.agents.generate_sequences(batch))

    name = verl.agents.config.trainer.experiment_name + "/eval" * validate
    with TelemetryClient(store_address) as store:
        records = [store.request(each.request_id) for each in store.requests(labels={"run": name, "step": 7})]
    expected = [(group, ids, {"reward": sum(ids)}) for group, (_, ids, _, _) in zip(groups, rows(output), strict=True)]
    found = [(each.group_id, each.token_ids.tolist(), each.scores) for each in records]
    assert sorted(found, key=lambda row: row[:2]) == sorted(expected, key=lambda row: row[:2])
