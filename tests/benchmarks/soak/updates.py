"""Weight updates that must all fail. The ledger's other checks then show that the fleet kept its weights.

Run as a program, it is a trainer that is killed in the middle of its upload.
"""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import redis
from safetensors.numpy import load_file

from rolltap._wire.ids import new_id
from rolltap.client import Client, RolltapError, UnavailableError, WeightCheck

_TENSOR = "model.norm.weight"


def _other_weights(model):
    return {name: -tensor for name, tensor in load_file(Path(model, "model.safetensors")).items()}


def _half(weights, then):
    yield from list(weights.items())[: len(weights) // 2]
    then()


class Updates:
    def __init__(self, cluster, ledger):
        self.victim = cluster.routers[1]
        self.uploading = threading.Event()  # set once an upload waits for the victim to be killed
        self._cluster = cluster
        self._ledger = ledger
        self._weights = _other_weights(cluster.model)

    async def run(self, rng, over):
        """One update at a time. After a router's death, the next waits for its lease to expire."""
        weights = self._weights
        refusals = [
            partial(self._refuse, _TENSOR, weights | {_TENSOR: weights[_TENSOR] * np.nan}),
            partial(self._refuse, _TENSOR, weights | {_TENSOR: weights[_TENSOR][1:]}),
            partial(self._refuse, "mistyped", f"{self._cluster.model}-mistyped"),
            partial(self._refuse, "logprobs", weights, check=WeightCheck([5, 6, 7], [-0.5, -0.5])),
        ]
        while not over.is_set():
            for attempt in [*rng.sample(refusals, len(refusals)), self._kill_trainer, partial(self._kill_router, over)]:
                while not over.is_set() and not await asyncio.to_thread(attempt):
                    await asyncio.sleep(0.5)

    def _refuse(self, named, weights, **options):
        """This and the two below return False if another update or a dead service was in the way."""
        with Client(self._cluster.routers[0].address) as client:
            try:
                client.update_weights(weights, version="refused", **options)
                self._ledger.faults.append(f"an update with bad {named} was accepted")
            except RolltapError as failure:
                if failure.reason in ("UPDATE_UNDER_WAY", "WORKER_FAILED"):
                    return False
                self._ledger.expect(named in str(failure), f"an update with bad {named} failed with: {failure}")
        self._ledger.counts["refused updates"] += 1
        return True

    def _kill_trainer(self):
        command = [sys.executable, "-m", __name__, self._cluster.routers[0].address, self._cluster.model, new_id()]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
            self._ledger.expect(trainer.stdout.readline(), "the trainer did not begin its upload")
            begun = self._has_begun(command[-1])
            trainer.kill()
        self._ledger.counts["updates whose trainer was killed"] += begun
        return begun

    def _kill_router(self, over):
        began, version = time.monotonic(), new_id()
        self.uploading.clear()

        def stall():
            if self._has_begun(version):
                self.uploading.set()
                while not (self.victim.killed_since(began) or over.is_set()):
                    time.sleep(0.05)
            raise _Abandoned

        with Client(self.victim.address, retry_seconds=0) as client, suppress(_Abandoned, UnavailableError):
            client.update_weights(_half(self._weights, stall), version=version)
            self._ledger.faults.append("half an update was accepted")
        killed = self.uploading.is_set() and self.victim.killed_since(began)
        self._ledger.counts["updates whose router was killed"] += killed
        return killed

    def _has_begun(self, version):
        """Asks the store, because a trainer hears of a refusal only at the end of its upload."""
        with redis.Redis.from_url(self._cluster.store) as store:
            for _ in range(30):
                time.sleep(0.1)
                if version.encode() in store.get("rolltap:fleet"):
                    return True
        return False


class _Abandoned(Exception):
    pass


def _wait_for_the_kill():
    print("uploading", flush=True)
    sys.stdin.read()
    raise _Abandoned


if __name__ == "__main__":
    address, model, name = sys.argv[1:]
    Client(address).update_weights(_half(_other_weights(model), _wait_for_the_kill), version=name)
