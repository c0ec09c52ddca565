"""Keeps the list of workers in step with flags, DNS and the store, and checks each one's health."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from rolltap._wire.errors import RolltapError
from rolltap._wire.model_settings import differences, parse_settings
from rolltap._wire.stamps import read_stamp
from rolltap.router.config import RouterConfig
from rolltap.router.engines.base import DAMAGED
from rolltap.router.fleet.addresses import DNS, FORMS, new_engine, normal_url, resolve
from rolltap.router.fleet.shared import SharedState
from rolltap.router.fleet.worker import DRAINING, STALE, Worker
from rolltap.router.model.hf_config import describe_model
from rolltap.serving.process.startup import StartupError
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks
from rolltap.v1.fleet_store_pb2 import StoredFleet
from rolltap.v1.worker_pb2 import DescribeResponse, ModelInfo

log = logging.getLogger(__name__)

_CHECKS_PER_LOOKUP = 5


class Members:
    def __init__(self, shared: SharedState, config: RouterConfig) -> None:
        self.workers: dict[str, Worker] = {}
        # The model of the first healthy worker. Its context length is lowered to the shortest of any worker, so that
        # every worker can take every request.
        self.model = ModelInfo()
        # Called with the worker that was checked, or with None when any worker or the list of them may have changed.
        self.on_change: Callable[[Worker | None], None] = lambda _: None
        # Gives the name of another model that has a worker of this URL, if there is one.
        self.other_owner: Callable[[str], str | None] = lambda _: None
        self._shared = shared
        self._config = config
        self._flagged = [_flag_url(url) for url in config.workers if not url.startswith(DNS)]
        self._found: dict[str, set[str]] = {_flag_url(url): set() for url in config.workers if url.startswith(DNS)}
        self.named = False  # whether `model` came from a worker
        self._monitors: dict[Worker, asyncio.Task[None]] = {}
        self._tasks = Tasks(stops_service("a task that follows the fleet"))

    async def start(self) -> None:
        """Checks each worker once, and then keeps following them."""
        await self._shared.refresh()
        await self._look_up()
        self._sync(monitor=False)
        # All answers are collected and then applied in a fixed order, with workers of --model first, so that replicas
        # agree on the model whichever worker answers first.
        began, workers = time.monotonic(), list(self.workers.values())
        answers = dict(zip(workers, await asyncio.gather(*map(self._ask, workers)), strict=True))
        for worker in sorted(workers, key=lambda worker: not _serves(answers[worker], self._config.model)):
            self._settle(worker, began, answers[worker])

        self._sync()
        self._shared.listeners.append(self._state_changed)
        self._tasks.start(self._shared.follow())
        self._tasks.start(self._follow_dns())

    async def identify(self) -> bool:
        """Returns whether the model is known: from a healthy worker, or from --model if no flag names a worker."""
        if not self.model.name and self._config.model and not self._flagged:
            self.model.CopyFrom(
                (await asyncio.to_thread(describe_model, self._config.model, self._config.trust_remote_code)).model
            )
        return bool(self.model.name)

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*(worker.engine.close() for worker in self.workers.values()))

    def configured(self) -> list[str]:
        """The URLs from flags and DNS."""
        return [*self._flagged, *(url for urls in self._found.values() for url in sorted(urls))]

    async def check(self, worker: Worker) -> None:
        if not worker.engine.connected:  # the worker may have restarted, and lost the rows that it had not stored
            worker.recompute_unstored()
        began, answer = time.monotonic(), await self._ask(worker)
        if not isinstance(answer, str) and self._disagrees(answer):
            with suppress(RolltapError):
                await self._shared.refresh()  # the worker may be right, and this replica's state out of date
        if began > worker.checked_at:
            self._settle(worker, began, answer)
        if self._needs_resume(worker):
            with suppress(RolltapError, TimeoutError):  # the next check tries again
                await self._shared.refresh()  # another replica may have paused the fleet again
                if self._needs_resume(worker):
                    async with asyncio.timeout(self._config.health_timeout):
                        await worker.engine.resume()
                    await self._shared.change(lambda state: unlist([worker.url], state.unresumed))

    def _disagrees(self, worker: DescribeResponse) -> bool:
        other_adapter = any(stamp != self._shared.stamp(name) for name, stamp in worker.adapters.items())
        return other_adapter or self._shared.state.weight_version not in ("", worker.weight_version)

    def _needs_resume(self, worker: Worker) -> bool:
        state = self._shared.state
        loading = not worker.engine.stages and (self._shared.updating or worker.description.weight_version == DAMAGED)
        held = state.paused or worker.url in state.sleepers
        return worker.url in state.unresumed and not (held or loading or worker.problem)

    async def _ask(self, worker: Worker) -> DescribeResponse | str:
        """Runs a health check. Returns the worker's description, or a text that says what is wrong."""
        try:
            return await worker.engine.check(self._config.health_timeout)
        except (RolltapError, StartupError) as failure:
            return str(failure)

    def _settle(self, worker: Worker, began: float, answer: DescribeResponse | str) -> None:
        before, worker.checked_at = worker.problem, began
        if isinstance(answer, str):
            worker.problem = answer
        elif other := self.other_owner(worker.url):  # either model's update would change the other's weights
            worker.problem = f"it is also a worker of the model {other!r}: remove it, and add it to one of them"
        else:
            worker.problem = self._other_model(answer.model) or self._other_weights(worker, answer)
        if isinstance(answer, str) or worker.problem:
            worker.engine.disconnect(worker.problem or "")
            worker.forget_catch_up_failures()
            worker.forgive()  # calls that failed because the worker went down do not count against it
            worker.recompute_unstored()
        else:
            refit = answer.model.context_length != worker.description.model.context_length or before
            worker.description = answer
            self._shared.note_weights(answer.weight_version)
            self._shared.note_adapters(answer.adapters)
            if refit:
                self._fit_context()
            worker.note_stored(began - answer.unstored_seconds)
            if worker.condition()[0] in (DRAINING, STALE):
                for rollout in list(worker.engine.rollouts):
                    rollout.leave()
        if worker.problem != before:
            stopped = isinstance(answer, str) and worker.engine.flushed
            level = logging.WARNING if worker.problem and not stopped else logging.INFO
            log.log(level, "%s: %s", worker.url, worker.problem or "healthy")
        self.on_change(worker)

    def _fit_context(self) -> None:
        self.model.context_length = min(_contexts(self.workers.values()), default=self.model.context_length)

    def _other_model(self, theirs: ModelInfo) -> str | None:
        ours = self.model
        same_size = (theirs.vocab_size, theirs.layer_count) == (ours.vocab_size, ours.layer_count)
        if not ours.name or (same_size and not self.named):
            ours.CopyFrom(theirs)
            self.named = True
        elif not same_size or not _names(theirs) & _names(ours):
            advice = ": if it has later weights of the same model, give it --served-name" if same_size else ""
            return f"it serves {theirs.name!r}, and the fleet {ours.name!r}{advice}"
        elif _path(theirs) != _path(ours) and theirs.settings and ours.settings:
            for name, (own, fleets) in differences(*map(parse_settings, (theirs.settings, ours.settings))).items():
                return f"its {name} is {own}, and the fleet's {fleets}"
        return None

    def _other_weights(self, worker: Worker, own: DescribeResponse) -> str | None:
        """Before the first update, only --weight-version can tell the outputs of two checkpoints apart."""
        joining = worker.problem or own.launch_digest != worker.description.launch_digest
        updated = read_stamp(own.weight_version).update_id
        if joining and own.launch_digest and not (self._shared.state.weight_version or updated):
            for other in self.workers.values():
                theirs = other.description
                same_name = not other.problem and theirs.weight_version == own.weight_version
                if same_name and theirs.launch_digest not in (b"", own.launch_digest):
                    problem = f"it and {other.url} have different checkpoints as the version {own.weight_version!r}"
                    return f"{problem}: give it its own --weight-version, or update the weights"
        return None

    def _state_changed(self, before: StoredFleet) -> None:
        self._sync()
        state = self._shared.state
        names = ("weight_version", "adapters", "paused", "lease_id", "draining", "unresumed", "sleepers")
        if any(getattr(before, name) != getattr(state, name) for name in names):
            for worker in self.workers.values():
                worker.doubted_at = time.monotonic()
                worker.check_now.set()

    def _sync(self, *, monitor: bool = True) -> None:
        state = self._shared.state
        wanted = dict.fromkeys(url for url in (*self.configured(), *state.added) if url not in state.removed)
        for url in self.workers.keys() - wanted.keys():
            worker = self.workers.pop(url)
            worker.problem = "it was removed"
            if monitoring := self._monitors.pop(worker, None):
                monitoring.cancel()
            worker.engine.disconnect(worker.problem)
            worker.recompute_unstored()
            self._tasks.start(worker.engine.close())
        for url in wanted:
            worker = self.workers.get(url) or Worker(new_engine(url, self._config), self._shared)
            self.workers[url] = worker
            if monitor and worker not in self._monitors:
                self._monitors[worker] = self._tasks.start(self._monitor(worker))
        self._fit_context()
        self.on_change(None)

    async def _monitor(self, worker: Worker) -> None:
        while self.workers.get(worker.url) is worker:
            if worker.checked_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._config.health_interval):
                        await worker.check_now.wait()
            worker.check_now.clear()
            try:
                await self.check(worker)
            except Exception:
                log.exception("could not check %s", worker.url)
                self._settle(worker, time.monotonic(), "the router could not read its answer; see the router's log")

    async def _follow_dns(self) -> None:
        while self._found:
            await asyncio.sleep(_CHECKS_PER_LOOKUP * self._config.health_interval)
            before = set(self.configured())
            await self._look_up()
            self._sync()
            # Forget drains and removals of addresses that left DNS, because a new pod may get the same address.
            if gone := before - set(self.configured()):
                with suppress(RolltapError):
                    await self._shared.change(lambda state: unlist(gone, state.removed, state.draining))

    async def _look_up(self) -> None:
        for name in self._found:
            try:
                self._found[name] = await resolve(name) | set(filter(self._is_stopping, self._found[name]))
            except OSError as failure:  # keep the last addresses; health checks find the workers that have gone
                log.debug("cannot resolve %s: %s", name, failure)

    def _is_stopping(self, url: str) -> bool:
        """Whether a worker is healthy and stopping.

        Such a worker stays a member after its pod leaves DNS, because it still has rollouts to hand over or finish.
        """
        worker = self.workers.get(url)
        return worker is not None and worker.description.stopping and not worker.problem


def unlist(urls: Iterable[str], *lists: Any) -> None:
    """Takes URLs out of a StoredFleet's lists."""
    unwanted = set(urls)
    for listed in lists:
        listed[:] = [url for url in listed if url not in unwanted]


def _flag_url(flag: str) -> str:
    url = normal_url(flag.removeprefix(DNS))
    if "@" in flag:  # the error does not quote the URL, which may hold a password
        raise StartupError("a --worker URL takes no user or password: give --engine-token")
    if url is None:
        raise StartupError(f"cannot use the worker {flag!r}: give --worker {FORMS}, with {DNS} in front for a DNS name")
    return url


def _path(model: ModelInfo) -> str:
    return model.path or model.name


def _names(model: ModelInfo) -> set[str]:
    """Two workers have the same model if they share a name or a path, or if one is named after the other's path."""
    return {model.name, _path(model)}


def _serves(answer: DescribeResponse | str, name: str | None) -> bool:
    return not isinstance(answer, str) and name in _names(answer.model)


def _contexts(workers: Iterable[Worker]) -> list[int]:
    return [worker.description.model.context_length for worker in workers if worker.description.model.name]
