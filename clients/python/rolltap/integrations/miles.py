"""Points Miles at a router, including the versions of Miles that have no flag for an external router.

Call `connect` on Miles's parsed arguments. For agents in sessions, also give Miles
`--custom-generate-function-path rolltap.integrations.miles.generate`.
"""

from argparse import ArgumentParser
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, urlsplit

__all__ = ["connect", "generate", "generate_single_turn"]

# The labels of the sample that the current task generates, as the value of the router's header.
_labels: ContextVar[str] = ContextVar("labels")


def connect(args: Any, url: str | Mapping[str, str], *, run: str | None = None) -> None:
    """Makes Miles send its rollouts to the router at `url`, and register its engines there.

    Args:
        args: What Miles's `parse_args` returned, before Miles starts any actor.
        url: The router's `http://HOST:PORT`. If `--sglang-config` names the models, give a router's URL for each name,
            in that file's order.
        run: Makes this module's generate functions label each rollout with this run, and with its group.
    """
    if isinstance(url, str) and getattr(args, "sglang_config", None):
        raise ValueError("with --sglang-config, give a dict with a router's URL for each of its models")
    routers = {name: _address(each) for name, each in ({"default": url} if isinstance(url, str) else url).items()}
    if not routers:
        raise ValueError("give at least one router's URL")
    if run and getattr(args, "use_distributed_post", False):
        raise ValueError("with --use-distributed-post, other processes send the requests, and cannot label them")
    args.rolltap_run = run
    # Miles takes addresses that are already on `args` as resolved.
    args.sglang_router_ip, args.sglang_router_port = next(iter(routers.values()))
    args.sglang_model_routers = routers


async def generate(input: Any) -> Any:  # Miles recognises its interface by the parameter's name
    """Miles's `agentic_tool_call.generate`, with the router in place of Miles's own session servers."""
    from miles.rollout.generate_hub import agentic_tool_call

    _refuse_lora(input.args)
    _use_router_for_sessions(input.args)
    with _labelled(input):
        return await agentic_tool_call.generate(input)


async def generate_single_turn(input: Any) -> Any:
    """Miles's `single_turn.generate`, with the labels that `connect` asked for."""
    from miles.rollout.generate_hub import single_turn

    with _labelled(input):
        return await single_turn.generate(input)


def _add_arguments(parser: ArgumentParser) -> None:
    from miles.rollout.generate_hub import agentic_tool_call

    agentic_tool_call.generate.add_arguments(parser)


generate.add_arguments = _add_arguments  # type: ignore[attr-defined]


@contextmanager
def _labelled(input: Any) -> Iterator[None]:
    """Miles's generate functions take no headers, so a hook on its HTTP client adds the labels."""
    if not (run := getattr(input.args, "rolltap_run", None)):
        yield
        return
    from miles.utils import http_utils

    if _add_labels not in (hooks := http_utils._http_client.event_hooks["request"]):
        hooks.append(_add_labels)
    labels = {"run": f"{run}/eval" if input.evaluation else run}
    if input.sample.group_index is not None:
        labels["group"] = f"{labels['run']}/{input.sample.group_index}"
    token = _labels.set(",".join(f"{name}={quote(value, safe='')}" for name, value in labels.items()))
    try:
        yield
    finally:
        _labels.reset(token)


async def _add_labels(request: Any) -> None:
    if request.url.path in ("/generate", "/sessions") and (labels := _labels.get(None)):
        request.headers["X-Rolltap-Labels"] = labels


def _address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    if not (parts.hostname and parts.port) or "@" in url or url.removesuffix("/") != f"http://{parts.netloc}":
        raise ValueError(f"Miles reaches a router only at http://HOST:PORT, not at {url!r}")
    return parts.netloc.rpartition(":")[0], parts.port  # an IPv6 host keeps its brackets, as Miles expects


def _refuse_lora(args: Any) -> None:
    """Miles's own session server adds the adapter's name to each turn, so an agent does not send it."""
    has_lora = getattr(args, "lora_rank", 0) or getattr(args, "lora_adapter_path", None)
    if has_lora and not getattr(args, "lora_train_only", False):
        raise RuntimeError(
            "Miles loads its LoRA adapter past the router, whose sessions would sample from the base weights: "
            "with LoRA, use Miles's own agentic_tool_call.generate"
        )


def _use_router_for_sessions(args: Any) -> None:
    """Miles writes its own servers' addresses on `args` after `connect`. Where it keeps them depends on its version."""
    host, port = args.sglang_router_ip, args.sglang_router_port
    address = f"{host}:{port}"
    if instances := getattr(args, "session_server_instances", None):
        kind = type(instances[0])
        fields = {"addr", "external_addr"} & kind.model_fields.keys()
        args.session_server_instances = [kind(**dict.fromkeys(fields, address))]
    elif getattr(args, "session_server_addrs", None):
        args.session_server_addrs = [address]
        if getattr(args, "session_server_external_addrs", None):
            args.session_server_external_addrs = [address]
    elif getattr(args, "session_server_ports", None):
        args.session_server_ip, args.session_server_ports = host, [port]
    else:
        raise RuntimeError("Miles has named no session server: give it --use-session-server")
