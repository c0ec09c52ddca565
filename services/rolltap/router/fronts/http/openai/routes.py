"""The routes of OpenAI's dialect."""

from rolltap.router.fronts.http.dialect import Dialect, Route
from rolltap.router.fronts.http.errors import openai_error
from rolltap.router.fronts.http.openai import chat, completions, models, responses
from rolltap.serving.auth.access import Role

OPENAI = Dialect(
    "OpenAI",
    [
        Route("POST", "/v1/completions", Role.CLIENT, completions.completions, openai_error),
        Route("POST", "/v1/chat/completions", Role.CLIENT, chat.chat_completions, openai_error),
        Route("POST", "/v1/responses", Role.CLIENT, responses.create_response, openai_error),
        Route("GET", "/v1/models", Role.CLIENT, models.list_models, openai_error),
        Route("GET", "/v1/models/{name}", Role.CLIENT, models.get_model, openai_error, open_ended=True),
        Route("POST", "/sessions/{session}/v1/chat/completions", Role.CLIENT, chat.chat_completions, openai_error),
        Route("POST", "/sessions/{session}/v1/responses", Role.CLIENT, responses.create_response, openai_error),
        Route("GET", "/sessions/{session}/v1/models", Role.CLIENT, models.list_models, openai_error),
        Route(
            "GET", "/sessions/{session}/v1/models/{name}", Role.CLIENT, models.get_model, openai_error, open_ended=True
        ),
    ],
)
