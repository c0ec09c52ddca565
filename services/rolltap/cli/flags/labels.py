"""`--label NAME=VALUE`, which sets labels on one command and filters by them on others."""

from collections.abc import Sequence

import typer

from rolltap._wire.errors import RolltapError
from rolltap._wire.labels import label_texts


def parse_labels(given: Sequence[str] | None) -> dict[str, str]:
    """A name ends at the first "=". The value is the rest, as it stands, and may be empty."""
    labels: dict[str, str] = {}
    for text in given or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise typer.BadParameter(f"give NAME=VALUE, not {text!r}", param_hint="--label")
        if labels.setdefault(name, value) != value:
            raise typer.BadParameter(f"{name!r} has two values, and a label has only one", param_hint="--label")
    try:
        return label_texts(labels)
    except RolltapError as failure:
        raise typer.BadParameter(str(failure).removeprefix("labels: "), param_hint="--label") from None
