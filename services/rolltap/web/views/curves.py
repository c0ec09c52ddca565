"""A run's curves by step. The page is a shell, whose script fetches each run's numbers again and again."""

import asyncio
import math
from collections.abc import Callable, Iterator
from typing import Any

from aiohttp import web

from rolltap._wire.scores import REWARD
from rolltap.web.addresses import Address
from rolltap.web.measures import Measure, readout_order, split_output
from rolltap.web.rendering import render
from rolltap.web.scope import Scope, episodes
from rolltap.web.store import STORE, Row

MAX_RUNS = 4
MAX_STEPS = 20_000
MAX_OUTPUTS = 8  # of one probe, besides those that the address names

_BY_ROLLOUT = """
SELECT step, count() AS rollouts, sum(length) AS tokens, countIf(finish_reason = 'length') AS cut,
    avg(mean_logprob) AS logprob, arraySort(groupUniqArrayArray(64)(weight_versions)) AS versions,
    {means} AS means, {maxima} AS maxima
FROM rollouts WHERE {condition} AND NOT scored GROUP BY step ORDER BY step DESC NULLS FIRST LIMIT {limit}
"""
_BY_EPISODE = """
SELECT step, sum(size) AS episodes, avgMapMerge(group_scores) AS means,
    countIf(rewarded > 1) AS groups, countIf(rewarded > 1 AND lowest = highest) AS flat
FROM (
    SELECT step, count() AS size, avgMapState(scores) AS group_scores,
        count({reward}) AS rewarded, min({reward}) AS lowest, max({reward}) AS highest
    FROM {episodes} GROUP BY step, group_id
) GROUP BY step ORDER BY step DESC NULLS FIRST LIMIT {limit}
"""
_WANTED_OUTPUTS = (
    "mapFilter((k, v) -> toUInt32OrZero(extract(k, '([0-9]+)]$')) < {outputs:UInt32} "
    "OR has({named:Array(String)}, k), avgMap(%s))"
)
_PARAMETERS = "run from to reward readout smooth"


async def run_page(request: web.Request) -> web.Response:
    address = Address(request, _PARAMETERS)
    _steps(address)
    smoothing = address.integer("smooth", 2, MAX_STEPS)
    runs = [Scope(run, None) for run in address.every("run", MAX_RUNS) or [""]]
    return render(request, "run", address=address, runs=runs, smoothing=smoothing, may_add=len(runs) < MAX_RUNS)


async def curves(request: web.Request) -> web.Response:
    address, store = Address(request, _PARAMETERS), request.app[STORE]
    first, last = _steps(address)
    reward = address.text("reward") or REWARD
    parameters: dict[str, Any] = {"run": address.text("run"), "first": first, "last": last}
    parameters |= {"outputs": MAX_OUTPUTS, "named": address.every("readout", 64)}
    condition = "run = {run:String}" + "".join(
        f" AND step {sign} {{{name}:Int64}}"
        for name, sign in (("first", ">="), ("last", "<="))
        if parameters[name] is not None
    )
    shared = {"condition": condition, "limit": MAX_STEPS + 2}
    by_rollout = _BY_ROLLOUT.format(
        **shared, means=_WANTED_OUTPUTS % "readout_means", maxima=_WANTED_OUTPUTS % "readout_maxima"
    )
    by_episode = _BY_EPISODE.format(
        **shared, episodes=episodes(condition, "step group_id scores"), reward=Measure("score", reward).sql(parameters)
    )
    rollouts, folded = await asyncio.gather(store.sql(by_rollout, parameters), store.sql(by_episode, parameters))

    # A step that began between the two queries waits for the next refresh.
    of_step = {row["step"]: row for row in folded}
    steps = [row | {"folded": of_step[row["step"]]} for row in rollouts if row["step"] in of_step]
    stepped = [row for row in reversed(steps) if row["step"] is not None]
    notes = []
    if len(stepped) > MAX_STEPS:
        stepped = stepped[-MAX_STEPS:]
        notes.append(f"The last {MAX_STEPS:,} steps are shown. Choose others with From and To.")
    readouts = sorted({key for row in stepped for key in row["means"]}, key=lambda key: readout_order(key)[::-1])
    if any(split_output(key)[1] == MAX_OUTPUTS - 1 for key in readouts):
        notes.append(f"A probe's first {MAX_OUTPUTS} outputs are shown. Add &readout=NAME[i] to the address for more.")
    return web.json_response(
        {
            "steps": [row["step"] for row in stepped],
            "version_names": [row["versions"] for row in stepped],
            "scores": (scores := sorted({name for row in stepped for name in row["folded"]["means"]})),
            "unstepped": sum(row["rollouts"] for row in steps if row["step"] is None),
            "curves": list(_curves(stepped, scores, readouts, reward)),
            "notes": notes,
        }
    )


def _steps(address: Address) -> tuple[int | None, int | None]:
    return address.integer("from"), address.integer("to")


def _curves(steps: list[Row], scores: list[str], readouts: list[str], reward: str) -> Iterator[dict[str, Any]]:
    def curve(key: str, title: str, meaning: str, of: Callable[[Row], float | None], unit: str = "") -> dict[str, Any]:
        values = [value if value is not None and math.isfinite(value) else None for value in map(of, steps)]
        return {"key": key, "title": title, "meaning": meaning, "unit": unit, "values": values}

    def score(name: str) -> dict[str, Any]:
        return curve(f"score:{name}", name, "mean over episodes", lambda row: row["folded"]["means"].get(name))

    def readout(key: str) -> Iterator[dict[str, Any]]:
        yield curve(f"mean:{key}", key, "mean of rollouts' means", lambda row: row["means"].get(key))
        if key != "entropy":
            yield curve(f"max:{key}", f"{key} max", "mean of rollouts' maxima", lambda row: row["maxima"].get(key))

    def flat(row: Row) -> float | None:
        return row["folded"]["flat"] / row["folded"]["groups"] if row["folded"]["groups"] else None

    if reward in scores:
        yield score(reward)
    yield curve("length", "length", "output tokens per episode", lambda row: row["tokens"] / row["folded"]["episodes"])
    yield from (each for key in readouts for each in readout(key))
    yield from (score(name) for name in scores if name != reward)
    if reward in scores:
        yield curve("flat", f"no {reward} variance", "share of groups", flat, "share")
    yield curve("cut", "cut by length", "share of rollouts", lambda row: row["cut"] / row["rollouts"], "share")
    yield curve("logprob", "logprob", "mean of rollouts' means", lambda row: row["logprob"])
    yield curve("versions", "weight versions", "in use", lambda row: len(row["versions"]), "count")
    yield curve("episodes", "episodes", "a session counts once", lambda row: row["folded"]["episodes"], "count")
