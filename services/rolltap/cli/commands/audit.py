"""`rolltap audit`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rolltap.cli.extras import check_extra
from rolltap.cli.flags import filters
from rolltap.cli.flags.access import LoginFlags, TrustRemoteCode
from rolltap.cli.flags.common import DEFAULT_TELEMETRY, TelemetryAddress, typed_only
from rolltap.cli.flags.labels import parse_labels
from rolltap.cli.terminal import printable
from rolltap.client import TelemetryClient
from rolltap.worker.config import DTYPES

if TYPE_CHECKING:
    from rolltap.audit import Audit

# The table shows this many series on each side of the first series that differs.
_AROUND = 3


def audit(
    model: Annotated[str, typed_only("The checkpoint to compare: a Hugging Face name or a folder.")],
    request_id: Annotated[str | None, typer.Argument(help="The request to audit.")] = None,
    session: Annotated[
        str | None, typed_only("Audit the turns in this session's samples instead.", metavar="ID")
    ] = None,
    label: filters.Labels = None,
    limit: Annotated[
        int | None, typed_only("With --label, audit this many of the newest requests. By default 16.", min=1)
    ] = None,
    telemetry: TelemetryAddress = DEFAULT_TELEMETRY,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N. auto uses CUDA if it is available.")] = "auto",
    dtype: Annotated[
        str, typed_only("auto is float32 on CPU, and the checkpoint's dtype on CUDA.", metavar="|".join(DTYPES))
    ] = "auto",
    temperature: Annotated[
        float | None, typed_only("The trainer's temperature. By default, the request's own.", min=0)
    ] = None,
    sampler_dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        typer.Option(help="The sampler's dtype. By default, inferred from its activations, or else --dtype."),
    ] = None,
    weight_version: Annotated[
        str | None, typed_only("The checkpoint's weight version. By default, the version that fits it best.")
    ] = None,
    wait: Annotated[float, typer.Option(min=0, max=3600, help="Seconds to wait for data that has not arrived.")] = 5,
    json: Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")] = False,
    *,
    login: LoginFlags,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Run a recorded request through a checkpoint, and report where its results differ from the sampler's."""
    labels = parse_labels(label)
    if sum(map(bool, (request_id, session, labels))) != 1:
        raise typer.BadParameter("give either a request id or --session or --label")
    if limit and not labels:
        raise typer.BadParameter("it needs --label", param_hint="--limit")
    check_extra("tap")
    from rolltap.audit import _audit, _labelled, _session
    from rolltap.worker.backends.torch.model import load_model

    with TelemetryClient(telemetry, **login) as store:
        # A wrong id is refused before the model loads, which may take minutes.
        run: partial[Audit]
        if session:
            _session.recorded_turns(store, session)
            run = partial(_session.audit_session, store, session)
        elif labels:
            _labelled.newest(store, labels, 1, weight_version)
            run = partial(_labelled.audit_labelled, store, labels, limit=limit or _labelled.DEFAULT_LIMIT)
        else:
            run = partial(_audit.audit, store, store.request(request_id or "", wait=wait).request_id)
        loaded = load_model(model, device, dtype, trust_remote_code)
        report = run(
            loaded,
            temperature=temperature,
            sampler_dtype=sampler_dtype,
            weight_version=weight_version,
            wait=wait,
        )
    if json:
        print(report.to_json())
    else:
        _print(report)


def _print(report: "Audit") -> None:
    console = Console()
    console.print(_text(report.verdict, "green" if report.clean else "bold red"), end="\n\n", soft_wrap=True)
    facts = Table.grid(padding=(0, 2))
    facts.add_row("Request", _text(report.request_id))
    if report.weight_version:
        facts.add_row("Weight version", _text(report.weight_version))
    facts.add_row("Dtypes", f"trainer {report.trainer_dtype}, sampler {report.sampler_dtype}")
    if gaps := report.logprob_gaps:
        mean = sum(map(abs, gaps)) / len(gaps)
        facts.add_row("Logprob gap", f"max {report.max_logprob_gap:.3g}, mean {mean:.3g}, over {len(gaps)} tokens")
        facts.add_row("KL", f"{report.kl:.3g} nats a token ({report.kl_estimator})")
    if report.expert_choices:
        facts.add_row("Expert flips", f"{report.expert_flip_share:.2%} of {report.expert_choices} choices")
    console.print(facts, "", _series(report))
    for note in report.notes:
        console.print(_text(note, "yellow"), soft_wrap=True)


def _series(report: "Audit") -> Table:
    series = report.comparisons
    first = next((n for n, each in enumerate(series) if each.first_position is not None), len(series) - 1)
    shown = series[max(first - _AROUND, 0) : first + _AROUND + 1]
    table = Table("Hook", "Layer", "Typical error", "Limit", "Max error", "Limit", "Differs at", box=None)
    table.pad_edge, table.caption_justify = False, "left"
    if len(shown) < len(series):
        table.caption = f"{len(shown)} of {len(series)} series; --json has all."
    for each in shown:
        numbers = (f"{n:.1e}" for n in (each.typical_error, each.typical_limit, each.max_error, each.max_limit))
        layer, position = ("" if n is None else str(n) for n in (each.layer, each.first_position))
        table.add_row(_text(each.hook), layer, *numbers, position, style="red" if position else None)
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
