"""The router's session metrics."""

from rolltap.router.sessions.sessions import Sessions
from rolltap.serving.monitoring.metrics import Metrics


def read_sessions(metrics: Metrics, sessions: Sessions) -> None:
    trees = sessions.trees
    metrics.read_counter("sessions_created", "Sessions that this replica created.", lambda: sessions.created)
    metrics.read_counter(
        "sessions_expired", "Expired sessions that this replica removed.", lambda: trees.store.expired_sessions
    )
    metrics.read_counter("session_turns", "Turns that this replica stored.", lambda: trees.stored_turns)
    metrics.read_gauge("cached_sessions", "Sessions in this replica's memory.", lambda: trees.cached)
    metrics.read_gauge("session_cache_bytes", "The memory that they take.", lambda: trees.nbytes)
