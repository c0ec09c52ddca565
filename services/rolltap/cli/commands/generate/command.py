"""`rolltap generate`."""

import asyncio
import functools
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rolltap.cli.commands.generate import flags
from rolltap.cli.commands.generate.flags import capturing, reading, replay, sampling
from rolltap.cli.commands.generate.output import (
    entry_record,
    finished_prompts,
    json_line,
    options_record,
    output_file,
    write_stdout,
)
from rolltap.cli.commands.generate.prompts.entry import Entry, Note, UnreadableError
from rolltap.cli.commands.generate.prompts.file import PromptFile, format_suffix, rereadable
from rolltap.cli.commands.generate.run import MAX_CONCURRENCY, Run, Sampler
from rolltap.cli.flags.access import Login, LoginFlags
from rolltap.cli.flags.common import typed_only
from rolltap.cli.flags.labels import parse_labels
from rolltap.cli.terminal import printable, printable_lines, progress_bar
from rolltap.client import Options
from rolltap.serving.process.startup import StartupError


def generate(
    context: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="One prompt, or - to read prompts from standard input.")] = None,
    file: Annotated[
        Path | None, typed_only("A file of prompts: text lines, JSON, CSV or TSV, perhaps in gzip; or Parquet.")
    ] = None,
    router: Annotated[str, typer.Option(metavar="HOST:PORT", help="The router to sample from.")] = "127.0.0.1:7400",
    model: Annotated[str | None, typed_only("The name of one of the router's models. By default, its first.")] = None,
    output: Annotated[
        Path | None, typed_only("Write JSON Lines here, and not to standard output.", "--output", "-o")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --output if it exists.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Add the prompts that --output lacks, with the same options.")
    ] = False,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_CONCURRENCY, help="Prompts to run at once. By default, enough to fill the fleet."),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send text as a user's message, through the template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message for chats that have none.")] = None,
    chat_template_kwargs: Annotated[str | None, typer.Option(metavar="JSON", help="The template's variables.")] = None,
    label: Annotated[
        list[str] | None, typed_only("Record each rollout with this label. Repeatable.", metavar="NAME=VALUE")
    ] = None,
    format: Annotated[
        Literal["text", "jsonl", "json", "csv", "tsv", "parquet"] | None,
        typed_only(
            "The file's format. By default, detected from its name or content.", rich_help_panel="Reading a file"
        ),
    ] = None,
    column: Annotated[str | None, reading("The column or field that holds the prompt.")] = None,
    encoding: Annotated[
        str | None, reading("The file's encoding. By default, detected.", callback=flags.text_encoding)
    ] = None,
    quotes: Annotated[
        Literal["csv", "text"] | None,
        typed_only("Whether a table's quotes enclose cells, as in CSV, or are text.", rich_help_panel="Reading a file"),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the prompts as read, and stop.", rich_help_panel="Reading a file")
    ] = False,
    n: Annotated[int | None, sampling("Rollouts per prompt.", min=1)] = None,
    max_tokens: Annotated[int | None, sampling("The most output tokens. By default, up to the context.")] = None,
    min_tokens: Annotated[int | None, sampling("Ban the stop tokens until the output has this many tokens.")] = None,
    temperature: Annotated[float | None, sampling("1 by default. 0 is greedy.")] = None,
    top_k: Annotated[int | None, sampling("Keep this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, sampling("Keep the likeliest tokens up to this probability.")] = None,
    min_p: Annotated[float | None, sampling("Keep tokens with at least this share of the top probability.")] = None,
    seed: Annotated[int | None, sampling("The random seed. Each repeat of a prompt gets different samples.")] = None,
    stop: Annotated[list[str] | None, sampling("A string that ends a rollout. Repeat it for more.")] = None,
    stop_token_ids: Annotated[str | None, sampling("Tokens that end a rollout.", metavar="ID,ID")] = None,
    ignore_eos: Annotated[bool, sampling("Go past the model's end-of-text tokens.")] = False,
    repetition_penalty: Annotated[float | None, sampling("Scales the logits of tokens already seen.")] = None,
    frequency_penalty: Annotated[float | None, sampling("Subtracted for each time a token was output.")] = None,
    presence_penalty: Annotated[float | None, sampling("Subtracted once if a token was output.")] = None,
    logit_bias: Annotated[list[str] | None, sampling("Added to a logit. Repeatable.", metavar="ID=AMOUNT")] = None,
    json_schema: Annotated[str | None, sampling("Constrain the text to this JSON Schema.", metavar="JSON")] = None,
    regex: Annotated[str | None, sampling("Constrain the text to this regular expression.")] = None,
    choices: Annotated[list[str] | None, sampling("A text that the output may be. Repeat it for more.")] = None,
    cache_salt: Annotated[str | None, sampling("Share cached prefixes only with requests that have this salt.")] = None,
    engine_options: Annotated[str | None, sampling("Options of SGLang or vLLM.", metavar="JSON")] = None,
    weight_version: Annotated[
        str | None, sampling("Fail rather than sample from other weights than these.", allow_from_autoenv=False)
    ] = None,
    top_logprobs: Annotated[int | None, replay("How many top logprobs to return for each token.")] = None,
    chosen_token_ids: Annotated[str | None, replay("Tokens whose logprobs to return.", metavar="ID,ID")] = None,
    ranks: Annotated[bool, replay("Each token's place among all tokens, from 1.")] = False,
    entropy: Annotated[bool, replay("The entropy of each token's distribution, in nats.")] = False,
    sampling_mask: Annotated[
        Literal["selected", "support"] | None, replay("Return the tokens that survived top-k, top-p and min-p.")
    ] = None,
    routed_experts: Annotated[bool, replay("The experts that each layer chose.")] = False,
    indexer_topk: Annotated[bool, replay("The positions that sparse attention chose.")] = False,
    routed_experts_start: Annotated[
        int | None, replay("The first position for --routed-experts and --indexer-topk.")
    ] = None,
    capture: Annotated[list[str] | None, capturing("Hooks to store, such as resid_post.", metavar="HOOK,HOOK")] = None,
    layers: Annotated[str | None, capturing("The layers to capture, such as 0,4-7. By default, all.")] = None,
    capture_tokens: Annotated[str | None, capturing("prompt, output or START:END. By default, all.")] = None,
    capture_fraction: Annotated[float | None, capturing("The share of prompts to capture.")] = None,
    capture_dtype: Annotated[str | None, capturing("float16, bfloat16 or float32. By default, the model's.")] = None,
    allow_recompute: Annotated[bool, capturing("Let SGLang or vLLM sample, and a torch worker capture.")] = False,
    *,
    login: LoginFlags,
) -> None:
    """Sample from a prompt or a file of them, and write the results as JSON Lines."""
    if (prompt is None) == (file is None):
        raise typer.BadParameter("give either a prompt or --file")
    if prompt == "-":
        prompt, file = None, Path("-")
    source_of_kwargs = context.get_parameter_source("chat_template_kwargs")
    if not chat and source_of_kwargs and source_of_kwargs.name == "ENVIRONMENT":  # it was set for a router
        chat_template_kwargs = None
    if not chat and (system is not None or chat_template_kwargs is not None):
        raise typer.BadParameter("--system and --chat-template-kwargs need --chat")
    as_text = file is None and output is None and sys.stdout.isatty()
    output = None if str(output) == "-" else output
    if resume and (overwrite or output is None):
        raise typer.BadParameter("--resume needs --output, and excludes --overwrite")
    options = Options(
        model=model,
        n=n,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop=stop,
        stop_token_ids=flags.token_ids("--stop-token-ids", stop_token_ids),
        ignore_eos=ignore_eos or None,
        repetition_penalty=repetition_penalty,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
        logit_bias=flags.biases(logit_bias),
        json_schema=flags.json_object("--json-schema", json_schema),
        regex=regex,
        choices=choices or None,
        engine_options=flags.json_object("--engine-options", engine_options),
        weight_version=weight_version,
        cache_salt=cache_salt,
        top_logprobs=top_logprobs,
        chosen_token_ids=flags.token_ids("--chosen-token-ids", chosen_token_ids),
        ranks=ranks or None,
        readouts=["entropy"] if entropy else None,
        labels=parse_labels(label) or None,
        sampling_mask=sampling_mask,
        routed_experts=routed_experts or None,
        indexer_topk=indexer_topk or None,
        routed_experts_start=routed_experts_start,
        capture=flags.capture_of(capture, layers, capture_tokens, capture_fraction, capture_dtype, allow_recompute),
    )
    sampler = Sampler(options, chat, system, flags.json_object("--chat-template-kwargs", chat_template_kwargs))
    source = "the argument" if file is None else "standard input" if str(file) == "-" else str(file)
    note = functools.cache(lambda text: _warn(f"{source}: {text}"))  # prints each note only once
    with _naming_failures(source), ExitStack() as stack:
        entries: Iterable[Entry]
        if file is None:
            entries = [Entry(1, prompt or "")]
            if prompt and len(prompt) < 64 and prompt.isascii() and "." in prompt and Path(prompt).is_file():
                note("it names a file, but is itself the prompt; --file reads a file")
        else:
            opened = stack.enter_context(rereadable(file))
            entries = PromptFile(
                opened, format_suffix(file), note, format=format, column=column, encoding=encoding, quotes=quotes
            )
        if not (total := _check(entries, sampler, note)):
            raise StartupError(f"{source} has no prompts")
        if dry_run:
            for index, entry in enumerate(entries):
                write_stdout(json_line(entry_record(index, entry)))
            return
        write: Callable[[str], None] = write_stdout
        done: set[int] = set()
        recorded = options_record(
            {
                **options,
                "n": n or 1,
                "chat": chat or None,
                "system": system,
                "chat_template_kwargs": sampler.chat_template_kwargs,
            }
        )
        if output:
            if file and file.exists() and output.exists() and output.samefile(file):
                raise StartupError(f"{output} is the file of prompts: choose another --output")
            keep = 0 if overwrite else None
            if resume and output.is_file():
                done, keep = finished_prompts(output, entries, recorded, functools.cache(_warn))
            write = stack.enter_context(output_file(output, keep=keep))
        on_screen = output is None and sys.stdout.isatty()
        # Results that scroll by on the terminal already show progress, and would garble a progress bar.
        shown = sys.stderr.isatty() and not (on_screen and total > 1)
        advance, clear = stack.enter_context(_progress(total, len(done), shown=shown))

        def emit(records: list[dict[str, Any]]) -> None:
            if on_screen:
                clear()
            write("".join(_text(each) if as_text else json_line(each | {"options": recorded}) for each in records))

        _finish(Run(sampler, emit, _warn, advance, done, written=len(done)), entries, total, router, login, concurrency)


def _check(entries: Iterable[Entry], sampler: Sampler, note: Note) -> int:
    """Counts the prompts and notes likely mistakes. Reading them all first finds a bad line before any is sent."""
    total = 0
    for entry in entries:
        messages = sampler.messages(entry)
        if messages is None and entry.fields.get("tools"):
            note("the field 'tools' is copied to the results, and needs --chat to reach the model")
        if messages and messages[-1].get("role") == "assistant":
            note("some chats end with the assistant's message, and the model writes another after it")
        for name in entry.fields.keys() & Options.__annotations__:
            note(f"the field {name!r} is copied to the results, and is not applied as an option")
        total += 1
    return total


def _finish(run: Run, entries: Iterable[Entry], total: int, router: str, login: Login, concurrency: int | None) -> None:
    # A shell starts a background job with SIGINT ignored, and asyncio cancels its tasks cleanly only if Python's
    # default SIGINT handler is installed.
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT)),
    }
    try:
        asyncio.run(run.over(entries, router, login, concurrency))
    except KeyboardInterrupt:
        _warn(f"interrupted; {run.written} of {total} prompts are written")
        raise typer.Exit(130) from None
    except StartupError as failure:
        kept = f"; {run.written} of {total} prompts are written" if run.written else ""
        raise StartupError(printable(f"{failure}{kept}")) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if run.refused:
        raise StartupError(f"{run.refused} of {total} prompts were refused, and {run.written} are written")


def _text(record: dict[str, Any]) -> str:
    if record["captured"]:
        _warn(f"captured as {record['request_id']}")
    return printable_lines(record["text"]) + "\n"


def _warn(text: str) -> None:
    print(f"rolltap: {printable(text)}", file=sys.stderr)


@contextmanager
def _progress(total: int, done: int, *, shown: bool) -> Iterator[tuple[Callable[[], None], Callable[[], None]]]:
    """Yields two functions: the first advances the progress bar, and the second removes it."""
    if not shown:
        yield (lambda: None), (lambda: None)
        return
    with progress_bar(transient=True, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task("Generating", total=total, completed=done)), bar.stop


@contextmanager
def _naming_failures(source: str) -> Iterator[None]:
    try:
        yield
    except UnreadableError as failure:
        raise StartupError(printable(f"{source}{':' if failure.line is None else ','} {failure}")) from None
    except BrokenPipeError:  # as with `| head`; typer then exits quietly
        raise
    except OSError as failure:
        raise StartupError(f"{failure.filename or 'cannot read or write'}: {failure.strerror}") from None
