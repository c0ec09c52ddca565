"""The routes of Miles's dialect. A session's turns go through OpenAI's dialect."""

from rolltap.router.fronts.http.dialect import Dialect, Route
from rolltap.router.fronts.http.errors import plain_error
from rolltap.router.fronts.http.miles import annotations, sessions
from rolltap.serving.auth.access import Role

MILES = Dialect(
    "Miles",
    [
        Route("POST", "/sessions", Role.CLIENT, sessions.create_session, plain_error),
        Route("GET", "/sessions/{session}", Role.CLIENT, sessions.get_session, plain_error),
        Route("DELETE", "/sessions/{session}", Role.CLIENT, sessions.delete_session, plain_error),
        # An agent's API key is the client token, and it must not reward itself.
        Route("POST", "/sessions/{session}/annotations", Role.ADMIN, annotations.annotate, plain_error),
        Route("POST", "/sessions/{session}/samples", Role.CLIENT, sessions.get_samples, plain_error),
    ],
)
