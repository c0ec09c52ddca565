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

from rolltap._wire.hooks import NO_END
from rolltap._wire.shared_tensors import SharedArray
from rolltap.serving.process.startup import StartupError
from rolltap.tap._edits import Change, RowEdit
from rolltap.worker.backends.engine.array_files import ArrayFiles, arrays_of
from rolltap.worker.backends.engine.channel import Channel
from rolltap.worker.backends.engine.interface import Run, new_run_id
from rolltap.worker.backends.engine.messages import HookSettings, RunPlan, edited_site, pack
from rolltap.worker.backends.engine.process import handle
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


def edits_at(sites, width):
    """At each site, removes a direction from the fourth position on, and then adds a vector everywhere."""
    random, edits = np.random.default_rng(0), []
    for site in (site for site in sites if edited_site(site) == site):
        direction, vector = (SharedArray(random.bytes(8), np.float32(random.normal(size=width))) for _ in range(2))
        edits.append(RowEdit(site, Change("project", direction), range(3, NO_END)))
        edits.append(RowEdit(site, Change("steer", vector, 0.2), range(NO_END)))
    return edits


def sample(engine, channel, found, prompt, edits=b""):
    end = len(prompt) + OUTPUT_TOKENS
    plan = RunPlan(
        SamplingOptions(),
        range(len(prompt), end),
        [0],
        sites=tuple(found.sites),
        captured=range(end - 1 if found.sites else 0),
        experts_start=0 if found.experts_per_token else None,
        edits=edits,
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
            for group in result.rows.captured if result.rows else ():
                for site, values in zip(group.sites, group.values, strict=True):
                    rows[tuple(site)].append(values)
    rows = {site: np.concatenate(each) for site, each in rows.items()}
    return {"tokens": tokens, "logprobs": np.array(logprobs), "rows": rows, "experts": experts}


def outcome(prompt, update, variables=None, **fields):
    """Returns the samples from before and after a load of the folder `update`, or the text of the refusal.

    The second has edits at every site that passes the trial for them.
    """
    config, failures = WorkerConfig(backend="vllm", **fields), queue.SimpleQueue()
    program = backend.PROGRAM._replace(environment=lambda each: backend.PROGRAM.environment(each) | (variables or {}))
    with TemporaryDirectory() as folder, closing(Channel(Path(folder))) as channel:
        settings = pack(HookSettings(channel.address, 2**24))
        try:
            with closing(handle.EngineProcess(program, config, settings, lambda *each: failures.put(each))) as engine:
                text = AutoConfig.from_pretrained(config.model).get_text_config()
                files = ArrayFiles(Path(folder))
                found = Trial(engine, channel, files, failures, 600).run(text.vocab_size, text.num_hidden_layers)
                before = sample(engine, channel, found, prompt)
                engine.clear_cache()
                engine.load_weights(Path(update))
                files.hold(arrays_of(edits := edits_at(found.edit_sites, found.greeting.width)))
                after = sample(engine, channel, found, prompt, files.dumps(edits))
                return [before | {"edits": []}, after | {"edits": edits, "edit_sites": found.edit_sites}]
        except StartupError as refusal:
            return str(refusal)


if __name__ == "__main__":
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    handle.subprocess = SimpleNamespace(Popen=fork_launcher, DEVNULL=None)
    outcomes = {name: outcome(**case) for name, case in json.loads(sys.argv[1]).items()}
    Path(sys.argv[2]).write_bytes(pickle.dumps(outcomes))
