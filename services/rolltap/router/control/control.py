"""The calls that change one model's fleet. Each stores its change, so that every replica of the router follows."""

from dataclasses import dataclass

from rolltap.router.control.adapters import Adapters
from rolltap.router.control.broadcasts import Broadcasts
from rolltap.router.control.pauses import Pauses
from rolltap.router.control.sleeps import Sleeps
from rolltap.router.control.weight_updates import WeightUpdates


@dataclass(frozen=True)
class Control:
    pauses: Pauses
    sleeps: Sleeps
    weights: WeightUpdates
    broadcasts: Broadcasts
    adapters: Adapters
