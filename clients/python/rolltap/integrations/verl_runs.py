"""`rolltap.integrations.verl`, with labels on each rollout and rewards in the store. See docs/guides/verl.md.

verl tells its rollout backend neither the step, the group nor the reward, and has no callback for them. So importing
this module wraps the two methods of verl's agent worker that see them.
"""

import asyncio
from functools import lru_cache
from typing import Any

from verl.experimental.agent_loop import AgentLoopWorker

from rolltap.client import TelemetryClient
from rolltap.integrations._scores import send_scores
from rolltap.integrations.verl import _NAME, _Episode, _episode, _Settings

__all__: list[str] = []

_run_agent_loop, _compute_score = AgentLoopWorker._run_agent_loop, AgentLoopWorker._compute_score


async def _run_labelled(self: Any, sampling_params: Any, trajectory: dict[str, Any], **keywords: Any) -> Any:
    if self.rollout_config.name != _NAME:
        return await _run_agent_loop(self, sampling_params, trajectory, **keywords)
    run = self.config.trainer.experiment_name + ("/eval" if trajectory["validate"] else "")
    step = trajectory["step"]
    group = keywords.get("uid") or f"{run}/{step}/{trajectory['sample_index']}"
    token = _episode.set(_Episode({"run": run, "step": step, "group": str(group)}))
    try:
        return await _run_agent_loop(self, sampling_params, trajectory, **keywords)
    finally:
        _episode.reset(token)


async def _compute_and_send_score(self: Any, outputs: list[Any], kwargs: dict[str, Any]) -> None:
    await _compute_score(self, outputs, kwargs=kwargs)
    episode, reward = _episode.get(None), outputs[-1].reward_score
    if episode and episode.last_request_id and reward is not None:
        store = _store(_Settings.of(self.rollout_config).telemetry)
        await asyncio.to_thread(send_scores, store, [episode.last_request_id], {"reward": [float(reward)]})


@lru_cache(maxsize=16)
def _store(address: str) -> TelemetryClient:
    return TelemetryClient(address)


AgentLoopWorker._run_agent_loop, AgentLoopWorker._compute_score = _run_labelled, _compute_and_send_score
