"""Reads a request's labels from its body, and from the header X-Rolltap-Labels for agents that can set only headers."""

import re
from urllib.parse import unquote

import pydantic
from aiohttp import web

from rolltap._wire.errors import invalid
from rolltap._wire.labels import check_labels, label_texts
from rolltap.router.fronts.http.bodies import Json, Strict

LABELS_HEADER = "X-Rolltap-Labels"

# Printable ASCII, in which "%" begins an escape. Commas and the first "=" have been split off.
_ENCODED = re.compile(r"(?:[ -$&-~]|%[0-9A-Fa-f]{2})*")


class LabelFields(Strict):
    labels: Json = pydantic.Field(default_factory=dict)

    def all_labels(self, http: web.Request) -> dict[str, str]:
        """The header's labels, which the body overrides name by name."""
        if not (self.labels or LABELS_HEADER in http.headers):
            return {}
        return read_header(",".join(http.headers.getall(LABELS_HEADER, ()))) | label_texts(self.labels)


def read_header(header: str) -> dict[str, str]:
    """Parses "NAME=VALUE,NAME=VALUE", whose names and values are percent-encoded UTF-8."""
    labels = {}
    for item in filter(None, (each.strip(" \t") for each in header.split(","))):
        encoded, equals, value = item.partition("=")
        if not equals:
            raise invalid(LABELS_HEADER, f"{item[:64]!a} is not NAME=VALUE; write a comma in a value as %2C")
        if (name := _decoded(encoded)) in labels:
            raise invalid(LABELS_HEADER, f"it has {name[:64]!r} twice")
        labels[name] = _decoded(value)
    check_labels(labels, LABELS_HEADER)
    return labels


def _decoded(text: str) -> str:
    if not _ENCODED.fullmatch(text := text.strip(" \t")):
        raise invalid(LABELS_HEADER, f"{text[:64]!a} must be percent-encoded: write % as %25, and é as %C3%A9")
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise invalid(LABELS_HEADER, f"the escapes in {text[:64]!a} are not UTF-8") from None
