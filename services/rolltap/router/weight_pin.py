"""Keeps a call or a session on the weights that its `weight_version` names."""

from dataclasses import dataclass

from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.stamps import read_stamp

_MAX_BYTES = 4096


@dataclass
class WeightPin:
    """All copies of a request share one pin, so that all its rollouts and their attempts get the same weights."""

    wanted: str  # a version's name, or an update's id
    stamp: str | None = None  # set once a rollout has started, because a later update may have the same name

    def accepts(self, stamp: str) -> bool:
        version = read_stamp(stamp)
        return self.stamp in (None, stamp) and self.wanted in (version.name, version.update_id)

    def refusal(self, found: str) -> RolltapError:
        """`found` completes a sentence, as in "the fleet has 'step-3'"."""
        wanted = repr(self.wanted[:200]) if self.stamp is None else read_stamp(self.stamp)
        return error("OTHER_WEIGHTS", f"weight_version: the call needs {wanted}, but {found}", field="weight_version")


def pin_for(wanted: str | None) -> WeightPin | None:
    if wanted is None:
        return None
    if not 1 <= len(wanted.encode()) <= _MAX_BYTES:
        raise invalid("weight_version", f"must be 1 to {_MAX_BYTES} bytes")
    return WeightPin(wanted)
