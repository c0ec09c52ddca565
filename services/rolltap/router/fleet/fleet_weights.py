"""Which weights the fleet serves: the order of updates, as the stored state and the workers' stamps show it.

An update becomes the fleet's when the first worker commits it, and the store only follows. So the state is right again
as soon as a router sees that worker, even if the updating router died or the store lost its data.
"""

import secrets
from collections.abc import Iterable

from rolltap._wire.stamps import Version, read_stamp
from rolltap.v1.fleet_store_pb2 import StoredFleet, StoredUpdate

# An update's id starts with this many digits of the previous update's id. They tell the fleet's own later weights from
# those of a worker that comes from another fleet.
_LINEAGE_DIGITS, _OWN_DIGITS = 6, 10


def next_version(name: str, last_stamp: str, worker_stamps: Iterable[str]) -> Version:
    """Names a new update. After a reset, its order still follows that of the weights that the workers have."""
    last = read_stamp(last_stamp)
    order = last.update_order or max((read_stamp(stamp).update_order for stamp in worker_stamps), default=0)
    lineage = last.update_id[:_LINEAGE_DIGITS] or secrets.token_hex(_LINEAGE_DIGITS // 2)
    return Version(name, lineage + secrets.token_hex(_OWN_DIGITS // 2), order + 1)


def is_later(stamp: str, state: StoredFleet) -> bool:
    """Whether a worker with this stamp has committed an update of this fleet that the state does not show."""
    own, known = read_stamp(stamp), read_stamp(state.weight_version)
    if own.update_order <= known.update_order:
        return False
    if stamp == state.pending.source.version:
        return True
    if known.update_id:
        return same_lineage(stamp, state.weight_version)
    return not state.reset_id  # after a reset, workers on any weights serve


def same_lineage(stamp: str, other: str) -> bool:
    return read_stamp(stamp).update_id[:_LINEAGE_DIGITS] == read_stamp(other).update_id[:_LINEAGE_DIGITS]


def set_weights(state: StoredFleet, stamp: str) -> None:
    state.weight_version = stamp
    state.update.CopyFrom(state.pending if state.pending.source.version == stamp else StoredUpdate())


def keep_later_weights(state: StoredFleet, known: StoredFleet) -> None:
    """Gives `state` the weights of `known`, if those are later."""
    if read_stamp(known.weight_version).update_order > read_stamp(state.weight_version).update_order:
        state.weight_version = known.weight_version
        state.update.CopyFrom(known.update)
