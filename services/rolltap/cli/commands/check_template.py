"""`rolltap check-template`."""

from pathlib import Path
from typing import Annotated

import typer

from rolltap.cli.extras import check_extra, hide_torch
from rolltap.cli.flags.access import TrustRemoteCode
from rolltap.router.parsing import detect_formats
from rolltap.serving.process.startup import StartupError


def check_template(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="Where to read the tokenizer: a name or a folder.")],
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja chat template. By default, the model's.")
    ] = None,
    *,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Tell whether sessions are safe on a model's chat template."""
    check_extra("router")
    hide_torch()
    from rolltap.router.chat.template import ChatTemplate, read_template
    from rolltap.router.chat.template_check import TemplateCheck
    from rolltap.router.model.vocabulary import load_tokenizer

    source = read_template(chat_template) if chat_template else None
    template = ChatTemplate(load_tokenizer(model, trust_remote_code, flag=None), source)
    if not template.source:
        raise StartupError(f"{model!r} has no chat template: give one with --chat-template")

    reasoning, tool = detect_formats(template.source)
    end = template.end_of_turn
    _row("reasoning parser", reasoning)
    _row("tool parser", tool)
    _row("end of turn", "none" if end is None else f"{template.added_tokens[end]} ({end})")
    print()
    check = TemplateCheck(template)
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
