"""Keeps text from models and users from acting on a terminal."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With control characters, line breaks among them, as Python's escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    """For prose: it keeps newlines, tabs, and the spaces and joiners that scripts and emoji need."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text)
