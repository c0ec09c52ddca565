"""What takes the place of the programs in other projects' images. Each is set up from its container's own settings."""

import argparse
import os
import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.deploy.cluster import output
from tests.support import clickhouse
from tests.support.services import in_process
from tests.support.sglang import FakeSglang
from tests.support.vllm import StandIn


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
    return parser.parse_args(arguments[len(words) :])


@contextmanager
def _sglang(command, env, folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-path", required=True)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--incremental-streaming-output", action="store_true")
    flags = _launch_flags("python3", ["-m", "sglang.launch_server"], command, env, folder, parser)
    server = _Sglang(flags.model_path, incremental=flags.incremental_streaming_output)
    server.key = flags.config and re.fullmatch(r'api-key: "(.+)"\nadmin-api-key: "\1"\n', flags.config.read_text())[1]
    with in_process(server.listening()):
        yield server, server.url.removeprefix("http://")


@contextmanager
def _vllm(command, env, folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--max-logprobs", type=int, default=20)
    parser.add_argument("--enable-scale-out", action="store_true", required=True)
    parser.add_argument("--enable-prompt-tokens-details", action="store_true")
    flags = _launch_flags("vllm", ["serve"], command, env, folder, parser)
    assert env["VLLM_SERVER_DEV_MODE"] == "1"
    server = _Vllm(flags.model, max_logprobs=flags.max_logprobs)
    server.key = env.get("VLLM_API_KEY")
    with in_process(server.serve()):
        yield server, server.url.removeprefix("http://")


@contextmanager
def _clickhouse(_command, env, folder):
    with patch.object(clickhouse, "USER", env["CLICKHOUSE_USER"]), clickhouse.front(folder) as server:
        server.password = env["CLICKHOUSE_PASSWORD"]
        yield server, f"127.0.0.1:{server.server_port}"


STARTERS = {"sglang": _sglang, "vllm": _vllm, "clickhouse": _clickhouse}
