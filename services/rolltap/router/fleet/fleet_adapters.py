"""Which adapters the fleet serves. As with the base weights, a worker's commit counts first, and the store follows."""

from collections.abc import Mapping

from rolltap._wire.stamps import read_stamp
from rolltap.router.fleet.fleet_weights import same_lineage
from rolltap.v1.fleet_pb2 import WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredAdapter, StoredFleet, StoredUpdate

# How many removed adapters the state remembers. From then on, the router refuses every name that it does not know.
MAX_REMOVED = 1024


def by_name(state: StoredFleet) -> dict[str, StoredAdapter]:
    return {adapter.update.source.adapter: adapter for adapter in state.adapters}


def last_stamp(adapter: StoredAdapter | None) -> str:
    """A removed adapter keeps its stamp, so that the order goes on if its name is used again."""
    return adapter.update.source.version if adapter else ""


def later_adapters(stamps: Mapping[str, str], state: StoredFleet, known: Mapping[str, StoredAdapter]) -> dict[str, str]:
    """Those of a worker's adapters that come from an update of this fleet which the state does not show."""

    def is_later(name: str, stamp: str) -> bool:
        last = last_stamp(known.get(name))
        if read_stamp(stamp).update_order <= read_stamp(last).update_order:
            return False
        if stamp == state.pending.source.version:
            return True
        return same_lineage(stamp, last) if last else not (known or state.reset_id)

    return {name: stamp for name, stamp in stamps.items() if is_later(name, stamp)}


def set_adapter(state: StoredFleet, name: str, stamp: str) -> None:
    update = state.pending if state.pending.source.version == stamp else _bare(name, stamp)
    _put(state, StoredAdapter(update=update, base_version=state.weight_version))


def set_removed(state: StoredFleet, name: str) -> None:
    _put(state, StoredAdapter(update=_bare(name, last_stamp(by_name(state)[name])), removed=True))


def keep_later_adapters(state: StoredFleet, known: StoredFleet) -> None:
    """Gives `state` the adapters and removals of `known` that are later than its own."""
    own = by_name(state)
    has_forgotten = sum(adapter.removed for adapter in state.adapters) >= MAX_REMOVED
    for name, adapter in by_name(known).items():
        if _age(adapter) > _age(own[name]) if name in own else not (adapter.removed and has_forgotten):
            _put(state, adapter)


def _age(adapter: StoredAdapter) -> tuple[int, bool]:
    return read_stamp(last_stamp(adapter)).update_order, adapter.removed


def _bare(name: str, stamp: str) -> StoredUpdate:
    return StoredUpdate(source=WeightsSource(adapter=name, version=stamp))


def _put(state: StoredFleet, adapter: StoredAdapter) -> None:
    names = list(by_name(state))
    if adapter.update.source.adapter in names:
        del state.adapters[names.index(adapter.update.source.adapter)]
    state.adapters.append(adapter)
    removed = [index for index, each in enumerate(state.adapters) if each.removed]
    if len(removed) > MAX_REMOVED:
        del state.adapters[removed[0]]
