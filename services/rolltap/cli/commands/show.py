"""`rolltap show`."""

import os
import re
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from rolltap.cli.flags import common
from rolltap.cli.flags.access import LoginFlags, TrustRemoteCode
from rolltap.cli.flags.common import typed_only
from rolltap.cli.terminal import printable
from rolltap.cli.token_table import load_token_bytes
from rolltap.serving.process.private_files import PRIVATE_FILE, open_private
from rolltap.serving.process.startup import StartupError


def show(
    request_id: Annotated[str, typer.Argument(metavar="REQUEST_ID", help="The request, or a session's turn.")],
    output: Annotated[
        Path | None, typed_only("Where to write. By default, REQUEST_ID.html.", "--output", "-o", metavar="FILE")
    ] = None,
    model: Annotated[
        str | None, typed_only("Where to read the tokenizer: a name or a folder. By default, the record's model.")
    ] = None,
    audit: Annotated[Path | None, typer.Option(metavar="FILE", help="Add what `rolltap audit --json` printed.")] = None,
    start: Annotated[int | None, typer.Option(min=0, help="The first position to show.")] = None,
    end: Annotated[int | None, typer.Option(min=1, help="The position after the last to show.")] = None,
    wait: Annotated[float, typer.Option(min=0, max=3600, help="Seconds to wait for data that is not stored yet.")] = 5,
    telemetry: common.TelemetryAddress = common.DEFAULT_TELEMETRY,
    *,
    login: LoginFlags,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write one HTML page about a request: its tokens, readouts, candidates, norms, experts and attention."""
    from rolltap.client import TelemetryClient
    from rolltap.page import document
    from rolltap.page.audits import read_audit
    from rolltap.page.source import Source

    if trust_remote_code and not model:
        raise StartupError("--trust-remote-code needs --model, or a stored record would choose the code that runs here")
    deadline = time.monotonic() + wait
    with TelemetryClient(telemetry, **login) as store:
        record = store.request(request_id, wait=wait)
        source = Source(store, document.choose_window(record, start, end), deadline)
        audited = read_audit(audit, record) if audit else None
        # The record spells its own tokens, but not their candidates.
        needs_tokenizer = model or not record.token_bytes or ("top_token_ids", None) in record.series
        try:
            token_bytes = load_token_bytes(model or record.model, trust_remote_code) if needs_tokenizer else None
        except StartupError as failure:
            if model:
                raise
            token_bytes = None
            lacking = "candidates as ids" if record.token_bytes else "token ids"
            print(f"rolltap: showing {lacking}: {printable(str(failure))}", file=sys.stderr)
        page = document.render(document.gather(source, record, token_bytes, audited))

    # An id may hold any character, so a slash in it must not become part of the path.
    output = output or Path(re.sub(r"[^A-Za-z0-9_-]", "_", request_id)[:200] + ".html")
    _write(output, page)
    print(output)


def _write(path: Path, page: str) -> None:
    """Writes the page, overwriting only an empty file or an earlier page.

    The page holds the prompt, so only its owner may read it.
    """
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if b'<meta name="generator" content="rolltap show">' not in file.read(256):
                    raise StartupError(f"{path} exists, and is not a page of rolltap's: choose another --output")
        with open(path, "w", encoding="utf-8", opener=open_private) as output:
            if path.is_file():  # leave the mode of a terminal or a pipe alone
                os.fchmod(output.fileno(), PRIVATE_FILE)  # an overwritten file would otherwise keep its old mode
            output.write(page)
    except OSError as failure:
        raise StartupError(f"cannot write {path} ({failure.strerror}): choose another --output") from None
