"""Keeps text from models and users from acting on a terminal."""


def printable(text: str) -> str:
    """With control characters, line breaks among them, as Python's escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
