"""Chooses a model's chat family. To add a family, give it a file in this package and an entry in `FAMILIES`."""

from collections.abc import Sequence
from typing import Any

from rolltap.router.chat.families.base import ChatFamily
from rolltap.router.chat.families.channels import ChannelFamily
from rolltap.router.chat.families.default import DefaultFamily
from rolltap.router.chat.template import ChatTemplate, template_source

# The first family that recognises a template gets it. The default recognises every template, so it comes last.
FAMILIES: Sequence[type[ChatFamily]] = (ChannelFamily, DefaultFamily)


def load_family(
    tokenizer: Any, source: str | None = None, *, reasoning_parser: str | None = None, tool_parser: str | None = None
) -> ChatFamily:
    """Makes the family of the template `source`, or of the tokenizer's own template. Blocks.

    Naming either parser selects the default family, because the names are those of its formats. The exception
    is the tool parser "none", under which a channel family stays, and leaves its calls in the content.
    """
    text = template_source(tokenizer, source)
    if (reasoning_parser, tool_parser) == (None, "none") and ChannelFamily.recognises(text):
        return ChannelFamily(ChatTemplate(tokenizer, source, ChannelFamily.markers), parses_calls=False)
    if reasoning_parser or tool_parser:
        return DefaultFamily(ChatTemplate(tokenizer, source, DefaultFamily.markers), reasoning_parser, tool_parser)
    family = next(family for family in FAMILIES if family.recognises(text))
    return family(ChatTemplate(tokenizer, source, family.markers))
