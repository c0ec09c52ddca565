"""`rolltap check-template`."""

from pathlib import Path
from typing import Annotated

import typer

from rolltap.cli.extras import check_extra, hide_torch
from rolltap.cli.flags.access import TrustRemoteCode
from rolltap.serving.process.startup import StartupError


def check_template(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="Where to read the tokenizer: a name or a folder.")],
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja chat template. By default, the model's.")
    ] = None,
    *,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Tell whether replies parse, and sessions are safe, on a model's chat template."""
    check_extra("router")
    hide_torch()
    from rolltap.router.chat.families.registry import load_family
    from rolltap.router.chat.template import read_template
    from rolltap.router.chat.template_check import TemplateCheck
    from rolltap.serving.model.tokenizer import load_tokenizer

    source = read_template(chat_template) if chat_template else None
    family = load_family(load_tokenizer(model, trust_remote_code, flag=None), source)
    template = family.template
    if not template.source:
        raise StartupError(f"{model!r} has no chat template: give one with --chat-template")

    for kind, name in family.parser_names.items():
        _row(f"{kind} parser", name)
    ends = [f"{template.added_tokens[end]} ({end})" for end in sorted(family.stop_token_ids)]
    _row("end of turn", ", ".join(ends) or "none")
    print()
    check = TemplateCheck(family)
    results = check.results()
    for result in results:
        _row(result.check, f"{result.verdict:9}{result.reason}")
    print()
    for note in check.notes():
        print(f"Note: {note}")
    if any(result.verdict == "FAILED" for result in results):
        print("Sessions are not safe on this template.")
        raise typer.Exit(1)
    print("Sessions are safe on this template.")


def _row(name: str, value: str) -> None:
    print(f"{name:24}{value}".rstrip())
