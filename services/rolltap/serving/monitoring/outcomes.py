"""How a rollout ended, as metrics, logs and spans name it."""

import logging

from rolltap._wire.chunks import ABORT, LENGTH, STOP
from rolltap.serving.monitoring.traces import Attributes

FINISHED = {STOP: "stop", LENGTH: "length", ABORT: "abort"}
CANCELLED, FAILED = "cancelled", "failed"
OUTCOMES = (*FINISHED.values(), CANCELLED, FAILED)


def log_rollout(log: logging.Logger, request_id: str, outcome: str, reason: str | None, counts: Attributes) -> None:
    """Logs a rollout's end. A failure is logged by its reason, because an engine's message may quote the prompt."""
    fields = {"request_id": request_id, "outcome": outcome, **counts}
    if reason:
        log.warning("%s failed with %s", request_id, reason, extra={**fields, "reason": reason})
    else:
        log.debug("%s ended with %s after %s tokens", request_id, outcome, counts["output_tokens"], extra=fields)
