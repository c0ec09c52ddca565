"""Everything that the router holds for one model, and the look-up of a model by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rolltap._wire.errors import error, invalid
from rolltap._wire.stamps import read_stamp
from rolltap.router.chat.families.base import ChatFamily
from rolltap.router.chat.replies import Chat
from rolltap.router.chat.template import ChatTemplate
from rolltap.router.config import RouterConfig
from rolltap.router.control.control import Control
from rolltap.router.control.membership import Membership
from rolltap.router.fleet.members import Members
from rolltap.router.fleet.placement import Placement
from rolltap.router.fleet.shared import SharedState
from rolltap.router.generation.aborts import Aborts
from rolltap.router.generation.generator import Generator
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.store.base import Value
from rolltap.serving.model.lora import NAME_FIELD
from rolltap.v1.fleet_pb2 import ModelStatus
from rolltap.v1.worker_pb2 import ModelInfo


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    fleet: "ModelFleet"
    info: ModelInfo  # the fleet updates this message in place as workers join
    vocabulary: Vocabulary
    template: ChatTemplate
    family: ChatFamily
    chat: Chat
    generator: Generator
    placement: Placement
    control: Control
    adapter: str = ""  # what `generator` and `chat` run with

    @property
    def name(self) -> str:
        return self.fleet.name

    def for_name(self, *, adapter: str = "", unknown_name: str = "") -> "ServedModel":
        """Returns the same model with an adapter, or with its base weights. The arguments are as in Request."""
        generator = self.generator.for_name(adapter=adapter, unknown_name=unknown_name)
        return replace(self, adapter=adapter, generator=generator, chat=self.chat.using(generator))


class ModelFleet:
    """The parts of a model that need no tokenizer, so that its workers can be managed before any has answered."""

    def __init__(self, config: RouterConfig, stored: Value, *, resetting: bool = False) -> None:
        """`config` comes from `RouterConfig.of_model`."""
        self.config = config
        self.shared = SharedState(stored, resetting=resetting)
        self.members = Members(self.shared, config)
        self.placement = Placement(self.members, self.shared, config)
        self.membership = Membership(self.members, self.shared)
        self.aborts = Aborts(self.shared)
        self.served: ServedModel | None = None
        self.problem = "it is starting"  # why `served` is None

    @property
    def name(self) -> str:
        return self.config.model_name or self.members.model.name

    @property
    def can_serve(self) -> bool:
        """Whether some worker serves, or will once a pause or an update has ended."""
        return self.served is not None and self.placement.can_serve

    def status(self) -> ModelStatus:
        state = self.shared.state
        return ModelStatus(
            name=self.name,
            worker_model=self.members.model.name,
            detail="" if self.can_serve else "no worker can serve" if self.served else self.problem,
            paused=state.paused,
            **read_stamp(state.weight_version).fields(),
        )


class ServedModels:
    """The router's models. A front resolves a name once for each call, and passes the `ServedModel` down."""

    def __init__(self, default: ModelFleet) -> None:
        self.default = default
        self.others: dict[str, ModelFleet] = {}
        self.foreign: frozenset[str] = frozenset()  # names that stand, or once stood, for a model beside the default

    def __iter__(self) -> Iterator[ModelFleet]:
        return iter([self.default, *(fleet for _, fleet in sorted(self.others.items()))])

    def resolve(self, name: str = "", *, exact: bool = False) -> ServedModel:
        """Looks `name` up as an adapter, and then as a model (see `fleet`). Raises NO_WORKER if that is not ready."""
        owner = self.owner(name)
        fleet = owner or self.fleet(name, exact=exact)
        if fleet.served is None:
            raise error("NO_WORKER", f"the model {fleet.name!r} is not ready: {fleet.problem}", retry_after=1)
        if owner:
            return fleet.served.for_name(adapter=name)
        return fleet.served if self.find(name) else fleet.served.for_name(unknown_name=name)

    def owner(self, adapter: str) -> ModelFleet | None:
        """Returns the fleet that has this adapter, or had it."""
        return next((fleet for fleet in self if adapter in fleet.placement.adapters), None) if adapter else None

    def with_adapter(self, adapter: str) -> ServedModel:
        """Returns the model that has or had this adapter, or else the default model."""
        return self.resolve(adapter if self.owner(adapter) else "")

    def for_update(self, name: str, adapter: str) -> ServedModel:
        """Returns the model whose base weights or `adapter` an update replaces. Refuses a name that is taken."""
        self.fleet(name, exact=True)  # an adapter's name must not stand for the base weights here
        model = self.resolve(name)
        if adapter and (self.find(adapter) or adapter in self.foreign):
            raise invalid(NAME_FIELD, f"{adapter!r} is the name of a model")
        if (owner := self.owner(adapter)) and owner is not model.fleet:
            raise invalid(NAME_FIELD, f"{adapter!r} is the name of an adapter of {owner.name!r}: give that `model`")
        return model

    def fleet(self, name: str = "", *, exact: bool = False) -> ModelFleet:
        """Returns the fleet of the model `name`, or raises NOT_FOUND.

        A router with one model and no adapters takes any name, because agents often send a fixed name that they cannot
        change. The exceptions are a name that has stood for another model or for an adapter, and `exact`, which is for
        callers that choose the name.
        """
        if fleet := self.find(name):
            return fleet
        if self.owner(name):
            raise error("NOT_FOUND", f"{name!r} is an adapter, and this call needs a model", field="model")
        if exact or self.others or name in self.foreign or self.default.placement.adapters.in_use:
            known = ", ".join(repr(each) for fleet in self for each in (fleet.name, *fleet.placement.adapters.loaded))
            raise error("NOT_FOUND", f"there is no model {name[:128]!r} here; choose from {known}", field="model")
        return self.default

    def find(self, name: str) -> ModelFleet | None:
        """The default model answers to an empty name, to --model-name, and to the name that its workers report."""
        if name in ("", self.default.config.model_name):
            return self.default
        if name in self.foreign:
            return self.others.get(name)
        return self.default if name == self.default.members.model.name else None

    async def abort(self, request_ids: Sequence[str], key: str) -> None:
        """Aborts these rollouts, on whichever model they run."""
        for fleet in self:
            await fleet.aborts.publish(request_ids, key)

    def only(self, name: str) -> "ServedModels":
        """Returns a view in which the model `name` is the default and the only model."""
        alone = ServedModels(self.fleet(name, exact=True))
        alone.foreign = self.foreign.union(filter(None, (fleet.config.model_name for fleet in self)))
        alone.foreign = alone.foreign.union(*(fleet.shared.adapters for fleet in self if fleet is not alone.default))
        return alone
