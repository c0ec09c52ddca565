"""`rolltap worker`."""

from typing import Annotated, Literal

import typer

from rolltap.cli.extras import check_extra
from rolltap.cli.flags.access import AccessFlags, TrustRemoteCode
from rolltap.cli.flags.backend import BackendName, BackendOptions, MaxAdapterRank, MaxAdapters, parse_backend_options
from rolltap.cli.flags.common import Host, MemoryBudgetMb, Port, Telemetry
from rolltap.cli.flags.lifecycle import WorkerLifecycle
from rolltap.cli.flags.monitoring import Monitoring
from rolltap.cli.running import prepare_service, run_service
from rolltap.serving.process.startup import check_port
from rolltap.worker.config import DTYPES, WorkerConfig


def worker(
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder, with safetensors weights.")],
    served_name: Annotated[
        str | None, typer.Option(help="The model's identity, which a fleet's workers must share. By default, --model.")
    ] = None,
    host: Host = WorkerConfig.host,
    port: Port = WorkerConfig.port,
    backend: BackendName = "torch",
    backend_option: BackendOptions = None,
    no_hooks: Annotated[
        bool, typer.Option("--no-hooks", help="Leave vLLM's or SGLang's model as it is, and refuse probes and edits.")
    ] = False,
    device: Annotated[
        str, typer.Option(help="cpu, cuda or cuda:N. auto uses CUDA if it is available.")
    ] = WorkerConfig.device,
    dtype: Annotated[
        str, typer.Option(metavar="|".join(DTYPES), help="auto is float32 on CPU, and the checkpoint's dtype on CUDA.")
    ] = WorkerConfig.dtype,
    telemetry: Telemetry = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads for torch. By default, one per core.")] = None,
    weight_version: Annotated[
        str, typer.Option(help="The weight version that outputs report for the initial weights.")
    ] = WorkerConfig.weight_version,
    kv_cache_mb: Annotated[
        int | None,
        typer.Option(min=1, help="MiB for the KV cache on each device. By default, most of a GPU's free memory."),
    ] = None,
    max_running: Annotated[
        int, typer.Option(min=1, help="The most rollouts that run at once.")
    ] = WorkerConfig.max_running,
    max_waiting: Annotated[
        int, typer.Option(min=0, help="The most rollouts that may wait, beyond --max-running.")
    ] = WorkerConfig.max_waiting,
    max_adapters: MaxAdapters = None,
    max_adapter_rank: MaxAdapterRank = None,
    max_step_tokens: Annotated[
        int, typer.Option(min=1, help="The most tokens in one forward pass. Longer prompts take several.")
    ] = WorkerConfig.max_step_tokens,
    max_step_seconds: Annotated[
        int, typer.Option(min=1, help="The worker reports itself unhealthy while a step has taken longer than this.")
    ] = WorkerConfig.max_step_seconds,
    max_unsent_mb: Annotated[
        int, typer.Option(min=1, help="The most output, in MiB, that one router may leave unread.")
    ] = WorkerConfig.max_unsent_mb,
    memory_budget_mb: MemoryBudgetMb = WorkerConfig.memory_budget_mb,
    capture_buffer_mb: Annotated[
        int, typer.Option(min=1, help="MiB for activations that are not stored yet.")
    ] = WorkerConfig.capture_buffer_mb,
    when_full: Annotated[
        Literal["block", "drop"],
        typer.Option(
            help="When the capture buffer is full: block captured rollouts, or drop their rows and record that."
        ),
    ] = WorkerConfig.when_full,
    *,
    monitoring: Monitoring,
    lifecycle: WorkerLifecycle,
    access: AccessFlags,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Serve a Hugging Face causal model."""
    config = WorkerConfig(
        model=model,
        served_name=served_name,
        host=host,
        access=access,
        trust_remote_code=trust_remote_code,
        port=port,
        lifecycle=lifecycle,
        monitoring=monitoring,
        backend=backend,
        backend_options=parse_backend_options(backend_option),
        no_hooks=no_hooks,
        device=device,
        dtype=dtype,
        telemetry=telemetry,
        threads=threads,
        weight_version=weight_version,
        kv_cache_mb=kv_cache_mb,
        max_running=max_running,
        max_waiting=max_waiting,
        max_adapters=max_adapters,
        max_adapter_rank=max_adapter_rank,
        max_step_tokens=max_step_tokens,
        max_step_seconds=max_step_seconds,
        max_unsent_mb=max_unsent_mb,
        memory_budget_mb=memory_budget_mb,
        capture_buffer_mb=capture_buffer_mb,
        when_full=when_full,
    )
    check_port(host, port)
    check_port(host, lifecycle.health_port or 0, "--health-port")
    if backend != "torch":
        check_extra(backend)
    prepare_service("worker", monitoring)
    from rolltap.worker.app import serve

    run_service("worker", serve(config))
