"""Keeps the router's models in step with its flags and the store, and makes the calls that span models.

The default model's shared state lists the other models, so replicas and restarts follow it as they follow its workers.
"""

import asyncio
import secrets
from contextlib import suppress

from rolltap._wire.errors import RolltapError, error, invalid
from rolltap.router.assembly import Commons
from rolltap.router.catalog.running import RunningModel
from rolltap.router.config import MAX_OTHER_MODELS, MODEL_NAME, MODEL_NAME_RULE, RouterConfig
from rolltap.router.control.membership import worker_url
from rolltap.router.fleet.shared import SPREAD_SECONDS
from rolltap.router.served import ModelFleet, ServedModels
from rolltap.router.store import Store
from rolltap.serving.process.startup import StartupError
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks
from rolltap.v1.fleet_pb2 import ModelStatus, WorkerStatus
from rolltap.v1.fleet_store_pb2 import StoredFleet, StoredOtherModel

MAX_NAMES = 1024  # the most other models that the store lists, removed ones included


class Catalog:
    def __init__(self, models: ServedModels, config: RouterConfig, store: Store, commons: Commons) -> None:
        self.models = models
        self._config = config
        self._store = store
        self._commons = commons
        self._shared = models.default.shared
        self._running: dict[str, RunningModel] = {}
        self._tasks = Tasks(stops_service("a task that follows the models"))
        self._closing = Tasks(stops_service("a task that closes a removed model"))
        self._watch_owners(models.default)

    async def start(self) -> None:
        """Starts the other models. Raises StartupError for a wrong flag, but not for an outage."""
        for name in self._config.other_models:
            if self.models.find(name):
                raise StartupError(f"{name!r} is the default model's name: give the other model another")
        await self._list_flagged()
        self._sync(resetting=self._config.reset_fleet)
        for name, running in list(self._running.items()):
            try:
                await running.settle()
            except (StartupError, RolltapError) as failure:
                if name in self._config.other_models:
                    raise StartupError(f"cannot serve the model {name!r}: {failure}") from None
        default = self.models.default.members  # its first checks came before the other models had their workers
        await asyncio.gather(
            *(default.check(worker) for url, worker in default.workers.items() if default.other_owner(url))
        )
        self._tasks.start(self._follow())

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(self._closing.wait(), *(running.close() for running in self._running.values()))

    async def statuses(self) -> list[ModelStatus]:
        await self._refresh()
        return [fleet.status() for fleet in self.models]

    async def add_worker(self, name: str, given: str) -> WorkerStatus:
        """Adds a worker to the model `name`, which is made if it is new."""
        url = worker_url(given)
        await self._refresh()
        fleet = self.models.find(name)
        if other := self._owner(url, fleet):
            raise invalid("url", f"{url} is a worker of the model {other!r}: remove it there first")
        if fleet is self.models.default:
            return await fleet.membership.add(url)
        if fleet is None:
            await self._list_added(name)
        running = self._running[self.models.fleet(name, exact=True).name]
        with suppress(StartupError):  # a worker may be added to a model that cannot start, as it may be removed
            await running.settle()
        status = await running.fleet.membership.add(url)
        try:
            await running.settle()
        except StartupError as failure:
            if fleet is None:
                await self.remove_model(name)
            advice = f"name its tokenizer with the router's --model-option {name}:model=FOLDER"
            raise invalid("model", f"the router cannot serve {name!r} ({advice}): {failure}") from None
        if fleet is None:
            await asyncio.sleep(SPREAD_SECONDS)  # so that every replica knows the new model before its caller does
        return status

    async def drain_worker(self, url: str) -> None:
        for fleet in await self._holders(url):
            await fleet.membership.drain(url)

    async def remove_worker(self, url: str) -> None:
        """A model outlives its last worker, so that the next worker gets the model's weights and pause."""
        for fleet in await self._holders(url):
            await fleet.membership.remove(url)

    async def remove_model(self, name: str) -> None:
        if name in self._config.other_models or self.models.find(name) is self.models.default:
            raise invalid("model", "only a model that add_worker made can be removed; the router's flags name this one")

        def edit(state: StoredFleet) -> None:
            if (stored := _listed(state, name)) and stored.added:
                stored.added, stored.id = False, secrets.token_hex(8)

        await self._shared.change(edit)
        self._sync()

    async def _holders(self, given: str) -> list[ModelFleet]:
        url = worker_url(given)
        await self._refresh()
        return [fleet for fleet in self.models if _has(fleet, url)] or [self.models.default]

    def _owner(self, url: str, beside: ModelFleet | None) -> str | None:
        return next((fleet.name for fleet in self.models if fleet is not beside and _has(fleet, url)), None)

    def _watch_owners(self, fleet: ModelFleet) -> None:
        fleet.members.other_owner = lambda url: self._owner(url, fleet)

    async def _refresh(self) -> None:
        await self._shared.refresh()
        self._sync()
        for fleet in list(self.models.others.values()):
            await fleet.shared.refresh()

    async def _list_flagged(self) -> None:
        """Stores the flags' names, so that a replica without those flags never takes them for the default model's."""

        def edit(state: StoredFleet) -> None:
            missing = [name for name in self._config.other_models if not _listed(state, name)]
            state.other_models.extend(StoredOtherModel(name=name) for name in missing)

        if not all(_listed(self._shared.state, name) for name in self._config.other_models):
            await self._shared.change(edit)

    async def _list_added(self, name: str) -> None:
        if not MODEL_NAME.fullmatch(name):
            raise invalid("model", f"a model's name has {MODEL_NAME_RULE}")
        if self.models.owner(name):
            raise invalid("model", f"{name!r} is the name of an adapter")

        def edit(state: StoredFleet) -> None:
            if len(self._wanted(state).keys() - {name}) >= MAX_OTHER_MODELS:
                raise invalid("model", f"a router serves at most {MAX_OTHER_MODELS} models beside its default")
            if (stored := _listed(state, name)) is None:
                if len(state.other_models) >= MAX_NAMES:
                    raise invalid("model", f"{MAX_NAMES} names have been used: use one again, or --reset-fleet")
                stored = state.other_models.add(name=name, id=secrets.token_hex(8))
            stored.added = True

        await self._shared.change(edit)
        self._sync()
        if name not in self._running:
            raise error("NOT_FOUND", f"the model {name!r} was removed meanwhile", field="model")

    def _wanted(self, state: StoredFleet) -> dict[str, str]:
        """The stored id of each model to serve beside the default, by name."""
        flagged = self._config.other_models
        listed = {each.name: each.id for each in state.other_models if each.added or each.name in flagged}
        return {
            name: id for name, id in (dict.fromkeys(flagged, "") | listed).items() if name != self._config.model_name
        }

    def _sync(self, *, resetting: bool = False) -> None:
        wanted, models = self._wanted(self._shared.state), self.models
        models.foreign = frozenset(wanted).union(each.name for each in self._shared.state.other_models)
        for name, running in list(self._running.items()):
            if wanted.get(name) != running.stored_id:
                del self._running[name], models.others[name]
                self._closing.start(running.close())
        for name in wanted.keys() - self._running.keys():
            stored = self._store.value(f"fleet:{name}:{wanted[name]}")
            fleet = models.others[name] = ModelFleet(self._config.of_model(name), stored, resetting=resetting)
            self._watch_owners(fleet)
            self._running[name] = RunningModel(fleet, wanted[name], self._commons)

    async def _follow(self) -> None:
        changed = asyncio.Event()
        self._shared.listeners.append(lambda _: changed.set())
        while True:
            changed.clear()
            self._sync()
            # Another replica's --reset-fleet may have cleared the names. If this fails, the next change retries.
            with suppress(RolltapError):
                await self._list_flagged()
            await changed.wait()


def _listed(state: StoredFleet, name: str) -> StoredOtherModel | None:
    return next((each for each in state.other_models if each.name == name), None)


def _has(fleet: ModelFleet, url: str) -> bool:
    """The stored list counts too, since a model that is starting has not read its workers yet."""
    return url in fleet.members.workers or url in fleet.shared.state.added
