"""The types that describe a reasoning format or a tool format to `ReplyParser`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rolltap.router.parsing import exact_json
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


def make_call(name: object, arguments: object) -> Call | None:
    """Returns the call, or None unless `name` is a non-empty string and `arguments` an object that encodes as JSON."""
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        return None
    try:
        name.encode()  # raises for a lone surrogate
        return Call(name, exact_json.dumps(arguments))
    except ValueError:
        return None


@dataclass(frozen=True, kw_only=True)
class Format:
    opener: str
    closer: str
    # Whether a chat template's source is of this format.
    recognises: Callable[[str], bool]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(Format):
    # Whether a reply starts in reasoning even if neither the reply nor the prompt has the opener.
    starts_inside: bool
    # Given the chat_template_kwargs, whether reasoning that no answer follows is returned as content.
    may_be_content: Callable[[Mapping[str, Any]], bool] = lambda kwargs: False


@dataclass(frozen=True, kw_only=True)
class ToolFormat(Format):
    # Reads one call, from after the opener through the closer. It should return None as soon as the text cannot be a
    # call, and the text that it has read then becomes content.
    read_call: Callable[[Reader, ToolSchemas], Reading[Call | None]]
