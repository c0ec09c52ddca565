"""`rolltap router`."""

from pathlib import Path
from typing import Annotated

import typer

from rolltap.cli.extras import hide_torch
from rolltap.cli.flags.access import AccessFlags, EngineToken, TrustRemoteCode
from rolltap.cli.flags.common import DataDir, Host, MemoryBudgetMb, Port, RecordAll, Telemetry
from rolltap.cli.flags.lifecycle import DAY, ReplicaLifecycle, not_nan
from rolltap.cli.flags.models import OPTIONS, split_models
from rolltap.cli.flags.monitoring import Monitoring
from rolltap.cli.processes import as_sibling, serve_in_processes
from rolltap.cli.running import prepare_service, run_service
from rolltap.router.config import HISTORIES, POLICIES, REPLAY, RouterConfig
from rolltap.router.parsing import REASONING_FORMATS, TOOL_FORMATS
from rolltap.serving.process.startup import check_port


def router(
    worker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]URL",
            help="grpc://HOST:PORT for rolltap's worker, or http[s]://HOST:PORT for SGLang or vLLM. "
            "Repeat it for each. With dns+ in front, every address of HOST is a worker. "
            "With NAME= in front, it serves the model of that name.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Where to read the tokenizer: a name or a folder. By default, the workers' model."),
    ] = None,
    model_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What requests call the default model. By default, its workers' name."),
    ] = None,
    model_option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:KEY=VALUE", help=f"A flag for another model. KEY is one of {', '.join(OPTIONS)}."),
    ] = None,
    host: Host = RouterConfig.host,
    port: Port = RouterConfig.port,
    http_port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            help="Also serve HTTP on this port: the routes of OpenAI, Anthropic, vLLM, SGLang and Miles.",
        ),
    ] = None,
    processes: Annotated[
        int, typer.Option(min=1, max=256, help="How many processes share the ports. Each has the limits of a replica.")
    ] = 1,
    telemetry: Telemetry = None,
    record_all: RecordAll = False,
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja chat template. By default, the model's.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="The template's variables, for requests that do not set them."),
    ] = None,
    reasoning_parser: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"The format of reasoning: {', '.join(REASONING_FORMATS)}. By default, detected."
        ),
    ] = None,
    tool_parser: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"The format of tool calls: {', '.join(TOOL_FORMATS)}. By default, detected."
        ),
    ] = None,
    data_dir: DataDir = RouterConfig.data_dir,
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Valkey or Redis, for replicas that share sessions. By default, SQLite."),
    ] = None,
    history: Annotated[
        str,
        typer.Option(
            metavar="|".join(HISTORIES),
            help="Whether sessions may branch. linear refuses a branch before the last turn.",
        ),
    ] = RouterConfig.history,
    replay: Annotated[
        str, typer.Option(metavar=",".join(REPLAY), help="The replay outputs that training sessions return by default.")
    ] = "",
    session_top_logprobs: Annotated[
        int, typer.Option(min=0, max=128, help="How many top logprobs per token training sessions keep by default.")
    ] = RouterConfig.session_top_logprobs,
    miles_weight_spans: Annotated[
        bool,
        typer.Option(
            "--miles-weight-spans", help="Give Miles weight versions as spans, which its later versions read."
        ),
    ] = False,
    ignore_session_header: Annotated[
        bool,
        typer.Option("--ignore-session-header", help="Ignore X-Session-ID, for clients that send their own ids in it."),
    ] = False,
    session_ttl: Annotated[
        float,
        typer.Option(
            min=1,
            help="Idle seconds until an evaluation session, or a training session whose samples were fetched, expires.",
        ),
    ] = RouterConfig.session_ttl,
    unfetched_session_ttl: Annotated[
        float | None,
        typer.Option(
            min=1, help="Idle seconds until a training session with unfetched samples expires. By default, never."
        ),
    ] = None,
    session_cache_mb: Annotated[
        int, typer.Option(min=0, help="MiB for the cache of recently used sessions.")
    ] = RouterConfig.session_cache_mb,
    max_session_turns: Annotated[
        int, typer.Option(min=1, help="The most turns in a session, over all its branches.")
    ] = RouterConfig.max_session_turns,
    max_session_tokens: Annotated[
        int, typer.Option(min=1, help="The most tokens in a session, over all its branches.")
    ] = RouterConfig.max_session_tokens,
    policy: Annotated[
        str, typer.Option(metavar="|".join(POLICIES), help="How the router chooses a worker.")
    ] = RouterConfig.policy,
    max_attempts: Annotated[
        int, typer.Option(min=1, help="How many workers may fail a rollout before its call fails.")
    ] = RouterConfig.max_attempts,
    reset_fleet: Annotated[
        bool, typer.Option("--reset-fleet", help="Forget the stored workers, weight version and pause at start.")
    ] = False,
    max_rollouts: Annotated[
        int, typer.Option(min=1, help="The most rollouts in one call: prompts times n.")
    ] = RouterConfig.max_rollouts,
    max_queued_calls: Annotated[
        int, typer.Option(min=0, help="The most calls that wait for room on a worker.")
    ] = RouterConfig.max_queued_calls,
    max_unread_mb: Annotated[
        int, typer.Option(min=1, help="The most output, in MiB, that one call may leave unread.")
    ] = RouterConfig.max_unread_mb,
    memory_budget_mb: MemoryBudgetMb = RouterConfig.memory_budget_mb,
    health_interval: Annotated[
        float, typer.Option(min=0.01, max=DAY, callback=not_nan, help="Seconds between health checks of a worker.")
    ] = RouterConfig.health_interval,
    health_timeout: Annotated[
        float,
        typer.Option(min=0.01, max=DAY, callback=not_nan, help="Seconds that a worker has to answer a health check."),
    ] = RouterConfig.health_timeout,
    update_idle_seconds: Annotated[
        float, typer.Option(min=0.01, help="A weight update is dropped when its caller sends nothing for this long.")
    ] = RouterConfig.update_idle_seconds,
    pause_alarm_seconds: Annotated[
        float, typer.Option(min=0.01, help="A pause is reported as overdue after this long with no update or resume.")
    ] = RouterConfig.pause_alarm_seconds,
    *,
    monitoring: Monitoring,
    lifecycle: ReplicaLifecycle,
    access: AccessFlags,
    engine_token: EngineToken = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Spread generation over workers."""
    workers, other_models = split_models(model_name, worker or (), model_option or ())
    config = RouterConfig(
        workers=workers,
        model=model,
        model_name=model_name,
        other_models=other_models,
        host=host,
        access=access,
        engine_token=engine_token,
        trust_remote_code=trust_remote_code,
        port=port,
        lifecycle=lifecycle,
        monitoring=monitoring,
        http_port=http_port,
        telemetry=telemetry,
        record_all=record_all,
        chat_template=chat_template,
        chat_template_kwargs=chat_template_kwargs,
        miles_weight_spans=miles_weight_spans,
        ignore_session_header=ignore_session_header,
        reasoning_parser=reasoning_parser,
        tool_parser=tool_parser,
        data_dir=data_dir,
        store=store,
        history=history,
        session_top_logprobs=session_top_logprobs,
        session_ttl=session_ttl,
        unfetched_session_ttl=unfetched_session_ttl,
        session_cache_mb=session_cache_mb,
        max_session_turns=max_session_turns,
        max_session_tokens=max_session_tokens,
        replay=tuple(replay.replace(",", " ").split()),
        policy=policy,
        max_attempts=max_attempts,
        reset_fleet=reset_fleet,
        max_rollouts=max_rollouts,
        max_queued_calls=max_queued_calls,
        max_unread_mb=max_unread_mb,
        memory_budget_mb=memory_budget_mb,
        health_interval=health_interval,
        health_timeout=health_timeout,
        update_idle_seconds=update_idle_seconds,
        pause_alarm_seconds=pause_alarm_seconds,
    )
    if (sibling := as_sibling(config)) is None:
        check_port(host, port)
        check_port(host, lifecycle.health_port or 0, "--health-port")
        check_port(host, http_port or 0, "--http-port")
    prepare_service("router", monitoring)
    hide_torch()
    from rolltap.router.app import serve

    if sibling or processes == 1:
        run_service("router", serve(sibling or config))
    else:
        run_service("router", serve_in_processes(serve, config, processes))
