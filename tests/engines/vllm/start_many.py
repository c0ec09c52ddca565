"""Run in vLLM's venv. Starts the engine once for each case, and samples from it with every hook that passes the trial.

Importing vLLM takes most of a start, so each engine is forked from this process. The first argument is the cases as
JSON: each has the arguments of `outcome`. The second is the file for the pickled outcomes.
"""

import importlib
import json
import multiprocessing
import os
import pickle
import queue
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
from transformers import AutoConfig

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.channel import Channel
from rolltap.worker.backends.engine.interface import Run
from rolltap.worker.backends.engine.messages import HookSettings, RunPlan, pack
from rolltap.worker.backends.engine.process import handle
from rolltap.worker.backends.engine.runs import new_run_id
from rolltap.worker.backends.engine.trial import Trial
from rolltap.worker.backends.shared.sampling.sampler import SamplingOptions
from rolltap.worker.backends.vllm import backend, launcher
from rolltap.worker.config import WorkerConfig

OUTPUT_TOKENS = 4
SLOW_IMPORTS = ["vllm.v1.engine.core", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.transformers"]


def fork_launcher(command, env, pass_fds, **_):
    """Takes the place of `subprocess.Popen`."""

    def run():
        os.setsid()
        os.environ.update(env)
        sys.argv[1:] = command[-1:]
        launcher.main()

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    return SimpleNamespace(pid=process.pid, kill=process.kill, wait=process.join)


def sample(engine, channel, found, prompt):
    end = len(prompt) + OUTPUT_TOKENS
    plan = RunPlan(
        SamplingOptions(),
        range(len(prompt), end),
        [0],
        sites=tuple(found.sites),
        captured=range(end - 1 if found.sites else 0),
        experts_start=0 if found.experts_per_token else None,
    )
    channel.wanted = True
    engine.start([Run(new_run_id(), prompt, OUTPUT_TOKENS, (), 0, pack(plan))])
    tokens, logprobs, experts, rows = [], [], [], defaultdict(list)
    while len(tokens) < OUTPUT_TOKENS:
        assert not engine.problem(), engine.problem()
        if result := channel.take(0.1):
            tokens += [int(each.ids[0, 0]) for each in result.tokens]
            logprobs += [each.logprobs[0, 0] for each in result.tokens]
            experts += [result.experts.ids] if result.experts else []
            for group in result.captured:
                for site, values in zip(group.sites, group.values, strict=True):
                    rows[tuple(site)].append(values)
    rows = {site: np.concatenate(each) for site, each in rows.items()}
    return {"tokens": tokens, "logprobs": np.array(logprobs), "rows": rows, "experts": experts}


def outcome(prompt, update, variables=None, **fields):
    """Returns the samples from before and after a load of the folder `update`, or the text of the refusal."""
    config, failures = WorkerConfig(backend="vllm", **fields), queue.SimpleQueue()
    program = backend.PROGRAM._replace(environment=lambda each: backend.PROGRAM.environment(each) | (variables or {}))
    with TemporaryDirectory() as folder, closing(Channel(Path(folder))) as channel:
        settings = pack(HookSettings(channel.address, 2**24))
        try:
            with closing(handle.EngineProcess(program, config, settings, lambda *each: failures.put(each))) as engine:
                text = AutoConfig.from_pretrained(config.model).get_text_config()
                found = Trial(engine, channel, failures, 600).run(text.vocab_size, text.num_hidden_layers)
                before = sample(engine, channel, found, prompt)
                engine.clear_cache()
                engine.load_weights(Path(update))
                return [before, sample(engine, channel, found, prompt)]
        except StartupError as refusal:
            return str(refusal)


if __name__ == "__main__":
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    handle.subprocess = SimpleNamespace(Popen=fork_launcher, DEVNULL=None)
    outcomes = {name: outcome(**case) for name, case in json.loads(sys.argv[1]).items()}
    Path(sys.argv[2]).write_bytes(pickle.dumps(outcomes))
