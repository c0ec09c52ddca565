"""Fills the templates. Every value is escaped, and no template marks one as safe."""

import math
import re
import unicodedata
from datetime import datetime
from typing import Any

import jinja2
from aiohttp import web

from rolltap.web.addresses import MAX_PAGE, link, request_link

HAS_LOGIN = web.AppKey("has_login", bool)

# Everything but tab, newline and printable ASCII. Few of these characters turn out to need an escape.
_UNUSUAL = re.compile(r"[^\t\n -~]")
# The user's message in ChatML's, Llama's and Gemma's templates.
_USER_MESSAGE = re.compile(
    r"(?:<\|\w+\|>|<start_of_turn>)user(?:<\|\w+\|>)?\n(.*?)(?:<\|\w+\|>|<end_of_turn>)", re.DOTALL
)
_QUESTION_CHARACTERS = 180


def figure(value: float | None) -> str:
    if value is None:
        return ""
    if not math.isfinite(value):
        return str(value).replace("nan", "NaN")
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0:.{3 if abs(value) < 100 else 4}g}"


def visible(text: str | bytes) -> str:
    """Spells out control and format characters, which would vanish or reorder the text. Joiners belong to words."""

    def spell(found: re.Match[str]) -> str:
        hidden = unicodedata.category(found[0]) in ("Cc", "Cf", "Cs", "Zl", "Zp") and found[0] not in "\u200c\u200d"
        return f"\\u{{{ord(found[0]):x}}}" if hidden else found[0]

    return _UNUSUAL.sub(spell, text if isinstance(text, str) else text.decode(errors="backslashreplace"))


def question(prompt: str | bytes) -> str:
    """The part of a prompt that tells it from others in a list: its last user message, or else its end."""
    prompt = prompt if isinstance(prompt, str) else prompt.decode(errors="replace")
    if messages := _USER_MESSAGE.findall(prompt):
        return str(messages[-1])[: 2 * _QUESTION_CHARACTERS]
    return prompt if len(prompt) <= _QUESTION_CHARACTERS else "…" + prompt[-_QUESTION_CHARACTERS:]


def _moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rolltap.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "figure": figure,
    "visible": visible,
    "question": question,
    "moment": _moment,
    "commas": "{:,}".format,
}
_TEMPLATES.globals |= {"link": link, "request_link": request_link, "MAX_PAGE": MAX_PAGE}


def render(request: web.Request, template: str, status: int = 200, **values: Any) -> web.Response:
    signed_in = request.app[HAS_LOGIN] and status == 200
    html = _TEMPLATES.get_template(f"{template}.html").render(signed_in=signed_in, **values)
    return web.Response(body=html.encode(errors="replace"), status=status, content_type="text/html", charset="utf-8")
