"""Sends a trainer's rewards to the telemetry service."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rolltap.client import TelemetryClient, UnavailableError

_log = logging.getLogger(__name__)


def send_scores(store: TelemetryClient, request_ids: Sequence[str], scores: Mapping[str, Sequence[float]]) -> None:
    """Leaves out NaN, which is a trainer's mark for no score. An outage of the service does not end the training."""
    for name, values in scores.items():
        scored = {each: value for each, value in zip(request_ids, values, strict=True) if math.isfinite(value)}
        named: dict[str, Any] = {name: list(scored.values())}
        try:
            if scored:
                store.annotate(list(scored), **named)
        except UnavailableError as failure:
            _log.warning("The rewards of %d rollouts were not stored: %s", len(request_ids), failure)
            return
