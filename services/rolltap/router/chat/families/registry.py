"""Chooses a model's chat family. To add a family, give it a file in this package and an entry in `FAMILIES`."""

from collections.abc import Sequence
from typing import Any

from rolltap.router.chat.families.base import ChatFamily
from rolltap.router.chat.families.default import DefaultFamily
from rolltap.router.chat.template import ChatTemplate, template_source

# The first family that recognises a template gets it. The default recognises every template, so it comes last.
FAMILIES: Sequence[type[ChatFamily]] = (DefaultFamily,)


def load_family(
    tokenizer: Any, source: str | None = None, *, reasoning_parser: str | None = None, tool_parser: str | None = None
) -> ChatFamily:
    """Makes the family of the template `source`, or of the tokenizer's own template. Blocks.

    Naming either parser selects the default family, because the names are those of its formats.
    """
    if reasoning_parser or tool_parser:
        return DefaultFamily(ChatTemplate(tokenizer, source, DefaultFamily.markers), reasoning_parser, tool_parser)
    text = template_source(tokenizer, source)
    family = next(family for family in FAMILIES if family.recognises(text))
    return family(ChatTemplate(tokenizer, source, family.markers))
