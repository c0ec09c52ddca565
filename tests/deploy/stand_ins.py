"""What takes the place of the programs in other projects' images. Each is set up from its container's own settings."""

import argparse
import os
import re
import ssl
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tests.deploy.cluster import output
from tests.deploy.tls_front import tls_front
from tests.support.clickhouse_servers import pinned_server
from tests.support.services import in_process
from tests.support.sglang import FakeSglang
from tests.support.vllm import StandIn

CLICKHOUSE_PORTS = {"http": 8123, "tcp": 9000, "mysql": 9004, "postgresql": 9005, "interserver_http": 9009}


class _Guarded:
    key = None

    async def _generate(self, request, *rest):
        assert request.headers.get("Authorization") == (self.key and f"Bearer {self.key}")
        return await super()._generate(request, *rest)


class _Sglang(_Guarded, FakeSglang):
    pass


class _Vllm(_Guarded, StandIn):
    pass


def _launch_flags(program, words, command, env, folder, parser):
    """Runs the container's command with a `program` that prints its arguments, and parses those after `words`."""
    (folder / program).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / program).chmod(0o755)
    arguments = output(*command, env={**env, "PATH": f"{folder}{os.pathsep}{os.defpath}"}).splitlines()
    assert arguments[: len(words)] == words
    for flag in ("--host", "--port", "--tensor-parallel-size"):
        parser.add_argument(flag, required=True)
    for flag in ("--ssl-certfile", "--ssl-keyfile"):
        parser.add_argument(flag)
    return parser.parse_args(arguments[len(words) :])


def _reached(url, cert, key, client_ca=None):
    """A context with the address at which others reach a stand-in, over TLS if it has a certificate."""
    address = url.removeprefix("http://")
    return in_process(tls_front(address, cert, key, client_ca)) if cert else nullcontext(address)


@contextmanager
def _sglang(command, env, folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-path", required=True)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--incremental-streaming-output", action="store_true")
    flags = _launch_flags("python3", ["-m", "sglang.launch_server"], command, env, folder, parser)
    server = _Sglang(flags.model_path, incremental=flags.incremental_streaming_output)
    server.key = flags.config and re.fullmatch(r'api-key: "(.+)"\nadmin-api-key: "\1"\n', flags.config.read_text())[1]
    with in_process(server.listening()), _reached(server.url, flags.ssl_certfile, flags.ssl_keyfile) as address:
        yield server, address


@contextmanager
def _vllm(command, env, folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--max-logprobs", type=int, default=20)
    parser.add_argument("--enable-scale-out", action="store_true", required=True)
    parser.add_argument("--enable-prompt-tokens-details", action="store_true")
    parser.add_argument("--ssl-ca-certs")
    parser.add_argument("--ssl-cert-reqs", type=int, default=ssl.CERT_NONE)
    flags = _launch_flags("vllm", ["serve"], command, env, folder, parser)
    assert env["VLLM_SERVER_DEV_MODE"] == "1"
    server = _Vllm(flags.model, max_logprobs=flags.max_logprobs)
    server.key = env.get("VLLM_API_KEY")
    files = (flags.ssl_certfile, flags.ssl_keyfile, flags.ssl_cert_reqs == ssl.CERT_REQUIRED and flags.ssl_ca_certs)
    with in_process(server.serve()), _reached(server.url, *files) as address:
        yield server, address


STARTERS = {"sglang": _sglang, "vllm": _vllm}


def clickhouse_image(host, env, config, folder, answers):
    """Runs a real server, with the ports of the image's own config and the user that its entry point would make."""
    settings = "".join(f"<{name}_port>{port}</{name}_port>" for name, port in CLICKHOUSE_PORTS.items())
    image = f"<clickhouse><listen_host>{host}</listen_host>{settings}</clickhouse>"
    name, password = env["CLICKHOUSE_USER"], env["CLICKHOUSE_PASSWORD"]
    users = f"<profiles><default/></profiles><users><{name}><password>{password}</password></{name}></users>"
    overrides = [image, config] if config else [image]
    return pinned_server(folder, *overrides, users=f"<clickhouse>{users}</clickhouse>", answers=answers)
